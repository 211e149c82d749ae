"""Whatever is done for many at once gives what doing it for each would."""

import itertools
import random
import threading
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from raypipe import DataError, arrays
from raypipe.deal import shares
from raypipe.engine import reading, stages
from raypipe.load import supply
from raypipe.pack.strategies import stable_order
from raypipe.place import drafting, sheet
from raypipe.plan.permutation import Permutation, slice_holding, slice_start
from raypipe.read import scatter
from raypipe.read.chunks import ChunkShard
from raypipe.segments import Segments
from tests import writers
from tests.support import eventually, numbered, pipeline, plain, random_lengths, run


@given(
    st.sampled_from(["u1", "u2", "i4", "i8"]),
    st.lists(st.tuples(st.integers(0, 100), st.integers(0, 100)).map(sorted), max_size=8),
    st.sampled_from([4, 30]),
)
def test_gather_is_slicing_also_across_buffers(dtype, runs, view_bits):
    values = np.arange(100, 200).astype(dtype)
    starts, stops = np.array(runs, np.int64).reshape(-1, 2).T
    with mock.patch.object(arrays, "_VIEW_BITS", view_bits):
        found = arrays.gather(values, starts, stops - starts)
        if later := writers.flat(values[start:stop] for start, stop in runs[2:]):
            assert arrays.Runs(values, starts, stops - starts).join(slice(2, None)).tolist() == later
    assert (found.dtype, found.tolist()) == (dtype, writers.flat(values[start:stop] for start, stop in runs))


@given(st.lists(st.integers(-2, 1)))
def test_edges_of_equal_are_those_of_groupby(numbers):
    lengths = [len(list(group)) for _, group in itertools.groupby(numbers)]
    assert arrays.edges_of_equal(np.array(numbers, np.int64)).tolist() == [0, *itertools.accumulate(lengths)]


@given(st.lists(st.integers(0, 5)), st.sampled_from([1, 2**16, 2**57, 2**60]))
def test_stable_order_keeps_ties_in_order_at_any_size_of_key(numbers, scale):
    found = stable_order(np.array(numbers, np.int64) * scale)
    assert found.tolist() == sorted(range(len(numbers)), key=numbers.__getitem__)


@pytest.mark.parametrize("size", [1025, 2048, 3000])
def test_a_permutation_looked_up_whole_is_the_one_looked_up_in_parts(size):
    shuffle, parts = Permutation(size, 7), np.array_split(np.arange(size), 5)
    for look_up in shuffle.items_at, shuffle.positions_of:
        assert look_up(np.arange(size)).tolist() == writers.flat(map(look_up, parts))


@given(st.integers(1, 200), st.integers(1, 200))
def test_slice_holding_undoes_slice_start(slices, spare):
    sizes = np.diff(slice_start(slices + spare, slices, np.arange(slices + 1)))
    assert (
        slice_holding(slices + spare, slices, np.arange(slices + spare)).tolist()
        == np.arange(slices).repeat(sizes).tolist()
    )


def write_tokens(form, path, documents):
    mask = [[token % 3 > 0 for token in document] for document in documents]
    tokens = writers.flat(documents)
    {
        "megatron": lambda: writers.megatron(path.with_suffix(".bin"), documents, sentence=4),
        "datatrove": lambda: writers.datatrove(path.with_suffix(".ds"), documents),
        "datatrove masked": lambda: writers.datatrove(path.with_suffix(".ds"), documents, mask=mask),
        "llmq": lambda: writers.llmq(path.with_suffix(".bin"), tokens),
        "llmq masked": lambda: writers.llmq(path.with_suffix(".bin"), tokens, writers.flat(mask)),
        "llmc": lambda: writers.llmc(path.with_suffix(".bin"), tokens),
        "matrix": lambda: np.save(path, np.resize(tokens, (len(documents), len(documents[0])))),
    }[form]()


@pytest.mark.parametrize("files", [1, 4])
@pytest.mark.parametrize("form", ["megatron", "datatrove", "datatrove masked", "llmq", "llmq masked", "matrix"])
def test_pieces_read_together_are_the_pieces_read_apart(tmp_path, form, files):
    for number in range(files):
        lengths = [*random_lengths(20 - number, 9, number), 0, 0, 3, 0, 0]
        write_tokens(form, tmp_path / str(number), numbered(lengths, first=500 * number))
    generator, shards = np.random.default_rng(0), pipeline(tmp_path, seq_len=5)._survey()[0].shards
    for _ in range(30):
        pieces = []
        for shard in shards:
            edges = np.unique([0, *generator.integers(0, shard.num_samples, 8), shard.num_samples])
            kept = np.unique(generator.integers(0, len(edges) - 1, 5))
            pieces += [(shard, edges[piece], edges[piece + 1]) for piece in kept]
        each, starts, stops = zip(*pieces)
        together = each[0].read_pieces(each, np.array(starts), np.array(stops))
        apart = Segments.join([shard.read(start, stop) for shard, start, stop in pieces])
        for part in "tokens", "lengths", "labels_or_tokens", "following":
            assert getattr(together, part).tolist() == getattr(apart, part).tolist()


