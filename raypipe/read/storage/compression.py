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
_READ_BYTES = 2**17


def find_codec(file: File) -> str | None:
    head = file.head(10)
    return next((codec for codec, magic in _MAGICS.items() if re.match(magic, head)), None)


@contextmanager
def open_stream(
    file: File, codec: str | None, offset: int = 0, buffer_size: int = 2**22
) -> Iterator[io.BufferedReader]:
    """The decoded bytes from `offset` on. In a compressed file, getting there costs decoding all that comes before."""
    with file.open() as opened:
        try:
            if not codec:
                opened.handle.seek(offset)
            stored = _decoder(codec, pa.BufferedInputStream(opened.handle, buffer_size)) if codec else opened.handle
            stream = io.BufferedReader(stored, buffer_size)
            for skipped in range(0, offset if codec else 0, 2**22):
                stream.read(min(2**22, offset - skipped))
            yield stream
        except (EOFError, lzma.LZMAError, zstd.ZstdError) as error:
            raise file.fault(f"cannot be read: its {codec} data is truncated or damaged ({error}).") from None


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
