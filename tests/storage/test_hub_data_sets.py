"""A data set on the hub: its name, access to it, what reading it costs, and the caches that spare that."""

import json
import os
import pickle
import random
import shutil
import socket
import time
from pathlib import Path
from types import SimpleNamespace

import httpx2
import pytest
import yaml
from huggingface_hub import constants, hf_hub_download, snapshot_download

import raypipe
from raypipe import ConfigError, DataError, StorageError
from tests import writers
from tests.hub import assert_on_loopback, keeping_data_sets_on_loopback
from tests.outages import with_storage
from tests.support import pipeline, python, refusal, run, texts

REPO, BYTES = "some/data", {"type": "byte"}


def lines(*texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()


def noise(count, size, seed=0):
    generator = random.Random(seed)
    return [generator.randbytes(size // 2).hex() for _ in range(count)]


def push_parquet(hub, folder, files=2, rows=8, size=20):
    paths = [
        writers.parquet(folder / f"train-{n:05}-of-{files:05}.parquet", rows // 4, text=noise(rows, size, n))
        for n in range(files)
    ]
    hub.push(REPO, {f"data/{path.name}": path.read_bytes() for path in paths})
    return [text for n in range(files) for text in noise(rows, size, n)]


def reads(hub):
    return [url for url in hub.requests if "/resolve/" in url] + hub.cdn.requests


def forget_requests(hub):
    hub.requests.clear()
    hub.cdn.requests.clear()


def clear_own_caches():
    shutil.rmtree(os.environ["RAYPIPE_CACHE_DIR"], ignore_errors=True)


def test_no_process_of_a_test_asks_for_a_data_set_unless_it_has_a_hub_of_its_own():
    assert os.environ["HF_DATASETS_OFFLINE"] == "1"
    assert python("-c", "import os; print(os.environ['HF_DATASETS_OFFLINE'])") == "1\n"
    assert "the hub is offline" in refusal("mistyped/folder")


def test_the_suites_guard_passes_on_only_models_and_loopback():
    sent, stopped = [], []
    send = keeping_data_sets_on_loopback(lambda _, request: sent.append(request.url), stopped)  # It sends nothing.
    allowed = ["http://127.0.0.1:1/api/datasets/a/b", "https://hub.invalid/a/b/resolve/main/config.json"]
    forbidden = ["https://hub.invalid/api/datasets/a/b", "https://datasets-server.hub.invalid/info"]
    for url in allowed:
        send(None, SimpleNamespace(url=url))
    for url in forbidden:
        with pytest.raises(AssertionError):
            send(None, SimpleNamespace(url=url))
    assert (sent, stopped) == (allowed, forbidden)


def test_a_name_means_the_hub_only_where_no_local_path_has_it(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    hub.push(REPO, {"a.jsonl": lines("hub")})
    writers.write(tmp_path / "some/notes.txt", "The owner's name is a folder here.")
    assert texts(REPO) == texts(f"hf://datasets/{REPO}") == ["hub"]
    assert pipeline(REPO).source_names == ["data"]
    assert "has no such repository" in (message := refusal("some/other"))
    assert "If a local path was meant, it does not exist" in message
    forget_requests(hub)
    for path in "./some/data", "some/data.jsonl", "some/data/more", "some/dat*":
        assert str(tmp_path) in refusal(path)
    writers.megatron(tmp_path / "some/tokens.bin", [[1, 2]])
    assert pipeline("some/tokens").num_tokens == 2
    writers.write(tmp_path / REPO / "a.jsonl", lines("local"))
    assert texts(REPO) == ["local"]
    assert not hub.requests


def test_a_configs_names_and_revisions(hub, tmp_path):
    commit = hub.push(REPO, {"a.jsonl": lines("first")})
    hub.push(REPO, {"a.jsonl": lines("second")})
    hub.push(REPO, {"a.jsonl": lines("converted")}, "refs/convert/parquet")
    found = [texts({"path": REPO, "revision": name}) for name in (commit, "main", "refs/convert/parquet")]
    assert found == [["first"], ["second"], ["converted"]]
    assert texts({"path": f"hf://datasets/{REPO}/*.jsonl", "revision": commit}) == ["first"]
    assert "no such branch, tag or commit" in refusal({"path": REPO, "revision": "none"})
    for path in tmp_path, f"hf://datasets/{REPO}@main":
        with pytest.raises(ConfigError, match="sources.revision applies to a repository on the hub"):
            pipeline({"path": path, "revision": "main"})
    settings = {"sources": {"path": REPO, "revision": commit}, "packing": {"seq_len": 8}, "batch": {"global_size": 1}}
    loaded = raypipe.Pipeline.from_yaml(
        writers.write(tmp_path / "a.yaml", yaml.safe_dump(settings | {"tokenizer": BYTES}))
    )
    assert list(raypipe.Pipeline(**dict(loaded.config)).texts()) == ["first"]


@pytest.mark.parametrize("place", ["environment", "login"])
def test_a_gated_data_set_takes_the_users_token_and_shows_it_to_nobody_else(hub, tmp_path, monkeypatch, place):
    expected, hub.gated[REPO] = push_parquet(hub, tmp_path, rows=64, size=4000), "hf_secret"
    assert "is gated. Ask for access" in refusal(REPO)
    if place == "login":
        writers.write(Path(constants.HF_TOKEN_PATH), "hf_secret")
    else:
        monkeypatch.setenv("HF_TOKEN", "hf_secret")
    assert texts(REPO) == expected
    assert hub.cdn.tokens == {""}
    with (source := pipeline(REPO, BYTES)).loader(engine="local") as loader:
        kept = json.dumps(loader.state_dict()) + repr(source.config) + str(pickle.dumps(source))
    assert "secret" not in kept


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("form", ["parquet", "jsonl", "jsonl.gz"])
def test_a_pass_fetches_each_byte_about_once_and_a_second_pass_none(hub, tmp_path, form, stream):
    for n in range(2):
        records = [{"text": text} for text in noise(512, 4000, n)]
        hub.push(REPO, {f"{n}.{form}": writers.table(tmp_path / f"{n}.{form}", records, 128).read_bytes()})

    def read():
        source = pipeline({"path": REPO, "stream": stream}, BYTES, seq_len=2**14, global_size=64, strategy="concat")
        return b"".join(batch["input_ids"].numpy().tobytes() for batch in run(source))

    first = read()
    assert hub.sent + hub.cdn.sent < 1.2 * sum(file.stat().st_size for file in tmp_path.iterdir())
    assert len(reads(hub)) <= 30
    assert form == "jsonl" or len(hub.requests) <= 8  # A file's later reads go straight to the other server.
    forget_requests(hub)
    assert read() == first
    assert len(hub.requests) == 1
    assert not reads(hub)


def test_row_groups_that_share_a_block_of_the_cache_fetch_it_once(hub, tmp_path):
    path = writers.parquet(tmp_path / "a.parquet", 10, text=noise(400, 4000))
    hub.push(REPO, {"a.parquet": path.read_bytes()})
    assert texts(REPO) == noise(400, 4000)
    assert hub.cdn.sent < 1.2 * path.stat().st_size


def test_columns_that_are_not_read_are_not_fetched(hub, tmp_path):
    path = writers.parquet(tmp_path / "a.parquet", 256, text=noise(512, 4000), page=noise(512, 8000, 1))
    hub.push(REPO, {"a.parquet": path.read_bytes()})
    assert texts(REPO) == noise(512, 4000)
    assert hub.cdn.sent < 1.2 * 512 * 4000


def test_an_expired_link_is_asked_for_again(hub, tmp_path):
    expected = push_parquet(hub, tmp_path)
    source = with_storage(pipeline(REPO, BYTES), cache_bytes=0)
    assert list(source.texts()) == expected
    hub.signature = "second"
    assert list(source.texts()) == expected


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["start", "reads"])
def test_the_time_that_a_429_names_is_waited_for(hub, stage):
    hub.push(REPO, {"a.jsonl": lines("one")})
    source = with_storage(pipeline(REPO, BYTES), cache_bytes=0)
    if stage == "reads":
        assert source.num_samples == 1
    hub.closed_until = time.monotonic() + 2
    with source.loader(engine="local", read_ahead=0) as loader:
        assert len(list(loader)) == 1
    assert hub.refused <= 1
    hub.closed_until = time.monotonic() + 300
    with pytest.raises(StorageError, match="429"):
        run(with_storage(source, retry_seconds=0.01))


@pytest.mark.slow
def test_many_files_are_listed_once_and_no_task_carries_the_listing(hub):
    hub.push(REPO, {f"data/{n // 100}/train-{n}.jsonl": lines(str(n)) for n in range(3000)})
    for pages in 4, 0:
        source = pipeline({"path": REPO, "stream": True}, BYTES)
        assert len(source.files) == 3000
        assert sum("/tree/" in url for url in hub.requests) == pages
        assert len(reads(hub)) < 100
        forget_requests(hub)
    assert len(pickle.dumps(source._plan()[0].shards[0])) < 5000


@pytest.mark.parametrize("variable", ["HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE"])
@pytest.mark.parametrize("has_tree", [True, False])
def test_files_in_the_hubs_own_cache_are_read_from_there_also_offline(hub, tmp_path, monkeypatch, variable, has_tree):
    expected = push_parquet(hub, tmp_path)
    assert_on_loopback()
    if has_tree:
        snapshot = Path(snapshot_download(REPO, repo_type="dataset"))
    else:  # `datasets` downloads one file at a time, which leaves no list of them.
        copies = [
            hf_hub_download(REPO, name, repo_type="dataset") for name in hub.commits[REPO, hub.branches[REPO, "main"]]
        ]
        snapshot = Path(copies[0]).parents[1]
    hub.push(REPO, {"notes.md": b"A later commit."})
    forget_requests(hub)
    assert texts(REPO) == expected
    assert not reads(hub)

    clear_own_caches()
    if variable == "HF_HUB_OFFLINE":
        monkeypatch.setattr(constants, variable, True)
    monkeypatch.setenv(variable, "1")
    forget_requests(hub)
    assert texts(REPO) == texts({"path": REPO, "revision": snapshot.name}) == expected
    assert "has never fetched" in refusal({"path": REPO, "revision": "other"})
    lost = next(snapshot.glob("data/*"))
    lost.resolve().unlink()
    lost.unlink()
    assert ("is in no cache of this machine" if has_tree else "has only 1 of the 2 files") in refusal(REPO)
    assert not hub.requests


def test_what_a_run_has_read_serves_offline(hub, tmp_path, monkeypatch):
    expected = push_parquet(hub, tmp_path)
    assert texts(REPO) == expected
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    forget_requests(hub)
    assert texts(REPO) == expected
    assert not hub.requests + hub.cdn.requests


def test_without_a_network_a_download_is_read_and_a_mistyped_path_is_refused_at_once(hub, tmp_path, monkeypatch):
    expected = push_parquet(hub, tmp_path)
    snapshot_download(REPO, repo_type="dataset")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{closed.getsockname()[1]}")
        assert texts(REPO) == expected
        with pytest.raises(DataError, match="cannot be reached.*local path was meant") as caught:
            texts("mistyped/folder")
    assert not isinstance(caught.value, StorageError)


def test_behind_a_firewall_that_drops_connections_a_download_is_read(hub, tmp_path, monkeypatch):
    def drop(*_):
        raise httpx2.ConnectTimeout("timed out")

    expected = push_parquet(hub, tmp_path)
    snapshot_download(REPO, repo_type="dataset")
    monkeypatch.setattr(httpx2.HTTPTransport, "handle_request", drop)
    assert list(with_storage(pipeline(REPO, BYTES), retry_seconds=0).texts()) == expected
    with pytest.raises(StorageError, match="timed out"):  # The hub may only be slow, so this one is tried again.
        list(with_storage(pipeline("some/other", BYTES), retry_seconds=0).texts())
