"""PipelineTrainer in one process."""

import json
import math
import shutil

import pytest
import torch
from transformers import TrainerCallback

import raypipe
from raypipe import ConfigError, StateError
from raypipe.integrations.transformers import PipelineTrainer
from tests import docs, writers
from tests.integrations import runs
from tests.integrations.old_recipe import OLD_RECIPE
from tests.integrations.runs import assert_same_training, by_hand, logged, trainer, uneven
from tests.support import pipeline, python, run, steps, tiny_llama

pytestmark = pytest.mark.model


@pytest.fixture
def data(tmp_path):
    return runs.corpus(tmp_path / "data/a.parquet")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def history(trainer, resume=None):
    trainer.train(resume_from_checkpoint=resume)
    return trainer.state.log_history


def saved_steps(folder):
    return sorted(int(checkpoint.name.removeprefix("checkpoint-")) for checkpoint in folder.glob("checkpoint-*"))


def told(caplog):
    return [record.getMessage() for record in caplog.records if record.name.startswith("raypipe.integrations")]


def kill():
    raise KeyboardInterrupt


def test_the_one_line_starts_afresh_and_trains_on_each_steps_true_mean(data, out, caplog):
    source, model = uneven(data), tiny_llama()
    made = trainer(source, out, num_train_epochs=2, eval_strategy="epoch", save_strategy="epoch")
    found = history(made, resume=True)
    assert told(caplog)[-1] == f"{out} holds no checkpoint yet, so training starts afresh."
    assert_same_training(found, by_hand(source, model, epochs=2))
    ends = [batch.step + 1 for batch in run(source, epochs=2) if batch.ends_epoch]
    evaluated = [(entry["step"], entry["epoch"]) for entry in found if "eval_loss" in entry]
    assert evaluated == [(ends[0], 1), (ends[1], 2)]
    assert saved_steps(out) == ends
    assert logged(found, "eval_loss")[-1] == pytest.approx(runs.held_out_loss(model, source.validation()), rel=1e-4)


@pytest.mark.parametrize(
    "settings",
    [{"layout": "padded", "pad_id": 0}, {"labels": "shifted"}, {"last": "drop"}, {"seq_len": {0: 16, 3: 24}}],
)
def test_max_steps_goes_through_epochs_in_any_layout(data, out, settings):
    source = uneven(data, **settings)
    assert_same_training(history(trainer(source, out, max_steps=7)), by_hand(source, epochs=12, max_steps=7))


def test_empty_epochs_do_not_end_the_run(tmp_path, out):
    data = writers.parquet(tmp_path / "a.parquet", input_ids=[[1, 2, 3], [4, 5], [], [], []])
    source = pipeline(data, sampler="sequential", splits=5)
    assert [batch.epoch for batch in run(source, epochs=10)] == [0, 1, 5, 6]
    assert_same_training(history(trainer(source, out, num_train_epochs=10)), by_hand(source, epochs=10))


def test_a_part_of_an_epoch(data, out):
    source = uneven(data, global_size=2)
    count = source.num_steps(0, exact=True) + math.ceil(source.num_steps(1, exact=True) / 2)
    assert_same_training(history(trainer(source, out, num_train_epochs=1.5)), by_hand(source, None, 2, count))


@pytest.mark.parametrize("smoothing", [0.0, 0.2])
def test_a_model_that_takes_its_own_mean_is_weighed_too(data, out, smoothing):
    source, model = uneven(data, global_size=7, micro_size=1), tiny_llama()
    assert any(batch.is_filler for batch in run(source))
    model.accepts_loss_kwargs = False
    found = history(trainer(source, out, model, num_train_epochs=1, label_smoothing_factor=smoothing))
    assert_same_training(found, by_hand(source, smoothing=smoothing))


@pytest.mark.parametrize("long_first", [True, False])
def test_streamed_epochs_run_to_their_true_end_whatever_the_estimate(tmp_path, out, long_first):
    # Short records take more bytes for each token, so the first windows are a poor guide to the rest.
    parts = [[[1] * 15] * 30, [[1, 2]] * 60][:: 1 if long_first else -1]
    data = writers.jsonl(tmp_path / "a.jsonl", [{"input_ids": ids} for ids in writers.flat(parts)])
    source = pipeline({"path": data, "stream": True}, sampler="sequential", window_bytes=200, seq_len=16)
    count = len(steps(source))
    assert source.num_steps() > count if long_first else source.num_steps() < count
    assert len(logged(history(trainer(source, out, num_train_epochs=1)))) == count
    assert saved_steps(out) == [count]


def test_a_mixture_has_epochs_of_its_own_length(data, tmp_path, out):
    other = runs.corpus(tmp_path / "b.parquet", 10)
    source = pipeline([{"path": data, "weight": 2}, {"path": other, "weight": 1}], epoch_steps=3, seq_len=16)
    assert_same_training(history(trainer(source, out, num_train_epochs=2)), by_hand(source, epochs=2))


