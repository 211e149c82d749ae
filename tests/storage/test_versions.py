"""What is remembered about a file must not be used for another one that has its URL, size and time."""

import itertools
import json
import os
import shutil
import time

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from raypipe import DataError
from tests import s3 as s3_server
from tests import spy, writers
from tests.hub import Site
from tests.indexing import index
from tests.outages import with_storage
from tests.support import documents, pipeline, plain, run, segments_of, steps

BYTES = {"type": "byte"}
FEW, MANY = [[7] * 33] * 5, [[number] for number in range(100, 125)]
TIME = 10**18


def lines(records):
    """Always of one size."""
    return "".join(json.dumps({"input_ids": ids}) + "\n" for ids in records).encode().ljust(700, b"\n")


def replace(path, data):
    """As `cp -p` would. The pause lets the system's coarse clock give the file another ctime."""
    time.sleep(0.02)
    os.utime(writers.write(path, data), ns=(TIME, TIME))
    return path


def cached_documents(path):
    source = pipeline(path, sampler="sequential", strategy="none", seq_len=64)
    return [ids for batch in run(with_storage(source, cache_bytes=10**6)) for ids in segments_of(batch)]


@pytest.mark.parametrize("place", ["local", "fsspec", "memory", "http", "http without ETags"])
def test_a_replaced_file_is_scanned_and_fetched_again(tmp_path, place):
    spy.register()
    with Site(tmp_path, has_etags=place == "http").running() as site:
        folder = {"local": tmp_path, "fsspec": f"spy://{tmp_path}", "memory": "memory://versions"}.get(place, site.url)
        for records in FEW, MANY, FEW:
            replace(tmp_path / "x.jsonl", lines(records))
            fsspec.filesystem("memory").pipe("/versions/x.jsonl", lines(records))
            assert cached_documents(f"{folder}/x.jsonl") == records


@pytest.mark.parametrize("has_manifest", [False, True])
def test_row_counts_and_footers_of_a_replaced_file_are_not_used(tmp_path, has_manifest):
    source = {"path": tmp_path / "a.parquet"} | ({"manifest": tmp_path / "m", "stream": True} if has_manifest else {})
    for lengths in [31, 31], [22, 40]:
        table, sink = pa.table({"text": ["x" * length for length in lengths * 20]}), pa.BufferOutputStream()
        pq.write_table(table, sink, 2, compression="none", use_dictionary=False, write_statistics=False)
        replace(source["path"], sink.getvalue().to_pybytes())
        if has_manifest and lengths[0] == 31:
            index(source)
        made = pipeline(source, BYTES, seq_len=32, window_bytes=100, strategy="none", overlong="split")
        assert made.num_steps(exact=True) == len(run(made))


def test_a_manifest_notices_a_replaced_file_but_not_new_permissions(tmp_path):
    path = replace(tmp_path / "x.jsonl", lines(FEW))
    index(source := {"path": path, "manifest": tmp_path / "manifest"})
    time.sleep(0.02)
    path.chmod(0o600)
    assert documents(source) == FEW
    replace(path, lines(MANY))
    for attempt in documents, index:
        with pytest.raises(DataError, match="x.jsonl changed since"):
            attempt(source)


def test_records_that_are_not_where_they_were_counted_are_an_error(tmp_path):
    path = replace(tmp_path / "x.jsonl", lines(FEW))
    with pipeline({"path": path, "on_error": "skip"}).loader(engine="local") as loader:
        replace(path, lines(MANY))
        with pytest.raises(DataError, match="x.jsonl has changed: its records from record 0 on"):
            list(loader)


@pytest.mark.slow
def test_two_endpoints_with_one_key(s3, tmp_path, monkeypatch):
    def respond_with(server, data, seconds):
        """Both servers have the same buckets, so this one's replies are rewritten."""
        app = server.app

        def rewritten(environ, start_response):
            def start(status, headers):
                date = time.strftime("%a, %d %b %Y %H:%M:%S GMT", time.gmtime(seconds))
                start_response(status, [(name, date if name == "Last-Modified" else value) for name, value in headers])

            return app(environ | {"PATH_INFO": f"/{data}/data/x.jsonl", "RAW_URI": f"/{data}/data/x.jsonl"}, start)

        server.app = rewritten

    for name, records in ("few", FEW), ("many", MANY):
        s3.upload(writers.write(tmp_path / name / "x.jsonl", lines(records)).parent, f"versions-{name}")
    with s3_server.serve(monkeypatch) as other, s3_server.serve(monkeypatch) as mirror:
        for server, name, seconds in (s3, "few", 10**9), (other, "many", 10**9), (mirror, "few", 10**9 + 5):
            respond_with(server, f"versions-{name}", seconds)
        first, second, third = (server.with_options("s3://data/x.jsonl") for server in (s3, other, mirror))
        assert [cached_documents(first), cached_documents(second)] == [FEW, MANY]
        for stream in True, False:
            index(source := {"path": first, "manifest": tmp_path / f"{stream}.manifest", "stream": stream})
            assert documents(source | {"path": third}) == FEW
        with pytest.raises(DataError, match="x.jsonl changed since .* other contents"):
            documents(source | {"path": second})
        assert index(source | {"path": third})[0].counted == 0


def tag_with_seed(record, seed):
    return {"text": f"{record['text']} {seed % 1000}"}


@pytest.mark.parametrize("stream", [False, True])
def test_files_keep_their_names_when_a_manifest_gains_one_of_the_same_name(tmp_path, stream):
    def write(name):
        writers.jsonl(tmp_path / name, [{"text": f"{name} {number}"} for number in range(60)])

    def made(root=tmp_path):
        return pipeline(source | {"path": [root / "A", root / "B"]}, BYTES, seq_len=64, window_bytes=600)

    def old_texts():
        found = (bytes(ids[:-1]).decode() for ids in documents(source, BYTES))
        return sorted(text for text in found if text.startswith(("A/x", "B/y")))

    source = {"path": [tmp_path / "A", tmp_path / "B"], "manifest": tmp_path / "manifest", "stream": stream}
    source |= {"fraction": 0.5, "transform": tag_with_seed, "holdout": 6}
    write("A/x.jsonl")
    write("B/y.jsonl")
    index(source)
    before, held, resumes = old_texts(), steps(made().validation()), []
    for name in "B/x.jsonl", "A/y.jsonl", "A/B/x.jsonl":
        with made().loader(engine="local") as loader:
            list(itertools.islice(loader, 2))
            resumes.append((loader.state_dict(), list(map(plain, loader))))
        write(name)
        index(source)
        assert (old_texts(), steps(made().validation())) == (before, held)
        for state, rest in resumes:
            assert [batch["input_ids"].tolist() for batch in run(made(), state=state)] == [
                batch["input_ids"] for batch in rest
            ]
    for name in "AB":
        shutil.copytree(tmp_path / name, tmp_path / "moved" / name)
    assert steps(made(tmp_path / "moved")) == steps(made())
