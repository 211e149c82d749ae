"""Files that are read from front to back, and may be compressed."""

import bz2
import io
import lzma
import re
import sys
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa

from raypipe.errors import DataError, StateError
from raypipe.storage.files import File
from raypipe.util import order_constants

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


class _GzipDecompressor:
    """zlib's, with the interface that the others have."""

    def __init__(self) -> None:
        self._inflater, self.needs_input = zlib.decompressobj(zlib.MAX_WBITS | 16), True
        self.eof, self.unused_data = False, b""

    def decompress(self, data: bytes, most: int) -> bytes:
        decoded = self._inflater.decompress(data or self._inflater.unconsumed_tail, most)
        self.eof, self.unused_data, self.needs_input = (
            self._inflater.eof,
            self._inflater.unused_data,
            len(decoded) < most,
        )
        return decoded


_DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    "gzip": _GzipDecompressor,
    "zstd": partial(zstd.ZstdDecompressor, options=_LONGEST_WINDOW),
    "xz": lzma.LZMADecompressor,
    "bz2": bz2.BZ2Decompressor,
}
_LEAST_BUFFER_BYTES, _BUFFER_BYTES = 2**16, 2**22
_OVERSHOOT_BYTES = 2**14
"""A reader looks this far past its last record, which must not cost another request."""


def find_codec(file: File) -> str | None:
    return codec_of(file.head(10))


def codec_of(head: bytes) -> str | None:
    return next((codec for codec, magic in _MAGICS.items() if re.match(magic, head)), None)