@pytest.mark.parametrize("length", [{"max_steps": 100}, {"num_train_epochs": 50}])
def test_a_mixture_that_runs_out_ends_the_run_with_a_checkpoint(data, out, length):
    source = pipeline({"path": data, "weight": 1, "max_passes": 1}, epoch_steps=3, seq_len=16)
    count = len(steps(source, epochs=10))
    assert len(logged(history(trainer(source, out, **length)))) == count < 30
    assert saved_steps(out) == [count]


@pytest.mark.parametrize(("length", "killed_at"), [({"max_steps": 7}, 5), ({"num_train_epochs": 2}, 3)])
def test_a_resumed_run_is_the_unbroken_one_and_reads_nothing_twice(data, tmp_path, monkeypatch, length, killed_at):
    def made(folder, *callbacks):
        model = tiny_llama()
        model.model.layers[0].self_attn.attention_dropout = 0.5
        return trainer(source, tmp_path / folder, model, list(callbacks), save_steps=2, **length)

    source = uneven(data)
    assert source.num_steps(exact=True) == 4  # So one run resumes within an epoch, and one at its end.
    unbroken = history(made("unbroken"))
    with pytest.raises(KeyboardInterrupt):
        made("broken", runs.Interrupt(killed_at, kill)).train(resume_from_checkpoint=True)
    monkeypatch.setenv("RAYPIPE_CACHE_DIR", str(tmp_path / "empty cache"))
    found = history(resumed := made("broken"), resume=True)
    assert logged(found) == logged(unbroken)
    assert logged(found, "epoch") == logged(unbroken, "epoch")
    rest = [batch for batch in run(source, epochs=5) if killed_at - 1 <= batch.step < len(logged(unbroken))]
    assert resumed.loader.stats()["batches"] == len(rest)
    cached = set((tmp_path / "empty cache").iterdir())
    assert uneven(data).num_steps(exact=True) == 4
    assert set((tmp_path / "empty cache").iterdir()) > cached  # So the resume had not counted the steps again.

    finished = made("broken")
    assert finished.train(resume_from_checkpoint=True).global_step == len(logged(unbroken))
    assert torch.equal(finished.model.lm_head.weight, resumed.model.lm_head.weight)


def test_a_checkpoint_that_was_cut_short_is_passed_over(data, out):
    unbroken = history(trainer(uneven(data), out, max_steps=12, save_steps=1))
    (out / "checkpoint-12/trainer_state.json").unlink()
    (out / "checkpoint-11/trainer_state.json").write_text('{"epo')
    resumed = trainer(uneven(data), out, max_steps=12, save_steps=1)
    assert logged(history(resumed, resume=True)) == logged(unbroken)
    assert resumed.loader.stats()["batches"] == 6


def test_a_checkpoint_of_other_data_or_without_a_loaders_state_is_refused(data, out):
    trainer(uneven(data), out, max_steps=1).train()
    with pytest.raises(StateError, match="seed"):
        trainer(uneven(data, seed=5), out).train(resume_from_checkpoint=True)
    (out / "checkpoint-1/loader.json").unlink()
    with pytest.raises(StateError, match="checkpoint-1 has no readable loader.json"):
        trainer(uneven(data), out).train(resume_from_checkpoint=True)


def test_a_checkpoint_of_the_old_recipe_resumes(tmp_path, out, monkeypatch):
    docs.lay_out(tmp_path)
    monkeypatch.chdir(tmp_path)
    names = docs.run_examples([OLD_RECIPE.replace("report_to=[]", "report_to=[], use_cpu=True")], docs.given_names())
    shutil.rmtree(out / "checkpoint-4")
    resumed = PipelineTrainer(tiny_llama(259), names["arguments"], pipeline=names["pipeline"])
    resumed.train(resume_from_checkpoint=True)
    torch.testing.assert_close(resumed.model.state_dict(), names["model"].state_dict())
    assert resumed.loader.stats()["batches"] == 8


def test_lora_trains_evaluates_and_resumes(data, out):
    source, model = uneven(data), runs.lora()
    with pytest.raises(KeyboardInterrupt):
        trainer(source, out, runs.lora(), [runs.Interrupt(4, kill)], max_steps=6, save_steps=3).train()
    assert (out / "checkpoint-3/adapter_model.safetensors").exists()
    resumed = trainer(source, out, runs.lora(), max_steps=6, save_steps=3)
    assert_same_training(history(resumed, resume=True), by_hand(source, model, epochs=2, max_steps=6))
    assert resumed.evaluate()["eval_loss"] == pytest.approx(runs.held_out_loss(model, source.validation()), rel=1e-4)


def test_several_pipelines_are_evaluated_by_name_and_datasets_as_usual(data, out):
    held = {
        "held": uneven(data).validation(),
        "all": pipeline(data, layout="padded", pad_id=0, seq_len=16, micro_size=3),
    }
    made = PipelineTrainer(tiny_llama(), runs.arguments(out), pipeline=uneven(data), eval_pipeline=held)
    found = made.evaluate()
    for name, source in held.items():
        assert found[f"eval_{name}_loss"] == pytest.approx(runs.held_out_loss(tiny_llama(), source), rel=1e-5)
    dataset = [{"input_ids": [1, 2, 3], "labels": [-100, 2, 3]}]
    assert made.evaluate(dataset)["eval_loss"] == pytest.approx(runs.mean_loss(tiny_llama(), [[1, 2, 3]]).item())


