"""Files that are read from front to back, and may be compressed."""

import io
from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow as pa

from raypipe.read.storage.files import File

_CODECS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd"}


def find_codec(head: bytes) -> str | None:
    return next((codec for magic, codec in _CODECS.items() if head.startswith(magic)), None)


@contextmanager
def open_stream(
    file: File, codec: str | None, offset: int = 0, buffer_size: int = 2**22
) -> Iterator[io.BufferedReader]:
    """The decoded bytes from `offset` on. In a compressed file, getting there costs decoding all that comes before."""
    with file.open() as opened:
        if codec:
            stream = pa.CompressedInputStream(pa.BufferedInputStream(opened.handle, buffer_size), codec)
            for skipped in range(0, offset, 2**22):
                stream.read_buffer(min(2**22, offset - skipped))
        else:
            stream = opened.handle
            stream.seek(offset)
        yield io.BufferedReader(stream, buffer_size)
