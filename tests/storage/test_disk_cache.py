"""The disk cache of remote reads: what it saves, what it holds, and that no mishap gives wrong bytes."""

import fcntl
import logging
import multiprocessing
import os
import pickle
import random
import resource
import shutil
import threading
import time
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace

import fsspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

import raypipe
from raypipe import DataError
from raypipe.errors import refuse
from raypipe.storage import disk_cache
from raypipe.storage.disk_cache import BLOCK_BYTES as BLOCK
from raypipe.storage.listing import list_path
from tests import s3 as s3_server
from tests import spy, writers
from tests.formats.test_formats import BYTES, FLAT, INDEXED, STORED, TABLES
from tests.support import plain, python, run

pytestmark = pytest.mark.slow

ENTRY, LEDGER = 2**16, 4096
DATA = random.Random(0).randbytes(20 * BLOCK + 1234)


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("RAYPIPE_CACHE_DIR", str(folder := tmp_path_factory.mktemp("cache")))
    disk_cache.warn_once.cache_clear()
    return folder / "reads"


@pytest.fixture
def s3(monkeypatch):
    with s3_server.serve(monkeypatch) as server:
        yield server


def listed(url, cache_bytes=2**30):
    return list_path(str(url), raypipe.StorageConfig(cache_bytes=cache_bytes), refuse).files[0]


def remote(folder, data=DATA, cache_bytes=2**30):
    return listed(f"spy://{writers.write(folder / 'a.bin', data)}", cache_bytes)


def read(file, offset=0, size=None):
    with file.open() as opened:
        return opened.array(offset, file.size - offset if size is None else size, "u1").tobytes()


def opens(folder):
    return len(spy.reads(folder, in_task=False)) if (folder / "_reads").exists() else 0


def fetches(file, folder, block):
    """Whether reading this block goes to the store."""
    before = opens(folder)
    assert read(file, block * BLOCK, 10) == DATA[block * BLOCK :][:10]
    return opens(folder) > before


def entries(cache):
    return sorted(cache.glob("??/*"))


def held(cache):
    return sum(-(-path.stat().st_size // 4096) * 4096 for path in cache.rglob("*") if path.is_file())


def shuffled(source, cache_bytes, tokenizer=None, seq_len=8, window_bytes=64):
    return raypipe.Pipeline(
        sources=source,
        tokenizer=tokenizer,
        order={"window_bytes": window_bytes},
        packing={"seq_len": seq_len},
        batch={"global_size": 8},
        storage={"cache_bytes": cache_bytes},
    )


def stream(source, **options):
    return list(map(plain, run(source, **options)))


TEXT = {
    "csv": lambda path: writers.write(path / "a.csv", "text\n" + "".join(f"row {n}\n" for n in range(40))),
    "text": lambda path: [writers.write(path / f"{n}.txt", f"file {n}" * 9) for n in range(5)],
}
FORMATS = {
    **{name: lambda path, name=name: TABLES[name](path, "input_ids", STORED) for name in TABLES},
    **{name: lambda path, name=name: FLAT[name](path, writers.flat(STORED)) for name in FLAT},
    **INDEXED,
    **TEXT,
}
QUICK = ["parquet", "arrow file", "arrow stream", "gzip", "megatron uint16", "nanogpt", "csv"]


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in FORMATS]
)
def test_every_format_gives_the_same_stream_and_opens_nothing_in_a_second_epoch(tmp_path, monkeypatch, name):
    monkeypatch.setattr(disk_cache, "BLOCK_BYTES", 101)  # So that these small files span many.
    written, tokenizer = FORMATS[name](tmp_path), BYTES if name in TEXT else None
    source = (written if isinstance(written, dict) else {}) | {"path": f"spy://{tmp_path}"}
    with shuffled(source, 2**30, tokenizer).loader(engine="local") as loader:
        batches = list(loader)
        first = opens(tmp_path)
        batches += loader
    assert 0 < first == opens(tmp_path)
    assert list(map(plain, batches)) == stream(shuffled(source, 0, tokenizer), epochs=2)