def test_a_subclass_gets_the_real_batches_and_callbacks_see_each_step_once(data, out):
    seen, events = {True: [], False: []}, []

    class Subclass(PipelineTrainer):
        def compute_loss(self, model, inputs, **options):
            seen[model.training].append(inputs.segments())
            return super().compute_loss(model, inputs, **options)

    class Note(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            events.append(state.global_step)

    source = uneven(data)
    settings = {"num_train_epochs": 1, "eval_strategy": "epoch", "include_num_input_tokens_seen": "non_padding"}
    state = (made := trainer(source, out, None, [Note()], Subclass, **settings)).train()
    assert seen[True] == [batch.segments() for batch in run(source)]
    assert seen[False] == [batch.segments() for batch in run(source.validation())]
    assert events == list(range(state.global_step))
    assert made.state.num_input_tokens_seen == sum(batch.num_tokens for batch in run(source))
    assert json.loads((out / f"checkpoint-{state.global_step}/loader.json").read_text()) == made.loader.state_dict()


def test_batch_sizes_that_contradict_the_pipeline_are_overridden_in_one_line(data, out, caplog):
    source = pipeline(data, seq_len=16, global_size=6, micro_size=2)
    trainer(source, out, per_device_train_batch_size=2, gradient_accumulation_steps=3)
    assert told(caplog) == []
    wrong = {"per_device_train_batch_size": 32, "gradient_accumulation_steps": 7, "dataloader_drop_last": True}
    found = history(trainer(source, out, num_train_epochs=1, **wrong))
    (line,) = told(caplog)
    assert all(f"{name}={value}" in line for name, value in wrong.items())
    assert_same_training(found, by_hand(source))


@pytest.mark.parametrize(
    ("message", "options", "settings", "batch"),
    [
        ("train_dataset", {"train_dataset": [{}]}, {}, {}),
        ("data_collator", {"data_collator": raypipe.collate}, {}, {}),
        ("not both", {"eval_dataset": [{}]}, {}, {}),
        ("batch_eval_metrics", {"compute_metrics": lambda found, compute_result: {}}, {"batch_eval_metrics": True}, {}),
        ("include_for_metrics", {"compute_metrics": dict}, {"include_for_metrics": ["loss"]}, {}),
        ("not a str", {"pipeline": "pipeline.yaml"}, {}, {}),
        ("auto_find_batch_size", {}, {"auto_find_batch_size": True}, {}),
        ("num_steps", {}, {"accelerator_config": {"gradient_accumulation_kwargs": {"num_steps": 2}}}, {}),
        ("ignore_index", {}, {}, {"ignore_index": -1}),
        ("label_smoothing_factor", {}, {"label_smoothing_factor": 0.1}, {"labels": "shifted"}),
    ],
)
def test_what_cannot_be_overridden_is_refused(data, out, message, options, settings, batch):
    source = uneven(data, **batch)
    with pytest.raises(ConfigError, match=message):
        PipelineTrainer(
            tiny_llama(), runs.arguments(out, **settings), **{"pipeline": source, "eval_pipeline": source} | options
        )


def test_the_model_is_checked_against_every_pipeline_unless_that_is_turned_off(data, out):
    from tests.batch.test_check_model import tiny

    packed, padded = uneven(data), uneven(data, layout="padded", pad_id=0)
    for pipelines in {"pipeline": packed}, {"pipeline": padded, "eval_pipeline": {"held": packed}}:
        with pytest.raises(ConfigError, match="see each other"):
            PipelineTrainer(tiny("bloom"), runs.arguments(out), **pipelines)
    unchecked = PipelineTrainer(tiny("bloom"), runs.arguments(out, max_steps=1), pipeline=packed, check_model=False)
    assert unchecked.train().global_step == 1


def test_without_labels_the_loss_is_a_mean_over_examples(data, out):
    class Lengths(PipelineTrainer):
        def compute_loss(self, model, batch, **_):
            return batch.scale(batch.lengths.float().mean() + 0 * model(**batch).logits.sum())

    def mean_length(documents):
        return sum(map(len, documents)) / len(documents)

    source = uneven(data, labels="none")
    found = history(trainer(source, out, kind=Lengths, num_train_epochs=1, eval_strategy="epoch"))
    assert logged(found) == pytest.approx(list(map(mean_length, steps(source).values())))
    assert logged(found, "eval_loss") == pytest.approx([mean_length(writers.flat(steps(source.validation()).values()))])
    with pytest.raises(ConfigError, match="the model gives no loss"):
        trainer(source, out).evaluate()


def test_raypipe_does_not_import_transformers_and_names_what_is_missing():
    script = """
import sys, raypipe, raypipe.integrations
raypipe.Pipeline
print("transformers" in sys.modules)
sys.modules["accelerate"] = None
try:
    import raypipe.integrations.transformers
except ImportError as error:
    print(error)
"""
    assert python("-c", script) == "False\nPipelineTrainer needs accelerate. Install raypipe's `accelerate` extra.\n"
