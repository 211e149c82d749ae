"""The trainers on the Ray engine: PipelineTrainer in two real Train workers, and the others in the driver."""

import json
import os
import tempfile

import pytest
import ray.train
from ray.train.torch import TorchTrainer

from tests.support import pipeline, tiny_llama

pytestmark = pytest.mark.model


def train_loop(job):
    from ray.train.huggingface.transformers import RayTrainReportCallback

    from tests.integrations import runs

    def die_once():
        ray.train.get_all_reported_checkpoints()  # Returns once the controller has them.
        if is_first_attempt and ray.train.get_context().get_world_rank() == 1:
            os._exit(1)

    is_first_attempt = ray.train.get_checkpoint() is None
    # A new folder for each rank and attempt, as on nodes that share no disk and may be lost.
    out = tempfile.mkdtemp(dir=job["folder"])
    callbacks = [RayTrainReportCallback(), runs.Interrupt(5, die_once)]
    trainer = runs.trainer(
        job["pipeline"], out, None, callbacks, num_train_epochs=2, save_steps=3, eval_strategy="epoch"
    )
    trainer.train(resume_from_checkpoint=True)
    if trainer.is_world_process_zero():
        (job["folder"] / "result").write_text(json.dumps([trainer.state.log_history, trainer.loader.stats()]))


def test_a_killed_worker_changes_no_loss(tmp_path):
    from tests.integrations import runs

    source, model = runs.uneven(runs.corpus(tmp_path / "a.parquet")), tiny_llama()
    TorchTrainer(
        train_loop,
        train_loop_config={"pipeline": source, "folder": tmp_path},
        scaling_config=ray.train.ScalingConfig(num_workers=2),
        run_config=ray.train.RunConfig(
            storage_path=str(tmp_path), failure_config=ray.train.FailureConfig(max_failures=1)
        ),
    ).fit()
    found, stats = json.loads((tmp_path / "result").read_text())
    runs.assert_same_training(found, expected := runs.by_hand(source, model, epochs=2))
    held_out = runs.held_out_loss(model, source.validation())
    assert runs.logged(found, "eval_loss")[-1] == pytest.approx(held_out, rel=1e-4)
    assert stats["batches"] == 2 * (len(expected) - 3)


def noting_tasks(folder):
    """Gives a transform that changes nothing, and leaves a file if it runs in a task of Ray's."""
    driver = os.getpid()

    def note(record, seed):
        if os.getpid() != driver:
            (folder / "in a task").touch()
        return record

    return note


def test_lightning_trains_and_resumes_on_ray(tmp_path):
    from tests.integrations import modules, runs

    settings = {"path": runs.corpus(tmp_path / "a.parquet", 32), "holdout": 9, "transform": noting_tasks(tmp_path)}
    source = pipeline(settings, seq_len=16, global_size=3, micro_size=2)
    (gradients, model), saver = modules.plain_loop(source, epochs=1), modules.SaveAlways(tmp_path)
    modules.assert_same_steps(modules.fit(source, max_steps=2, callbacks=[saver]).noted, gradients[:2])
    (tmp_path / "in a task").unlink()
    resumed = modules.fit(source, next(path for path, done in saver.saved.items() if done == 1), True, max_epochs=1)
    modules.assert_same_steps(resumed.noted, gradients, 1)
    assert resumed.validated == [pytest.approx(runs.held_out_loss(model, source.validation()), rel=1e-4)]
    assert (tmp_path / "in a task").exists()


@pytest.mark.parametrize("kind", ["sft", "dpo"])
def test_trl_trains_and_resumes_on_ray(tmp_path, kind):
    from tests.integrations import tuning

    def made():
        settings = {"path": files / kind / "train.jsonl", "transform": noting_tasks(tmp_path)}
        source = pipeline(settings, str(files / "model"), sampler="sequential", layout="padded", seq_len=64)
        args = tuning.arguments(kind, tmp_path / "out", **one_epoch)
        return tuning.KINDS[kind][2](str(files / "model"), args=args, pipeline=source)

    files, one_epoch = tuning.lay_out(tmp_path), {"num_train_epochs": 1, "eval_strategy": "no"}
    expected = tuning.history(tuning.theirs(files, kind, tmp_path / "theirs", **one_epoch))
    tuning.assert_same_log(tuning.history(made()), expected, ["loss", "grad_norm"])
    (tmp_path / "in a task").unlink()
    tuning.assert_same_log(tuning.history(made(), tmp_path / "out/checkpoint-2"), expected, ["loss", "grad_norm"])
    assert (tmp_path / "in a task").exists()
