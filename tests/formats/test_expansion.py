"""Small Parquet and Arrow files that expand to many gigabytes are refused before they do."""

import json
import random
import struct
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from raypipe import DataError
from raypipe.formats.parquet.footer import read_footer
from raypipe.formats.parquet.sizes import PageMeter
from raypipe.formats.tables import expansion, thrift
from raypipe.formats.tables.thrift import I64
from tests import writers
from tests.formats.test_parquet_pages import open_shard
from tests.support import python, texts

MEGABYTE = "x" * 2**20


def repeated(rows, text=MEGABYTE):
    return pa.DictionaryArray.from_arrays(np.zeros(rows, np.int32), [text])


def views(rows):
    _, view, data = pa.array([MEGABYTE], pa.string_view()).buffers()
    return pa.Array.from_buffers(pa.string_view(), rows, [None, pa.py_buffer(view.to_pybytes()[:16] * rows), data])


def one_list(values):
    return pa.LargeListArray.from_arrays([0, len(values)], values)


def chat(turns):
    return one_list(pa.StructArray.from_arrays([repeated(turns, "user"), repeated(turns)], ["role", "content"]))


def ipc(path, batches=1, compression=None, **columns):
    batch, new = pa.record_batch(columns), pa.ipc.new_file if path.suffix == ".feather" else pa.ipc.new_stream
    with new(path, batch.schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as writer:
        for _ in range(batches):
            writer.write_batch(batch)


def parquet(path, group_rows=None, hidden=0, **columns):
    """The footer does not tell of strings of so many megabytes, as in files from before 2024."""
    options = {"store_schema": False, "write_statistics": False, "dictionary_pagesize_limit": 2**30}
    pq.write_table(pa.table(columns), path, group_rows, compression="zstd", **options)
    if hidden:
        data, told = path.read_bytes(), b"\x16" + thrift.encode(hidden * 2**20)
        assert told in data
        path.write_bytes(data.replace(told, b"\x16\x82" + b"\x80" * (len(told) - 3) + b"\0"))


def page(count, data, encoding=0, size=None, kind=0):
    details = {5: {1: count, 2: encoding, 3: 3, 4: 3}} if kind == 0 else {7: {1: count, 2: 0}}
    stored = pa.compress(data, "zstd", asbytes=True)
    return thrift.encode({1: kind, 2: size or len(data), 3: len(stored)} | details) + stored


def by_hand(path, name, pages, rows, values, size=999):
    """One column of strings, or of lists of ids, whose footer says what it is told to."""
    is_text, data = name == "text", b"".join(pages)
    schema = [{1: 6, 3: 0, 4: b"text", 6: 0}]
    if not is_text:
        schema = [{3: 0, 4: name.encode(), 5: 1, 6: 3}, {3: 2, 4: b"list", 5: 1}, {1: 2, 3: 1, 4: b"element"}]
    names, sizes = [each[4] for each in schema], {5: I64(values), 6: I64(size), 7: I64(len(data)), 9: I64(4)}
    chunk = {1: schema[-1][1], 2: [0], 3: names, 4: 6} | sizes
    group = {1: [{2: I64(0), 3: chunk}], 2: I64(size), 3: I64(rows)}
    footer = thrift.encode({1: 1, 2: [{4: b"root", 5: 1}, *schema], 3: I64(rows), 4: [group]})
    writers.write(path, b"PAR1" + data + footer + struct.pack("<i", len(footer)) + b"PAR1")


def run_of(count, value):
    return thrift.varint(2 * count) + bytes([value])


def long_row(path, count, told, level=2, rows=1, padding=0):
    levels = [run_of(1, 0) + run_of(count - 1, 1), run_of(count, level)]
    data = b"".join(struct.pack("<i", len(each)) + each for each in levels) + b"\1" + run_of(count, 0)
    by_hand(path, "input_ids", [page(1, bytes(8), kind=2), page(count, data, 8), bytes(padding)], rows, told)


def long_row_in_a_large_file(path):
    long_row(path, 7 * 10**8, 7 * 10**8, rows=100, padding=10**7)


def shared_prefixes(path):
    def deltas(first, step):
        """128 lengths, of which all but the first are `first + step`."""
        steps = struct.pack("<32i", step - min(step, 0), *[-min(step, 0)] * 31) + struct.pack("<i", -min(step, 0)) * 96
        least = thrift.varint(max(-2 * step - 1, 0))
        return b"\x80\1\4\x80\1" + thrift.encode(first) + least + b"\x20" * 4 + steps

    size = 2**25
    by_hand(path, "text", [page(128, deltas(0, size) + deltas(size, -size) + b"x" * size, 7)], 128, 128)


def lying_buffer(path):
    ipc(path, compression="zstd", text=pa.array([MEGABYTE]))
    path.write_bytes(path.read_bytes().replace(struct.pack("<q", 2**20) + b"\x28", struct.pack("<q", 2**35) + b"\x28"))


def zeros(count):
    return pa.array(np.zeros(count, np.int64))


BOMBS = {
    "dictionary.parquet": lambda path: parquet(path, text=repeated(8000)),
    "hidden dictionary.parquet": lambda path: parquet(path, hidden=8000, text=repeated(8000)),
    "many groups.parquet": lambda path: parquet(path, 200, 200, text=repeated(8000)),
    "turns.parquet": lambda path: parquet(path, hidden=8000, text=["a"], turns=chat(8000)),
    "prefixes.parquet": shared_prefixes,
    "ids.parquet": lambda path: long_row(path, 2 * 10**9, 2 * 10**9),
    "hidden ids.parquet": lambda path: long_row(path, 2 * 10**9, 5),
    "hidden nulls.parquet": lambda path: long_row(path, 2 * 10**9, 5, level=1),
    "one of many rows.parquet": long_row_in_a_large_file,
    "rows.parquet": lambda path: by_hand(path, "text", [page(1, bytes(4))], 2 * 10**9, 2 * 10**9),
    "page size.parquet": lambda path: by_hand(path, "text", [page(1, bytes(4), size=2**31 - 1)], 1, 1),
    "entries.parquet": lambda path: by_hand(path, "text", [page(2**31 - 1, bytes(4), kind=2)], 1, 1),
    "footer size.parquet": lambda path: by_hand(path, "text", [page(1, bytes(4))], 2**20, 1, size=2**47),
    "dictionary.arrow": lambda path: ipc(path, text=repeated(8000)),
    "many batches.feather": lambda path: ipc(path, 40, text=repeated(200)),
    "turns.feather": lambda path: ipc(path, text=["a"], turns=chat(8000)),
    "views.arrow": lambda path: ipc(path, text=views(100_000)),
    "list views.feather": lambda path: ipc(
        path, input_ids=pa.ListViewArray.from_arrays([0] * 9000, [2**17] * 9000, zeros(2**17))
    ),
    "turns in runs.arrow": lambda path: ipc(
        path, text=["a"], turns=one_list(pa.RunEndEncodedArray.from_arrays([8000], pa.array([MEGABYTE])))
    ),
    "nulls.arrow": lambda path: ipc(path, input_ids=one_list(pa.Array.from_buffers(pa.null(), 2 * 10**9, [None]))),
    "rows.feather": lambda path: ipc(path, text=pa.Array.from_buffers(pa.null(), 2 * 10**9, [None])),
    "buffer size.feather": lying_buffer,
    "compressed batches.arrow": lambda path: ipc(path, 40, "zstd", input_ids=one_list(zeros(2**23))),
}
READ_EACH = """
import json, resource, sys, time
from pathlib import Path
import raypipe, torch
resource.setrlimit(resource.RLIMIT_DATA, (4 * 2**30,) * 2)
for path in sorted(Path(sys.argv[1]).iterdir()):
    for stream in False, True:
        since, outcome = time.monotonic(), "read"
        try:
            source = {"path": path, "stream": stream, "where": "len(turns) > 0" if "turns" in path.name else None}
            pipeline = raypipe.Pipeline(source, {"type": "byte"}, packing={"seq_len": 8}, batch={"global_size": 1})
            with pipeline.loader(engine="local") as loader:
                next(iter(loader))
        except raypipe.RaypipeError as error:
            outcome = str(error)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
        print(json.dumps([path.name, stream, round(time.monotonic() - since, 2), peak, outcome]), flush=True)
"""


@pytest.mark.slow
def test_no_way_of_expanding_gets_past_the_limit(tmp_path):
    for name, write in BOMBS.items():
        write(tmp_path / name)
    outcomes = list(map(json.loads, python("-c", READ_EACH, tmp_path).splitlines()))
    assert len(outcomes) == 2 * len(BOMBS)
    assert [each for each in outcomes if "expands beyond its limit" not in each[-1]] == []


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("name", ["a.parquet", "a.arrow"])
def test_one_part_may_take_more_than_its_share_as_long_as_the_file_is_within_its_limit(
    tmp_path, monkeypatch, name, stream
):
    stored = ["x" * 4000] * 1000 + [letter * 8 for letter in "abc" for _ in range(1000)]
    parts = [pa.table({"text": pa.array(stored[at : at + 1000]).dictionary_encode()}) for at in range(0, 4000, 1000)]
    parquet_writer = partial(pq.ParquetWriter, compression="zstd", write_statistics=False)
    new = parquet_writer if name == "a.parquet" else pa.ipc.new_stream
    with new(path := tmp_path / name, parts[0].schema) as writer:
        for part in parts:
            writer.write_table(part)
    # The file expands by more than any ratio allows, so its limit is the size that every file may have.
    monkeypatch.setattr(expansion, "FREE_BYTES", 4_500_000)
    source = {"path": path, "stream": stream}
    assert texts(source, seq_len=4000) == stored
    monkeypatch.setattr(expansion, "FREE_BYTES", 4_030_000)
    with pytest.raises(DataError, match="expands beyond its limit of 4,030,000"):
        texts(source, seq_len=4000)


@pytest.mark.parametrize("version", ["1.0", "2.0"])
@pytest.mark.parametrize("compression", ["none", "snappy", "gzip", "brotli", "lz4", "zstd"])
@pytest.mark.parametrize("encoding", [{}, {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}])
def test_the_pages_tell_the_size_of_repeated_strings(tmp_path, version, compression, encoding):
    rng = random.Random(0)
    choices = [None, *("x" * size for size in range(5000, 5020))]
    rows = [[rng.choice(choices)] * rng.choice([0, 1, 1, 30]) for _ in range(300)]
    options = {"data_page_version": version, "compression": compression, "data_page_size": 100, "write_batch_size": 900}
    pq.write_table(pa.table({"messages": rows}), tmp_path / "a.parquet", **options | encoding)
    file = open_shard(tmp_path / "a.parquet").file
    with file.open() as opened:
        measured = PageMeter(opened, read_footer(file)[0], [0]).measure(0, 2**30)
    assert 1 <= measured / sum(len(text or "") for text in writers.flat(rows)) < 1.05


def test_an_array_counts_as_if_nothing_in_it_were_shared():
    words = pa.array(["x" * 1000, None, "y" * 3000])
    for array, size in [
        (words, 4000),
        (words.cast(pa.string_view()), 4000),
        (pa.DictionaryArray.from_arrays([2, 2, None, 0], words), 7000),
        (pa.RunEndEncodedArray.from_arrays([2, 3, 5], words), 8000),
        (pa.ListViewArray.from_arrays([0, 0, 2], [3, 1, 1], words), 8000),
        (pa.FixedSizeListArray.from_arrays(words, 3), 4000),
        (pa.MapArray.from_arrays([0, 3], ["a", "b", "c"], words), 4000),
        (pa.StructArray.from_arrays([words, words.cast(pa.json_())], ["a", "b"]), 8000),
        (pa.UnionArray.from_dense(pa.array([0, 0], pa.int8()), pa.array([2, 2], pa.int32()), [words]), 6000),
        (one_list(pa.nulls(1000)), 8000),
    ]:
        measured = expansion.expanded_size(pa.record_batch({"a": array})) - expansion.ROW_BYTES * len(array)
        assert size <= measured < size + 50, array.type
