"""Arrow files are read a message at a time, and of a remote one only what is used is fetched."""

import random

import pyarrow as pa
import pytest

from tests import s3
from tests.formats.test_parquet_pages import open_shard
from tests.support import texts

FORMS = {"a.feather": pa.ipc.new_file, "a.arrow": pa.ipc.new_stream}


def write(path, table, rows, **options):
    with FORMS[path.name](path, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, rows)
    return path


def noise(seed, count, size):
    generator = random.Random(seed)
    return [generator.randbytes(size // 2).hex() for _ in range(count)]


@pytest.mark.slow
@pytest.mark.parametrize("compression", [None, "lz4"])
@pytest.mark.parametrize("name", FORMS)
def test_a_remote_file_is_counted_from_its_headers_and_gives_only_the_columns_in_use(
    tmp_path, monkeypatch, name, compression
):
    stored = noise(0, 2000, 500)
    table = pa.table({"html": noise(1, 2000, 2000), "text": stored, "notes": noise(2, 2000, 2000)})
    path = write(tmp_path / name, table, 250, compression=compression)
    with s3.serve(monkeypatch) as server:
        url = server.upload(tmp_path, f"{name}-{compression}".lower())
        shard = open_shard(url)
        assert shard.groups.tolist() == open_shard(path).groups.tolist()
        assert sum(server.sent.values()) < path.stat().st_size * (1.05 if compression else 0.02)
        server.sent.clear()
        server.requests.clear()
        assert shard.read(250, 500)["text"].to_pylist() == stored[250:500]
        assert server.requests["GET"] == 2
        assert sum(server.sent.values()) < 1.15 * 250 * 500
        server.sent.clear()
        assert texts({"path": url, "stream": True}) == stored
        assert sum(server.sent.values()) < path.stat().st_size / 2


@pytest.mark.parametrize("options", [{}, {"compression": "zstd"}, {"use_legacy_format": True}])
@pytest.mark.parametrize("name", FORMS)
def test_a_column_is_found_among_columns_of_any_layout(tmp_path, name, options):
    words = pa.array(stored := noise(0, 8, 40_000))
    others = [
        pa.nulls(8),
        words.cast(pa.string_view()),
        words.cast(pa.json_()),
        pa.RunEndEncodedArray.from_arrays([8], words[:1]),
        pa.StructArray.from_arrays([words.dictionary_encode(), pa.array([[True]] * 8)], ["a", "b"]),
        pa.UnionArray.from_sparse(pa.array([0] * 8, pa.int8()), [words]),
        pa.array([[("a", 1)]] * 8, pa.map_(pa.string(), pa.int8())),
    ]
    table = pa.table([*others, words, words], [*map(str, range(len(others))), "text", "last"])
    path = write(tmp_path / name, table, 8, **options)
    assert texts(path) == texts({"path": path, "stream": True}) == stored


def test_a_null_in_a_column_that_says_it_has_none_is_an_empty_record(tmp_path):
    table = pa.table([pa.array(["a", None, "b"])], pa.schema([pa.field("text", pa.string(), nullable=False)]))
    assert texts({"path": write(tmp_path / "a.arrow", table, 3), "stream": True}) == ["a", "b"]
