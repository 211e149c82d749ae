"""`on_error: skip`: what it passes, what it never does, and what it says."""

import errno
import gzip
import json
import random

import pyarrow.parquet as pq
import pytest

import raypipe
from raypipe import DataError
from raypipe.util import order_constants
from tests import spy, writers
from tests.stages.test_selecting import delivered, make, numbers
from tests.support import SMOL, documents, left_out, pipeline, plain, run, steps, texts

pytestmark = pytest.mark.slow

SKIP = {"on_error": "skip"}
ADVICE = "To leave it out and go on, set `on_error: skip` on the source.$"
BAD = {3: b'{"text', 40: b'{"text": 7}', 41: b"[]", 1500: b'{"text": "\xff"}', 1600: b'{"text": "%s"}' % (b"x" * 99)}


def lines(count, bad=()):
    return b"".join((BAD[n] if n in bad else b'{"text": "%d"}' % n) + b"\n" for n in range(count))


def fails(source, message):
    with source.loader(engine="local") as loader:
        with pytest.raises(DataError, match=message):
            list(loader)
        return loader.state_dict()


@pytest.mark.parametrize("stream", [False, True])
def test_bad_records_are_left_out_counted_and_logged_once(tmp_path, caplog, stream):
    path = writers.write(tmp_path / "a.jsonl", lines(2000, BAD))
    source = make(path, SKIP | {"stream": stream, "overlong": "error"}, window_bytes=9000)
    assert numbers(source, epochs=2) == sorted(2 * [n for n in range(2000) if n not in BAD])
    assert len(caplog.messages) == 5
    assert f"Left out: {path}, record 40 (line 41), has 7 under 'text', but `text` needs strings." in caplog.messages
    assert left_out(source) == {"bad_records": 5}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("number", BAD)
def test_each_error_names_the_setting_and_a_run_goes_on_with_it(tmp_path, stream, number):
    path = writers.write(tmp_path / "a.jsonl", lines(2000, [number]))
    settings = {"stream": stream, "overlong": "error"}
    strict, lenient = (make(path, settings | its, window_bytes=9000) for its in ({}, SKIP))
    if not stream and number in (3, 41):  # Counting parses a file's first records.
        with pytest.raises(DataError, match=ADVICE):
            strict.loader()
    else:
        state = fails(strict, ADVICE)
        assert (
            list(map(plain, run(lenient, state=state))) == list(map(plain, run(lenient)))[state["position"]["step"] :]
        )


def test_token_files_and_chunks(tmp_path):
    indexed = writers.megatron(tmp_path / "a.bin", [[1], [999], [2], [3, 999], [4]])
    assert documents({"path": indexed} | SKIP, {"type": "byte"}) == [[1], [2], [4]]
    table = writers.parquet(tmp_path / "a.parquet", input_ids=[[1], [999], [2], [-3], [4]])
    assert documents({"path": table} | SKIP, {"type": "byte"}) == [[1], [2], [4]]
    flat = writers.llmq(tmp_path / "b.bin", [1] * 11 + [-1] + [1] * 28, vocab_size=259)
    source = pipeline({"path": flat} | SKIP, global_size=1)
    assert (left_out(source), source.num_steps()) == ({"bad_records": 1}, 4)


@pytest.mark.model
def test_chats_that_cannot_be_encoded(tmp_path):
    good = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    path = writers.parquet(tmp_path / "a.parquet", 9, messages=[json.dumps(good), "oops", json.dumps(good)] * 3)
    fails(pipeline(path, SMOL, seq_len=64), ADVICE)
    (batch,) = run(pipeline({"path": path} | SKIP, SMOL, seq_len=640))
    assert sorted(segment.record for segment in batch.segments()) == [0, 2, 3, 5, 6, 8]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("form", ["jsonl.gz", "json.zst", "csv.xz", "csv.gz"])
