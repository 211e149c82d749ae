"""PipelineTrainer in two real Train workers."""

import json
import os
import tempfile

import pytest
import ray.train
from ray.train.torch import TorchTrainer

from tests.support import tiny_llama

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