@pytest.mark.parametrize(
    "forms", [["llmq", "llmq masked", "llmc", "llmq"], ["megatron", "datatrove", "datatrove masked", "matrix"]]
)
@pytest.mark.parametrize("splits", [1, 3])
def test_only_files_that_are_stored_alike_are_read_together(tmp_path, monkeypatch, forms, splits):
    for number, form in enumerate(2 * sorted(forms)):
        write_tokens(form, tmp_path / str(number), numbered(random_lengths(20, 9, number), first=500 * number))
    source = pipeline([tmp_path, tmp_path / "0.*[ns]"], labels="shifted", splits=splits)
    together = list(map(plain, run(source, splits)))
    monkeypatch.setattr(reading, "_group_reads", lambda _, __, needed: list(needed[:, None]))
    assert together == list(map(plain, run(source, splits)))


@pytest.mark.parametrize("form", ["megatron", "datatrove", "llmq", "llmq masked", "matrix"])
@pytest.mark.parametrize("change", [b"", bytes(9999), None], ids=["emptied", "grown", "removed"])
def test_among_files_read_together_the_one_that_changed_is_named(tmp_path, form, change):
    for number in range(3):
        write_tokens(form, tmp_path / str(number), numbered([5] * 9))
    with pipeline(tmp_path).loader(engine="local") as loader:
        changed = min(tmp_path.glob("1.*"))
        changed.unlink() if change is None else changed.write_bytes(change)
        with pytest.raises(DataError, match=f"{changed.name} (changed during|is gone)"):
            list(loader)