@given(
    st.sampled_from([1, LEDGER + ENTRY, 5 * ENTRY, 2**30]),
    st.lists(st.tuples(st.integers(0, 21), st.integers(-1, 1), st.integers(0, 7), st.integers(-1, 1)), min_size=4),
)
def test_any_reads_give_the_files_bytes_within_the_limit(folder, monkeypatch, limit, reads):
    monkeypatch.setenv("RAYPIPE_CACHE_DIR", str(cache := folder()))
    with remote(folder(), cache_bytes=limit).open() as opened:
        for block, shift, blocks, more in reads:
            offset, size = min(max(block * BLOCK + shift, 0), len(DATA)), max(blocks * BLOCK + more, 0)
            opened.handle.seek(offset)
            assert opened.handle.read_buffer(size).to_pybytes() == DATA[offset : offset + size]
            assert opened.handle.tell() == min(offset + size, len(DATA))
            assert held(cache) <= limit


def test_nothing_is_cached_by_default_nor_of_local_files_or_those_with_no_time(tmp_path, cache, caplog):
    assert read(remote(tmp_path, cache_bytes=0)) == read(listed(tmp_path / "a.bin")) == DATA
    assert not caplog.messages
    for data in b"one", b"two":
        fsspec.filesystem("memory").pipe("/timeless.bin", data)
        assert read(listed("memory://timeless.bin")) == data
    assert not cache.exists()
    (message,) = caplog.messages
    assert "does not apply to these memory:// files" in message


def test_the_least_recently_used_goes_first(tmp_path):
    file = remote(tmp_path, cache_bytes=LEDGER + 4 * ENTRY)
    uses = [0, 1, 2, 3, 0, 4, 0, 2, 3, 4, 1, 0]
    assert [block for block in uses if fetches(file, tmp_path, block)] == [0, 1, 2, 3, 4, 1, 0]


def test_a_large_cache_makes_room_from_samples_and_keeps_what_is_recent(cache, monkeypatch):
    generator, scans, scandir = random.Random(0), Counter(), os.scandir
    names = [generator.randbytes(16).hex() for _ in range(5000)]
    store = disk_cache.DiskCache(str(cache), LEDGER + 3000 * 4096)
    store.put(dict.fromkeys(names[:3000], b"old"))
    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", lambda path: scans.update([first]) or scandir(path))
        for first in range(3000, 5000, 20):
            store.put(dict.fromkeys(names[first : first + 20], b"new"))
    assert 0 < max(scans.values()) < 128  # The cache has 256 subfolders.
    assert len(scans) < 50  # One scan makes room for several of the hundred writes.
    assert all(store.get(name) == b"new" for name in names[3000:])
    assert 2950 <= len(entries(cache)) <= 3000


def test_a_lower_limit_shrinks_the_cache_at_the_next_write(tmp_path, cache):
    read(file := remote(tmp_path), 0, 19 * BLOCK)
    assert fetches(replace(file, storage=raypipe.StorageConfig(cache_bytes=LEDGER + 3 * ENTRY)), tmp_path, 19)
    assert held(cache) == LEDGER + 3 * ENTRY


