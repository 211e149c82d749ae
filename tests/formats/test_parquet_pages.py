"""The quick way of reading Parquet lists gives what Arrow's reader gives, for sound files and for damaged ones."""

import random
import re
import struct
from importlib import import_module

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from raypipe.config import SourceConfig
from raypipe.errors import DataError
from raypipe.formats.parquet import lists as parquet_pages
from raypipe.formats.parquet import pages as page_reader
from raypipe.formats.parquet import reader as parquet
from raypipe.formats.parquet import values as value_decoder
from raypipe.formats.parquet.levels import find_rows
from raypipe.formats.parquet.pages import Page
from raypipe.formats.records import ReadSettings
from raypipe.formats.tables import thrift
from raypipe.sources.source import open_source

INTEGERS = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]


@pytest.fixture
def any_size(monkeypatch):
    """Small files take the quick way, in several batches."""
    monkeypatch.setattr(parquet_pages, "_LEAST_VALUES", 0)
    monkeypatch.setattr(parquet_pages, "_LEAST_ROW_VALUES", 0)
    monkeypatch.setattr(page_reader, "_LEAST_PAGE_VALUES", 1)
    monkeypatch.setattr(value_decoder, "_BATCH_VALUES", 300)


def open_shard(path, **columns):
    parquet.read_footer.cache_clear()
    return open_source(ReadSettings(SourceConfig(path=str(path), **columns), 16, -100)).shards[0]


def outcome(shard, start, stop):
    try:
        read = shard.read(start, stop)
    except DataError as error:
        return str(error)
    return read.tokens.tolist(), read.lengths.tolist(), read.token_column("labels").tolist()


def compare(shard, start=0, stop=None):
    """Read both ways. The result, and whether the quick way gave it."""
    stop, quick = stop or int(shard.groups[0, 0]), []

    def noted(*arguments):
        quick.append(parquet_pages.read_lists(*arguments))
        return quick[-1]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parquet, "read_lists", lambda *_: None)
        expected = outcome(shard, start, stop)
        patch.setattr(parquet, "read_lists", noted)
        assert outcome(shard, start, stop) == expected
    return expected, bool(quick) and all(lists is not None for lists in quick)


def lists_of(values, lengths):
    return pa.ListArray.from_arrays(pa.array(np.cumsum([0, *lengths]), pa.int32()), values)


def random_table(rng):
    """A table, and the columns to name in its source."""
    kind = rng.choice([pa.list_, pa.large_list, "fixed"])
    rows_nullable, items_nullable = rng.random() < 0.7, rng.random() < 0.7
    choices = [rng.randint(1, rng.choice([2, 20, 300])) for _ in range(1 if kind == "fixed" else 5)]
    if kind != "fixed" and rng.random() < 0.5:
        choices += [0, None] if rows_nullable else [0]
    lengths = [length for _ in range(rng.randint(1, 12)) for length in [rng.choice(choices)] * rng.choice([1, 1, 9])]

    def column(name, item, values):
        item = pa.field("item", item, items_nullable)
        field = pa.field(name, pa.list_(item, choices[0]) if kind == "fixed" else kind(item), rows_nullable)
        rows = [None if length is None else rng.choices(values, k=length) for length in lengths]
        if items_nullable and rows[-1] and rng.random() < 0.05:
            rows[-1][rng.choice([0, -1])] = None
        return field, pa.array(rows, field.type)

    item = rng.choice(INTEGERS)
    limits = np.iinfo(item)
    largest = min(limits.max, rng.choice([1, 2**16 - 1, 2**16, 2**31 - 1, 2**31, 2**64]))
    ids = [largest, *(rng.randint(0, min(largest, 60_000)) for _ in range(rng.choice([0, 3, 500])))]
    negative = [rng.choice([-1, limits.min])] if limits.min and rng.random() < 0.1 else []
    columns = [column("other", "int32", [7]), column("input_ids", item, ids + negative)]
    if (role := rng.choice([None, "labels", "mask"])) == "labels":
        columns.append(column(role, item, ids + negative + [-100] * bool(limits.min)))
    elif role == "mask":
        item = rng.choice(["bool", "int8", "int64"])
        columns.append(column(role, item, [False, True] if item == "bool" else [0, 1]))
    fields, arrays = zip(*columns)
    return pa.table(list(arrays), pa.schema(fields)), {role: role} if role else {}


