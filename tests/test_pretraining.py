"""The manual's pretraining run, with real ranks for its last stage."""

import re

import pytest
import torch

from tests import command, docs, writers
from tests.support import ROOT, gradients, torchrun

pytestmark = pytest.mark.model

PAGE = (ROOT / "docs/pretraining.md").read_text()
*ALONE, SPLIT = docs.examples("docs/pretraining.md")

TWO_RANKS = """
import torch
import raypipe
from tests import docs
from tests.support import gradients
from tests.test_pretraining import SPLIT

torch.distributed.init_process_group("gloo")
found = []
for config, zigzag in torch.load("cases.pt", weights_only=False):
    names = docs.given_names() | {"longer": raypipe.Pipeline(**config)}
    docs.run_examples([SPLIT.replace("True)\\n    part.scale", f"{zigzag})\\n    part.scale")], names)
    found.append([gradients(names["model"]), names["part"].sequence_indices])
if torch.distributed.get_rank() == 0:
    torch.save(found, "found.pt")
"""
SHAPES = [({}, True), ({}, False), ({"shape": "tight", "labels": "shifted"}, True)]


def test_the_run_and_that_two_ranks_slices_give_the_whole_rows_gradient(tmp_path, monkeypatch):
    docs.lay_out(tmp_path)
    monkeypatch.chdir(tmp_path)
    writers.write(tmp_path / "pretrain.yaml", re.search(r"(?s)```yaml\n(.*?)```", PAGE)[1])
    printed = command.text(*re.search(r"(?m)^raypipe (.*)", PAGE)[1].split())
    assert "Runs out in step" in printed
    assert "Warning: source 'web' is repeated" in printed
    names = docs.run_examples(ALONE, docs.given_names())

    config = names["longer"].config
    cases = [(dict(config) | {"batch": config.batch.model_copy(update=shape)}, zigzag) for shape, zigzag in SHAPES]
    torch.save(cases, "cases.pt")
    torchrun(writers.write(tmp_path / "two.py", TWO_RANKS), cwd=tmp_path)
    for (settings, zigzag), (gradient, indices) in zip(cases, torch.load("found.pt"), strict=True):
        model = docs.given_names()["model"]
        with names["raypipe"].Pipeline(**settings).loader() as loader:
            loader.seek(45)
            batch = next(iter(loader))
        assert batch.num_examples > 2
        assert bool((indices.diff() > 1).any()) == zigzag
        model(**batch).loss.backward()
        torch.testing.assert_close(gradient, gradients(model))
