"""Preparing a little data, which needs no Ray. tests/cluster/test_prepare.py has the rest."""

import pytest
import ray

from raypipe import DataError
from tests import writers
from tests.support import documents, pipeline

BYTES = {"type": "byte"}


@pytest.fixture(autouse=True)
def without_ray(monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    monkeypatch.setattr(ray, "init", lambda *_, **__: pytest.fail("Ray was started."))


def lines(path, count, last=""):
    return writers.write(path, "".join(f'{{"text": "Record {number}"}}\n' for number in range(count)) + last)


def test_a_little_data_is_prepared_alike_on_any_number_of_threads(tmp_path):
    (data,) = {lines(tmp_path / "data" / f"{count}.jsonl", count).parent for count in range(80, 86)}
    for threads in 1, 3:
        prepared = pipeline(data, BYTES, window_bytes=1024).prepare(tmp_path / str(threads), parallelism=threads)
        assert prepared.written["shards"] == prepared.num_shards > 3
        assert documents(prepared.sources[0]["path"]) == documents(data, BYTES)
    assert all(file.read_bytes() == (tmp_path / "3" / file.name).read_bytes() for file in tmp_path.glob("1/shard-*"))


def test_a_bad_record_stops_it_and_is_named(tmp_path):
    with pytest.raises(DataError, match="line 2001"):
        pipeline(lines(tmp_path / "data" / "a.jsonl", 2000, "{oops}"), BYTES).prepare(tmp_path / "out")
