"""Remote reads, kept on local disk for all the processes of a node.

An entry is one block of one version of a file, with a checksum. Its own file's time is that of its last use. So a hit
takes no lock, and whatever a crash, a full disk or another process leaves of an entry is either right or a miss.
"""

import hashlib
import io
import logging
import math
import os
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from itertools import accumulate, groupby

import numpy as np
from filelock import FileLock

from raypipe.util.arrays import Array
from raypipe.util.cache import cache_folder

logger = logging.getLogger(__name__)

_ENTRY_BYTES, _CHECK_BYTES = 2**16, 4
BLOCK_BYTES = _ENTRY_BYTES - _CHECK_BYTES
"""A block is a quarter of a piece, so little is fetched in vain. With its checksum it fills whole pages of a disk."""
_PAGE_BYTES = 4096
_SUBFOLDERS = 256
_SAMPLE_ENTRIES = 1024
_LEAST_DROPPED = 1 / 16
"""The share of a sample that goes at once, so that a scan makes room for many writes."""
_LOCK_SECONDS = 10
"""A process that is stopped keeps its locks, so the others must be able to go on without them."""

Bytes = bytes | memoryview


class CachedReads(io.RawIOBase):
    """A file whose bytes come from the cache, or else from `fetch(offset, size)`. `key` names this version of it."""

    def __init__(self, key: str, size: int, fetch: Callable[[int, int], memoryview], folder: str, limit: int) -> None:
        self._key, self._size, self._fetch = key, size, fetch
        self._cache = DiskCache(f"{cache_folder()}/{folder}", limit)
        self._position = 0
        self._last: dict[int, Bytes] = {}
        """The block that the last read ended in, where the next is likely to start."""

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        start, stop = self._position, self._size if size < 0 else min(self._position + size, self._size)
        if start >= stop:
            return b""
        blocks = self._blocks(range(start // BLOCK_BYTES, (stop - 1) // BLOCK_BYTES + 1))
        blocks[-1] = blocks[-1][: (stop - 1) % BLOCK_BYTES + 1]
        blocks[0] = blocks[0][start % BLOCK_BYTES :]
        self._position = stop
        return b"".join(blocks)

    def _blocks(self, numbers: range) -> list[Bytes]:
        blocks = {number: self._last.get(number) or self._cache.get(self._name(number)) for number in numbers}
        if missing := [number for number, block in blocks.items() if not block]:
            # Ranks make the same reads at about the same time, and neighbouring reads share the blocks at their ends.
            # One fetches, and the others then find the blocks.
            with self._cache.turn(self._name(missing[0]), self._name(missing[-1])):
                blocks = {number: block or self._cache.get(self._name(number)) for number, block in blocks.items()}
                for run in [list(run) for is_held, run in groupby(numbers, lambda n: bool(blocks[n])) if not is_held]:
                    blocks.update(self._fetch_run(run))
        self._last = {numbers[-1]: bytes(blocks[numbers[-1]])}  # A copy, as a view would keep all of its run alive.
        return list(blocks.values())

    def _fetch_run(self, numbers: list[int]) -> dict[int, Bytes]:
        start = numbers[0] * BLOCK_BYTES
        data = self._fetch(start, min(len(numbers) * BLOCK_BYTES, self._size - start))
        blocks: dict[int, Bytes] = {number: data[number * BLOCK_BYTES - start :][:BLOCK_BYTES] for number in numbers}
        self._cache.put({self._name(number): block for number, block in blocks.items()})
        return blocks

    def _name(self, number: int) -> str:
        return hashlib.sha256(f"{self._key} {BLOCK_BYTES} {number}".encode()).hexdigest()[:32]


class DiskCache:
    """Entries under a limit on their size. Their names are hashes in hex, and the first two digits pick a subfolder.

    A ledger has the bytes in each subfolder, followed by where the last sample ended. Writers hold its lock, and
    enter bytes before they write them. One that dies thus leaves a count too high, which the next scan corrects.

    Paths are strings and calls are those of `os`, since `pathlib` would cost more than the disk does.
    """

    def __init__(self, folder: str, limit: int) -> None:
        self._folder = folder
        self._limit = limit - _PAGE_BYTES  # The ledger takes one.

    def get(self, name: str) -> Bytes:
        """Gives no bytes if the entry is missing or damaged."""
        return _load(self._path(name))

    def put(self, entries: dict[str, Bytes]) -> None:
        """Store as many as the limit and the disk allow."""
        ends = accumulate(_on_disk(len(data) + _CHECK_BYTES) for data in entries.values())
        paths = {self._path(name): entries[name] for name, end in zip(entries, ends) if end <= self._limit}
        if not (sealed := {path: _checksum(path, data) + data for path, data in paths.items()}):
            return
        try:
            with self._lock("ledger"):
                self._reserve({path: _on_disk(len(data)) for path, data in sealed.items()})
                for path, data in sealed.items():
                    _save(path, data)
        except OSError as error:
            cause = error.strerror or "another process keeps it locked"
            warn_once(
                f"The disk cache in {self._folder} cannot be written ({cause}), so reads are fetched again. "
                "Lower storage.cache_bytes, or set RAYPIPE_CACHE_DIR to another folder."
            )

    @contextmanager
    def turn(self, *names: str) -> Iterator[None]:
        """Wait for whoever is fetching these entries, if that is possible. Names share 4,096 locks, taken in order."""
        with ExitStack() as stack:
            with suppress(OSError):
                for lock in sorted({name[:3] for name in names}):
                    stack.enter_context(self._lock(lock))
            yield

    def _lock(self, name: str) -> FileLock:
        """The lock holds against threads as well as processes. The system frees it when its holder dies."""
        return FileLock(f"{self._folder}/locks/{name}", _LOCK_SECONDS)

    def _reserve(self, sizes: dict[str, int]) -> None:
        if stored := _load(ledger_path := f"{self._folder}/ledger"):
            ledger = np.frombuffer(stored, np.int64).copy()
        else:
            with suppress(FileNotFoundError):
                os.unlink(ledger_path)
            ledger = np.zeros(_SUBFOLDERS + 1, np.int64)
            for subfolder in range(_SUBFOLDERS):
                self._scan(ledger, subfolder)
        for path in sizes:  # One that is there already, damaged or from a neighbouring read, must not count twice.
            with suppress(FileNotFoundError):
                _drop(ledger, path, os.stat(path).st_size)
        while ledger[:-1].sum() > (allowed := self._limit - sum(sizes.values())):
            self._make_room(ledger, allowed)
        for path, size in sizes.items():
            ledger[_subfolder_of(path)] += size
        _save(ledger_path, _checksum(ledger_path, counts := ledger.tobytes()) + counts)

    def _make_room(self, ledger: Array, allowed: int) -> None:
        """Drop the oldest entries of the next few subfolders. Names are hashes, so those are a fair sample of all."""
        sample: list[tuple[int, str, int]] = []
        for _ in range(_SUBFOLDERS):
            ledger[-1] = subfolder = (ledger[-1] + 1) % _SUBFOLDERS
            sample += self._scan(ledger, subfolder) if ledger[subfolder] else []
            if len(sample) >= _SAMPLE_ENTRIES:
                break
        if (used := ledger[:-1].sum()) > allowed:
            for _, path, size in sorted(sample)[: math.ceil(len(sample) * max(1 - allowed / used, _LEAST_DROPPED))]:
                _drop(ledger, path, size)

    def _scan(self, ledger: Array, subfolder: int) -> list[tuple[int, str, int]]:
        """Count a subfolder anew, and give the time, path and size of each entry."""
        found = []
        with suppress(FileNotFoundError), os.scandir(f"{self._folder}/{subfolder:02x}") as entries:
            found = [(entry.stat().st_mtime_ns, entry.path, entry.stat().st_size) for entry in entries]
        ledger[subfolder] = sum(_on_disk(size) for *_, size in found)
        return found

    def _path(self, name: str) -> str:
        return f"{self._folder}/{name[:2]}/{name}"


@cache
def warn_once(message: str) -> None:
    logger.warning("%s", message)


def _load(path: str) -> Bytes:
    with suppress(OSError), _closing(os.open(path, os.O_RDONLY)) as descriptor:
        stored = memoryview(os.read(descriptor, _ENTRY_BYTES))
        if stored[:_CHECK_BYTES] == _checksum(path, data := stored[_CHECK_BYTES:]):
            _touch(descriptor)
            return data
    return b""


def _save(path: str, data: bytes) -> None:
    """Writes in place, so that the ledger can be kept up on a full disk."""
    with _closing(_create(path)) as descriptor:
        while data:
            data = data[os.write(descriptor, data) :]
        _touch(descriptor)


def _drop(ledger: Array, path: str, size: int) -> None:
    os.unlink(path)
    ledger[_subfolder_of(path)] = max(ledger[_subfolder_of(path)] - _on_disk(size), 0)


def _create(path: str) -> int:
    """Creates a file for this user alone, as others may have no right to the data."""
    try:
        return os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
    except FileNotFoundError:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        return os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)


@contextmanager
def _closing(descriptor: int) -> Iterator[int]:
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _touch(descriptor: int) -> None:
    """The system's own stamps are too coarse to put uses in order."""
    with suppress(OSError):
        os.utime(descriptor, ns=(now := time.time_ns(), now))


def _checksum(path: str, data: Bytes) -> bytes:
    """The checksum covers the name, so that no entry can pass for another."""
    return zlib.crc32(data, zlib.crc32(os.path.basename(path).encode())).to_bytes(_CHECK_BYTES)


def _subfolder_of(path: str) -> int:
    return int(path.rsplit("/", 2)[1], 16)


def _on_disk(size: int) -> int:
    return -(-size // _PAGE_BYTES) * _PAGE_BYTES
