"""A real Llama, to show that a batch means what it should."""

import pytest
import torch

from tests import writers
from tests.support import gradients, numbered, pipeline, run, tiny_llama

pytestmark = pytest.mark.model

STORED = numbered([7, 3, 5, 2, 9, 1, 4, 6])


@pytest.fixture(scope="module")
def model():
    return tiny_llama()


def step_gradient(model, source, world_size=1, change=dict):
    """What DDP would give: the mean over ranks of each rank's accumulated gradient."""
    for rank in range(world_size):
        for batch in run(source, rank=rank, world_size=world_size):
            assert batch.step == 0
            (batch.scale(model(**change(batch)).loss) / world_size).backward()
    return gradients(model)


@pytest.fixture
def source(tmp_path):
    writers.parquet(tmp_path / "a.parquet", input_ids=STORED)
    return lambda **settings: pipeline(tmp_path, **{"seq_len": 16, "global_size": 8, "pad_id": 0} | settings)


@pytest.fixture(scope="module")
def one_by_one(model):
    """The gradient of the mean loss, from each document alone and without raypipe."""
    targets = sum(len(document) - 1 for document in STORED)
    for document in STORED:
        ids = torch.tensor([document])
        loss = torch.nn.functional.cross_entropy(model(ids).logits[0, :-1], ids[0, 1:], reduction="sum")
        (loss / targets).backward()
    return gradients(model)


@pytest.mark.parametrize("world_size", [1, 5])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"shape": "tight"},
        {"labels": "shifted"},
        {"micro_size": 1},
        {"balance": True},
        {"layout": "padded"},
        {"layout": "padded", "padding_side": "left", "micro_size": 1},
        {"layout": "padded", "padding_side": "left", "labels": "shifted", "shape": "fixed", "micro_size": 1},
    ],
)
def test_packed_and_padded_give_the_gradient_of_documents_alone(model, source, one_by_one, settings, world_size):
    torch.testing.assert_close(step_gradient(model, source(**settings), world_size), one_by_one, atol=1e-5, rtol=1e-4)


def test_a_control_that_leaks_does_not(model, source, one_by_one):
    leaking = step_gradient(model, source(), change=lambda batch: {**batch, "use_cache": True})
    assert (leaking - one_by_one).abs().max() > 0.01


def test_changing_one_document_leaves_its_neighbours_logits_alone(model, tmp_path):
    def logits(first):
        path = writers.parquet(tmp_path / f"{first[0]}.parquet", input_ids=[first, [8, 9, 10]])
        (batch,) = run(pipeline(path, sampler="sequential"))
        return model(**batch).logits[0, 3:6]

    torch.testing.assert_close(logits([1, 2, 3]), logits([4, 5, 6]))


@pytest.mark.parametrize(("world_size", "micro_size"), [(1, 1), (2, 1), (4, 1), (3, 2), (6, 1)])
def test_the_gradient_is_the_same_however_a_step_is_cut(model, tmp_path, world_size, micro_size):
    labels = [[-100] * (32 - targets) + [7] * targets for targets in (1, 9, 0, 30)]
    writers.parquet(tmp_path / "a.parquet", input_ids=[list(range(n, n + 32)) for n in range(4)], labels=labels)
    cut = pipeline(tmp_path, seq_len=32, micro_size=micro_size)
    (whole,) = run(pipeline(tmp_path, seq_len=32))
    model(**whole).loss.backward()
    torch.testing.assert_close(gradients(model), step_gradient(model, cut, world_size), atol=1e-5, rtol=1e-4)
    assert {batch.step_supervised_tokens for batch in run(cut, rank=0, world_size=world_size)} == {40}


def test_scale_takes_a_summed_loss_too(source):
    batch = run(source(), rank=1, world_size=2)[0]
    mean = torch.tensor(2.0)
    torch.testing.assert_close(batch.scale(mean * batch.supervised_tokens, reduction="sum"), batch.scale(mean))


@pytest.mark.parametrize("world_size", [1, 4])
def test_evaluation_scores_each_document_once(model, tmp_path, world_size):
    stored = numbered([2, 3, 4, 5, 6] * 2)
    source = pipeline(writers.parquet(tmp_path / "a.parquet", input_ids=stored), layout="padded", pad_id=0)
    batches = writers.flat(run(source, rank=rank, world_size=world_size) for rank in range(world_size))
    total = (
        sum(batch.scale(model(**batch).loss).item() * batch.step_supervised_tokens for batch in batches) / world_size
    )
    alone = [model(torch.tensor([ids]), labels=torch.tensor([ids])).loss.item() * (len(ids) - 1) for ids in stored]
    assert total == pytest.approx(sum(alone), rel=1e-5)
    assert sum(batch.is_filler for batch in batches) == (2 if world_size == 4 else 0)
