import itertools
import json
import math

import pytest

from tests import writers
from tests.deal.test_mixture import sources
from tests.support import as_version_1, eventually, numbered, pipeline, random_lengths, run, segments_of


def make(folder, kind):
    if kind == "mixture":
        return pipeline(sources(folder, [3, 1]), epoch_steps=9, global_size=5, micro_size=1)
    if kind == "chunks":
        data = [writers.llmq(folder / f"{number}.bin", range(100 + number)) for number in range(3)]
    else:
        data = writers.megatron(folder / "a.bin", numbered(random_lengths(60, 9)))
    return pipeline(data, global_size=5, micro_size=1, window_bytes=300, last="drop")


@pytest.mark.parametrize("kind", ["documents", "chunks", "mixture"])
def test_tokens_seen_counts_all_ranks_and_survives_a_resume_and_a_seek(tmp_path, kind):
    source = make(tmp_path, kind)
    batches = run(source, epochs=2)
    before = [sum(batch.num_tokens for batch in batches if batch.step < step) for step in range(batches[-1].step + 2)]
    with source.loader(engine="local", rank=1, world_size=2) as loader, source.loader(engine="local") as other:
        for _ in itertools.chain(loader, loader):
            other.load_state_dict(json.loads(json.dumps(loader.state_dict())))
            assert loader.tokens_seen == other.tokens_seen == before[loader.step]
        for step in 3, 0, len(before) - 2:
            other.seek(step)
            assert other.tokens_seen == before[step]
        loader.set_epoch(5)
        assert loader.tokens_seen == before[-1]


@pytest.mark.parametrize(("kind", "is_held"), [("documents", False), ("mixture", True)])
def test_a_state_of_version_1_holds_it_only_in_a_mixture(tmp_path, kind, is_held):
    source = make(tmp_path, kind)
    with source.loader(engine="local") as loader:
        list(itertools.islice(loader, 10))
        tokens, state = loader.tokens_seen, as_version_1(loader.state_dict())
        loader.load_state_dict(state)
        assert loader.tokens_seen == (tokens if is_held else None)
        list(loader)
        loader.load_state_dict(loader.state_dict())
        assert (loader.tokens_seen is not None) == ("tokens_seen" in loader.metrics()) == is_held


def test_metrics_are_flat_numbers(tmp_path):
    listed = sources(tmp_path, [3, 1])
    source = pipeline(listed, strategy="none", shape="fixed", window_bytes=150, global_size=10, epoch_steps=7)
    with source.loader(engine="local", read_ahead=2) as loader:
        at_start = loader.metrics()
        batches = list(loader)
        eventually(lambda: loader.metrics()["windows_ready"] == 2)
        metrics, state = loader.metrics(), loader.state_dict()
        loader.load_state_dict(state)
        resumed = loader.metrics()
    assert list(at_start) == list(metrics)
    assert not any(at_start.values())
    assert all(type(value) in (int, float) and math.isfinite(value) for value in metrics.values())
    tokens = sum(batch.num_tokens for batch in batches)
    assert (metrics["step"], metrics["tokens_seen"], metrics["fill"]) == (7, tokens, tokens / (70 * 8))
    assert metrics["tokens_per_second"] / metrics["steps_per_second"] == pytest.approx(tokens / 7)
    assert all(metrics[name] > 0 for name in ("wait_fraction", "stage_seconds/read", "stage_seconds/pack"))
    assert metrics["left_out/bad_records"] == 0
    for number in range(2):
        own = [n for b in batches for n, owner in zip(b.lengths.tolist(), b.source_ids.tolist()) if owner == number]
        assert metrics[f"sources/s{number}/tokens"] == sum(own)
        assert metrics[f"sources/s{number}/passes"] == pytest.approx(len(own) / 40)
        assert len(own) / 40 - 0.5 < resumed[f"sources/s{number}/passes"] <= len(own) / 40


def test_one_source_counts_its_passes_through_splits(tmp_path):
    with pipeline(writers.llmq(tmp_path / "a.bin", range(8 * 40)), splits=2).loader(engine="local") as loader:
        list(itertools.islice(itertools.chain(loader, loader), 7))
        assert [loader.metrics()[f"sources/a/{name}"] for name in ("passes", "tokens")] == [0.7, 7 * 32]


@pytest.mark.parametrize(
    "settings",
    [{}, {"shape": "tight"}, {"layout": "padded", "pad_id": 0, "padding_side": "left"}, {"global_size": 1}],
    ids=str,
)
def test_segment_ids_and_source_ids(tmp_path, settings):
    listed = [one["path"] for one in sources(tmp_path, [1, 1, 1])]
    for batch in run(pipeline(listed, **settings), rank=1, world_size=2):
        ids, segments = batch.segment_ids, segments_of(batch)
        assert (ids >= 0).tolist() == batch.attention_mask.tolist()
        assert [batch["input_ids"][ids == place].tolist() for place in range(len(batch.lengths))] == segments
        assert batch.source_ids.tolist() == [segment[-1] // 10_000 for segment in segments]
        assert {str(ids.dtype), str(batch.source_ids.dtype)} == {"torch.int64"}
