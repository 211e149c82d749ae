"""A file as it was when it was listed, on any file system."""

import os
import platform
import posixpath
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from operator import methodcaller
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import fs

from raypipe.config import StorageConfig
from raypipe.config.hub import Repository
from raypipe.errors import DataError, StorageError, UnavailableError, mask_signatures, printable, without_secrets
from raypipe.storage.clients import renewing
from raypipe.storage.disk_cache import CachedReads, warn_once
from raypipe.storage.handlers import look_up, tag_of
from raypipe.storage.remote import RemoteReads
from raypipe.storage.retrying import with_retries
from raypipe.util.arrays import Array, allocate
from raypipe.util.threads import READ_THREADS, Check, Result, current_checks, in_parallel

_MOST_TARGETS = 1024
"""The system fills at most so many buffers in one read."""
_BLOCK = "To go on without it, put it on the source's `blocklist`."
HUB_CACHE_BYTES = 2**32
"""The hub limits requests, so its files are cached unasked. In a folder apart, this limit shrinks no larger cache."""


@dataclass(frozen=True)
class File:
    filesystem: fs.FileSystem = field(compare=False)
    scheme: str
    """A scheme such as "s3://", which is empty for a local file."""
    path: str
    name: str
    """The path below what the source names, which is the same wherever the data is mounted."""
    size: int
    mtime_ns: int | None
    listed_on: str = field(default_factory=platform.node)
    storage: StorageConfig = field(default=StorageConfig(), compare=False)
    """The settings with which a remote file is read."""
    store: str = ""
    """This tells apart services that have the same URLs, such as two S3 endpoints. It is empty for a local file."""
    tag: str = ""
    """The tag, such as an ETag or an inode's ctime, changes when a file of the same size and time replaces this one.

    It is empty where the time is enough, as a store like S3 sets that itself, or where the file system tells no more.
    """
    listed_at: int = field(default_factory=time.time_ns)
    """Files of two listings are never equal, so what a process keeps in memory for one does not serve the other."""

    def __hash__(self) -> int:
        return hash(self.path)  # Listing puts each file in several dicts, and hashing all fields would be slow.

    def __str__(self) -> str:
        return printable(without_secrets(self.url) if self.scheme else self.url)

    @property
    def url(self) -> str:
        """The file's address as users see it, as in `segments()`. A link's signature is masked."""
        if self.scheme.startswith("http"):  # fsspec's paths over HTTP are whole URLs.
            return mask_signatures(self.path)
        return self.scheme + self.path.removeprefix(self.scheme)

    @property
    def version(self) -> list[object]:
        """The key for whatever is cached about the file's bytes. It asks nothing of storage.

        If nothing would show that the file was replaced, the version holds for this listing alone.
        """
        if self.scheme and self.mtime_ns and not self.tag:
            _outwait(self.mtime_ns)
        listing = [] if self.shows_changes else [self.listed_on, self.listed_at]
        return [self.store, self.url, self.size, self.mtime_ns, self.tag, *listing]

    @property
    def shows_changes(self) -> bool:
        return bool(self.mtime_ns or self.tag)

    @property
    def commit(self) -> str | None:
        """The commit at which it is read, if it lies in a repository on the hub."""
        return self.filesystem.handler.commit if self.scheme == "hf://" else None

    @property
    def repository(self) -> Repository | None:
        return self.filesystem.handler.repository if self.commit else None

    @property
    def basename(self) -> str:
        return self.path.rpartition("/")[2]

    def look(self, path: str) -> fs.FileInfo:
        """Describes any path of the file's file system."""
        if self.scheme:
            return self._request(lambda: look_up(self.filesystem, path))
        with self.reaching():
            return self.filesystem.get_file_info(path)

    def _request(self, request: Callable[[], Result], checks: Sequence[Check] | None = None) -> Result:
        with self.reaching():
            return with_retries(
                renewing(request, self.filesystem), f"{self} cannot be read", self.storage.retry_seconds, checks
            )

    def sibling(self, *basenames: str) -> "File | None":
        """Gives the first of these files that exists in the same folder."""
        for basename in basenames:
            if (info := self.look(posixpath.join(posixpath.dirname(self.path), basename))).is_file:
                name = posixpath.join(posixpath.dirname(self.name), basename)
                with self.reaching():
                    tag = tag_of(info, self.scheme)
                return replace(self, path=info.path, name=name, size=info.size, mtime_ns=info.mtime_ns, tag=tag)
        return None

    def open(self) -> AbstractContextManager["OpenFile"]:
        if self.commit and (copy := self.filesystem.handler.find_copy(self.path, self.tag, self.size)):
            return self._open_directly(copy)
        if self.commit and self.storage.cache_bytes is None:
            return self._open_cached("hub", HUB_CACHE_BYTES)
        if self.scheme and self.storage.cache_bytes:
            if self.mtime_ns or self.tag:
                return self._open_cached("reads", self.storage.cache_bytes)
            warn_once(
                f"storage.cache_bytes does not apply to these {self.scheme} files. They have no modification time "
                "and no ETag, so a changed one would go unnoticed. Copy them to a local disk to fetch them only once."
            )
        return self._open_directly()

    @contextmanager
    def _open_directly(self, local_copy: str | None = None) -> Iterator["OpenFile"]:
        request = partial(self._request, checks=current_checks())  # Arrow may read on threads of its own.
        reads = (
            RemoteReads(self.filesystem, self.path, self.size, self, request, self.compare_info)
            if self.scheme and not local_copy
            else None
        )
        with self.reaching():
            handle = pa.PythonFile(reads, "r") if reads else pa.OSFile(local_copy or self.path)
        try:
            with self.naming_errors(), handle:
                yield OpenFile(self, handle)
        except DataError:
            # A library may have turned it into an error of its own, which looks like damage.
            if reads and reads.failure:
                raise reads.failure from reads.failure.__cause__
            raise

    @contextmanager
    def _open_cached(self, folder: str, cache_bytes: int) -> Iterator["OpenFile"]:
        with self.naming_errors(), ExitStack() as stack:

            @cache
            def remote() -> OpenFile:
                return stack.enter_context(self._open_directly())

            def fetch(offset: int, size: int) -> memoryview:
                data = remote().view(offset, size)
                self.check_unchanged()  # Afterwards, or the bytes of a newer version could be stored as this one's.
                return data

            key = repr(self.version)
            yield OpenFile(self, pa.PythonFile(CachedReads(key, self.size, fetch, folder, cache_bytes), "r"))

    @contextmanager
    def naming_errors(self) -> Iterator[None]:
        """A failure of storage or of decoding inside this becomes a `DataError` that names the file."""
        try:
            yield
        except (OSError, UnicodeDecodeError, pa.ArrowException) as error:
            # Arrow reports damage as an OSError too, but with no number from the system.
            is_damage = not (getattr(error, "errno", None) or isinstance(error, MemoryError | NotImplementedError))
            raise (self.fault if is_damage else self.unavailable)(f"cannot be read: {printable(str(error))}") from error

    @contextmanager
    def reaching(self) -> Iterator[None]:
        """Works as `naming_errors` does, around a call that only storage can fail."""
        try:
            yield
        except (OSError, pa.ArrowException) as error:
            raise self.unavailable(f"cannot be read: {printable(str(error))}") from error

    def head(self, size: int) -> bytes:
        """Reads the first bytes, or all of a shorter file."""
        size = min(size, self.size)
        if not self.scheme:  # Python opens a file several times as fast as Arrow, which tells with many tiny files.
            with suppress(OSError), open(self.path, "rb", buffering=0) as local:
                if len(data := local.read(size)) == size:
                    return data
        return self.read_at(0, size)

    def read_at(self, offset: int, size: int) -> bytes:
        with self.open() as opened:
            return opened.array(offset, size, np.uint8).tobytes()

    def check_holds(self, offset: int, size: int) -> None:
        if offset < 0 or size < 0 or offset + size > self.size:
            lack = f"it has {self.size} bytes, but should hold {size} at offset {offset}"
            raise self.fault(f"is truncated or damaged: {lack}.")

    def current(self) -> "File":
        """Checks the file, and gives it with the time that it has here and now. The disk cache goes by that time."""
        self.check_unchanged()
        return self

    def check_unchanged(self) -> None:
        if not self.commit:
            self.compare_info(self.look(self.path))

    def compare_info(self, now: fs.FileInfo) -> None:
        # Nodes that each hold a copy of a local file give it different times.
        same_clock = bool(self.scheme) or self.listed_on == platform.node()
        if not now.is_file:
            raise self.unavailable(
                f"is gone, or not visible from this machine. Every node must see the data at this path. {_BLOCK}"
            )
        is_replaced = self.scheme and self.has_other_contents(tag_of(now, self.scheme))
        if now.size != self.size or is_replaced or (same_clock and not self.has_time_of(now)):
            raise self.unavailable(f"changed during the run. Restore it, or start a new run on the new data. {_BLOCK}")

    def has_other_contents(self, tag: str) -> bool:
        """A file with no time is known by its tag. Beside a time a tag proves no change, as `chmod` alters it too."""
        return bool(not self.mtime_ns and self.tag and tag and tag != self.tag)

    def has_time_of(self, other: "File") -> bool:
        """A store may list an object's time in milliseconds, and give whole seconds when it is asked about that one."""
        if self.scheme and self.mtime_ns and other.mtime_ns and 0 in (self.mtime_ns % 10**9, other.mtime_ns % 10**9):
            return self.mtime_ns // 10**9 == other.mtime_ns // 10**9
        return self.mtime_ns == other.mtime_ns

    def fault(self, reason: str) -> DataError:
        return DataError(f"{self} {reason}")

    def unavailable(self, reason: str) -> DataError:
        return UnavailableError(f"{self} {reason}")


