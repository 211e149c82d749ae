"""Streamed sources: what is read, when, and how often. `test_promises.py` checks the six promises on them."""

import base64
import gc
import gzip
import itertools
import json
import os
import pickle
import random
import threading
import weakref
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import feather

import raypipe
from raypipe import ConfigError, DataError, StateError
from raypipe.formats import slices
from raypipe.formats.json_records import JsonLines
from raypipe.plan.lanes import Bookmark
from raypipe.stages import tokenizing
from raypipe.stages.open_pieces import LocalReaders
from raypipe.util import order_constants
from tests import spy, writers
from tests.support import eventually, left_out, pipeline, plain, run, segments_of, steps, texts

BYTES = {"type": "byte", "add_eos": False}
FORMS = [f"{form}{codec}" for form in ("jsonl", "json", "csv") for codec in ("", ".gz", ".zst", ".xz", ".bz2")]
FORMS += ["parquet", "arrow", "feather"]


def streamed(path, open_files=4, **settings):
    settings = {"window_bytes": 1000, "seq_len": 64, "strategy": "none"} | settings
    return pipeline({"path": path, "stream": True, "open_files": open_files}, BYTES, **settings)


def corpus(folder, counts=(60,) * 8, form="jsonl.zst"):
    """Each text starts with its file and record, and ends in noise, so that files do not compress to nothing."""
    noise = random.Random(0)
    for file, count in enumerate(counts):
        records = [{"text": f"{file} {record} {noise.randbytes(10).hex()}"} for record in range(count)]
        writers.table(folder / f"{file:02}.{form}", records, group_rows=25)
    return folder


