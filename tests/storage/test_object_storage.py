import itertools
import random
import threading
import time

import fsspec
import pyarrow.parquet as pq
import pytest

from raypipe import ConfigError, DataError
from tests import writers
from tests.formats.test_formats import BYTES, INDEXED, STORED, TABLES
from tests.indexing import index
from tests.support import GPT2, documents, numbered, pipeline, random_lengths, run, steps

pytestmark = pytest.mark.slow


def test_every_format_reads_from_s3(s3, tmp_path):
    writes = [INDEXED["megatron uint16"], INDEXED["datatrove"]]
    writes += [
        lambda path, name=name: TABLES[name](path, "input_ids", STORED)
        for name in ("parquet", "arrow file", "save_to_disk", "jsonl", "gzip")
    ]
    for number, write in enumerate(writes):
        (tmp_path / f"é {number}").mkdir()
        write(tmp_path / f"é {number}")
    url = s3.upload(tmp_path)
    remote, local = ({"path": path, "read_copies": True} for path in (url, tmp_path))
    assert documents(remote) == STORED * len(writes)
    assert steps(pipeline(remote, window_bytes=999)) == steps(pipeline(local, window_bytes=999))
    assert documents(f"{url}/é ?/*.parquet?endpoint_override={s3.endpoint}&scheme=http") == STORED


def test_a_pass_reads_little_more_than_the_columns_it_needs(s3, tmp_path):
    generator = random.Random(0)
    columns = {name: [generator.randbytes(500).hex() for _ in range(4000)] for name in ("html", "text", "notes")}
    path = writers.parquet(tmp_path / "a.parquet", 500, **columns)
    footer = pq.read_metadata(path)
    needed = sum(footer.row_group(number).column(1).total_compressed_size for number in range(footer.num_row_groups))
    source = pipeline(
        s3.upload(tmp_path), BYTES, seq_len=1000, global_size=500, window_bytes=10**6, sampler="sequential"
    )
    with source.loader(engine="local", read_ahead=0) as loader:
        list(loader)
    assert needed < sum(s3.sent.values()) < 1.3 * needed


def test_pieces_and_metadata_are_read_in_parallel(s3, tmp_path):
    for number in range(4):
        writers.llmq(tmp_path / f"{number}.bin", range(16))
    together = threading.Barrier(4, timeout=30)
    url = s3.upload(tmp_path)
    s3.on_get = together.wait  # No ranged read is answered until there are four.
    assert len(run(pipeline(url), read_ahead=0)) == 2
    assert not together.broken


def test_passing_failures_are_retried(s3, tmp_path):
    writers.parquet(tmp_path / "a.parquet", 20, input_ids=numbered(random_lengths(100, 8)))
    url, seen, statuses = s3.upload(tmp_path), set(), itertools.cycle(["503 Slow Down", "500 Oops"])

    def fail_once(environ):
        request = environ["REQUEST_METHOD"], environ["PATH_INFO"], environ["QUERY_STRING"], environ.get("HTTP_RANGE")
        return None if request in seen else seen.add(request) or next(statuses)

    s3.failure = fail_once
    assert steps(pipeline(url)) == steps(pipeline(tmp_path))
    assert len(seen) > 5


def test_lasting_failures_and_changes_name_the_object(s3, tmp_path):
    writers.llmq(tmp_path / "a.bin", range(16))
    url = s3.upload(tmp_path)
    with pipeline(url).loader(engine="local") as loader:
        s3.failure = lambda environ: "403 Forbidden"
        with pytest.raises(DataError, match=f"{url}/a.bin cannot be read.*ACCESS_DENIED"):
            list(loader)
        with pytest.raises(DataError, match=f"^{url} cannot be listed") as caught:
            documents(url.replace("://", "://key:hush@"))
        assert "hush" not in str(caught.value)
        s3.failure = lambda environ: None
        s3.client.put_object(Bucket=url.split("/")[2], Key="data/a.bin", Body=b"other")
        with pytest.raises(DataError, match="a.bin changed during the run"):
            list(loader)


@pytest.mark.parametrize("has_manifest", [False, True])
def test_a_store_may_list_milliseconds_that_its_headers_lack(s3, tmp_path, has_manifest):
    s3.listed_milliseconds = 456
    path = writers.parquet(tmp_path / "data/a.parquet", input_ids=STORED)
    source = {"path": s3.upload(path.parent)} | ({"manifest": tmp_path / "manifest"} if has_manifest else {})
    listed = pipeline(source)
    if has_manifest:
        index(source)
    assert steps(listed) == steps(pipeline(path))

    time.sleep(1)
    s3.client.put_object(Bucket=source["path"].split("/")[2], Key="data/a.parquet", Body=path.read_bytes())
    with pytest.raises(DataError, match="a.parquet changed"):
        steps(listed)


def test_any_fsspec_file_system_serves(tmp_path):
    fsspec.filesystem("memory").pipe(
        "/corpus/a.parquet", writers.parquet(tmp_path / "a", input_ids=STORED).read_bytes()
    )
    assert documents("memory://corpus") == STORED
    with pytest.raises(ConfigError, match="file system that is not installed"):
        documents("nothing://corpus")


def test_the_hub_serves_as_a_file_system():
    (ids,) = documents({"path": f"hf://{GPT2}/config.json", "format": "text"}, BYTES)
    assert b"GPT2LMHeadModel" in bytes(ids)


@pytest.mark.parametrize("form", ["jsonl.zst", "csv", "parquet", "arrow"])
def test_a_streamed_source_is_fetched_in_ranges_and_about_once(s3, tmp_path, form):
    noise = random.Random(0)
    for number in range(3):
        writers.table(tmp_path / f"{number}.{form}", [{"text": noise.randbytes(2000).hex()} for _ in range(1000)], 100)
    settings = {"seq_len": 4001, "global_size": 500, "window_bytes": 10**6}
    remote, local = (
        pipeline({"path": at, "stream": True}, BYTES, **settings) for at in (s3.upload(tmp_path), tmp_path)
    )
    assert remote.files
    s3.sent.clear()
    s3.failure = lambda environ: environ["REQUEST_METHOD"] == "GET" and "HTTP_RANGE" not in environ and "403 Forbidden"
    with remote.loader(engine="local", read_ahead=0) as loader:
        found = [batch.segments() for batch in loader]
    assert [[one[2:] for one in step] for step in found] == [[one[2:] for one in b.segments()] for b in run(local)]
    assert 0.95 < sum(s3.sent.values()) / sum(path.stat().st_size for path in tmp_path.iterdir()) < 1.15
    assert s3.requests["GET"] < 80
