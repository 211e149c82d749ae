import errno
import importlib.util
import itertools
import logging
import math
import re
import threading
import time

import pyarrow as pa
import pytest
import requests
import yaml

import raypipe
from raypipe.storage import retrying
from tests import command, outages, spy, writers
from tests.indexing import index
from tests.outages import with_storage
from tests.s3 import PASSING
from tests.support import documents, pipeline, python, steps

pytestmark = pytest.mark.slow

httpx = importlib.import_module("httpx2" if importlib.util.find_spec("httpx2") else "httpx")


@pytest.mark.parametrize("faults", [PASSING[:3], PASSING[3:6], PASSING[8:]], ids=str)
def test_passing_failures_leave_the_stream_unchanged(s3, tmp_path, faults):
    outages.check_the_stream_is_unchanged(s3, tmp_path, faults, "local")


@pytest.mark.parametrize("fault", PASSING)
def test_each_failure_of_a_read_is_retried_and_logged(s3, tmp_path, fault, caplog, monkeypatch):
    monkeypatch.setattr(retrying, "_warned_at", -math.inf)
    source = pipeline(s3.upload(writers.llmq(tmp_path / "a.bin", range(400)).parent))
    assert source.files
    tries = itertools.count()
    s3.failure = lambda environ: "HTTP_RANGE" in environ and next(tries) < 1 + (fault == "short body") and fault
    assert steps(source, read_ahead=0) == steps(pipeline(tmp_path))
    assert re.fullmatch(r"s3://.*/a.bin cannot be read: .* Trying again for another \d+ s.", *caplog.messages)


def test_data_that_ends_like_a_short_reply_is_read(s3, tmp_path):
    for byte in range(0xF8, 0x100):
        writers.raw(tmp_path / f"{byte}.bin", [byte] * 9, "u1")
    assert documents({"path": s3.upload(tmp_path), "dtype": "uint8"}) == [[byte] * 9 for byte in range(0xF8, 0x100)]


@pytest.mark.parametrize("stream", [False, True])
def test_after_a_long_outage_iterating_again_goes_on(s3, tmp_path, stream):
    outages.check_iterating_again_goes_on(s3, tmp_path, stream, "local")


@pytest.mark.parametrize(
    ("fault", "cause"), [("403 Forbidden", "ACCESS_DENIED"), ("400 Bad Name", "InvalidBucketName")]
)
def test_a_lasting_failure_is_not_retried(s3, tmp_path, fault, cause):
    s3.failure = lambda environ: fault
    with pytest.raises(raypipe.DataError, match=f"cannot be listed: .*{cause}") as caught:
        documents("s3://bucket/data")
    assert not isinstance(caught.value, raypipe.StorageError)
    assert s3.requests.total() <= 2


def test_a_missing_bucket_and_a_read_that_stays_denied_are_no_outage(s3, tmp_path):
    with pytest.raises(raypipe.DataError, match="s3://nothing/data does not exist"):
        documents("s3://nothing/data")
    source = pipeline(s3.upload(writers.llmq(tmp_path / "a.bin", [1, 2]).parent))
    assert source.files
    s3.failure = lambda environ: "403 Forbidden"
    with pytest.raises(raypipe.DataError, match="a.bin cannot be read: .*ACCESS_DENIED"):
        steps(source)


def test_closing_a_loader_or_ending_its_process_does_not_wait_for_storage(s3, tmp_path):
    """Were it to wait, the test would hang."""
    for number in range(2):
        writers.parquet(tmp_path / f"{number}.parquet", 100, input_ids=[[1] * 8] * 100)
    source = with_storage(pipeline(s3.upload(tmp_path), sampler="sequential", window_bytes=9), retry_seconds=10**6)
    assert source.files
    failed = threading.Event()

    def fail_the_second(environ):
        if environ["PATH_INFO"].endswith("1.parquet") and environ.get("HTTP_RANGE", "").startswith("bytes=4-"):
            return failed.set() or "500 Oops"
        return None

    s3.failure = fail_the_second
    with source.loader(engine="local") as loader:
        next(iter(loader))
        assert failed.wait(60)
    config = writers.write(tmp_path / "config.yaml", yaml.safe_dump(source.config.model_dump(exclude_defaults=True)))
    failed.clear()
    python("-c", f"import raypipe; it = iter(raypipe.Pipeline.from_yaml({str(config)!r}).loader()); next(it)")
    assert failed.is_set()


