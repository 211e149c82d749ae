"""Files that are read from front to back, and may be compressed."""

import bz2
import io
import lzma
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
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
            stream = _decoder(codec, pa.BufferedInputStream(opened.handle, buffer_size)) if codec else opened.handle
            if codec:
                for skipped in range(0, offset, 2**22):
                    stream.read(min(2**22, offset - skipped))
            else:
                stream.seek(offset)
            yield io.BufferedReader(stream, buffer_size)
        except (EOFError, lzma.LZMAError, zstd.ZstdError) as error:
            raise file.fault(f"cannot be read: its {codec} data is truncated or damaged ({error}).") from None


def _decoder(codec: str, stored: Any) -> Any:
    if codec == "gzip":
        return pa.CompressedInputStream(stored, codec)
    if codec == "zstd":
        return zstd.ZstdFile(stored, options=_LONGEST_WINDOW)
    return lzma.LZMAFile(stored) if codec == "xz" else bz2.BZ2File(stored)
