"""Each objective in PipelineTrainer, and under the copies that other trainers make."""

import copy

import numpy as np
import pytest
import torch

import raypipe
from raypipe import ConfigError
from raypipe.integrations.transformers import PipelineTrainer
from tests.integrations import runs
from tests.objectives.cases import OBJECTIVES, lines_of, pipeline_of, records, source_of, tiny
from tests.support import run

pytestmark = pytest.mark.model

STILL = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
MODELS = {
    "masked": lambda: tiny("modernbert", "ForMaskedLM"),
    "classification": lambda: tiny("bert", "ForSequenceClassification", num_labels=4, **STILL),
    "contrastive": lambda: tiny("bert", **STILL),
    "generation": lambda: tiny("llama", "ForCausalLM"),
}


def small(name, folder, **settings):
    path = folder / f"{len(list(folder.iterdir()))}.jsonl"
    return pipeline_of(name, source_of(name, path, 14), **{"micro_size": 4} | settings)


@pytest.mark.parametrize("name", OBJECTIVES)
def test_a_batch_can_be_rebuilt_and_given_as_arrays(tmp_path, name):
    source = small(name, tmp_path)
    source.check_model(MODELS[name]())
    for batch in run(source, rank=2, world_size=3):
        rebuilt = type(batch)(copy.deepcopy(dict(batch)))
        assert (lines_of(rebuilt), rebuilt.references) == (lines_of(batch), batch.references)
        assert rebuilt.scale(torch.ones(())) == batch.scale(torch.ones(()))
        leaves = [
            its for value in batch.numpy().values() for its in (value.values() if type(value) is dict else [value])
        ]
        assert all(isinstance(leaf, np.ndarray | int) for leaf in leaves)


@pytest.mark.parametrize(
    ("name", "settings"),
    [("masked", {}), ("masked", {"shape": "static"}), ("classification", {"shape": "static"}), ("contrastive", {})],
)
def test_the_loss_is_the_mean_over_a_step_and_over_an_evaluation(tmp_path, name, settings):
    source, model = small(name, tmp_path, **settings), MODELS[name]()
    args = runs.arguments(tmp_path, num_train_epochs=1, learning_rate=0, include_num_input_tokens_seen="non_padding")
    trainer = PipelineTrainer(model, args, pipeline=source, eval_pipeline=source)
    trainer.train()
    # A contrastive loss depends on how a step is cut up.
    whole = source if name == "contrastive" else pipeline_of(name, source.config.sources, micro_size=6)
    whole.check_model(model)
    totals, counts = np.zeros((2, trainer.state.global_step))
    for batch in run(whole):
        loss = raypipe.contrastive_loss(model, batch) if name == "contrastive" else model(**batch).loss
        count = batch.supervised_tokens or batch.num_examples
        totals[batch.step] += loss.item() * count
        counts[batch.step] += count
    assert runs.logged(trainer.state.log_history) == pytest.approx(totals / counts, rel=1e-4)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(totals.sum() / counts.sum(), rel=1e-4)
    assert trainer.state.num_input_tokens_seen == sum(batch.num_tokens for batch in run(whole))


def test_a_classifier_predicts_each_records_scores_and_its_labels_may_be_smoothed(tmp_path):
    source, model = small("classification", tmp_path, shape="static"), MODELS["classification"]()
    found = PipelineTrainer(model, runs.arguments(tmp_path, label_smoothing_factor=0.2), pipeline=source).predict(
        source
    )
    (batch,) = run(small("classification", tmp_path, sampler="sequential", global_size=14, micro_size=14))
    logits = model(**batch).logits.detach()
    assert found.label_ids.tolist() == [record["label"] for record in records(14)]
    assert np.allclose(found.predictions, logits, atol=1e-4)
    smoothed = torch.nn.functional.cross_entropy(logits, batch["labels"], label_smoothing=0.2)
    assert found.metrics["test_loss"] == pytest.approx(smoothed.item(), rel=1e-4)


def test_a_masked_model_predicts_each_token_and_gets_its_masks_without_a_check(tmp_path):
    source = small("masked", tmp_path, seq_len=128)
    trainer = PipelineTrainer(MODELS["masked"](), runs.arguments(tmp_path), pipeline=source, check_model=False)
    found = trainer.predict(source)
    padded = trainer.predict(pipeline_of("masked", source.config.sources, seq_len=128, layout="padded", pad_id=0))
    assert np.allclose(found.predictions, padded.predictions, atol=1e-3)
    loss = torch.nn.functional.cross_entropy(torch.tensor(found.predictions).mT, torch.tensor(found.label_ids))
    assert found.metrics["test_loss"] == pytest.approx(loss.item(), rel=1e-4)


@pytest.mark.parametrize("settings", [{}, {"shape": "static"}])
def test_prompts_give_what_the_model_writes_and_their_references(tmp_path, settings):
    source, model, seen = small("generation", tmp_path, **settings), MODELS["generation"](), []
    model.generation_config.update(max_new_tokens=3, eos_token_id=None)
    options = {"pipeline": source, "eval_pipeline": source, "compute_metrics": lambda found: seen.append(found) or {}}
    assert "eval_loss" not in PipelineTrainer(model, runs.arguments(tmp_path), **options).evaluate()
    alone = run(small("generation", tmp_path, sampler="sequential", micro_size=1))
    assert seen[0].predictions.tolist() == [model.generate(**one)[0, -3:].tolist() for one in alone if one.references]
    assert seen[0].label_ids.tolist() == [record["other"] for record in records(14)]


def test_what_an_objective_lacks_is_refused(tmp_path):
    def make(name, **options):
        source = small(name, tmp_path)
        return PipelineTrainer(
            MODELS[name](), runs.arguments(tmp_path), pipeline=source, eval_pipeline=source, **options
        )

    with pytest.raises(ConfigError, match="gives no loss"):
        make("generation")
    with pytest.raises(ConfigError, match="no targets"):
        make("generation", compute_metrics=dict).train()
    with pytest.raises(ConfigError, match="several texts"):
        make("contrastive", compute_metrics=dict)