def random_options(rng, table):
    options = {
        "compression": rng.choice(["snappy", "zstd", "none"]),
        "data_page_version": rng.choice(["1.0", "2.0"]),
        "version": rng.choice(["1.0", "2.6"]),
        "use_dictionary": rng.random() < 0.7,
        "dictionary_pagesize_limit": rng.choice([100, 2**20]),
        "data_page_size": rng.choice([100, 1000, 2**20]),
        "write_batch_size": rng.choice([37, 1024]),
        "row_group_size": rng.choice([20, 1000]),
        "write_page_checksum": rng.random() < 0.5,
        "write_page_index": rng.random() < 0.5,
        "write_statistics": False if table.num_columns == 2 else ["other"],  # They would refuse negative ids earlier.
        "store_schema": rng.random() < 0.8,
    }
    if not options["use_dictionary"]:
        encoding = rng.choice(["PLAIN", "DELTA_BINARY_PACKED", "BYTE_STREAM_SPLIT"])
        options["column_encoding"] = {"input_ids.list.element": encoding}
    return options


@pytest.mark.slow
def test_any_types_and_writer_options_read_as_with_arrow(tmp_path, any_size):
    taken = []
    for seed in range(200):
        rng = random.Random(seed)
        table, columns = random_table(rng)
        pq.write_table(table, tmp_path / "a.parquet", **(options := random_options(rng, table)))
        shard, start = open_shard(tmp_path / "a.parquet", **columns), 0
        for count in shard.groups[:, 0].tolist():
            first = start + rng.choice([0, rng.randrange(count)])
            stop = rng.choice([start + count, rng.randint(first + 1, start + count)])
            result, is_quick = compare(shard, first, stop)
            if not isinstance(result, str):
                rows = [row or [] for row in table["input_ids"][first:stop].to_pylist()]
                assert result[:2] == ([token for row in rows for token in row], list(map(len, rows)))
                if stop - first == count or not options["write_page_index"]:  # Else only the rows' own pages are read.
                    taken.append(is_quick)
            start += count
    assert np.mean(taken) > 0.9


@pytest.mark.parametrize(
    ("version", "compression"), [("1.0", "none"), ("2.0", "none"), ("1.0", "snappy"), ("2.0", "zstd")]
)
@pytest.mark.slow
def test_a_damaged_byte_has_the_same_effect_as_with_arrow(tmp_path, any_size, version, compression):
    path, rng, lengths = tmp_path / "a.parquet", random.Random(0), [3, 70, 0, 1, 20, 9]
    table = pa.table({"input_ids": lists_of(pa.array(rng.choices(range(5), k=sum(lengths)), pa.int16()), lengths)})
    options = {"data_page_size": 10, "write_batch_size": 60, "write_statistics": False}
    pq.write_table(table, path, compression=compression, data_page_version=version, **options)
    good, shard, seen = path.read_bytes(), open_shard(path), set()
    shard.slice = shard.load  # It does not check that the file is unchanged.
    for offset in range(4, len(good) - 8 - struct.unpack("<i", good[-8:-4])[0]):
        for flip in 2, 1 << rng.randrange(8):
            path.write_bytes(good[:offset] + bytes([good[offset] ^ flip]) + good[offset + 1 :])
            result, is_quick = compare(shard)
            seen.add((isinstance(result, str), is_quick))
    assert seen >= {(True, False), (False, True)}


@pytest.mark.parametrize("damaged", range(4))
def test_an_unknown_codec_does_not_take_the_process_down(tmp_path, any_size, damaged):
    path = tmp_path / "a.parquet"
    pq.write_table(pa.table({"input_ids": [[1], [2]], "labels": [[1], [2]]}), path, row_group_size=1)
    data = bytearray(path.read_bytes())
    data[[found.end() for found in re.finditer(b"element\x15(?=\x02\x16)", data)][damaged]] = 2 * 40
    path.write_bytes(data)
    assert compare(open_shard(path), 0, 1)[1] == (damaged >= 2)
    assert compare(open_shard(path), 1, 2)[1] == (damaged < 2)


def test_statistics_that_are_cut_short_do_not_take_the_process_down(tmp_path):
    pq.write_table(pa.table({"input_ids": [[1, 2, 0x4141]]}), path := tmp_path / "a.parquet")
    assert (open_shard(path).num_tokens, open_shard(path).extreme_id) == (3, 0x4141)
    data = path.read_bytes()
    start = len(data) - 8 - struct.unpack("<i", data[-8:-4])[0]
    footer = data[start:-8].replace(b"\x08AA" + bytes(6), b"\x02AA")
    path.write_bytes(data[:start] + footer + struct.pack("<i", len(footer)) + b"PAR1")
    assert (open_shard(path).num_tokens, open_shard(path).extreme_id) == (None, None)


