"""The loss of jobs/dpo.py on a real Llama, against a plain computation."""

import importlib

import pytest
import torch

from raypipe import ConfigError
from tests import writers
from tests.objectives.test_preference import BYTES, RECORDS
from tests.support import ROOT, gradients, pipeline, run, tiny_llama

pytestmark = pytest.mark.model

PAIRS, BETA = RECORDS[:7], 0.3


@pytest.fixture(scope="module")
def dpo():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT / "jobs")
        return importlib.import_module("dpo")


@pytest.fixture(scope="module")
def models():
    model, reference = tiny_llama(259), tiny_llama(259)
    with torch.no_grad():
        for parameter in reference.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
    return model, reference


@pytest.fixture(scope="module")
def one_by_one(models):
    """The mean loss and its gradient, from each side alone and without raypipe."""

    def log_prob(model, record, side):
        ids = torch.tensor(list((record["prompt"] + record[side]).encode()))
        each = model(ids[None]).logits[0, :-1].log_softmax(1).gather(1, ids[1:, None])
        return each[-len(record[side]) :].sum()

    def gain(record, side):
        return log_prob(models[0], record, side) - log_prob(models[1], record, side).detach()

    margins = torch.stack([gain(record, "chosen") - gain(record, "rejected") for record in PAIRS])
    (loss := -torch.sigmoid(BETA * margins).log().mean()).backward()
    return loss.item(), gradients(models[0])


@pytest.mark.parametrize(("world_size", "micro_size"), [(1, None), (1, 1), (2, None), (2, 1), (8, 1)])
@pytest.mark.parametrize(
    "settings",
    [{}, {"shape": "tight", "balance": True}, {"layout": "padded"}, {"layout": "padded", "padding_side": "left"}],
)
def test_loss_and_gradient_are_those_of_pairs_alone(
    tmp_path, dpo, models, one_by_one, settings, world_size, micro_size
):
    (model, reference), total = models, 0
    path = writers.jsonl(tmp_path / "a.jsonl", PAIRS)
    source = pipeline(path, BYTES, seq_len=40, global_size=7, micro_size=micro_size, **settings)
    for rank in range(world_size):
        for batch in run(source, rank=rank, world_size=world_size):
            (loss := dpo.dpo_loss(reference, BETA, model, batch) / world_size).backward()  # As DDP averages.
            total += loss.item()
    torch.testing.assert_close((total, gradients(model)), one_by_one, atol=1e-5, rtol=1e-4)


def test_trainer_evaluates_a_mean_over_pairs_and_refuses_the_models_own_loss(tmp_path, dpo, models, one_by_one):
    from transformers import TrainingArguments

    from raypipe.integrations.transformers import PipelineTrainer

    class Preferring(PipelineTrainer):
        def compute_loss(self, model, inputs, **_):
            return dpo.dpo_loss(models[1], BETA, model, inputs)

    source = pipeline(writers.jsonl(tmp_path / "a.jsonl", PAIRS), BYTES, seq_len=40, global_size=2, micro_size=1)
    given = {"args": TrainingArguments(tmp_path / "out", use_cpu=True, report_to=[]), "pipeline": source}
    loss = Preferring(models[0], eval_pipeline=source, **given).evaluate()["eval_loss"]
    assert loss == pytest.approx(one_by_one[0], rel=1e-4)
    with pytest.raises(ConfigError, match="rejected sides"):
        PipelineTrainer(tiny_llama(259), **given).train()
    with pytest.raises(ConfigError, match="loss of their own"):
        dpo.train.fit(dpo.train.Job(tiny_llama, source, {}, 1, 0.1), 1, False, str(tmp_path), "run")
