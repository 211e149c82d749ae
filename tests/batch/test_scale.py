"""A mean over examples."""

import pytest
import torch

import raypipe
from tests import writers
from tests.support import numbered, pipeline, random_lengths, run, segments_of, steps


@pytest.mark.parametrize(("world_size", "micro_size"), [(1, None), (1, 1), (2, 2), (3, 1), (7, 1)])
@pytest.mark.parametrize(
    "settings", [{}, {"balance": True}, {"layout": "padded", "labels": "none"}, {"epoch_steps": 6}]
)
def test_a_mean_over_examples_is_the_same_however_a_step_is_cut(tmp_path, settings, world_size, micro_size):
    files = [writers.megatron(tmp_path / f"{n}.bin", numbered(random_lengths(21, 8, n), 1 + 500 * n)) for n in (0, 1)]
    sources = [{"path": file, "weight": 1 if "epoch_steps" in settings else None} for file in files]
    source = pipeline(sources, global_size=5, micro_size=micro_size, pad_id=0, **settings)

    def scaled(batch):
        losses = torch.tensor([float(ids[0]) for ids in segments_of(batch)])
        torch.testing.assert_close(
            batch.scale(losses.sum(), "sum", "example"), batch.scale(losses.mean(), per="example")
        )
        return [batch.scale(losses.mean(), per="example").item() / world_size]

    expected = [sum(ids[0] for ids in segments) / len(segments) for segments in steps(source).values()]
    assert [sum(parts) for parts in steps(source, world_size, scaled).values()] == pytest.approx(expected, rel=1e-5)


def test_a_rank_with_nothing_still_has_a_gradient(tmp_path):
    (batch,) = run(pipeline(writers.megatron(tmp_path / "a.bin", [[1, 2]])), rank=1, world_size=2)
    weight = torch.ones(1, requires_grad=True)
    batch.scale((weight * batch.lengths).mean(), per="example").backward()
    assert (batch.is_filler, batch.step_examples, weight.grad.item()) == (True, 1, 0)


def test_a_collated_batch_is_a_whole_step():
    batch = raypipe.collate([{"input_ids": [1]}, {"input_ids": [2, 3]}], layout="packed")
    assert batch.scale(torch.tensor(6.0), "sum", per="example") == 3
    with pytest.raises(raypipe.ConfigError, match="per"):
        batch.scale(torch.tensor(6.0), per="row")


def test_without_labels_the_default_is_a_mean_over_examples(tmp_path):
    data = writers.megatron(tmp_path / "a.bin", numbered([5, 1, 2]))
    batches = run(pipeline(data, strategy="none", micro_size=2, labels="none"))
    assert sum(batch.scale(batch.lengths.float().mean()) for batch in batches) == pytest.approx(8 / 3)
    with pytest.raises(raypipe.ConfigError, match="no targets"):
        batches[0].scale(torch.ones(()), per="token")


@pytest.mark.parametrize("world_size", [1, 2, 5])
def test_ranks_whose_gradients_are_summed_give_the_steps_mean(tmp_path, world_size):
    source = pipeline(writers.megatron(tmp_path / "a.bin", numbered(random_lengths(21, 8))), micro_size=1)

    def targets(batch):
        return batch["labels"][batch["labels"] != -100].double()

    found = steps(source, world_size, lambda batch: [batch.scale(targets(batch).mean(), gradients="sum").item()])
    expected = [float(sum(labels)) / len(labels) for labels in steps(source, view=targets).values()]
    assert list(map(sum, found.values())) == pytest.approx(expected)
    with pytest.raises(raypipe.ConfigError, match="gradients"):
        run(source)[0].scale(torch.ones(()), gradients="add")