def wide_corpus(folder, counts, width, form="jsonl.zst"):
    """Gives a path under `spy://`. A column of noise that is not read makes each record about `width` bytes long."""
    noise = random.Random(0)
    for file, count in enumerate(counts):
        fills = (base64.b64encode(noise.randbytes(width * 3 // 4)).decode() for _ in range(count))
        records = [{"text": f"{file} {record}", "noise": fill} for record, fill in enumerate(fills)]
        writers.table(folder / f"{file:02}.{form}", records)
    return f"spy://{folder}"


def stored_bytes(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


def total(reads):
    return sum(read.size for read in reads)


def places(batches):
    return [tuple(map(int, bytes(ids).split()[:2])) for batch in batches for ids in segments_of(batch)]


def windows_of(source, epoch=0):
    metadata, (plan,) = source._plan()
    return plan.windows(epoch, readers=LocalReaders(metadata.shards))


def state_after(source, step):
    with source.loader(engine="local", read_ahead=0) as loader:
        list(itertools.islice(loader, step))
        return loader.state_dict()


@pytest.fixture
def reads(monkeypatch):
    """All reads under `spy://`. Nothing caches their bytes, so what is decoded twice is also read twice."""
    spy.watch(monkeypatch, (seen := []).append)
    return seen


@pytest.fixture
def small_blocks(monkeypatch):
    """Files of a few hundred kilobytes are then decoded in several blocks."""
    monkeypatch.setattr(order_constants, "DECODED_BLOCK_BYTES", 2**16)


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_every_format_gives_its_records_and_resumes_within_a_file(tmp_path, form):
    stored = [f'é "{number}",\n{"x" * (number % 7)}' for number in range(90)]
    for number, part in enumerate([stored[:70], [], stored[70:]]):
        writers.table(tmp_path / f"{number}.{form}", [{"id": "a", "text": text} for text in part])
    assert texts({"path": tmp_path, "stream": True}) == stored == list(streamed(tmp_path).texts())
    source = streamed(tmp_path, window_bytes=200)
    whole = run(source)
    assert sorted(bytes(ids).decode() for batch in whole for ids in segments_of(batch)) == sorted(stored)
    assert list(map(plain, run(source, state=state_after(source, 15)))) == list(map(plain, whole[15:]))


def test_text_files_are_one_document_each_and_many_fill_a_window(tmp_path):
    for number in range(40):
        writers.write(tmp_path / f"{number}.txt.gz", gzip.compress(f"{number} 0".encode()))
    writers.write(tmp_path / "empty.txt", "")
    source = streamed(tmp_path, window_bytes=60)
    assert sorted(places(run(source))) == [(number, 0) for number in range(40)]
    assert len(list(windows_of(source))) < 5
    assert left_out(source) == {"empty_records": 1}


@given(st.lists(st.sampled_from([0, 1, 2, 40, 150]), min_size=1, max_size=9).filter(any), st.integers(1, 12))
def test_files_of_any_sizes_give_each_record_once_in_windows_of_one_size(folder, counts, open_files):
    source = streamed(corpus(folder(), counts), open_files)
    assert sorted(places(run(source))) == [(file, n) for file, count in enumerate(counts) for n in range(count)]
    longest = len('{"text": "8 149 "}') + 20
    for window in windows_of(source):
        assert sum(task.pieces.sizes.sum() for task in window.tasks) <= 1000 + open_files * longest


def test_a_window_takes_the_next_slice_of_each_open_file_and_passes_differ(tmp_path):
    source = streamed(corpus(tmp_path))
    (first,), (second,) = (window.tasks for window in itertools.islice(windows_of(source), 2))
    assert len(first.pieces) == 4
    assert (second.pieces.shards == first.pieces.shards).all()
    assert (second.pieces.starts == first.pieces.counts).all()
    assert len({tuple(next(windows_of(source, epoch)).tasks[0].pieces.shards) for epoch in range(5)}) > 2


def test_the_order_does_not_depend_on_how_the_lines_were_saved(tmp_path):
    lines = [json.dumps({"text": f"0 {number}"}) for number in range(200)]
    writers.write(tmp_path / "clean/a.jsonl", "\n".join(lines))
    writers.write(tmp_path / "saved/a.jsonl.gz", gzip.compress(("\ufeff" + " \r\n\r\n".join(lines)).encode()))
    assert steps(streamed(tmp_path / "saved")) == steps(streamed(tmp_path / "clean"))


def test_a_start_opens_only_the_open_files_and_counts_nothing(tmp_path):
    source = streamed(f"spy://{corpus(tmp_path, [60] * 40)}")
    assert (source.num_samples, source.num_tokens, source.files[0].num_samples) == (None, None, None)
    (tmp_path / "_reads").unlink()
    with source.loader(engine="local", read_ahead=0) as loader:
        next(iter(loader))
    assert len({note["file"] for note in spy.reads(tmp_path, in_task=False)}) == 4


def test_a_pass_decodes_every_byte_once_also_if_the_loop_is_left_and_asks_for_more(tmp_path, reads):
    source = streamed(wide_corpus(tmp_path, [60] * 6, 40_000), splits=3, window_bytes=10**6)
    with source.loader(engine="local", read_ahead=0) as loader:
        assert loader.has_next()
        reads.clear()  # Opening the source and asking before any loop have looked at its first records.
        while loader.epoch < 3:
            assert loader.has_next()
            next(iter(loader))
    assert 1 <= total(reads) / stored_bytes(tmp_path) <= 1.1  # Each file's head is also read to tell its syntax.


def test_a_late_resume_decodes_the_open_files_and_parses_nothing_that_it_skips(tmp_path, reads, monkeypatch):
    source, first = streamed(wide_corpus(tmp_path, [100], 50_000), window_bytes=10**6), tmp_path / "00.jsonl.zst"
    for number in range(1, 12):
        os.link(first, tmp_path / f"{number:02}.jsonl.zst")
    state, parse, parsed, encoded = state_after(source, 283), JsonLines.parse_columns, [], []
    monkeypatch.setattr(JsonLines, "parse_columns", lambda *a: parsed.append(len(a[1])) or parse(*a))
    encode = tokenizing.encode_records
    monkeypatch.setattr(tokenizing, "encode_records", lambda *a: encoded.append(len(a[2])) or encode(*a))
    reads.clear()
    with source.loader(engine="local", read_ahead=0) as loader:
        loader.load_state_dict(state)
        next(iter(loader))
    assert len({read.file for read in reads}) == 4
    assert 2 < total(reads) / first.stat().st_size < 4 * 1.6  # The start of each is also read to find its columns.
    assert 0 < sum(encoded) <= 2 * 20
    assert sum(parsed) == sum(encoded)


@pytest.mark.parametrize("form", ["parquet", "feather"])
@pytest.mark.parametrize("datatype", [pa.string_view(), pa.dictionary(pa.int32(), pa.string())])
def test_a_task_carries_its_own_records_alone(tmp_path, form, datatype):
    stored = [f"0 {number} {'x' * 40}" for number in range(1000)]
    table = pa.table({"page": pa.StructArray.from_arrays([pa.array(stored, datatype)], ["text"])})
    (pq.write_table if form == "parquet" else feather.write_feather)(table, tmp_path / f"a.{form}")
    source = {"path": tmp_path, "stream": True, "text": "page.text"}
    assert len(pickle.dumps(next(windows_of(pipeline(source, BYTES, window_bytes=999))).tasks)) < 9999
    assert texts(source) == stored


def test_opening_parquet_files_keeps_none_of_their_records_alive(tmp_path):
    source = streamed(corpus(tmp_path, form="parquet"))
    slices = [weakref.ref(one) for window in windows_of(source) for one in window.tasks[0].slices]
    gc.collect()
    assert not any(one() for one in slices)


@pytest.mark.slow
@pytest.mark.parametrize("datatype", [pa.string(), pa.dictionary(pa.int32(), pa.string())])
def test_one_huge_row_group_is_read_in_bounded_memory(tmp_path, datatype):
    noise = random.Random(0)
    stored = [noise.randbytes(500).hex() for _ in range(80_000)]
    path = writers.parquet(tmp_path / "a.parquet", 10**6, text=pa.chunked_array([stored[:500], stored[500:]], datatype))
    before, most = pa.total_allocated_bytes(), 0
    for _ in windows_of(streamed(path, window_bytes=2**20)):
        most = max(most, pa.total_allocated_bytes() - before)
    assert 2**20 < most < path.stat().st_size / 3


@pytest.mark.slow
@pytest.mark.parametrize("form", ["jsonl", "jsonl.gz", "parquet", "arrow"])
def test_progress_steps_and_splits_go_by_stored_bytes(tmp_path, form):
    source = streamed(corpus(tmp_path, [600, 300, 300, 600], form), window_bytes=4000)
    with source.loader(engine="local") as loader:
        progress = [loader.progress for _ in loader][:-1]
    assert progress == sorted(progress)
    assert progress == pytest.approx([(step + 1) / 450 for step in range(449)], abs=0.05)
    assert source.num_steps() == pytest.approx(450, rel=0.1)
    assert source.num_steps(exact=True) == 450
    split = streamed(tmp_path, window_bytes=4000, splits=5)
    lengths = Counter(batch.epoch for batch in run(split, epochs=5))
    assert list(lengths.values()) == pytest.approx([90] * 5, rel=0.1)
    assert [split.num_steps(epoch, exact=True) for epoch in range(5)] == list(lengths.values())
    assert split.num_steps(3) == pytest.approx(90, rel=0.1)


@pytest.mark.slow
@pytest.mark.usefixtures("small_blocks")
def test_a_resumed_run_has_the_states_of_one_that_was_not(tmp_path):
    wide_corpus(tmp_path, [60] * 6, 3000, "csv.gz")
    source = streamed(tmp_path, splits=3, window_bytes=140_000)

    def states(start):
        with source.loader(engine="local") as loader:
            loader.load_state_dict(start or loader.state_dict())
            return [loader.state_dict() for _ in range(3 - loader.epoch) for _ in loader]

    whole = states(None)
    for step in range(0, len(whole), 13):
        assert states(whole[step]) == whole[step + 1 :]


@pytest.mark.usefixtures("small_blocks")
def test_seeking_and_setting_an_epoch_give_what_streaming_does(tmp_path, reads):
    source = streamed(wide_corpus(tmp_path, [60] * 8, 5000), splits=3, window_bytes=140_000)
    whole = run(source, epochs=5)
    with source.loader(engine="local", read_ahead=0) as loader:
        for step in 150, 7, 60:
            loader.seek(step)
            assert plain(next(iter(loader))) == plain(whole[step])
        reads.clear()
        loader.seek(140)
        assert not reads  # The windows on the way were counted before.
        loader.set_epoch(2)
        assert places(loader) == places(batch for batch in whole if batch.epoch == 2)


@pytest.mark.parametrize("read_ahead", [None, 1, 40])
@pytest.mark.usefixtures("small_blocks")
def test_reading_ahead_beyond_an_epochs_end_changes_no_batch_and_decodes_nothing_twice(tmp_path, reads, read_ahead):
    source = streamed(wide_corpus(tmp_path, [100] * 2, 25_000), splits=4, window_bytes=500_000)
    expected = list(map(plain, run(source, epochs=5, read_ahead=0)))
    with source.loader(engine="local", read_ahead=read_ahead, parallelism=3) as loader:
        reads.clear()
        assert [plain(batch) for _ in range(5) for batch in loader] == expected
    windows_a_pass = 10
    assert 1 < total(reads) / stored_bytes(tmp_path) < 2 + (read_ahead or 3) / windows_a_pass


def test_a_mixture_resumes_exactly_through_its_sources_passes(tmp_path):
    sources = [
        {"path": corpus(tmp_path / "web"), "stream": True, "open_files": 3, "weight": 3},
        {"path": corpus(tmp_path / "books", [9], "parquet"), "stream": True, "weight": {0: 1, 20: 0}},
        {"path": corpus(tmp_path / "code", [30, 30]), "weight": 1},
    ]
    source = pipeline(sources, BYTES, window_bytes=500, seq_len=64, epoch_steps=40)
    whole = steps(source)
    for step in 3, 19, 30:
        assert steps(source, 3, state=state_after(source, step)) == {n: whole[n] for n in range(step, 40)}


def test_a_state_deep_in_ten_terabytes_is_under_a_kilobyte(tmp_path):
    source = streamed(corpus(tmp_path, [3] * 16), open_files=16, window_bytes=2**25)
    deep = Bookmark(300_000, 10**13, [(2000, slices.Place(2_000_000, 8 * 10**9, 2_000_001))] * 16)
    position = {"step": 10**7, "progress": 1 / 3, "streams": [[0, 300_000, 4000, 0, 0.0, str(deep)]]}
    state = state_after(source, 0)
    assert len(json.dumps(state | {"position": state["position"] | position})) < 1000
    assert Bookmark.parse(str(deep)) == deep


def test_a_state_after_a_change_of_step_size_has_one_bookmark_and_resumes(tmp_path):
    changed = streamed(corpus(tmp_path), global_size=6)
    with changed.loader(engine="local") as loader:
        loader.load_state_dict(state_after(streamed(tmp_path), 20))
        list(itertools.islice(loader, 9))
        state, rest = loader.state_dict(), list(map(plain, loader))
    assert [len(state[name]["streams"][0]) for name in ("position", "origin")] == [6, 5]
    with changed.loader(engine="local") as loader:
        loader.load_state_dict(state)
        assert loader.state_dict() == state
        loader.seek(40)
        loader.seek(29)
        assert list(map(plain, loader)) == rest


@pytest.mark.parametrize("bookmark", ["", "nonsense", "\xe9", str(Bookmark(1, 9, []))])
def test_a_damaged_bookmark_is_refused(tmp_path, bookmark):
    state = state_after(source := streamed(corpus(tmp_path)), 20)
    state["position"]["streams"][0][5] = bookmark
    with pytest.raises(StateError, match="The state is damaged"):
        run(source, state=state)


def test_a_state_refuses_another_way_of_reading_by_name(tmp_path):
    state = state_after(streamed(corpus(tmp_path)), 20)
    with pytest.raises(StateError, match="open_files of source .* was 4 .* is 5 now"):
        run(streamed(tmp_path, 5), state=state)
    with pytest.raises(StateError, match="stream of source .* was True .* is False now"):
        run(pipeline(tmp_path, BYTES, window_bytes=1000, seq_len=64, strategy="none"), state=state)
    corpus(tmp_path, [60] * 9)
    with pytest.raises(StateError, match="data of source .* is not what the state was saved with: '.*' "):
        run(streamed(tmp_path), state=state)


@pytest.mark.parametrize(
    ("sources", "settings", "message"),
    [
        ([{"path": "a", "stream": True}, "b"], {}, "all of them set sources.stream or none"),
        ({"path": "a", "stream": True}, {"sampler": raypipe.RandomSampler(3, 0)}, "Remove sources.stream"),
        ({"path": "a", "open_files": 4}, {}, "open_files applies to a streamed source"),
        ({"path": "a", "stream": True, "format": "megatron"}, {}, "Token files need no counting"),
    ],
)
def test_what_cannot_be_streamed_is_refused_at_once(sources, settings, message):
    with pytest.raises(ConfigError, match=message):
        pipeline(sources, **settings)


def test_token_files_and_empty_sources_are_refused_before_the_first_step(tmp_path):
    with pytest.raises(ConfigError, match="a.bin is a token file"):
        streamed(writers.llmq(tmp_path / "a.bin", range(9))).loader()
    with pytest.raises(DataError, match="holds no samples"):
        streamed(corpus(tmp_path / "empty", [0, 0])).loader()


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("9.jsonl", b'{"text": "a"}\n\n{"text": 5}', r"9.jsonl, record 1 \(line 3\), has 5 under 'text'"),
        ("9.jsonl", b'{"text": "a"}\n{oops', "9.jsonl, line 2, is not valid JSON"),
        ("9.jsonl", b"oops", "9.jsonl, line 1, is not valid JSON"),
        ("9.jsonl", b'{"body": "a"}', "9.jsonl has no column .* Its columns are"),
        ("9.jsonl", b'{"input_ids": [1]}', "9.jsonl holds documents of token ids, but '00.jsonl.zst' holds text"),
        (
            "9.jsonl.gz",
            gzip.compress(b'{"text": "a"}\n' * 9, mtime=0)[:-9],
            "9.jsonl.gz cannot be read: its gzip data is trunc",
        ),
        ("9.parquet", b"PAR1" * 9, "9.parquet is truncated or damaged"),
    ],
)
def test_a_fault_in_a_later_file_is_named_when_it_is_reached(tmp_path, name, data, message):
    writers.write(corpus(tmp_path, [60]) / name, data)
    with streamed(tmp_path, sampler="sequential").loader(engine="local") as loader:
        with pytest.raises(DataError, match=message):
            list(loader)
        assert loader.step > 10


def test_an_arrow_stream_that_is_cut_between_batches_is_refused(tmp_path):
    path = writers.table(tmp_path / "a.arrow", [{"text": "a"}] * 9)
    writers.write(path, path.read_bytes()[:-8])
    with pytest.raises(DataError, match="no end marker"):
        run(streamed(path))


def test_a_file_that_changes_while_it_is_open_is_named(tmp_path):
    with streamed(corpus(tmp_path, [300])).loader(engine="local", read_ahead=0) as loader:
        next(batches := iter(loader))
        corpus(tmp_path, [301])
        with pytest.raises(DataError, match="00.jsonl.zst changed during the run"):
            list(batches)


def test_closing_the_loader_closes_the_files_and_ends_a_long_resume(tmp_path, monkeypatch):
    import psutil

    def open_files():
        return [file for file in psutil.Process().open_files() if file.path.startswith(str(tmp_path))]

    remote = wide_corpus(tmp_path, [100] * 2, 100_000)
    source = streamed(tmp_path, window_bytes=10**6)
    state = state_after(source, 46)
    assert not open_files()
    with source.loader(engine="local", read_ahead=0) as loader:
        next(iter(loader))
        assert len(open_files()) == 2
    assert not open_files()

    reads, is_skipping, prefetcher = [], threading.Event(), None

    def hold_the_skipping(read):
        """Only the way to the state's place leads beyond a file's first two megabytes."""
        if prefetcher and read.offset >= 2 * 2**20:
            reads.append(read)
            is_skipping.set()
            eventually(prefetcher._closed.is_set)

    spy.watch(monkeypatch, hold_the_skipping)
    with streamed(remote, window_bytes=10**6).loader(engine="local") as loader:
        loader.load_state_dict(state)
        context = loader._context
        prefetcher = context.engine.prefetch(context.metadata, context.plans[0].onwards(loader._position.cursors[0]))
        prefetcher.prepare(1)
        assert is_skipping.wait(60)
        prefetcher.close()
    assert max(read.offset for read in reads) < 4 * 2**20  # The state's place is after more than six megabytes.
