"""An Arrow IPC file or stream, a message at a time. Only what is used is fetched, and it is sized first."""

from collections import deque
from collections.abc import Iterable, Iterator
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from raypipe.errors import DataError
from raypipe.formats.arrow.headers import BATCH, DICTIONARY, ERRORS, SCHEMA, Header, Span, parse_footer
from raypipe.formats.tables import expansion
from raypipe.storage.files import File, OpenFile

FILE_MAGIC = b"ARROW1"
_CONTINUATION = b"\xff" * 4
_HEADER_BYTES = 2**12
"""This is enough for most headers, so that one costs a single request, or comes with the body before it."""
_GAP_BYTES, _BLOCK_BYTES = 2**17, 2**20
"""Fetching less than the first is quicker than another request. Messages that small are fetched in blocks."""


class Message(NamedTuple):
    header: Header
    start: int
    head: bytes
    """All of the message but the body."""

    @property
    def stop(self) -> int:
        return self.start + len(self.head) + self.header.body_size


class Outline(NamedTuple):
    schema: bytes
    """The schema's message."""
    dictionaries: list[int]
    batches: list[int] | None
    """Where these messages start. The batches are None in a stream, which has no footer to tell."""

    def read_schema(self) -> pa.Schema:
        return _parse_schema(self.schema)


@lru_cache(64)
def _parse_schema(message: bytes) -> pa.Schema:
    return pa.ipc.open_stream(message).schema


@lru_cache(64)
def read_outline(file: File) -> Outline:
    with file.open() as opened:
        messages = Messages(opened)
        if messages.read(0, min(len(FILE_MAGIC), file.size)) != FILE_MAGIC:
            return Outline(messages.expect(0, SCHEMA).head, [], None)
        messages.read(max(file.size - _HEADER_BYTES, 0), 1)
        if not (end := messages.read(file.size - 10, 10)).endswith(FILE_MAGIC):
            raise file.fault("cannot be read: it is truncated or still being written, as it has no Arrow footer.")
        size = int.from_bytes(end[:4], "little")
        try:
            return Outline(*parse_footer(messages.read(file.size - 10 - size, size)))
        except ERRORS:
            raise file.fault("cannot be read: its Arrow footer is damaged.") from None


class Messages:
    def __init__(self, opened: OpenFile, is_mapped: bool = False) -> None:
        self.file, self._opened = opened.file, opened
        self._map = pa.memory_map(self.file.path).read_buffer() if is_mapped else None
        self._block, self._block_start, self._ahead = b"", 0, _HEADER_BYTES

    def each(self) -> Iterator[Message]:
        """Gives the messages after the schema, in the order in which they are decoded."""
        outline = read_outline(self.file)
        for message in self._listed(outline) if outline.batches is not None else self._following(len(outline.schema)):
            is_small = self.file.scheme and message.header.body_size < _GAP_BYTES
            self._ahead = _BLOCK_BYTES if is_small else _HEADER_BYTES
            yield message

    def _listed(self, outline: Outline) -> Iterator[Message]:
        yield from (self.expect(start, DICTIONARY) for start in outline.dictionaries)
        yield from (self.expect(start, BATCH) for start in outline.batches or ())

    def _following(self, start: int) -> Iterator[Message]:
        while start < self.file.size:
            if not (message := self._at(start, DICTIONARY, BATCH)):
                return
            yield message
            start = message.stop
        raise self.file.fault("is truncated or still being written: its stream has no end marker.")

    def expect(self, start: int, *kinds: int) -> Message:
        if not (message := self._at(start, *kinds)):
            raise self._damaged(start)
        return message

    def _at(self, start: int, *kinds: int) -> Message | None:
        """Gives None at a stream's end marker."""
        prefix = 8 if self.read(start, 4) == _CONTINUATION else 4  # Before Arrow 0.15 there was only the size.
        if not (size := int.from_bytes(self.read(start + prefix - 4, 4), "little")):
            return None
        head = self.read(start, prefix + size)
        try:
            header = Header.parse(head[prefix:])
        except ERRORS:
            raise self._damaged(start) from None
        if header.kind not in kinds or (header.kind == SCHEMA and header.body_size):
            raise self._damaged(start)
        self.file.check_holds(start + len(head), header.body_size)
        return Message(header, start, head)

    def _damaged(self, start: int) -> DataError:
        return self.file.fault(f"cannot be read: it is damaged, or is not Arrow, at byte {start}.")

    def body(self, message: Message, buffers: list[Span]) -> pa.Buffer:
        """Reads a message's body. All but these buffers may be zeros, which take no memory."""
        start, size = message.start + len(message.head), message.header.body_size
        if self._map is not None:
            return self._map.slice(start, size)
        body = np.zeros(size, np.uint8)
        for first, stop in _join_near(buffers):
            if self.file.scheme:
                body[first:stop] = np.frombuffer(self.read(start + first, stop - first), np.uint8)
            else:
                self._opened.fill([(start + first, body[first:stop].data)])
        return pa.py_buffer(body)

    def read(self, start: int, size: int) -> bytes:
        """A little more is fetched, and kept for the next read."""
        self.file.check_holds(start, size)
        if 0 <= (skip := start - self._block_start) <= len(self._block) - size:
            return self._block[skip : skip + size]
        kept = self._block[skip:] if skip >= 0 else b""
        more = min(size + self._ahead, self.file.size - start) - len(kept)
        data = b"".join([kept, self._opened.array(start + len(kept), more, np.uint8).data])
        self._block_start = start if size <= _BLOCK_BYTES else start + size
        self._block = data[self._block_start - start :]
        return data[:size]