@contextmanager
def open_stream(
    file: File,
    codec: str | None,
    offset: int = 0,
    buffer_size: int = 2**22,
    check_cancelled: Callable[[], object] = lambda: None,
) -> Iterator[io.BufferedReader]:
    """The decoded bytes from `offset` on. In a compressed file, getting there costs decoding all that comes before.

    Damage ends the stream early, and is raised on leaving if that end was reached. So what lies before it can be used,
    once `checksums.find_damage` has told how much of that is sound.
    """
    with file.open() as opened:
        past_the_end = StateError(f"The state points at byte {offset} of {file}, which is past its end.")
        if not codec:
            if offset > file.size:
                raise past_the_end
            opened.handle.seek(offset)
            stream = io.BufferedReader(opened.handle, buffer_size + _OVERSHOOT_BYTES * bool(file.scheme))
            # Reading it as text goes round its buffer, 8 KiB at a time, and remotely each of those is a request.
            yield io.BufferedReader(stream, _OVERSHOOT_BYTES // 2) if file.scheme else stream
            return
        blocks = _Blocks(codec, opened.handle, max(buffer_size, _LEAST_BUFFER_BYTES))
        blocks.skip(offset, check_cancelled)
        if blocks.decoded < offset and not blocks.damage:
            raise past_the_end
        try:
            yield io.BufferedReader(blocks, _LEAST_BUFFER_BYTES)
        except DataError:
            if not blocks.has_ended_early:  # Or the early end is what is wrong with the last record.
                raise
        if blocks.has_ended_early:
            raise file.fault(f"cannot be read: its {codec} data is truncated or damaged ({blocks.damage}).")


class Ending(NamedTuple):
    """How the decoding of a whole file ended."""

    checked_bytes: int
    """The decoded bytes of the frames that ended well."""
    unchecked_bytes: int
    damage: str
    """This is empty if the file is sound."""
    is_inside_frame: bool
    """Whether the only fault is that the file ends before its last frame does."""


def read_through(file: File, codec: str, check_cancelled: Callable[[], object]) -> Ending:
    with file.open() as opened:
        frames = _Frames(io.BufferedReader(opened.handle, _BUFFER_BYTES), _DECOMPRESSORS[codec])
        try:
            while frames.decode(_BUFFER_BYTES):
                check_cancelled()
        except _DamageError as error:
            is_inside_frame = isinstance(error.__cause__, EOFError)
            return Ending(frames.checked, frames.decoded - frames.checked, str(error), is_inside_frame)
        return Ending(frames.checked, 0, "", False)


def is_cut_at(stream: io.BufferedReader, offset: int) -> bool:
    """Whether damage ends the decoded bytes here, so that a record which ends here may be only a part of one."""
    return isinstance(raw := stream.raw, _Blocks) and bool(raw.damage) and offset >= raw.decoded


def stored_offset(stream: io.BufferedReader, offset: int) -> int:
    """About how many of the file's bytes hold the decoded ones up to an offset that the stream has reached."""
    return stream.raw.stored_offset(offset) if isinstance(stream.raw, _Blocks) else offset


class _Blocks(io.RawIOBase):
    """Decodes in blocks of one size from the file's start, and notes how many stored bytes each needed.

    Those depend on the file alone, and so are the same after a resume, and with another version of the decoder.
    """

    def __init__(self, codec: str, handle: pa.NativeFile, block_bytes: int) -> None:
        self._frames = _Frames(io.BufferedReader(handle, block_bytes), _DECOMPRESSORS[codec])
        self._block_bytes = block_bytes
        self._unread = deque[memoryview]()
        self._ends = [(0, 0)]
        """Where each block ends, among the decoded bytes and among the stored ones."""
        self.damage = ""
        self.has_ended_early = False

    @property
    def decoded(self) -> int:
        return self._ends[-1][0]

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
        if not self._unread and not self.damage:
            self._decode_block()
        self.has_ended_early = bool(self.damage) and not self._unread
        first = self._unread.popleft() if self._unread else memoryview(b"")
        if len(first) > size:
            self._unread.appendleft(first[size:])
        return first[:size]

    def _decode_block(self) -> None:
        left = self._block_bytes
        try:
            while left and (part := self._frames.decode(left)):
                self._unread.append(memoryview(part))
                left -= len(part)
        except _DamageError as error:
            self.damage = str(error)
            if not isinstance(error.__cause__, EOFError):  # A decoder gives wrong bytes for a while before it notices.
                self._unread.clear()
        self._ends.append((self.decoded + sum(map(len, self._unread)), self._frames.stored))


class _DamageError(Exception):
    """Compressed data is damaged. bz2's own error is an OSError, as a failure of storage is."""


class _Frames:
    """Compressed frames, one after another. Python's own readers stop in silence at a later one that is damaged."""

    def __init__(self, file: io.BufferedReader, make_decompressor: Callable[[], Any]) -> None:
        self._file, self._make, self._frame = file, make_decompressor, make_decompressor()
        self._given = self.stored = 0
        """About how far the decoder has come: halfway into its latest input. It gets more only when that is used up."""
        self.decoded = self.checked = 0
        """The bytes that it has given, and those of them whose frames have ended, and so passed their checksums."""

    def decode(self, most: int) -> bytes:
        """Gives no bytes only at the end of the file."""
        decoded = b""
        while not decoded:
            if self._frame.eof:
                data = self._frame.unused_data.lstrip(b"\0")  # xz may pad a frame with zeros.
                while not data:
                    if not (data := self._read()):
                        return b""
                    data = data.lstrip(b"\0")
                self._frame = self._make()
            elif not self._frame.needs_input:
                data = b""
            elif not (data := self._read()):
                raise _DamageError("it ends inside a frame") from EOFError()
            try:
                decoded = self._frame.decompress(data, most)
            except (OSError, lzma.LZMAError, zlib.error, zstd.ZstdError) as error:
                raise _DamageError(error) from error
            self.decoded += len(decoded)
            self.checked = self.decoded if self._frame.eof else self.checked
        return decoded

    def _read(self) -> bytes:
        data = self._file.read(order_constants.DECODER_INPUT_BYTES)
        self._given += len(data)
        self.stored = self._given - len(data) // 2
        return data
