"""A remote file as ranged reads, each of which is tried again on its own."""

import io
import os
from contextlib import nullcontext
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import pyarrow as pa
from pyarrow import fs

from raypipe.errors import DataError
from raypipe.storage.handlers import look_up
from raypipe.storage.retrying import HIDDEN_REPLY, with_retries
from raypipe.util.threads import current_checks

if TYPE_CHECKING:
    from raypipe.storage.files import File

_OBJECTS_KEPT = 2**14
_MARKS = 0xFB, 0xFA
"""UTF-8 has neither, and few ids end in them."""


class _ShortReplyError(ConnectionError):
    pass


class RemoteReads(io.RawIOBase):
    def __init__(self, file: "File") -> None:
        self._file, self._position = file, 0
        self._handle: Any = None
        self._checks = current_checks()  # Arrow may read on threads of its own.
        self.failure: DataError | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        return self.read_buffer(size).to_pybytes()

    def read_buffer(self, size: int = -1) -> pa.Buffer:
        file = self._file
        left = max(file.size - self._position, 0)
        size = left if size < 0 else min(size, left)
        if self.failure:
            raise self.failure
        if not size:
            return pa.py_buffer(b"")
        try:
            with file.reaching():
                data = with_retries(
                    lambda: self._fetch(size), file.unreadable, file.storage.retry_seconds, self._checks
                )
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
        file, buffer = self._file, pa.allocate_buffer(size)
        view = memoryview(buffer).cast("B")
        is_fsspec = isinstance(file.filesystem, fs.PyFileSystem)
        try:
            for mark in _MARKS:
                view[-1] = mark
                with file.filesystem.handler.naming_failures() if is_fsspec else nullcontext():
                    if self._stream(size).readinto(view) == size and view[-1] != mark:
                        return buffer
            raise _ShortReplyError(f"the store sent fewer than the {size} bytes that were asked for")
        except Exception as error:
            self._handle = None
            if isinstance(error, _ShortReplyError) or HIDDEN_REPLY in str(error):
                # Only a look tells whether the file is gone, changed or closed to us.
                file.compare_info(look_up(file.filesystem, file.path))
            raise

    def _stream(self, size: int) -> pa.NativeFile:
        file, filesystem = self._file, self._file.filesystem
        if isinstance(filesystem, fs.S3FileSystem):
            return _open_object(file, id(filesystem)).get_stream(self._position, size)
        if file.commit:
            return pa.BufferReader(filesystem.handler.fetch(file.path, self._position, size))
        self._handle = self._handle or _open(file)
        self._handle.seek(self._position)
        return self._handle


@lru_cache(_OBJECTS_KEPT)
def _open_object(file: "File", filesystem_id: int) -> pa.NativeFile:
    """Opening an S3 object is a request. The handle holds no connection, and threads can share it."""
    if (handle := file.filesystem.open_input_file(file.path)).size() != file.size:
        raise _ShortReplyError(f"the store gives it {handle.size()} bytes")
    return handle


def _open(file: "File") -> pa.NativeFile:
    if file.scheme == "memory://":  # fsspec gives all readers of such a file one position.
        return pa.BufferReader(file.filesystem.handler.fs.cat_file(file.path))
    if isinstance(file.filesystem, fs.PyFileSystem):  # Arrow's handler would take any failure for a missing file.
        return pa.PythonFile(file.filesystem.handler.fs.open(file.path, "rb"), "r")
    return file.filesystem.open_input_file(file.path)
