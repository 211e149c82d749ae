"""No error, cause, log line or file name shows a URL's password or signature, or the hub's token."""

import base64
import json
import logging
import math
import traceback

import pytest

from raypipe import ConfigError, RaypipeError, StorageError, load_tokenizer
from raypipe.storage import retrying
from tests import command, writers
from tests.hub import Site
from tests.indexing import index
from tests.outages import with_storage
from tests.support import documents, pipeline, run

REPO, SECRET = "some/data", "-".join(["NEVER", "SHOWN"])  # A traceback quotes lines of this file.


@pytest.fixture
def site(tmp_path):
    writers.parquet(tmp_path / "data/a.parquet", input_ids=[[1, 2], [3]])
    writers.jsonl(tmp_path / "bad/a.jsonl", [{"input_ids": [1]}, {"input_ids": "one"}])
    with Site(tmp_path).running() as server:
        yield server


@pytest.fixture
def failure(caplog, monkeypatch):
    """Gives a function that runs a source which must fail, and gives all that a user would then see."""

    def fail(source, kind=RaypipeError):
        monkeypatch.setattr(retrying, "_warned_at", -math.inf)
        with caplog.at_level(logging.INFO), pytest.raises(kind) as caught:
            run(with_storage(pipeline(source), retry_seconds=0.5, cache_bytes=0))
        seen = "".join(traceback.format_exception(caught.value)) + caplog.text
        assert SECRET not in seen
        return seen

    return fail


@pytest.mark.parametrize("status", [403, 503])
def test_the_hubs_file_store_fails(hub, tmp_path, monkeypatch, failure, status):
    monkeypatch.setenv("HF_TOKEN", f"hf_{SECRET}")
    hub.push(REPO, {"a.parquet": writers.parquet(tmp_path / "a.parquet", input_ids=[[1]]).read_bytes()})
    hub.link_options = f"&Unusual={SECRET}"
    hub.cdn.fail(".", status)
    seen = failure(REPO)
    assert f"{REPO}/a.parquet cannot be read" in seen
    assert str(status) in seen
    assert SECRET in hub.cdn.requests[0]
    assert ("Trying again" in seen) == (status == 503)


def test_a_tokenizers_file_cannot_be_fetched(hub):
    hub.push("some/model", {"tokenizer.json": b"{}"})
    hub.answer = lambda path, query, token: (307, {"Location": f"/store?Signature={SECRET}"}, b"")
    hub.fail("^/store", 403)
    with pytest.raises(ConfigError, match="403") as caught:
        load_tokenizer("some/model")
    assert SECRET not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("status", [403, 404, 503])
@pytest.mark.parametrize("form", ["http://me:{secret}@{host}/data", "http://{host}/data/a.parquet?X-Mac={secret}&a=1"])
def test_a_web_server_fails(site, failure, form, status):
    site.fail(".", status)
    assert f"{site.url}/data" in failure(form.format(secret=SECRET, host=site.url.removeprefix("http://")))


def test_a_record_behind_a_signed_link_is_bad(site, failure):
    assert "bad/a.jsonl" in failure({"path": f"{site.url}/bad/a.jsonl?sig={SECRET}", "format": "jsonl"})


def test_files_are_named_without_their_secrets(site, tmp_path):
    folder = f"{site.url.replace('://', f'://me:{SECRET}%2F@')}/data"
    index(pinned := {"path": folder, "manifest": tmp_path / "manifest"})
    for source in pinned, {"path": f"{site.url}/data/a.parquet?X-Amz-Signature={SECRET}&id=7"}:
        with (made := pipeline(source)).loader(engine="local") as loader:
            (segment, _), state = next(loader).segments(), loader.state_dict()
        shown = command.text("show", command.config(tmp_path, source))
        assert SECRET not in repr([segment, made.files, json.dumps(state), shown])
        assert documents(source | {"blocklist": [{"file": segment.file, "record": 0}]}) == [[3]]
    assert f"Basic {base64.b64encode(f'me:{SECRET}/'.encode()).decode()}" in site.tokens


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("query", ["X-Amz-Signature={}&id=7", "sv=1&sig={}/a"])
def test_a_signed_link_is_stored_nowhere(site, tmp_path, monkeypatch, query, stream):
    monkeypatch.setenv("RAYPIPE_CACHE_DIR", str(tmp_path / "cache"))
    signed = {"path": f"{site.url}/data/a.parquet?{query.format(SECRET)}", "stream": stream, "name": "signed"}
    with pytest.raises(ConfigError, match="'signed' has a signed link.*Remove its `manifest`"):
        index(signed | {"manifest": tmp_path / "manifest"})
    writers.parquet(tmp_path / "data/b.parquet", input_ids=[[4]])
    sources = [signed | {"holdout": 1}, {"path": f"{site.url}/data/b.parquet?id=7", "stream": stream}]
    pinned = pipeline(sources).pinned(tmp_path / "pins")
    assert [bool(source.manifest) for source in pinned.config.sources] == [False, True]
    assert sum(len(batch.segments()) for batch in run(pinned)) == 2
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()]


def test_links_that_differ_only_in_a_secret_are_two_files(site):
    assert len(documents({"path": [f"{site.url}/data/a.parquet?key={key}" for key in ("one", "two")]})) == 4


def test_s3_fails_or_its_url_is_wrong(s3, tmp_path, failure):
    writers.parquet(tmp_path / "a.parquet", input_ids=[[1]])
    url = s3.with_options(s3.upload(tmp_path))
    for password in f"{SECRET}/more", f"more/{SECRET}", f"{SECRET} more":
        assert "must be percent-encoded" in failure(url.replace("secret", password))
    assert "Cannot parse URI" in failure(url.replace("secret", f"{SECRET}^"))
    s3.failure = lambda environ: "503 Slow Down"
    failure(url.replace("secret", SECRET), StorageError)


def test_a_setting_that_holds_a_url_is_wrong():
    with pytest.raises(ConfigError, match="s3://bucket/a") as caught:
        pipeline({"path": [f"s3://key:{SECRET}@bucket/a", 1]})
    assert SECRET not in str(caught.value)
