"""A repository on the hub is read at one commit. There and over HTTP, a failed request is never a missing file."""

import itertools
import json
import pickle

import pytest

import raypipe
from raypipe import DataError, StorageError
from tests import hub as hub_server
from tests import writers
from tests.indexing import index
from tests.outages import with_storage
from tests.support import documents, pipeline, plain, run, segments_of, steps

REPO, URL = "some/data", "hf://datasets/some/data"


@pytest.fixture
def site(tmp_path):
    with hub_server.Site(tmp_path).running() as server:
        yield server


def lines(*ids):
    return "".join(json.dumps({"input_ids": [one] * 8}) + "\n" for one in ids).encode()


def firsts(source):
    return [ids[0] for ids in documents(source)]


@pytest.mark.parametrize("stream", [False, True])
def test_a_push_during_a_run_changes_nothing(hub, stream):
    hub.push(REPO, {f"data/{n}.jsonl": lines(*[n] * 8) for n in range(6)})
    source = pipeline({"path": URL, "stream": stream}, sampler="sequential", window_bytes=200)
    with source.loader(engine="local", read_ahead=0) as loader:
        batches = list(itertools.islice(loader, 1))
        hub.push(REPO, {f"data/{n}.jsonl": lines(*[9] * 8) for n in range(5)} | {"data/5.jsonl": None})
        batches += loader
    assert [ids[0] for batch in batches for ids in segments_of(batch)] == sorted(8 * list(range(6)))
    assert firsts({"path": URL, "stream": stream}) == [9] * 40


def test_tasks_read_the_commit_that_was_listed(hub):
    hub.push(REPO, {"a.jsonl": lines(1)})
    shard = pickle.dumps(pipeline(URL)._plan()[0].shards[0])
    hub.push(REPO, {"a.jsonl": lines(2)})
    assert pickle.loads(shard).file.head(99) == lines(1)


def test_names_states_and_caches_do_not_depend_on_the_commit(hub, tmp_path):
    files = {f"{folder}/x.jsonl": lines(*range(40)) for folder in "ab"}
    for name, data in files.items():
        writers.write(tmp_path / name, data)

    def made(root):
        return with_storage(pipeline({"path": [f"{root}/a", f"{root}/b"], "fraction": 0.5}), cache_bytes=10**6)

    hub.push(REPO, files)
    with made(URL).loader(engine="local") as loader:
        next(iter(loader))
        state, rest = loader.state_dict(), list(map(plain, loader))
    hub.push(REPO, {"notes.md": b"More."})
    hub.requests.clear()
    assert list(map(plain, run(made(URL), state=state))) == rest
    assert not [url for url in hub.requests if "/resolve/" in url]
    assert steps(made(URL)) == steps(made(tmp_path))
    assert [file.path for file in made(URL).files] == [f"{URL}/{name}" for name in files]


def test_a_path_may_name_a_revision(hub):
    commit = hub.push(REPO, {"a b.jsonl": lines(1)})
    hub.push(REPO, {"a b.jsonl": lines(2)})
    hub.push(REPO, {"a b.jsonl": lines(3)}, "refs/convert/parquet")
    hub.push(REPO, {"a b.jsonl": lines(4)}, "old/one")
    revisions = [f"@{commit}", "", "@refs/convert/parquet", "@old%2Fone"]
    assert [firsts(f"{URL}{revision}/*.jsonl") for revision in revisions] == [[1], [2], [3], [4]]
    for path, message in (f"{URL}@none", "Revision Not Found"), (f"{URL}s", "authenticated"), (f"{URL}/b", "not exist"):
        with pytest.raises(DataError, match=message):
            firsts(path)


@pytest.mark.parametrize("stream", [False, True])
def test_a_manifest_keeps_its_commit_until_it_is_indexed_again(hub, tmp_path, stream):
    hub.push(REPO, {"a.jsonl": lines(1)})
    index(source := {"path": URL, "manifest": tmp_path / "manifest", "stream": stream})
    hub.push(REPO, {"a.jsonl": lines(2), "b.jsonl": lines(3)})
    assert firsts(source) == [1]
    with pytest.raises(DataError, match="a.jsonl changed since the source's manifest was written"):
        index(source)
    hub.push(REPO, {"a.jsonl": lines(1)})
    index(source)
    assert firsts(source) == [1, 3]


@pytest.mark.parametrize("glob", ["", "/*/*.jsonl", "/**/*.jsonl"])
@pytest.mark.parametrize("place", ["hub", "site"])
def test_a_listing_that_fails_in_part_loses_no_file(request, tmp_path, place, glob):
    server, files = request.getfixturevalue(place), {f"data/{'ab'[n // 3]}/{n}.jsonl": lines(n) for n in range(6)}
    for name, data in files.items():
        writers.write(tmp_path / name, data)
    if place == "hub":
        server.push(REPO, files)
        server.page_size = 2
    path = f"{URL if place == 'hub' else server.url}/data{glob}"
    for pattern in ["cursor=2", "/tree/.*data"] if place == "hub" else ["data/b/?$", "4.jsonl"]:
        server.fail(pattern, 403)
        with pytest.raises(DataError, match="(?s)cannot be listed.*403"):
            firsts(path)
    server.fail(pattern, 503, times=1 if place == "hub" else 2)  # Over HTTP, a GET follows a HEAD that failed.
    assert firsts(path) == list(range(6))


@pytest.mark.parametrize("place", ["hub", "site"])
def test_a_mask_that_cannot_be_reached_is_not_taken_for_none(request, tmp_path, place):
    server = request.getfixturevalue(place)
    tokens = writers.raw(tmp_path / "input_ids.npy", range(1, 9))
    mask = writers.raw(tmp_path / "label_mask.npy", [0, 0, 0, 0, 1, 1, 1, 1], "u1")
    if place == "hub":
        server.push(REPO, {path.name: path.read_bytes() for path in (tokens, mask)})
    source = {"path": f"{URL if place == 'hub' else server.url}/input_ids.npy", "dtype": "uint16", "on_error": "skip"}
    expected = documents(source | {"path": tokens}, key="labels")
    assert expected[0].count(-100) == 4
    server.fail("label_mask", 503, times=2)
    assert documents(source, key="labels") == expected
    for status, error in (503, StorageError), (403, DataError), (401, DataError):
        server.fail("label_mask", status)
        with pytest.raises(error, match=f"(?s)cannot be read.*{status}"):
            run(with_storage(pipeline(source), retry_seconds=0.01, cache_bytes=0))


def test_over_http_a_file_that_is_not_found_is_missing(site, tmp_path):
    writers.raw(tmp_path / "input_ids.npy", range(1, 9))
    assert documents({"path": f"{site.url}/input_ids.npy", "dtype": "uint16"}) == [list(range(1, 9))]
    with pytest.raises(DataError, match=f"^{site.url}/other.jsonl does not exist"):
        firsts(f"{site.url}/other.jsonl")


def test_over_http_a_change_during_a_run_is_an_error(site, tmp_path):
    path = writers.write(tmp_path / "a.jsonl", lines(1))
    with pipeline(f"{site.url}/a.jsonl").loader(engine="local") as loader:
        writers.write(path, lines(2))
        with pytest.raises(raypipe.DataError, match=f"^{site.url}/a.jsonl changed during the run"):
            list(loader)
