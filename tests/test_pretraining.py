"""A pretraining run with a mixture and longer rows, whose last stage is the recipe for context parallelism."""

import pytest
import torch

import raypipe
from tests import command, docs, writers
from tests.support import gradients, torchrun

pytestmark = pytest.mark.model

(SPLIT,) = docs.examples("recipes", "Context parallelism")
CONFIG = """
sources:
- {name: web, path: shards/, stream: true, weight: {0: 0.8, 30: 0.5}}
- {name: books, path: data/, weight: {0: 0.2, 30: 0.5}, max_passes: 4}
tokenizer: {type: byte}
order: {epoch_steps: 20}
packing: {seq_len: 64}
batch: {global_size: {0: 4, 10: 8}, micro_size: 4}
"""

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


def train_and_lengthen_the_rows(model, optimizer):
    pipeline = raypipe.Pipeline.from_yaml("pretrain.yaml")
    with pipeline.loader() as loader:
        while loader.tokens_seen < 8_000 and loader.has_next():
            for batch in loader:
                batch.scale(model(**batch).loss).backward()
                if batch.ends_step:
                    optimizer.step()
                    optimizer.zero_grad()
            metrics, state = loader.metrics(), loader.state_dict()
    assert metrics["sources/web/tokens"] + metrics["sources/books/tokens"] == loader.tokens_seen

    stage = {"packing": {"seq_len": {0: 64, 45: 256}}, "batch": {"global_size": {0: 4, 10: 8, 45: 2}}}
    longer = raypipe.Pipeline(**dict(pipeline.config) | stage)
    with longer.loader() as loader:
        loader.load_state_dict(state)
        shapes = {batch.step: tuple(batch["input_ids"].shape) for batch in loader}
    assert (shapes[44], shapes[45]) == ((8, 64), (2, 256))
    return longer


def test_the_run_and_that_two_ranks_slices_give_the_whole_rows_gradient(tmp_path, monkeypatch):
    docs.lay_out(tmp_path)
    monkeypatch.chdir(tmp_path)
    writers.write(tmp_path / "pretrain.yaml", CONFIG)
    printed = command.text("plan", "pretrain.yaml", "--run-tokens", "2M")
    assert "Runs out in step" in printed
    assert "Warning: source 'web' is repeated" in printed

    config = train_and_lengthen_the_rows(**docs.given_names()).config
    cases = [(dict(config) | {"batch": config.batch.model_copy(update=shape)}, zigzag) for shape, zigzag in SHAPES]
    torch.save(cases, "cases.pt")
    torchrun(writers.write(tmp_path / "two.py", TWO_RANKS), cwd=tmp_path)
    for (settings, zigzag), (gradient, indices) in zip(cases, torch.load("found.pt"), strict=True):
        model = docs.given_names()["model"]
        with raypipe.Pipeline(**settings).loader() as loader:
            loader.seek(45)
            batch = next(iter(loader))
        assert batch.num_examples > 2
        assert bool((indices.diff() > 1).any()) == zigzag
        model(**batch).loss.backward()
        torch.testing.assert_close(gradient, gradients(model))
