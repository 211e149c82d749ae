"""Files that are read from front to back, and may be compressed."""

import bz2
import io
import lzma
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import pyarrow as pa

from raypipe.read.storage.files import File

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

SUFFIXES = r"\.(gz|zstd?|xz|bz2)"
_MAGICS = {
    "gzip": rb"\x1f\x8b",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",  # The second opens a skippable frame, as pzstd writes.
    "xz": rb"\xfd7zXZ\0",
    "bz2": rb"BZh[1-9](1AY&SY|\x17rE8P\x90)",
}
_LONGEST_WINDOW: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}
"""Some large corpora are written with `zstd --long=31`, which decoders refuse by default."""
_DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    "zstd": partial(zstd.ZstdDecompressor, options=_LONGEST_WINDOW),
    "xz": lzma.LZMADecompressor,
    "bz2": bz2.BZ2Decompressor,
}
_READ_BYTES = 2**16


def find_codec(file: File) -> str | None:
    head = file.head(10)
    return next((codec for codec, magic in _MAGICS.items() if re.match(magic, head)), None)


@contextmanager
def open_stream(
    file: File,
    codec: str | None,
    offset: int = 0,
    buffer_size: int = 2**22,
    check_cancelled: Callable[[], object] = lambda: None,
) -> Iterator[io.BufferedReader]:
    """The decoded bytes from `offset` on. In a compressed file, getting there costs decoding all that comes before."""
    with file.open() as opened:
        try:
            if codec:
                blocks = _Blocks(codec, opened.handle, max(buffer_size, _READ_BYTES))
                blocks.skip(offset, check_cancelled)
                yield io.BufferedReader(blocks, _READ_BYTES)
            else:
                opened.handle.seek(offset)
                yield io.BufferedReader(opened.handle, buffer_size)
        except (EOFError, lzma.LZMAError, zstd.ZstdError) as error:
            raise file.fault(f"cannot be read: its {codec} data is truncated or damaged ({error}).") from None


def stored_offset(stream: io.BufferedReader, offset: int) -> int:
    """About how many of the file's bytes hold the decoded ones up to an offset that the stream has reached."""
    return stream.raw.stored_offset(offset) if isinstance(stream.raw, _Blocks) else offset


class _Blocks(io.RawIOBase):
    """Decodes in blocks of one size from the file's start, so that how far it has read is the same after a resume."""

    def __init__(self, codec: str, handle: pa.NativeFile, block_bytes: int) -> None:
        self._stored = io.BufferedReader(handle, block_bytes)
        self._decoded, self._block_bytes = io.BufferedReader(_decoder(codec, self._stored)), block_bytes
        self._unread = memoryview(b"")
        self._ends = [(0, 0)]
        """Of each block, among the decoded bytes and among the stored ones."""

    def readable(self) -> bool:
        return True

    def readinto(self, target: Any) -> int:
        taken = self._take(len(target))
        target[: len(taken)] = taken
        return len(taken)

    def skip(self, size: int, check_cancelled: Callable[[], object]) -> None:
        while size and (taken := self._take(size)):
            size -= len(taken)
            check_cancelled()

    def stored_offset(self, offset: int) -> int:
        block = max(offset - 1, 0) // self._block_bytes
        (start, stored_start), (stop, stored_stop) = self._ends[block : block + 2]
        return stored_start + (stored_stop - stored_start) * (offset - start) // (stop - start)

    def _take(self, size: int) -> memoryview:
        if not self._unread:
            self._unread = memoryview(self._decoded.read(self._block_bytes))
            self._ends.append((self._ends[-1][0] + len(self._unread), self._stored.tell()))
        taken, self._unread = self._unread[:size], self._unread[size:]
        return taken


def _decoder(codec: str, stored: Any) -> Any:
    return pa.CompressedInputStream(stored, codec) if codec == "gzip" else _Frames(stored, _DECOMPRESSORS[codec])


class _Frames(io.RawIOBase):
    """Compressed frames, one after another. Python's own readers stop in silence at a later one that is damaged."""

    def __init__(self, stored: Any, make_decompressor: Callable[[], Any]) -> None:
        self._stored, self._make, self._frame = stored, make_decompressor, make_decompressor()

    def readable(self) -> bool:
        return True

    def readinto(self, target: Any) -> int:
        decoded = b""
        while not decoded and len(target):
            if self._frame.eof:
                data = self._frame.unused_data.lstrip(b"\0")  # xz may pad a frame with zeros.
                while not data:
                    if not (data := self._stored.read(_READ_BYTES)):
                        return 0
                    data = data.lstrip(b"\0")
                self._frame = self._make()
            elif not self._frame.needs_input:
                data = b""
            elif not (data := self._stored.read(_READ_BYTES)):
                raise EOFError("it ends inside a frame")
            decoded = self._frame.decompress(data, len(target))
        target[: len(decoded)] = decoded
        return len(decoded)