def test_a_file_that_is_cut_short_gives_its_whole_records(tmp_path, monkeypatch, stream, form):
    monkeypatch.setattr(order_constants, "DECODED_BLOCK_BYTES", 2**16)
    noise = random.Random(0)
    stored = [f"{number} {noise.randbytes(200).hex()}" for number in range(900)]
    path = writers.table(tmp_path / f"a.{form}", [{"text": text} for text in stored])
    writers.write(path, path.read_bytes()[: path.stat().st_size * 4 // 5])
    with pytest.raises(DataError, match=f"a.{form} cannot be read: .* truncated or damaged.*{ADVICE}"):
        texts({"path": path, "stream": stream, "fraction": 0.01})
    found = texts({"path": path, "stream": stream} | SKIP)
    assert 500 < len(found) < 750
    assert found == stored[: len(found)]
    source = make(path, SKIP | {"stream": stream}, seq_len=512, window_bytes=30_000, splits=2)
    assert left_out(source, 2) == {"bad_records": 1}
    whole = steps(source, epochs=2)
    with source.loader(engine="local") as loader:
        loader.seek(step := len(whole) - 20)
        state = loader.state_dict()
    assert steps(source, epochs=2, state=state) == {n: rows for n, rows in whole.items() if n >= step}


def test_a_streamed_file_that_cannot_be_opened_is_no_dead_end(tmp_path, caplog):
    for name in "0", "2", "5":
        writers.write(tmp_path / f"{name}.jsonl.gz", gzip.compress(lines(99)))
    writers.write(tmp_path / "1.parquet", "PAR1 and no more")
    writers.jsonl(tmp_path / "3.jsonl", [{"body": "a"}])
    writers.jsonl(tmp_path / "6.jsonl", [{"input_ids": [1]}])
    state = fails(make(tmp_path, {"stream": True}, sampler="sequential"), f"1.parquet is truncated.*{ADVICE}")
    lenient = make(tmp_path, SKIP | {"stream": True}, sampler="sequential")
    assert numbers(lenient) == sorted(3 * list(range(99)))
    assert delivered(lenient)[-200:] == delivered(lenient, state=state)[-200:]
    assert left_out(lenient) == {"bad_records": 3}
    assert "3.jsonl has no column" in caplog.text


def test_a_damaged_row_group_loses_its_own_records(tmp_path):
    path = writers.parquet(tmp_path / "a.parquet", 10, text=list(map(str, range(50))))
    data, start = bytearray(path.read_bytes()), pq.read_metadata(path).row_group(2).column(0).dictionary_page_offset
    data[start : start + 20] = b"\xff" * 20
    writers.write(path, bytes(data))
    fails(make(path), f"a.parquet cannot be read.*{ADVICE}")
    assert numbers(make(path, SKIP)) == [*range(20), *range(30, 50)]
    assert left_out(make(path, SKIP)) == {"bad_records": 10}
    assert numbers(make(path, SKIP | {"stream": True})) == list(range(20))


def test_more_than_half_of_a_window_still_raises(tmp_path):
    path = writers.jsonl(tmp_path / "a.jsonl", [{"text": "a"}] * 4 + [{"text": 1}] * 4)
    assert len(delivered(make(path, SKIP))) == 4
    writers.jsonl(path, [{"text": "a"}] * 4 + [{"text": 1}] * 5)
    fails(make(path, SKIP), r"5 of a window's 9 records are bad.* more than half.* The first: .*record 4 \(line 5\)")


def test_so_do_streamed_files_that_are_mostly_lost(tmp_path):
    for number in range(9):
        writers.jsonl(tmp_path / f"{number}.jsonl", [{"body" if number else "text": "a"}] * 50)
    fails(make(tmp_path, SKIP | {"stream": True}, window_bytes=2**20), "8 of a window's 9 files are bad")


def test_so_does_more_than_half_of_what_a_selection_keeps(tmp_path):
    path = writers.jsonl(tmp_path / "a.jsonl", [{"text": "a" if n < 9 else n, "n": n} for n in range(300)])
    for selection in {"fraction": 0.3}, {"where": "n % 3 = 0"}:
        fails(make(path, SKIP | selection), "more than half")


def test_an_error_of_the_system_in_a_transform_is_not_skipped(tmp_path):
    def fetch(record, seed):
        raise OSError(errno.EIO, "the disk failed")

    with pytest.raises(DataError, match="raised OSError: .* the disk failed"):
        run(make(writers.write(tmp_path / "a.txt", "a"), SKIP | {"transform": fetch}))


def test_the_log_is_bounded(tmp_path, caplog):
    path = writers.jsonl(tmp_path / "a.jsonl", [{"text": "a"}, {"text": "b"}, {"text": 1}] * 300)
    assert left_out(make(path, SKIP | {"stream": True})) == {"bad_records": 300}
    assert len(caplog.messages) == 21
    assert "only counted" in caplog.messages[-1]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("form", ["jsonl.bz2", "parquet", "arrow"])
@pytest.mark.parametrize("cache_bytes", [0, 10**6])
def test_a_failure_of_storage_is_never_skipped(tmp_path, monkeypatch, stream, form, cache_bytes):
    for number in range(4):
        writers.table(tmp_path / f"data/{number}.{form}", [{"text": "a"}] * 9)
    config = make(f"spy://{tmp_path}/data", SKIP | {"stream": stream}).config
    source = raypipe.Pipeline(**dict(config) | {"storage": {"cache_bytes": cache_bytes}})
    assert source.files
    monkeypatch.setenv("RAYPIPE_CACHE_DIR", str(tmp_path / "cache"))
    open_file = spy.SpyFileSystem._open

    def fail(*arguments):
        raise OSError("the network is down")

    def open_failing(filesystem, path, *arguments, **options):
        file = open_file(filesystem, path, *arguments, **options)
        if path.endswith(f"2.{form}"):
            file.read = fail
        return file

    monkeypatch.setattr(spy.SpyFileSystem, "_open", open_failing)
    fails(source, f"2.{form} cannot be read: .*the network is down$")
    monkeypatch.setattr(spy.SpyFileSystem, "_open", open_file)
    (tmp_path / f"data/2.{form}").unlink()
    fails(source, "is gone.*at this path. To go on without it, put it on the source's `blocklist`.$")
