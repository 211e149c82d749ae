"""A remote file as ranged reads, each of which is tried again on its own."""

import io
import os
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import pyarrow as pa
from pyarrow import fs

from raypipe.errors import DataError
from raypipe.storage.clients import latest_client
from raypipe.storage.handlers import look_up
from raypipe.storage.retrying import HIDDEN_REPLY

_OBJECTS_KEPT = 2**14
_MARKS = 0xFB, 0xFA
"""UTF-8 has neither of these bytes, and few ids end in them."""


class _ShortReplyError(ConnectionError):
    pass


class RemoteReads(io.RawIOBase):
    def __init__(
        self,
        filesystem: fs.FileSystem,
        path: str,
        size: int,
        version: Hashable,
        request: Callable[[Callable[[], pa.Buffer]], pa.Buffer],
        compare: Callable[[fs.FileInfo], object],
    ) -> None:
        """`request` runs a read with retries, and `compare` raises if the file is no longer the one that was listed."""
        self._filesystem, self._path, self._size, self._version = filesystem, path, size, version
        self._request, self._compare, self._position = request, compare, 0
        self._handler: Any = filesystem.handler if isinstance(filesystem, fs.PyFileSystem) else None
        self._handle: Any = None
        self.failure: DataError | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        return self.read_buffer(size).to_pybytes()

    def read_buffer(self, size: int = -1) -> pa.Buffer:
        left = max(self._size - self._position, 0)
        size = left if size < 0 else min(size, left)
        if self.failure:
            raise self.failure
        if not size:
            return pa.py_buffer(b"")
        try:
            data = self._request(lambda: self._fetch(size))
        except DataError as error:
            self.failure = error
            raise
        self._position += size
        return data

    def close(self) -> None:
        if self._handle:
            self._handle.close()
        super().close()

    def _fetch(self, size: int) -> pa.Buffer:
        """Arrow's S3 client takes a reply that ends early for a whole one, and leaves the rest of the buffer as it was.

        So the last byte is marked. If the mark is still there it may also be the data, which another mark then tells.
        """
        buffer = pa.allocate_buffer(size)
        view = memoryview(buffer).cast("B")
        try:
            for mark in _MARKS:
                view[-1] = mark
                with self._handler.naming_failures() if self._handler else nullcontext():
                    if self._stream(size).readinto(view) == size and view[-1] != mark:
                        return buffer
            raise _ShortReplyError(f"the store sent fewer than the {size} bytes that were asked for")
        except Exception as error:
            self._handle = None
            if isinstance(error, _ShortReplyError) or HIDDEN_REPLY in str(error):
                # Only a look tells whether the file is gone, changed or closed to us.
                self._compare(look_up(self._filesystem, self._path))
            raise

    def _stream(self, size: int) -> pa.NativeFile:
        if isinstance(self._filesystem, fs.S3FileSystem):
            client = latest_client(self._filesystem)
            key = _Object(client, id(client), self._path, self._size, self._version)
            return _open_object(key).get_stream(self._position, size)
        if self._handler and self._handler.commit:
            return pa.BufferReader(self._handler.fetch(self._path, self._position, size))
        self._handle = self._handle or self._open()
        self._handle.seek(self._position)
        return self._handle

    def _open(self) -> pa.NativeFile:
        if not self._handler:
            return self._filesystem.open_input_file(self._path)
        if self._handler.fs.protocol == "memory":  # fsspec gives all readers of such a file one position.
            return pa.BufferReader(self._handler.fs.cat_file(self._path))
        # Arrow's handler would take any failure for a missing file.
        return pa.PythonFile(self._handler.fs.open(self._path, "rb"), "r")


@dataclass(frozen=True)
class _Object:
    """The key of an open S3 object. Arrow's file systems cannot be hashed."""

    filesystem: fs.FileSystem = field(compare=False)
    filesystem_id: int
    path: str
    size: int
    version: Hashable


@lru_cache(_OBJECTS_KEPT)
def _open_object(key: _Object) -> pa.NativeFile:
    """Opening an S3 object is a request. The handle holds no connection, and threads can share it."""
    if (handle := key.filesystem.open_input_file(key.path)).size() != key.size:
        raise _ShortReplyError(f"the store gives it {handle.size()} bytes")
    return handle