@pytest.mark.parametrize("version", ["1.0", "2.0"])
def test_page_checksums_are_verified(tmp_path, any_size, version):
    path, table = tmp_path / "a.parquet", pa.table({"input_ids": [[1, 2, 0x41414141]]})
    options = {"compression": "none", "use_dictionary": False, "write_statistics": False}
    pq.write_table(table, path, data_page_version=version, write_page_checksum=True, **options)
    assert compare(open_shard(path))[1]
    path.write_bytes(path.read_bytes().replace(b"AAAA", b"AAAB", 1))
    assert "CRC" in compare(open_shard(path))[0]


@pytest.mark.parametrize("codec", ["SNAPPY", "ZSTD"])
def test_a_page_that_holds_less_than_its_header_says_is_refused(codec):
    with pytest.raises((ValueError, OSError)):
        page_reader._decompress(memoryview(pa.compress(b"x" * 50, codec, asbytes=True)), 51, codec)


def test_a_row_may_span_pages():
    def page(count, repetitions):
        return Page(count, 0, b"", memoryview(repetitions), memoryview(bytes([2 * count, 1])))

    pages = [page(5, bytes([3, 0b10110])), page(20, bytes([40, 1])), page(4, bytes([4, 1, 4, 0]))]
    edges, counts = find_rows(pages, 4, 0, 1)
    assert (edges.tolist(), counts.tolist()) == ([0, 3, 27, 28, 29], [5, 20, 4])


def test_a_huge_run_of_rows_is_refused_before_it_is_laid_out():
    runs = [memoryview(thrift.varint(2 * 10**8) + bytes([level])) for level in (0, 1)]
    with pytest.raises(ValueError, match="own reader"):
        find_rows([Page(10**8, 0, b"", *runs)] * 1000, 10, 0, 1)


def usual_table():
    rng = np.random.default_rng(0)
    lengths = [0, *rng.integers(1, 2000, 300)]
    ids = rng.integers(0, 50_000, sum(lengths), np.int32)
    labels = np.where(ids % 3, ids, -100).astype(np.int64)
    return pa.table({"input_ids": lists_of(ids, lengths), "labels": lists_of(labels, lengths)})


USUAL_WRITERS = {
    "pyarrow": pq.write_table,
    "zstd and old pages": lambda table, path: pq.write_table(table, path, compression="zstd", data_page_version="1.0"),
    "dictionary, then plain": lambda table, path: pq.write_table(table, path, dictionary_pagesize_limit=180_000),
    "datasets": lambda table, path: import_module("datasets").Dataset(table).to_parquet(path),
}


@pytest.mark.parametrize("writer", USUAL_WRITERS)
@pytest.mark.slow
def test_usual_files_take_the_quick_way_and_come_narrow(tmp_path, writer):
    USUAL_WRITERS[writer](usual_table(), tmp_path / "a.parquet")
    shard = open_shard(tmp_path / "a.parquet")
    assert compare(shard)[1]
    read = shard.read(0, shard.num_samples)
    assert (read.tokens.dtype, read.token_column("labels").dtype) == (np.uint16, np.int32)


def test_other_codecs_and_short_rows_are_left_to_arrow(tmp_path):
    pq.write_table(usual_table()[:290], tmp_path / "lz4.parquet", compression="lz4")
    pq.write_table(pa.table({"input_ids": lists_of(np.arange(300_000), [30] * 10_000)}), tmp_path / "short.parquet")
    for path in tmp_path.iterdir():
        result, is_quick = compare(open_shard(path))
        assert not isinstance(result, str)
        assert not is_quick


@pytest.mark.slow
def test_a_column_chunk_on_s3_is_one_request(tmp_path, monkeypatch):
    from tests import s3

    pq.write_table(usual_table(), tmp_path / "a.parquet")
    with s3.serve(monkeypatch) as server:
        shard = open_shard(server.upload(tmp_path, "pages"))
        assert compare(shard)[1]
        server.requests.clear()
        shard.read(0, shard.num_samples)
        assert server.requests["GET"] == 2
