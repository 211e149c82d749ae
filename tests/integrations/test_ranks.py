"""PipelineTrainer on two gloo ranks under torchrun."""

import json
import pickle

import numpy as np
import pytest

from tests import writers
from tests.integrations import runs
from tests.support import run, tiny_llama, torchrun

pytestmark = pytest.mark.model

SETTINGS = {"num_train_epochs": 2, "save_steps": 3, "eval_strategy": "epoch"}

SCRIPT = f"""
import json, os, pathlib, pickle, pytest, raypipe
from tests.integrations import runs

source = runs.uneven("a.parquet")
with pytest.raises(raypipe.ConfigError, match="set use_cpu=True"):
    runs.trainer(source, "alone", use_cpu=False)
for name, model in ("two", None), ("one then two", None), ("lora", runs.lora()):
    trainer = runs.trainer(source, name, model, **{SETTINGS})
    trainer.train(resume_from_checkpoint=True)
    pathlib.Path(name, "history " + os.environ["RANK"]).write_text(json.dumps(trainer.state.log_history))
trainer = runs.trainer(source, "predicting", include_for_metrics=["inputs"])
pathlib.Path("predicted " + os.environ["RANK"]).write_bytes(pickle.dumps(trainer.predict(source)))
with pytest.raises(raypipe.StateError, match="different steps"):
    runs.trainer(source, ["two", "unshared"][int(os.environ["RANK"])]).train(resume_from_checkpoint=True)
trainer.end()
"""


def test_two_ranks_train_as_one_does_and_each_resumes_the_other(tmp_path):
    source = runs.uneven(runs.corpus(tmp_path / "a.parquet"))
    assert any(batch.is_filler for batch in run(source, rank=1, world_size=2))
    for name, model in ("one then two", None), ("lora", runs.lora()):
        with pytest.raises(ZeroDivisionError):
            runs.trainer(source, tmp_path / name, model, [runs.Interrupt(4, lambda: 1 / 0)], **SETTINGS).train()
    torchrun(writers.write(tmp_path / "two.py", SCRIPT), cwd=tmp_path)

    for name, model in ("lora", runs.lora()), ("one then two", tiny_llama()), ("two", tiny_llama()):
        expected = runs.by_hand(source, model, epochs=2)
        for rank in 0, 1:
            found = json.loads((tmp_path / name / f"history {rank}").read_text())
            runs.assert_same_training(found, expected)
            held_out = runs.held_out_loss(model, source.validation())
            assert runs.logged(found, "eval_loss")[-1] == pytest.approx(held_out, rel=1e-4)
    alone = runs.trainer(source, tmp_path / "alone").predict(source)
    for rank in 0, 1:
        predicted = pickle.loads((tmp_path / f"predicted {rank}").read_bytes())
        assert np.array_equal(predicted.label_ids, alone.label_ids)
        assert np.allclose(predicted.predictions, alone.predictions, atol=1e-5)
    two_then_one = runs.trainer(source, tmp_path / "back", **SETTINGS)
    two_then_one.train(resume_from_checkpoint=str(tmp_path / "two/checkpoint-3"))
    runs.assert_same_training(two_then_one.state.log_history, expected)