DAMAGES = {
    "flipped bit": lambda path, other: path.write_bytes((data := path.read_bytes())[:-1] + bytes([data[-1] ^ 1])),
    "truncated": lambda path, other: os.truncate(path, 100),
    "emptied": lambda path, other: os.truncate(path, 0),
    "zeroed": lambda path, other: path.write_bytes(bytes(path.stat().st_size)),
    "another's bytes": lambda path, other: shutil.copy(other, path),
    "deleted": lambda path, other: path.unlink(),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_entry_is_fetched_once_more(tmp_path, cache, damage):
    read(file := remote(tmp_path))
    DAMAGES[damage](*entries(cache)[:2])
    assert read(file) == read(file) == DATA
    assert opens(tmp_path) == 2


@pytest.mark.parametrize("damage", DAMAGES)
def test_the_limit_outlives_a_damaged_ledger(tmp_path, cache, damage):
    read(file := remote(tmp_path, cache_bytes=LEDGER + 4 * ENTRY), 0, 4 * BLOCK)
    DAMAGES[damage](cache / "ledger", entries(cache)[0])
    assert [block for block in (4, 1, 2, 3, 4) if fetches(file, tmp_path, block)] == [4]
    assert held(cache) == file.storage.cache_bytes


def test_the_folder_may_be_deleted_under_an_open_file(tmp_path, cache):
    with remote(tmp_path).open() as opened:
        first = opened.handle.read(3 * BLOCK)
        shutil.rmtree(cache.parent)
        assert first + opened.handle.read() == DATA
    assert len(entries(cache)) == 18


def test_a_folder_that_cannot_be_made_costs_one_warning(tmp_path, monkeypatch, caplog):
    file = remote(tmp_path)
    monkeypatch.setenv("RAYPIPE_CACHE_DIR", str(tmp_path / "a.bin" / "cache"))
    assert read(file) == read(file) == DATA
    ((_, level, message),) = caplog.record_tuples
    assert level == logging.WARNING
    assert "cannot be written (Not a directory)" in message


def test_writes_that_fail_midway_as_on_a_full_disk_lose_no_room(tmp_path, cache):
    file = remote(tmp_path, DATA[: 4 * BLOCK], LEDGER + 4 * ENTRY)
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (ENTRY // 2, before[1]))
    try:
        found = [read(file) for _ in range(3)]
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert [path.stat().st_size for path in entries(cache)] == [ENTRY // 2]
    assert [*found, read(file), read(file)] == [DATA[: 4 * BLOCK]] * 5
    assert opens(tmp_path) == 4


def test_locks_that_are_never_released_only_keep_reads_from_being_stored(tmp_path, cache, monkeypatch):
    monkeypatch.setattr(disk_cache, "_LOCK_SECONDS", 0.01)
    read(file := remote(tmp_path))
    entries(cache)[0].unlink()
    with ExitStack() as stack:
        for path in (cache / "locks").iterdir():
            fcntl.flock(stack.enter_context(path.open()), fcntl.LOCK_EX)
        assert read(file) == DATA
    assert len(entries(cache)) == 20


def test_a_changed_file_is_never_stored_or_served_as_the_other_version(tmp_path):
    old, path = remote(tmp_path), tmp_path / "a.bin"
    read(old, 0, BLOCK)
    with old.open() as opened:
        opened.array(BLOCK, 1, "u1")
        path.write_bytes(DATA[::-1])
        os.utime(path, ns=(0, old.mtime_ns + 10**9))
        with pytest.raises(DataError, match="a.bin changed during the run"):
            opened.handle.read()
    assert read(listed(old.url)) == DATA[::-1]
    path.write_bytes(DATA)
    os.utime(path, ns=(0, old.mtime_ns))
    assert read(old) == DATA


def test_ranks_that_miss_together_fetch_once(tmp_path, monkeypatch):
    file, together, turn = remote(tmp_path), threading.Barrier(4, timeout=30), disk_cache.DiskCache.turn
    monkeypatch.setattr(disk_cache.DiskCache, "turn", lambda *arguments: (together.wait(), turn(*arguments))[1])
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(read, [file] * 4)) == [DATA] * 4
    assert opens(tmp_path) == 1


def read_at_random(file, seed, dies_at):
    """In four threads. The process dies, with the ledger's lock, halfway through one of its writes."""
    write, writes = os.write, iter(range(10**6))

    def write_or_die(descriptor, data):
        if len(data) > 1000 and next(writes) == dies_at:
            write(descriptor, data)
            os.ftruncate(descriptor, 1000)
            os._exit(9)
        return write(descriptor, data)

    def check(offset):
        assert read(file, offset, 2 * BLOCK) == DATA[offset : offset + 2 * BLOCK]

    os.write = write_or_die
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(check, random.Random(seed).sample(range(18 * BLOCK), 100)))


def test_the_limit_holds_while_processes_write_and_die(tmp_path, cache):
    file = remote(tmp_path, cache_bytes=LEDGER + 8 * ENTRY)
    read(file)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    processes = [context.Process(target=read_at_random, args=(file, *job)) for job in enumerate([-1, -1, 20, 21, 22])]
    for process in processes:
        process.start()
    sizes = []
    while any(process.is_alive() for process in processes):
        with (cache / "locks" / "ledger").open() as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # Or a listing could count both an entry and its successor.
            sizes.append(sum(path.stat().st_size for path in entries(cache)))
        time.sleep(0.01)
    assert [process.exitcode for process in processes] == [0, 0, 9, 9, 9]
    assert max(*sizes, held(cache)) <= file.storage.cache_bytes
    for _ in range(2):
        before = opens(tmp_path)
        assert read(file, 0, 8 * BLOCK) == DATA[: 8 * BLOCK]
    assert opens(tmp_path) == before


def ranged_gets(s3):
    """The ranges that are asked for from now on."""
    seen = []
    s3.failure = lambda environ: seen.append(environ["HTTP_RANGE"]) if "HTTP_RANGE" in environ else None
    return seen


def test_only_missing_blocks_are_fetched_and_neighbours_in_one_request(s3, tmp_path):
    writers.write(tmp_path / "a.bin", DATA)
    file, gets = listed(s3.upload(tmp_path, uuid.uuid4().hex)), ranged_gets(s3)
    read(file, 5 * BLOCK + 7, 8)
    assert read(file, BLOCK + 1) == DATA[BLOCK + 1 :]
    spans = (5 * BLOCK, 6 * BLOCK), (BLOCK, 5 * BLOCK), (6 * BLOCK, len(DATA))
    assert gets == [f"bytes={start}-{stop - 1}" for start, stop in spans]
    s3.requests.clear()
    assert read(pickle.loads(pickle.dumps(file)), 2 * BLOCK) == DATA[2 * BLOCK :]
    assert not s3.requests


def test_s3_is_read_about_once_for_all_epochs_ranks_and_processes(s3, tmp_path):
    generator = random.Random(0)
    documents = [generator.choices(range(50_000), k=generator.randint(1, 2000)) for _ in range(2000)]
    writers.megatron(tmp_path / "a.bin", documents)
    url, sizes = s3.upload(tmp_path, uuid.uuid4().hex), {"seq_len": 2048, "window_bytes": 2**21}
    s3.sent.clear()
    with shuffled(url, 2**23, **sizes).loader(engine="local") as loader:
        batches = list(loader)
        assert 1 < sum(s3.sent.values()) / sum(path.stat().st_size for path in tmp_path.iterdir()) < 1.5
        gets = ranged_gets(s3)
        batches += loader
    expected = run(shuffled(tmp_path, 0, **sizes), epochs=2)
    assert [batch["input_ids"].tolist() for batch in batches] == [batch["input_ids"].tolist() for batch in expected]
    other_rank = f"run(shuffled({url!r}, 2**23, **{sizes}), rank=1, world_size=2)"
    assert int(python("-c", f"from {__name__} import run, shuffled; print(len({other_rank}))")) > 10
    assert not gets


def test_an_object_that_is_replaced_at_once_is_read_anew(s3):
    s3.client.create_bucket(Bucket=(bucket := uuid.uuid4().hex))
    for data in b"one", b"two", b"six":
        s3.client.put_object(Bucket=bucket, Key="a.bin", Body=data)
        assert read(listed(f"s3://{bucket}/a.bin")) == data


def test_two_stores_with_one_url_share_no_entry(s3, tmp_path, monkeypatch):
    writers.write(tmp_path / "a.bin", DATA)
    read(first := listed(url := s3.upload(tmp_path, uuid.uuid4().hex)))
    with s3_server.serve(monkeypatch) as other:  # It serves the same buckets at another port.
        gets = ranged_gets(other)
        second = listed(url)
        assert (second.url, second.size, second.mtime_ns) == (first.url, first.size, first.mtime_ns)
        assert read(second) == DATA
    assert len(gets) == 1
