"""Lightning and TRL on two gloo ranks under torchrun."""

import json

import pytest
import torch

from tests import writers
from tests.integrations import runs
from tests.integrations.modules import SaveAlways, accumulating, assert_same_steps, fit, plain_loop
from tests.integrations.tuning import assert_same_log, expected, history, lay_out, lora, ours, source
from tests.support import run, torchrun

LIGHTNING = """
import os, pathlib, torch
from tests.integrations.modules import SaveAlways, accumulating, fit

found, two = {}, {"devices": 2, "strategy": "ddp", "max_epochs": 2, "validates": True}
for micro_size in None, 1:
    source, saver = accumulating("a.parquet", micro_size), SaveAlways(pathlib.Path(f"two {micro_size}"))
    whole = fit(source, callbacks=[saver], **two)
    resumed = [fit(source, f"{ranks} {micro_size}/3.ckpt", **two).noted for ranks in ("one", "two")]
    found[micro_size] = whole.noted, whole.validated, resumed
torch.save(found, f"rank {os.environ['RANK']}.pt")
"""


def test_two_ranks_of_lightning_train_as_a_plain_loop_does_and_either_number_resumes_the_other(tmp_path):
    data = runs.corpus(tmp_path / "a.parquet", 32)
    gradients, model = plain_loop(accumulating(data), 2)
    assert any(batch.is_filler for batch in run(accumulating(data, 1), rank=1, world_size=2))
    for size in None, 1:
        fit(accumulating(data, size), max_epochs=1, validates=True, callbacks=[SaveAlways(tmp_path / f"one {size}")])
    torchrun(writers.write(tmp_path / "two.py", LIGHTNING), cwd=tmp_path)
    for size, firsts in (None, [3, 3]), (1, [1, 1]):
        for rank in 0, 1:
            whole, validated, resumed = torch.load(tmp_path / f"rank {rank}.pt")[size]
            assert_same_steps(whole, gradients)
            assert validated[-1] == pytest.approx(runs.held_out_loss(model, accumulating(data).validation()), rel=1e-4)
            for noted, first in zip(resumed, firsts):
                assert_same_steps(noted, gradients, first)
        back = fit(accumulating(data, size), tmp_path / f"two {size}/3.ckpt", max_epochs=2, validates=True)
        assert_same_steps(back.noted, gradients, firsts[1])


TRL = """
import json, os, pathlib, sys
from tests.integrations.tuning import history, lora, ours

files = pathlib.Path(sys.argv[1])
logs = {kind: history(ours(files, kind, kind, lora(), micro_size=1)) for kind in ("sft", "dpo")}
logs["whole"] = history(ours(files, "dpo", "whole", lora()))
pathlib.Path("rank " + os.environ["RANK"]).write_text(json.dumps(logs))
"""


def test_two_ranks_with_unequal_shares_give_trls_losses_and_one_resumes_them(tmp_path):
    files = lay_out(tmp_path)
    assert any(batch.is_filler for batch in run(source(files, "dpo", micro_size=1), rank=1, world_size=2))
    torchrun(writers.write(tmp_path / "two.py", TRL), files, cwd=tmp_path)
    for rank in 0, 1:
        logs = json.loads((tmp_path / f"rank {rank}").read_text())
        assert_same_log(logs["whole"], expected(files, "dpo", True), ["loss", "rewards/margins", "logps/chosen"])
        for kind in "sft", "dpo":
            assert_same_log(logs[kind], expected(files, kind, True))
    for kind in "sft", "dpo":
        resumed = history(ours(files, kind, tmp_path / "one", lora()), tmp_path / kind / "checkpoint-2")
        assert_same_log(resumed, expected(files, kind, True))
