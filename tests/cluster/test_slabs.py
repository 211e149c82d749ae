"""Slabs and relays on one real node, whose loaders are told that there are more."""

import itertools
import os
import signal
from collections import Counter

import numpy as np
import pytest
import ray
from ray._private.internal_api import memory_summary

from benchmarks.loaders.nodes import calls_taken
from raypipe import DataError
from raypipe.engine.ray_data import link, prefetcher, slabs
from raypipe.pack.slabs import SlabbedBlock, SlabLostError
from raypipe.util import order_constants
from tests import spy, writers
from tests.cluster.support import brokers, pretend_two_nodes, same_on_both_engines
from tests.loader.test_length_schedule import write
from tests.objectives import test_preference
from tests.stages import test_keeping
from tests.support import eventually, numbered, pipeline, plain, random_lengths, run, segments_of

WINDOWS = {"window_bytes": 1, "seq_len": 16, "global_size": 8}


@pytest.fixture(autouse=True)
def two_nodes(warm_hub, keep_warm, monkeypatch):
    pretend_two_nodes(monkeypatch)
    keep_warm("relay")


@pytest.fixture
def fetches(monkeypatch):
    """For each slab that a step needs, whether it had been asked for before."""
    found, take = [], SlabbedBlock.take

    def noting(block, rows):
        before = set(block.slabs._pulls)
        taken = take(block, rows)
        found.append(before == set(block.slabs._pulls))
        return taken

    monkeypatch.setattr(SlabbedBlock, "take", noting)
    return found


@pytest.fixture
def losses(monkeypatch):
    """Every slab is lost."""

    def lose(its, number):
        found.append(number)
        raise SlabLostError

    found = []
    monkeypatch.setattr(slabs.StoredSlabs, "get", lose)
    return found


@pytest.mark.parametrize(
    "settings",
    [
        {"splits": 2, "micro_size": 1},
        {"global_size": {0: 2, 3: 9}, "seq_len": {0: 16, 5: 32}, "labels": "shifted"},
        {"global_size": 1, "layout": "padded", "pad_id": 0},
        {"balance": True},
    ],
)
def test_windows_of_several_tasks_equal_the_local_engine(tmp_path, monkeypatch, fetches, settings):
    monkeypatch.setattr(order_constants, "TASK_BYTES", 1500)
    monkeypatch.setattr(prefetcher, "_LEAST_BALANCED_NODES", 2)
    sources = [
        writers.megatron(tmp_path / "b.bin", numbered(random_lengths(220, 16))),
        writers.llmq(tmp_path / "c.bin", range(500), [1, 0] * 250),
    ]
    source = pipeline(sources, **WINDOWS | {"window_bytes": 2000} | settings)
    same_on_both_engines(source, epochs=2, rank=1, world_size=2)
    assert fetches


def test_a_mixture_with_a_streamed_source_resumes_and_seeks(tmp_path, fetches):
    kinds = "documents", "chunks", "streamed"
    listed = [write(tmp_path / kind, kind) | {"name": kind, "weight": n} for n, kind in enumerate(kinds, 1)]
    source = pipeline(listed, global_size=12, window_bytes=999, epoch_steps=12)
    expected = run(source, rank=2, world_size=3)
    with source.loader(rank=2, world_size=3) as loader:
        assert list(map(plain, loader)) == list(map(plain, expected))
        loader.load_state_dict(loader.state_dict(after=expected[1]))
        loader.seek(7)
        assert list(map(plain, loader)) == list(map(plain, expected[7:]))
    assert fetches


def test_pairs_and_kept_columns(tmp_path, fetches):
    pairs = pipeline(writers.jsonl(tmp_path / "a.jsonl", test_preference.RECORDS), test_preference.BYTES, seq_len=32)
    same_on_both_engines(pairs, rank=1, world_size=2)
    kept = pipeline({"path": writers.jsonl(tmp_path / "b.jsonl", test_keeping.RECORDS)} | test_keeping.KEPT)
    for batch in (batches := run(kept, engine="ray", rank=1, world_size=2)):
        test_keeping.check_columns(batch)
    assert batches
    assert fetches


