"""Each trainer resumes after its data has changed: by a push to the hub, or by a setting that the user allows."""

import json

import pytest

from raypipe import ConfigError, StateError
from raypipe.integrations.lightning import PipelineDataModule
from raypipe.integrations.transformers import PipelineTrainer
from tests import writers
from tests.integrations import modules, runs, tuning
from tests.loader.test_commits import REPO, break_card
from tests.support import pipeline, tiny_llama

pytestmark = pytest.mark.model


def push(hub, **files):
    hub.push(REPO, {f"{name}.jsonl": "".join(json.dumps(its) + "\n" for its in files[name]).encode() for name in files})


def records(count):
    return [{"input_ids": [n + 1, n % 7 + 1, n % 5 + 1, n % 3 + 1], "score": n % 2} for n in range(count)]


def test_a_push_that_cannot_be_read_stops_no_restart_of_a_trainer(hub, tmp_path):
    def made(folder):
        source, held = (pipeline({"path": REPO, "split": split}) for split in ("train", "test"))
        args = runs.arguments(tmp_path / folder, max_steps=4, save_steps=2, eval_strategy="steps", eval_steps=4)
        return PipelineTrainer(tiny_llama(), args, pipeline=source, eval_pipeline=held)

    push(hub, train=records(40), test=records(50)[40:])
    whole = tuning.history(made("whole"))
    break_card(hub)
    tuning.assert_same_log(tuning.history(made("resumed"), tmp_path / "whole/checkpoint-2"), whole)
    with pytest.raises(ConfigError, match="config"):
        made("new").train(resume_from_checkpoint=True)


@pytest.mark.parametrize("kind", ["sft", "dpo"])
def test_a_push_stops_no_restart_of_trl(hub, tmp_path, kind):
    def made(folder):
        source = pipeline(REPO, str(files / "model"), layout="padded", seq_len=64)
        args = tuning.arguments(kind, tmp_path / folder, eval_strategy="no", num_train_epochs=1)
        return tuning.KINDS[kind][2](str(files / "model"), args=args, pipeline=source)

    files = tuning.lay_out(tmp_path)
    hub.push(REPO, {"train.jsonl": (files / kind / "train.jsonl").read_bytes()})
    whole = tuning.history(first := made("whole"))
    if kind == "sft":
        break_card(hub)
    else:  # This commit can be read, but it has no pairs.
        hub.push(REPO, {"train.jsonl": (files / "sft/train.jsonl").read_bytes()})
    found = tuning.history(resumed := made("resumed"), tmp_path / "whole/checkpoint-2")
    tuning.assert_same_log(found, whole, ["loss", "grad_norm"])
    assert resumed.model.generation_config.eos_token_id == first.model.generation_config.eos_token_id
    with pytest.raises(ConfigError, match="config" if kind == "sft" else "DPO needs preference pairs"):
        made("new").train()


def test_a_push_that_cannot_be_read_stops_no_restart_of_lightning(hub, tmp_path):
    def fit(checkpoint=None, **settings):
        source, module = modules.accumulating(REPO, None), modules.Tuned()
        data = PipelineDataModule(source, source.validation())
        modules.trainer(max_epochs=1, num_sanity_val_steps=1, **settings).fit(module, data, ckpt_path=checkpoint)
        return module

    push(hub, train=records(57))
    whole = fit(callbacks=[saver := modules.SaveAlways(tmp_path)])
    break_card(hub)
    resumed = fit(next(path for path, done in saver.saved.items() if done == 2))
    modules.assert_same_steps(resumed.noted, [gradient for *_, gradient in whole.noted], 2)
    assert resumed.validated[-1] == pytest.approx(whole.validated[-1])
    with pytest.raises(ConfigError, match="config"):
        fit()


def noting(model, seen):
    """Notes the first id of each document that the model is trained on."""

    def note(module, args, batch):
        if module.training and batch["input_ids"].shape[1] == 8:  # The model check has other widths.
            seen.extend(batch["input_ids"][batch["position_ids"] == 0].tolist())

    model.register_forward_pre_hook(note, with_kwargs=True)
    return model


def with_trainer(source, folder, steps, seen, **options):
    args = runs.arguments(folder, max_steps=steps, save_steps=2)
    PipelineTrainer(noting(tiny_llama(), seen), args, pipeline=source, check_model=False, **options).train(True)


def with_trl(source, folder, steps, seen, **options):
    args = tuning.arguments("sft", folder, max_steps=steps, eval_strategy="no", loss_type="nll")
    tokenizer = tuning.AutoTokenizer.from_pretrained(tuning.lay_out(folder) / "model")
    options |= {"pipeline": source, "processing_class": tokenizer, "check_model": False}
    tuning.PipelineSFTTrainer(noting(tiny_llama(260), seen), args, **options).train(True)


def with_lightning(source, folder, steps, seen, **options):
    module, trainer, checkpoint = modules.Tuned(), modules.trainer(max_steps=steps), folder / "last.ckpt"
    noting(module.model, seen)
    data = PipelineDataModule(source, check_model=False, **options)
    trainer.fit(module, data, ckpt_path=checkpoint if checkpoint.exists() else None)
    trainer.save_checkpoint(checkpoint)


@pytest.mark.parametrize("train", [with_trainer, with_trl, with_lightning])
def test_a_tighter_filter_needs_allow_source_changes_and_then_holds(tmp_path, train):
    path, before, after = writers.jsonl(tmp_path / "a.jsonl", records(60)), [], []
    train(pipeline(path), tmp_path, 2, before)
    filtered = pipeline({"path": path, "where": "score = 1"})
    with pytest.raises(StateError, match="where of source 'a'.*allow_source_changes=True"):
        train(filtered, tmp_path, 4, after)
    train(filtered, tmp_path, 4, after, allow_source_changes=True)
    assert (len(before), {first % 2 for first in before}) == (16, {0, 1})
    assert (len(after), {first % 2 for first in after}) == (16, {0})
