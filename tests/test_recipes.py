"""The manual's recipes for other loops. Each must train as the plain loop does."""

import numpy as np
import pytest
import torch

import raypipe
from tests import docs, writers
from tests.support import numbered, pipeline, run, torchrun

pytestmark = pytest.mark.model


def recipes(section):
    return docs.examples("recipes", section)


def train_plainly(source=None):
    """Gives the weights after one epoch in one process."""
    names = docs.given_names()
    for batch in run(source or raypipe.Pipeline.from_yaml("pipeline.yaml"), rank=0, world_size=1):
        batch.scale(names["model"](**batch).loss).backward()
        if batch.ends_step:
            names["optimizer"].step()
            names["optimizer"].zero_grad()
    return names["model"].state_dict()


def assert_accelerate_trains_as_a_plain_loop():
    names = docs.run_examples(recipes("accelerate"), docs.given_names())
    accelerator, loader = names["accelerator"], names["loader"]
    assert (accelerator.gradient_accumulation_steps, loader.world_size) == (3, 2)
    torch.testing.assert_close(names["model"].state_dict(), train_plainly())
    state = loader.state_dict()
    loader.seek(0)
    accelerator.wait_for_everyone()
    accelerator.load_state("checkpoint")
    assert loader.state_dict() == state
    return accelerator


def assert_parallel_recipes_train_as_a_plain_loop():
    expected, (tensor, stages) = train_plainly(), recipes("Tensor and pipeline parallelism")
    split = docs.run_examples([tensor], docs.given_names())["model"].state_dict()
    torch.testing.assert_close({name: its.full_tensor() for name, its in split.items()}, expected)
    names = docs.run_examples([stages], docs.given_names())
    half, expected = names["model"].state_dict(), train_plainly(names["pipeline"])
    assert len(half) == (10 if names["is_first"] else 11)
    for name, its in half.items():
        whole_name = name if names["is_first"] else name.replace("layers.0", "layers.1")
        torch.testing.assert_close(its.full_tensor(), expected[whole_name])


def on_ranks(ranks, check, folder):
    docs.lay_out(folder)
    script = f"from tests.test_recipes import {check.__name__} as check; check()"
    torchrun(writers.write(folder / "run.py", script), ranks=ranks, cwd=folder)


def test_accelerate_has_the_right_gradient_whatever_its_own_accumulation(tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    monkeypatch.setenv("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "3")
    on_ranks(2, assert_accelerate_trains_as_a_plain_loop, tmp_path)


def test_tensor_and_pipeline_parallelism_beside_data_parallelism(tmp_path):
    on_ranks(4, assert_parallel_recipes_train_as_a_plain_loop, tmp_path)


class Bigrams(torch.nn.Embedding):
    """It is called as nanoGPT's model is."""

    def forward(self, idx, targets=None):
        logits = super().forward(idx)
        if targets is None:
            return logits[:, [-1]], None
        return logits, torch.nn.functional.cross_entropy(logits.view(-1, 50), targets.view(-1), ignore_index=-1)


def test_nanogpts_loop_trains_on_each_next_token_through_several_epochs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tokens = torch.tensor(np.random.default_rng(0).integers(50, size=5 * 64 + 9))
    writers.raw(tmp_path / "train.bin", tokens.tolist())
    found, expected = (Bigrams.from_pretrained(torch.eye(50), freeze=False) for _ in range(2))
    docs.run_examples(recipes("nanoGPT's loop"), {"model": found, "optimizer": torch.optim.SGD(found.parameters(), 1)})
    optimizer = torch.optim.SGD(expected.parameters(), 1)
    for _ in range(10):  # The whole file is one step.
        expected(tokens[None, :-1], tokens[None, 1:])[1].backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(found.weight, expected.weight)


def test_the_tensors_for_megatron_agree_with_each_other(tmp_path):
    (batch,) = run(pipeline(writers.megatron(tmp_path / "a.bin", numbered([5, 2, 7])), labels="shifted"))
    keys = docs.run_examples(recipes("Megatron's keys"), {})["for_megatron"](batch)
    is_target = keys["loss_mask"] == 1
    assert (keys["labels"] - keys["tokens"])[is_target].tolist() == [1] * 11
    assert keys["cu_seqlens_q"].tolist() == [*(keys["position_ids"][0] == 0).nonzero().flatten().tolist(), 16]
