"""TRL's trainers on a pipeline, against the same trainers on TRL's own data path."""

import math

import pytest
from datasets import Dataset
from transformers import AutoTokenizer

from raypipe import ConfigError
from raypipe.integrations.trl import PipelineDPOTrainer, PipelineSFTTrainer
from tests import docs
from tests.integrations import tuning
from tests.integrations.tuning import assert_same_log, expected, history, lora, ours, source, theirs
from tests.support import run, tiny_llama

pytestmark = pytest.mark.model


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return tuning.lay_out(tmp_path_factory.mktemp("tuning"))


@pytest.mark.parametrize("kind", ["sft", "dpo"])
def test_the_same_batches_give_all_of_trls_own_metrics(files, tmp_path, kind):
    keys = expected(files, kind)[0].keys() - {"epoch"}
    assert {"loss", "mean_token_accuracy", "num_tokens"} <= keys
    assert_same_log(history(ours(files, kind, tmp_path)), expected(files, kind), [*keys, "eval_loss"])


@pytest.mark.parametrize("kind", ["sft", "dpo"])
@pytest.mark.parametrize("has_lora", [False, True])
def test_uneven_packed_batches_give_trls_losses_and_so_does_a_resume(files, tmp_path, kind, has_lora):
    def made(name):
        batch = {"layout": "packed", "strategy": "none", "micro_size": 3 if has_lora else 1}
        return ours(files, kind, tmp_path / name, lora() if has_lora else None, **batch)

    whole = history(made("whole"))
    assert_same_log(whole, expected(files, kind, has_lora))
    assert all(math.isfinite(value) for entry in whole for value in entry.values())
    assert_same_log(history(made("resumed"), tmp_path / "whole/checkpoint-2"), whole)


@pytest.mark.parametrize(
    ("kind", "loss"), [("sft", {"loss_type": "dft"}), ("dpo", {"loss_type": ["ipo", "hinge"], "ld_alpha": 0.5})]
)
def test_rows_of_several_examples_give_trls_other_losses(files, tmp_path, kind, loss):
    packed = {"layout": "packed", "seq_len": 128, "global_size": 12, "micro_size": 2}
    assert max(batch.num_examples for batch in run(source(files, kind, **packed))) > 2
    reference = theirs(files, kind, tmp_path, per_device_train_batch_size=11, **loss)
    assert_same_log(history(ours(files, kind, tmp_path, settings=loss, **packed)), history(reference))


def test_sft_does_not_shift_labels_that_are_shifted_already(files, tmp_path):
    found = history(ours(files, "sft", tmp_path, labels="shifted"))
    assert_same_log(found, expected(files, "sft"), ["loss", "eval_loss", "mean_token_accuracy"])


def test_a_model_that_is_tuned_on_chats_stops_generating_at_the_end_of_its_turn(files, tmp_path):
    made = ours(files, "sft", tmp_path, settings={"assistant_only_loss": True, "packing": True})
    assert made.model.generation_config.eos_token_id == [259, 258]


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_sft_predicts_the_same_tokens_as_trls_own_data_path(files, tmp_path):
    reference = theirs(files, "sft", tmp_path)
    wanted = reference.predict(reference.eval_dataset)
    made = ours(files, "sft", tmp_path, layout="packed")
    found = made.predict(made.eval_pipeline)
    assert found.label_ids.tolist() == wanted.label_ids.tolist()
    is_target = found.label_ids != -100
    assert found.predictions[is_target] == pytest.approx(wanted.predictions[is_target], abs=1e-4)
    with pytest.raises(ConfigError, match="takes no data sets"):
        made.predict(reference.eval_dataset)


def test_a_model_without_files_is_saved_with_the_pipelines_tokenizer(files, tmp_path):
    args = tuning.arguments("sft", tmp_path, eval_strategy="no")
    PipelineSFTTrainer(tiny_llama(260), args, pipeline=source(files, "sft")).save_model()
    saved, original = (AutoTokenizer.from_pretrained(folder) for folder in (tmp_path, files / "model"))
    chat = [{"role": "user", "content": "Why?"}]
    assert saved.apply_chat_template(chat) == original.apply_chat_template(chat)


@pytest.mark.parametrize(
    ("kind", "settings", "batch", "message"),
    [
        ("sft", {"max_length": 32}, {}, "Remove max_length"),
        ("dpo", {"max_length": 32}, {}, "Remove max_length"),
        ("sft", {"eos_token": "<|end|>"}, {}, "set tokenizer.eos_token"),
        ("sft", {"completion_only_loss": False}, {}, "set `train_on: all`"),
        ("sft", {}, {"labels": "none"}, "Remove batch.labels"),
        ("dpo", {}, {"labels": "shifted"}, "Remove batch.labels"),
        ("dpo", {"precompute_ref_log_probs": True}, {}, "Remove precompute_ref_log_probs"),
    ],
)
def test_arguments_that_contradict_the_pipeline_are_refused(files, tmp_path, kind, settings, batch, message):
    with pytest.raises(ConfigError, match=message):
        ours(files, kind, tmp_path, settings=settings, **batch)


def test_data_of_the_wrong_kind_is_refused(files, tmp_path):
    model, records = str(files / "model"), Dataset.from_list([{"text": "A text."}])
    with pytest.raises(ConfigError, match="Use PipelineDPOTrainer"):
        PipelineSFTTrainer(model, tuning.arguments("sft", tmp_path), pipeline=source(files, "dpo"))
    with pytest.raises(ConfigError, match="DPO needs preference pairs"):
        PipelineDPOTrainer(model, args=tuning.arguments("dpo", tmp_path), pipeline=source(files, "sft"))
    args = tuning.arguments("sft", tmp_path, eval_strategy="no")
    for name, message in ("train_dataset", "place of train_dataset"), ("eval_dataset", "pass an eval_pipeline"):
        with pytest.raises(ConfigError, match=message):
            PipelineSFTTrainer(model, args, pipeline=source(files, "sft"), **{name: records})


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_manuals_example_trains(files, tmp_path, monkeypatch):
    docs.lay_out(tmp_path)
    monkeypatch.chdir(tmp_path)
    names = docs.run_examples(docs.examples("trainers", "TRL"), {"name": str(files / "model")})
    assert names["sft"].state.log_history[-1]["train_loss"] > 1
    assert names["dpo"].state.log_history[-1]["train_loss"] == pytest.approx(math.log(2))
    assert (tmp_path / "sft/checkpoint-1/adapter_config.json").exists()