def test_slabs_are_asked_for_before_they_are_needed_and_only_the_ranks_own(tmp_path, fetches, monkeypatch):
    asked, request = set(), slabs.StoredSlabs.request
    monkeypatch.setattr(slabs.StoredSlabs, "request", lambda its, n: asked.add((its, n)) or request(its, n))
    source = pipeline(writers.llmq(tmp_path / "a.bin", range(10_000)), window_bytes=5000, global_size=56, splits=2)
    with source.loader(rank=0, world_size=2, read_ahead=9) as loader:
        seen = [next(batches := iter(loader))]
        eventually(lambda: loader.metrics()["windows_ready"] == 9)
        fetches.clear()
        seen += [*batches, *loader]
    assert list(map(plain, seen)) == list(map(plain, run(source, epochs=2, rank=0, world_size=2)))
    assert len(fetches) > 3
    assert all(fetches)
    assert max(len(its._pickled) for its, _ in asked) == 8
    assert max(Counter(its for its, _ in asked).values()) == 5


def test_slabs_last_as_long_as_a_rank_has_their_block_and_no_longer(tmp_path, monkeypatch):
    def count_stored():
        return sum(slab in memory_summary(ray.get_runtime_context().gcs_address) for slab in names)

    monkeypatch.setattr(SlabbedBlock, "request", lambda block, rows: None)
    source = pipeline(writers.llmq(tmp_path / "a.bin", range(10_000)), window_bytes=5000, global_size=8)
    with source.loader(rank=0, world_size=2, read_ahead=2) as loader:
        next(batches := iter(loader))
        eventually(lambda: loader.metrics()["windows_ready"] == 2)
        (first,), (second,) = (blocks for _, blocks in loader._iterator._read_ahead.prefetchers[0].peek(0))
    del batches
    names = [first.slabs.reference(number).hex() for number in range(first.num_slabs)]
    assert count_stored() == 8
    del first
    eventually(lambda: not count_stored())
    assert len(second.take(np.arange(len(second)))) == len(second)


def test_a_loop_that_is_often_left_goes_on_with_its_slabs(tmp_path):
    source = pipeline(spy.corpus(tmp_path), **WINDOWS)
    with source.loader(rank=0, world_size=2, read_ahead=0) as loader:
        seen = []
        while not loader.epoch:
            seen += itertools.islice(loader, 2)
    assert list(map(plain, seen)) == list(map(plain, run(source, rank=0, world_size=2)))


def test_slabs_that_go_with_their_worker_are_made_again(tmp_path, monkeypatch):
    monkeypatch.setattr(SlabbedBlock, "request", lambda block, rows: None)  # So that none is safe here already.
    source = pipeline(spy.corpus(tmp_path), **WINDOWS, micro_size=1)
    with source.loader(rank=0, world_size=2, read_ahead=2) as loader:
        seen = list(itertools.islice(batches := iter(loader), 3))
        eventually(lambda: loader.metrics()["windows_ready"] == 2)
        for pid in {note["pid"] for note in spy.reads(tmp_path)}:
            os.kill(pid, signal.SIGKILL)
        eventually(lambda: is_lost(loader._iterator._read_ahead.prefetchers[0]))
        seen += batches
    assert list(map(plain, seen)) == list(map(plain, run(source, rank=0, world_size=2)))
    assert max(Counter(note["file"] for note in spy.reads(tmp_path)).values()) > 1


def test_after_three_losses_blocks_come_whole(tmp_path, losses):
    same_on_both_engines(pipeline(spy.corpus(tmp_path, 8), **WINDOWS), rank=0, world_size=2)
    assert len(losses) == 3


def test_eight_losses_in_a_row_are_an_error(tmp_path, monkeypatch, losses):
    monkeypatch.setattr(link, "_LOSS_SECONDS", -1)
    with pytest.raises(DataError, match="rows of step 0 were lost 8 times in a row"):
        run(pipeline(spy.corpus(tmp_path, 8), **WINDOWS), engine="ray", rank=0, world_size=2)
    assert len(losses) == 8


def test_an_error_comes_at_its_step_and_a_second_try_is_fresh(tmp_path):
    source = pipeline(spy.corpus(tmp_path, 12), sampler="sequential", **WINDOWS | {"window_bytes": 1000})
    expected, seen = run(source, rank=0, world_size=2), []
    (tmp_path / "09.jsonl").rename(tmp_path / "_moved")
    with source.loader(rank=0, world_size=2, read_ahead=99) as loader:
        with pytest.raises(DataError, match="09.jsonl"):
            seen.extend(loader)
        assert 0 < len(seen) < len(expected)
        (tmp_path / "_moved").rename(tmp_path / "09.jsonl")
        seen += loader
    assert list(map(plain, seen)) == list(map(plain, expected))