@pytest.mark.parametrize("seed", range(12))
def test_chunks_read_to_their_places_are_the_chunks_read_and_then_shuffled(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    dtype, seq_len = rng.choice(["u1", "<u2", ">u2", "<i4", "<u8"]), rng.choice([1, 3, 8])
    for number in range(rng.randint(1, 4)):
        size = rng.choice([seq_len, 40 * seq_len, rng.randint(20, 400), 1300])
        np.save(tmp_path / f"{number}.npy", np.array(rng.choices(range(200), k=size), dtype))
    files = {"path": tmp_path, "tail": rng.choice(["keep", "drop"]), "eos_id": rng.choice([None, 7])}
    order = {"window_bytes": rng.choice([200, 2**20]), "sampler": rng.choice(["shuffle", "shuffle", "sequential"])}
    source = pipeline(files, seq_len=seq_len, global_size=16, labels="shifted", **order)

    def observe():
        with source.loader(engine="local") as loader:
            return [(plain(batch), batch.segments()) for batch in loader]

    with mock.patch.object(ChunkShard, "read_in_order", wraps=ChunkShard.read_in_order) as spy:
        direct = observe()
    assert spy.called
    with mock.patch.object(scatter, "_preadv", return_value=-1):
        assert observe() == direct
    monkeypatch.setattr(reading, "_is_plain", lambda *_: False)
    assert observe() == direct


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("labels", ["next_token", "shifted", "same_position", "none"])
@pytest.mark.parametrize("settings", [{}, {"layout": "padded", "shape": "fixed", "pad_id": 0, "micro_size": 2}])
def test_stacked_batches_are_those_of_a_sheet(tmp_path, monkeypatch, masked, labels, settings):
    writers.llmq(tmp_path / "a.bin", range(3003), [token % 3 > 0 for token in range(3003)] if masked else None)
    source = pipeline(tmp_path, seq_len=5, global_size=8, labels=labels, window_bytes=1500, **settings)

    def observe():
        batches = [batch for world in (1, 2) for batch in source.loader(engine="local", rank=0, world_size=world)]
        return [(plain(batch), batch.segments(), batch.num_tokens, batch.attention_mask.tolist()) for batch in batches]

    with mock.patch.object(drafting, "stack", wraps=drafting.stack) as spy:
        stacked = observe()
    assert max(call.args[1] for call in spy.call_args_list) > 1
    monkeypatch.setattr(drafting, "can_stack", lambda *_: False)
    assert observe() == stacked


@pytest.mark.parametrize("seed", range(12))
def test_batches_around_tails_are_stacked_and_are_those_of_one_sheet(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    for number in range(3):
        writers.llmq(tmp_path / f"{number}.bin", range(5 * rng.randrange(20, 60) + rng.randrange(1, 5)), None)
    settings = {"global_size": rng.choice([1, 4, 7]), "micro_size": rng.choice([None, 1, 3])}
    source = pipeline(tmp_path, seq_len=5, labels=rng.choice(["next_token", "shifted"]), **settings)

    def observe(world):
        loaders = [source.loader(engine="local", rank=rank, world_size=world) for rank in range(world)]
        return [(plain(batch), batch.segments(), batch.num_tokens) for loader in loaders for batch in loader]

    worlds = range(1, min(settings["global_size"], 3) + 1)
    on_sheets = list(map(observe, worlds))
    monkeypatch.setattr(drafting, "_LEAST_BATCHES_A_TAIL", 1)
    with mock.patch.object(drafting, "Sheet", wraps=drafting.Sheet) as spy:
        assert observe(1) == on_sheets[0]
    if not settings["micro_size"]:
        assert {len(call.args[1]) - 1 for call in spy.call_args_list} == {1}
    assert list(map(observe, worlds)) == on_sheets


@pytest.mark.parametrize(("place", "size"), [(-1, 1), (8, 1), (0, 9), (4, -1)])
def test_a_scattered_read_never_writes_outside_its_array(place, size):
    with pytest.raises(ValueError, match="do not fit"):
        scatter.read_scattered([], np.zeros(4, np.uint16), *np.array([[0], [0], [place], [size]]))


@pytest.mark.parametrize("weights", [None, [{0: 1, 7: 0, 20: 3}, 2]])
@pytest.mark.parametrize(
    "settings",
    [
        {"global_size": {0: 2, 9: 5, 15: 1}, "last": "drop", "overlong": "truncate"},
        {"global_size": 5, "micro_size": 1, "labels": "shifted", "balance": True},
        {"shape": "tight", "micro_size": 1, "global_size": 3},
        {"layout": "padded", "pad_id": 0, "padding_side": "left", "overlong": "drop", "micro_size": 2},
    ],
)
def test_steps_dealt_together_are_the_steps_dealt_one_by_one(tmp_path, monkeypatch, weights, settings):
    files = [writers.megatron(tmp_path / f"{n}.bin", numbered(random_lengths(150, 10, n))) for n in range(2)]
    sources = [{"path": file, "weight": weight} for file, weight in zip(files, weights)] if weights else files
    source = pipeline(sources, window_bytes=700, epoch_steps=weights and 40, **settings)

    def observe():
        with source.loader(engine="local", rank=1, world_size=2) as loader:
            return [
                (plain(batch), batch.supervised_tokens, loader.state_dict(), loader.stats() | {"wait_seconds": 0})
                for _ in range(2)
                for batch in loader
            ]

    together = observe()
    monkeypatch.setattr(sheet, "_STRIP_TOKENS", 100)
    assert together == observe()
    monkeypatch.setattr(shares, "SHEET_BYTES", 3000)
    assert together == observe()
    monkeypatch.setattr(supply, "_MOST_ROWS", 1)
    assert together == observe()


def test_tasks_tokenize_in_their_order_even_if_a_later_one_has_read_first(tmp_path, monkeypatch):
    writers.parquet(tmp_path / "a.parquet", text=[f"Text {number:03}" for number in range(64)])
    read, tokenize, second_has_read, firsts = stages.read, stages.tokenize, threading.Event(), []

    def read_second_first(survey, task):
        records = read(survey, task)
        second_has_read.set() if task.pieces.starts[0] else second_has_read.wait(60)
        return records

    monkeypatch.setattr(stages, "read", read_second_first)
    monkeypatch.setattr(stages, "tokenize", lambda *given: firsts.append(given[1][0].origins[0, 1]) or tokenize(*given))
    run(pipeline(tmp_path, {"type": "byte"}, sampler="sequential", window_bytes=200), parallelism=2)
    assert firsts[0] == 0 < firsts[1] < firsts[2]


def test_closing_stops_the_windows_that_are_being_tokenized(tmp_path, monkeypatch):
    writers.parquet(tmp_path / "a.parquet", text=[f"Text {number:03}" for number in range(96)])
    loader = pipeline(tmp_path, {"type": "byte"}, sampler="sequential", window_bytes=400).loader(engine="local")
    encode, encoded, started = stages._encode, [], threading.Event()
    window = next(loader._setup.plans[0].windows(0))

    def stall_in_the_second_window(survey, batch):
        encoded.extend(batch["text"].to_pylist())
        if len(encoded) > window.num_samples:
            started.set()
            eventually(lambda: loader._supply is None)
        return encode(survey, batch)

    monkeypatch.setattr(stages, "_encode", stall_in_the_second_window)
    next(batches := iter(loader))
    assert started.wait(60)
    loader.close()
    assert len(encoded) == window.num_samples + 4 < 48
    batches.close()