@contextmanager
def unchanged(files: Sequence[File]) -> Iterator[None]:
    """Check some files after they were read. That error replaces any other, as a change is then its likely cause."""

    def check() -> None:
        in_parallel(methodcaller("check_unchanged"), files, count_threads(files))

    try:
        yield
    except (StorageError, CancelledError):
        raise
    except Exception:
        check()
        raise
    check()


def count_threads(files: Sequence[File]) -> int:
    """Gives the number of threads to read these files with. Local reads would only fight over the GIL."""
    return READ_THREADS if any(file.scheme for file in files) else 1


def _outwait(mtime_ns: int) -> None:
    """S3 gives times in whole seconds. Until that second is over, an object can change and keep its time."""
    if 0 < (seconds := mtime_ns // 10**9 + 1 - time.time()) <= 1:
        time.sleep(seconds)


@dataclass(frozen=True)
class OpenFile:
    file: File
    handle: pa.NativeFile

    def array(self, offset: int, count: int, dtype: Any) -> Array:
        """Reads numbers at a byte offset. The range is checked first, so that no header allocates beyond the file."""
        self.file.check_holds(offset, int(count) * np.dtype(dtype).itemsize)
        numbers = allocate(count, dtype)
        self.fill([(int(offset), numbers.view(np.uint8).data)])
        return numbers

    def fill(self, targets: list[tuple[int, memoryview]]) -> None:
        """Fill each buffer from its byte offset. Those that are neighbours in the file are one read."""
        ending_at: dict[int, tuple[int, list[memoryview]]] = {}
        reads = []
        for offset, target in targets:
            if (read := ending_at.pop(offset, None)) and len(read[1]) < _MOST_TARGETS:
                read[1].append(target)
            else:
                reads.append(read := (offset, [target]))
            ending_at[offset + len(target)] = read
        descriptor = self.handle.fileno() if isinstance(self.handle, pa.OSFile) else None
        for offset, buffers in reads:
            size = sum(map(len, buffers))
            # A local read needs no copy. If it comes short, as it may beyond 2 GB, Arrow's read has the last word.
            if size and (descriptor is None or os.preadv(descriptor, buffers, offset) != size):
                data = self.view(offset, size)
                for buffer in buffers:
                    buffer[:], data = data[: len(buffer)], data[len(buffer) :]

    def view(self, offset: int, size: int) -> memoryview:
        self.handle.seek(offset)
        data = memoryview(self.handle.read_buffer(size)).cast("B")
        if len(data) != size:
            raise self.file.unavailable("changed during the run: it is shorter than it was.")
        return data
