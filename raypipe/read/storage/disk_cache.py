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
from itertools import groupby
from pathlib import Path

import numpy as np
from filelock import FileLock

from raypipe.util.arrays import Array
from raypipe.util.cache import cache_folder

logger = logging.getLogger(__name__)

_CHECK_BYTES = 4
BLOCK_BYTES = 2**16 - _CHECK_BYTES
"""A quarter of a piece, so that little is fetched in vain. With its checksum it fills whole pages of the disk."""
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

    def __init__(self, key: str, size: int, fetch: Callable[[int, int], memoryview], cache_bytes: int) -> None:
        self._key, self._size, self._fetch = key, size, fetch
        self._cache = DiskCache(cache_folder() / "reads", cache_bytes)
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
        if not all(blocks.values()):
            # Ranks make the same reads at about the same time. One fetches, and the others then find the blocks.
            with self._cache.turn(self._name(numbers[0])):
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

    A ledger has the bytes in each subfolder, and last the subfolder to make room in next. Writers hold its lock, and
    enter bytes before they write them. One that dies thus leaves a count too high, which the next scan corrects.
    """

    def __init__(self, folder: Path, limit: int) -> None:
        self._folder = folder
        self._limit = limit - _PAGE_BYTES  # The ledger takes one.

    def get(self, name: str) -> Bytes:
        """Empty if it is missing or damaged."""
        return _load(self._path(name))

    def put(self, entries: dict[str, Bytes]) -> None:
        """Store as many as the limit and the disk allow."""
        ends = np.cumsum([_on_disk(len(data) + _CHECK_BYTES) for data in entries.values()])
        if fitting := {name: entries[name] for name, end in zip(entries, ends) if end <= self._limit}:
            try:
                with self._lock("ledger"):
                    self._reserve(fitting)
                    for name, data in fitting.items():
                        _save(self._path(name), data)
            except OSError as error:
                warn_once(
                    f"The disk cache in {self._folder} cannot be written ({error.strerror or error}), so reads are "
                    "fetched again. Lower storage.cache_bytes, or set RAYPIPE_CACHE_DIR to another folder."
                )

    @contextmanager
    def turn(self, name: str) -> Iterator[None]:
        """Wait for whoever is fetching this entry, if that is possible. Names share 4,096 locks."""
        with ExitStack() as stack:
            with suppress(OSError):
                stack.enter_context(self._lock(name[:3]))
            yield

    @contextmanager
    def _lock(self, name: str) -> Iterator[None]:
        self._folder.mkdir(0o700, parents=True, exist_ok=True)  # Other users may have no right to the data.
        (self._folder / "locks").mkdir(exist_ok=True)
        with FileLock(self._folder / "locks" / name).acquire(_LOCK_SECONDS, poll_interval=0.005):
            yield

    def _reserve(self, entries: dict[str, Bytes]) -> None:
        if stored := _load(self._folder / "ledger"):
            ledger = np.frombuffer(stored, np.int64).copy()
        else:
            ledger = np.zeros(_SUBFOLDERS + 1, np.int64)
            for subfolder in range(_SUBFOLDERS):
                self._scan(ledger, subfolder)
        # One that is there already, damaged or from a neighbouring read, must not be counted twice.
        for name in entries:
            with suppress(FileNotFoundError):
                self._drop(ledger, self._path(name))
        sizes = [_on_disk(len(data) + _CHECK_BYTES) for data in entries.values()]
        while ledger[:-1].sum() + sum(sizes) > self._limit:
            self._make_room(ledger, self._limit - sum(sizes))
        np.add.at(ledger, [int(name[:2], 16) for name in entries], sizes)
        _save(self._folder / "ledger", ledger.tobytes())

    def _make_room(self, ledger: Array, allowed: int) -> None:
        """Drop the oldest entries of the next few subfolders. Names are hashes, so those are a fair sample of all."""
        sample: list[tuple[int, str]] = []
        for _ in range(_SUBFOLDERS):
            ledger[-1] = subfolder = (ledger[-1] + 1) % _SUBFOLDERS
            sample += self._scan(ledger, subfolder) if ledger[subfolder] else []
            if len(sample) >= _SAMPLE_ENTRIES:
                break
        if (used := ledger[:-1].sum()) > allowed:
            for _, path in sorted(sample)[: math.ceil(len(sample) * max(1 - allowed / used, _LEAST_DROPPED))]:
                self._drop(ledger, Path(path))

    def _scan(self, ledger: Array, subfolder: int) -> list[tuple[int, str]]:
        """Count a subfolder anew, and give the time and path of each entry."""
        found = []
        with suppress(FileNotFoundError), os.scandir(self._folder / f"{subfolder:02x}") as entries:
            found = [(entry.stat(), entry.path) for entry in entries]
        ledger[subfolder] = sum(_on_disk(status.st_size) for status, _ in found)
        return [(status.st_mtime_ns, path) for status, path in found]

    def _drop(self, ledger: Array, path: Path) -> None:
        size, subfolder = path.stat().st_size, int(path.parent.name, 16)
        path.unlink()
        ledger[subfolder] = max(ledger[subfolder] - _on_disk(size), 0)

    def _path(self, name: str) -> Path:
        return self._folder / name[:2] / name


@cache
def warn_once(message: str) -> None:
    logger.warning("%s", message)


def _load(path: Path) -> Bytes:
    try:
        stored = memoryview(path.read_bytes())
    except OSError:
        return b""
    if stored[:_CHECK_BYTES] != _checksum(path, data := stored[_CHECK_BYTES:]):
        return b""
    _touch(path)
    return data


def _save(path: Path, data: Bytes) -> None:
    """In place, so that the ledger can be kept up on a full disk."""
    path.parent.mkdir(exist_ok=True)
    with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
        file.write(_checksum(path, data) + data)
        file.truncate()
    _touch(path)


def _checksum(path: Path, data: Bytes) -> bytes:
    """It covers the name, so that no entry can pass for another."""
    return zlib.crc32(data, zlib.crc32(path.name.encode())).to_bytes(_CHECK_BYTES)


def _touch(path: Path) -> None:
    """The system's own stamps are too coarse to put uses in order."""
    with suppress(OSError):
        os.utime(path, ns=(now := time.time_ns(), now))


def _on_disk(size: int) -> int:
    return -(-size // _PAGE_BYTES) * _PAGE_BYTES
