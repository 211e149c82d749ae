"""Reading some rows of a Parquet row group through its page index."""

import random
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support import pipeline

ROWS = 3000


def columns():
    generator = random.Random(0)
    texts = [generator.randbytes(generator.randint(0, 200)).hex() for _ in range(ROWS)]
    return {
        "text": ({"text": texts}, {}),
        "beside a number": ({"text": texts, "score": [n % 7 or None for n in range(ROWS)]}, {"where": "score > 1"}),
        "nested": ({"meta": [{"body": text, "id": 1} for text in texts]}, {"text": "meta.body"}),
        "ids": ({"input_ids": [list(text.encode()) for text in texts]}, {}),
        "two leaves": ({"text": texts, "meta": [{"a": 1, "b": 2}] * ROWS}, {"keep": ["meta"]}),
    }


def shard_of(path, table, source=(), **options):
    pq.write_table(pa.table(table), path, write_page_index=True, data_page_size=4000, write_batch_size=16, **options)
    return pipeline({"path": path} | dict(source), {"type": "byte"})._plan()[0].shards[0]


def bytes_read():
    return int(Path("/proc/self/io").read_text().split("rchar:")[1].split()[0])


@pytest.mark.parametrize("case", columns())
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_dictionary": False, "compression": "zstd"},
        {"dictionary_pagesize_limit": 9000, "data_page_version": "2.0"},
    ],
)
def test_any_run_of_rows_is_as_in_the_whole_row_group(tmp_path, case, options):
    shard = shard_of(tmp_path / "a.parquet", *columns()[case], **options)
    whole, generator = shard.slice(0, ROWS).loaded, random.Random(0)
    runs = [(0, 1), (1, ROWS), (ROWS - 1, ROWS), *(sorted(generator.sample(range(ROWS), 2)) for _ in range(6))]
    for start, stop in runs:
        assert shard.slice(start, stop).loaded.to_pylist() == whole[start:stop].to_pylist()


@pytest.mark.parametrize("case", ["text", "beside a number", "nested", "ids"])
def test_only_the_pages_of_the_run_are_read(tmp_path, case):
    shard = shard_of(tmp_path / "a.parquet", *columns()[case], dictionary_pagesize_limit=9000)
    shard.slice(5, 10)
    before = bytes_read()
    shard.slice(2000, 2100)
    assert bytes_read() - before < shard.file.size / 10


def test_a_damaged_index_never_gives_other_rows(tmp_path):
    table = {"text": columns()["text"][0]["text"][:200]}
    shard_of(sound := tmp_path / "a.parquet", table, use_dictionary=False)
    data = sound.read_bytes()
    footer = len(data) - 8 - int.from_bytes(data[-8:-4], "little")
    for place in range(footer - 110, footer):  # The offset index lies just before the footer.
        (path := tmp_path / f"{place}.parquet").write_bytes(data[:place] + bytes([data[place] ^ 2]) + data[place + 1 :])
        shard = pipeline(path, {"type": "byte"})._plan()[0].shards[0]
        assert shard.slice(100, 110).loaded["text"].to_pylist() == table["text"][100:110]