def _join_near(buffers: list[Span]) -> list[list[int]]:
    """Gives the starts and stops of the runs of buffers that lie near each other."""
    runs: list[list[int]] = []
    for start, size in sorted(buffers):
        if not runs or start > runs[-1][1] + _GAP_BYTES:
            runs.append([start, start])
        runs[-1][1] = max(runs[-1][1], start + size)
    return runs


class _Feed(deque[pa.Buffer]):
    """Buffers as a stream. Arrow never reads across two of them, so nothing is copied."""

    closed = False

    def read(self, size: int) -> pa.Buffer:
        if not size or not self:
            return pa.py_buffer(b"")
        if (first := self.popleft()).size > size:
            self.appendleft(first.slice(size))
        return first.slice(0, min(size, first.size))


class MessageDecoder:
    """Gives Arrow's reader of streams the messages that it needs for some columns, or with None for all."""

    def __init__(self, messages: Messages, outline: Outline, names: Iterable[str] | None) -> None:
        self._messages, self._file = messages, messages.file
        self.schema = outline.read_schema()
        wanted = set(self.schema.names if names is None else names)
        self._columns = [number for number, name in enumerate(self.schema.names) if name in wanted]
        self._feed = _Feed([pa.py_buffer(outline.schema)])
        options = pa.ipc.IpcReadOptions(included_fields=self._columns)
        self._reader = pa.ipc.open_stream(pa.PythonFile(self._feed, "r"), options=options)
        self._inflated = 0
        self._held = 0, 0
        """The stored and the decompressed bytes of the dictionaries."""

    def add_dictionaries(self, messages: Iterable[Message]) -> None:
        for message in messages:
            self._held = self._add(message, [span for span in message.header.buffers if span[1]])

    def decode(self, message: Message, sizes_only: bool = False) -> pa.RecordBatch:
        """With `sizes_only` the values may be zeros. Compressed buffers and runs need theirs to tell their sizes."""
        is_needed = not sizes_only or message.header.is_compressed or self._has_runs
        self._add(message, message.header.buffers_of(self.schema, self._columns) if is_needed else [])
        batch = self._reader.read_next_batch()
        batch.validate()
        return batch

    @cached_property
    def _has_runs(self) -> bool:
        return "run_end_encoded<" in str(self.schema.types)

    def _add(self, message: Message, buffers: list[Span]) -> tuple[int, int]:
        """Gives a message's sizes together with those of the dictionaries."""
        body = self._messages.body(message, buffers)
        self._inflated += (own := message.header.inflated_size(body, buffers))
        stored, inflated = self._held[0] + body.size, self._held[1] + own
        if inflated > (limit := expansion.inflation_limit(stored)):
            raise expansion.too_large(self._file, limit)
        if self._inflated > (file_limit := expansion.file_limit(self._file.size)):
            raise expansion.too_large(self._file, file_limit)
        self._feed.extend(part for part in (pa.py_buffer(message.head), body) if part.size)
        return stored, inflated