def test_a_manifest_is_written_and_read_through_failures(s3, tmp_path):
    url = s3.upload(outages.write_sources(tmp_path) / "tokens")
    source = {"path": url, "manifest": f"{url}.manifest"}
    s3.fail_each_kind(["503 Slow Down", "reset", "400 Expired"])
    index(source)
    assert {kind[0] for kind, times in s3.faults.items() if times == 4} >= {"HEAD", "GET", "PUT"}
    s3.fail_each_kind(["500 Oops"])
    assert steps(pipeline(source)) == steps(pipeline(tmp_path / "tokens"))


def test_an_expired_token_is_retried_whatever_the_reads_buffer_held(s3, tmp_path, monkeypatch):
    """Arrow receives the error into that buffer, and parses what lay there before along with it."""
    writers.llmq(tmp_path / "a.bin", range(16))
    url = s3.upload(tmp_path)
    monkeypatch.setattr(pa, "allocate_buffer", lambda size: pa.py_buffer(bytearray(b"x" * size)))
    s3.fail_each_kind(["400 Expired"])
    assert steps(pipeline(url)) == steps(pipeline(tmp_path))


def test_the_commands_give_the_same_on_a_store_that_fails(s3, tmp_path):
    url = s3.upload(folder := outages.write_sources(tmp_path / "data") / "parquet")
    configs = {place: command.config(tmp_path / name, place) for name, place in [("a", url), ("b", str(folder))]}
    for name, *options in ["plan"], ["show", "--step", 3], ["check"], ["inspect"]:
        s3.fail_each_kind(["503 Slow Down", "reset"])
        remote, local = (
            command.text(name, place if name == "inspect" else config, *options, "--json")
            for place, config in configs.items()
        )
        assert remote.replace(url, str(folder)).replace('"data"', '"parquet"') == local.replace('"data"', '"parquet"')
        assert 4 in s3.faults.values()
    writers.write(configs[url], configs[url].read_text() + "storage: {retry_seconds: 0}\n")
    s3.failure = lambda environ: "503 Slow Down"
    assert "storage.retry_seconds (0)" in command.text("check", configs[url], status=1)


def http_error(status):
    response = requests.Response()
    response.status_code = status
    return requests.HTTPError(response=response)


def caused(error, cause):
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    ("error", "passes"),
    [
        (httpx.ReadTimeout("slow"), True),
        (httpx.ConnectError("refused"), True),
        (caused(OSError("wrapped"), http_error(503)), True),
        (OSError(errno.ENETUNREACH, "down"), True),
        (http_error(429), True),
        (http_error(401), False),
        (PermissionError("SLOW_DOWN.jsonl"), False),
    ],
    ids=repr,
)
def test_failures_of_other_file_systems(tmp_path, monkeypatch, error, passes):
    source = pipeline(spy.corpus(tmp_path, 1))
    expected, errors, open_file = steps(source), [error], spy.SpyFileSystem._open

    def open_failing(*arguments, **options):
        if errors:
            raise errors.pop()
        return open_file(*arguments, **options)

    monkeypatch.setattr(spy.SpyFileSystem, "_open", open_failing)
    if passes:
        assert steps(source, read_ahead=0) == expected
    else:
        with pytest.raises(raypipe.DataError, match="00.jsonl cannot be read"):
            steps(source, read_ahead=0)
    assert not errors


def test_pauses_grow_with_jitter_and_end_at_the_limit(monkeypatch, caplog):
    now, tries, sleep, own_thread = 0, [], time.sleep, threading.current_thread()

    def pass_time(seconds):
        nonlocal now
        if threading.current_thread() is own_thread:
            now += seconds
        else:
            sleep(seconds)

    def request():
        tries.append(now)
        raise TimeoutError("late")

    monkeypatch.undo()  # This test is about the real pauses.
    monkeypatch.setattr(time, "sleep", pass_time)
    monkeypatch.setattr(time, "monotonic", lambda: now)
    monkeypatch.setattr(retrying, "_warned_at", -math.inf)
    with caplog.at_level(logging.WARNING), pytest.raises(raypipe.StorageError, match="^It fails: late. The store"):
        retrying.with_retries(request, "It fails", 900, checks=[lambda: None])
    pauses = [later - earlier for earlier, later in itertools.pairwise(tries)]
    assert sum(pauses) == pytest.approx(900)
    assert max(pauses[:3]) < 1 < 10 < max(pauses) <= 30
    assert len(set(pauses)) == len(pauses)
    assert 10 < len(caplog.messages) <= 31