@pytest.mark.parametrize("stream", [False, True])
def test_the_hub_takes_as_many_calls_for_eight_ranks_as_for_one(tmp_path, stream):
    def calls(ranks):
        url = spy.corpus(tmp_path / str(ranks), 96)
        source = pipeline({"path": url, "stream": stream}, **WINDOWS | {"window_bytes": 1000})
        source._plan()
        before = calls_taken(hub := ray.get_actor(**brokers()["hub"]))
        loaders = [source.loader(rank=rank, world_size=8, read_ahead=1) for rank in range(ranks)]
        assert len(list(zip(*loaders))) > 20
        taken = calls_taken(hub) - before
        for loader in loaders:
            loader.close()
        return taken

    one, eight = calls(1), calls(8)
    assert one >= 2 * 12  # At least a dozen windows are each asked for and delivered. Other calls vary.
    assert eight <= 1.2 * one


def test_by_default_one_request_covers_several_windows_also_for_ranks_that_are_not_in_step(tmp_path, monkeypatch):
    asked, await_answers = [], prefetcher.await_answers
    monkeypatch.setattr(prefetcher, "await_answers", lambda *call: asked.append(len(call[0])) or await_answers(*call))
    source = pipeline(spy.corpus(tmp_path, 40), sampler="sequential", **WINDOWS)
    expected = [run(source, rank=rank, world_size=2) for rank in (0, 1)]
    with (
        source.loader(rank=0, world_size=2, parallelism=6) as first,
        source.loader(rank=1, world_size=2) as second,
    ):
        seen = list(zip(*zip(first, second)))
    assert [list(map(plain, its)) for its in seen] == [list(map(plain, its)) for its in expected]
    assert asked[:2] == [1, 2]
    assert len(asked) < sum(asked) / 2
    assert sum(asked) > 2 * 35


def test_short_epochs_are_shared_with_a_rank_that_starts_among_them(tmp_path):
    source = pipeline(spy.corpus(tmp_path, 16), **WINDOWS)
    expected = [[b for b in run(source, epochs=8, rank=rank, world_size=2) if b.epoch > 4] for rank in (0, 1)]
    with source.loader(rank=0, world_size=2, read_ahead=0) as first:
        seen = [[batch for _ in range(6) for batch in first if batch.epoch > 4]]
        before = len(spy.reads(tmp_path))
        with source.loader(rank=1, world_size=2, read_ahead=0) as late:
            late.set_epoch(5)
            seen.append(list(late))
            assert len(spy.reads(tmp_path)) == before
            for its, loader in zip(seen, (first, late)):
                its += [*loader, *loader]
    assert [list(map(segments_of, its)) for its in seen] == [list(map(segments_of, its)) for its in expected]


def test_the_hub_lets_go_of_windows_that_lie_well_behind(tmp_path):
    def count_kept(hub):
        return len(hub._registry._offered)

    source = pipeline(spy.corpus(tmp_path, 24), sampler="sequential", **WINDOWS)
    with source.loader(rank=0, world_size=2, read_ahead=1) as loader:
        batches = iter(loader)
        while loader.progress < 0.9:
            next(batches)
        hub = ray.get_actor(**brokers()["hub"])
        eventually(lambda: 8 < ray.get(hub.__ray_call__.remote(count_kept)) <= 15)


def test_a_rank_that_lags_a_little_or_starts_later_shares_the_work(tmp_path):
    source = pipeline(spy.corpus(tmp_path, 96), **WINDOWS)
    state = source.loader(engine="local").state_dict(after=run(source)[20])
    (tmp_path / "_reads").unlink()
    with source.loader(rank=0, world_size=2, read_ahead=0) as fast:
        seen = list(itertools.islice(ahead := iter(fast), 35))
        with source.loader(rank=1, world_size=2, read_ahead=0) as late:
            late.load_state_dict(state)
            behind = iter(late)
            seen = [second for _, second in zip(ahead, behind)] + list(behind)
    assert set(Counter(note["file"] for note in spy.reads(tmp_path)).values()) == {1}
    assert list(map(plain, seen)) == list(map(plain, run(source, rank=1, world_size=2)[21:]))


def is_lost(windows):
    (block,) = next(windows.peek(0))[1]
    return block.slabs.reference(0).future().exception()
