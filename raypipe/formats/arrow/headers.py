"""The few fields of Arrow IPC's metadata that pyarrow does not show: where messages and their buffers lie.

Field numbers are those of `Message.fbs` and `File.fbs` in the specification. Arrow still checks all that it decodes.
"""

import struct
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import pyarrow as pa

SCHEMA, DICTIONARY, BATCH = 1, 2, 3
ERRORS = (struct.error, ValueError)
"""Damaged bytes can raise these errors."""
_VIEWS = pa.string_view(), pa.binary_view()

Span = tuple[int, int]
"""An offset and a size."""


class _FlatTable:
    """A table of FlatBuffers."""

    def __init__(self, data: bytes, pointer: int = 0) -> None:
        self._data = data
        self.at = self._follow(pointer)
        self._slots = self.at - self._unpack("i", self.at)

    def has(self, field: int) -> bool:
        return bool(self._find(field))

    def number(self, field: int, code: str) -> int:
        return self._unpack(code, at) if (at := self._find(field)) else 0

    def table(self, field: int) -> "_FlatTable":
        if not (at := self._find(field)):
            raise ValueError("A table is missing.")
        return _FlatTable(self._data, at)

    def structs(self, field: int, codes: str) -> list[tuple[int, ...]]:
        if not (at := self._find(field)):
            return []
        at, layout = self._follow(at), struct.Struct(f"<{codes}")
        return list(layout.iter_unpack(self._data[at + 4 : at + 4 + layout.size * self._unpack("I", at)]))

    def _find(self, field: int) -> int:
        is_listed = 4 + 2 * field < self._unpack("H", self._slots)
        return self.at + offset if is_listed and (offset := self._unpack("H", self._slots + 4 + 2 * field)) else 0

    def _follow(self, at: int) -> int:
        return at + self._unpack("I", at)

    def _unpack(self, code: str, at: int) -> int:
        return int(struct.unpack_from(f"<{code}", self._data, at)[0])


class Header(NamedTuple):
    kind: int
    body_size: int
    rows: int = 0
    buffers: list[Span] = []  # noqa: RUF012
    """The buffers' places within the body."""
    view_buffers: list[int] = []  # noqa: RUF012
    """How many further buffers each array of views has."""
    is_compressed: bool = False

    @staticmethod
    def parse(metadata: bytes) -> "Header":
        message = _FlatTable(metadata)
        kind, body_size = message.number(1, "B"), message.number(3, "Q")
        if kind not in (DICTIONARY, BATCH):
            return Header(kind, body_size)
        batch = message.table(2) if kind == BATCH else message.table(2).table(1)
        buffers = [(offset, size) for offset, size in batch.structs(2, "QQ")]
        if any(offset + size > body_size for offset, size in buffers if size):
            raise ValueError("A buffer lies outside its message.")
        is_compressed = batch.has(3) or b"ARROW:experimental_compression" in metadata
        views = [count for (count,) in batch.structs(4, "Q")]
        return Header(kind, body_size, batch.number(0, "Q"), buffers, views, is_compressed)

    def buffers_of(self, schema: pa.Schema, columns: Iterable[int]) -> list[Span]:
        """Gives the columns' buffers that are not empty, or those of all columns if their number is unusual."""
        views, offsets = iter(self.view_buffers), [0]
        for datatype in schema.types:
            offsets.append(offsets[-1] + _count_buffers(datatype, views))
        own = [span for column in columns for span in self.buffers[offsets[column] : offsets[column + 1]]]
        return [span for span in (own if offsets[-1] == len(self.buffers) else self.buffers) if span[1]]

    def inflated_size(self, body: pa.Buffer, buffers: list[Span]) -> int:
        """A compressed buffer starts with the size that Arrow will allocate for it."""
        starts = [offset for offset, size in buffers if size >= 8 and self.is_compressed]
        return sum(max(struct.unpack_from("<q", body, offset)[0], 0) for offset in starts)


def _count_buffers(datatype: pa.DataType, views: Iterator[int]) -> int:
    if isinstance(datatype, pa.BaseExtensionType):
        return _count_buffers(datatype.storage_type, views)
    has_no_bitmap = pa.types.is_null(datatype) or pa.types.is_union(datatype) or pa.types.is_run_end_encoded(datatype)
    own = datatype.num_buffers - has_no_bitmap + (next(views, 0) if datatype in _VIEWS else 0)
    return int(own + sum(_count_buffers(datatype.field(n).type, views) for n in range(datatype.num_fields)))


def parse_footer(footer: bytes) -> tuple[bytes, list[int], list[int]]:
    """Gives the schema as a stream would start with it, and the offsets of the dictionaries and of the record
    batches.
    """
    table = _FlatTable(footer)
    # A message of three fields, whose schema is the one in the footer that follows it.
    start = struct.pack("<I5H2xiIhB5x", 16, 10, 12, 8, 10, 4, 12, 12 + table.table(1).at, table.number(0, "h"), SCHEMA)
    metadata = start + footer + bytes(-len(footer) % 8)
    dictionaries, batches = ([offset for offset, _, _ in table.structs(field, "QQQ")] for field in (2, 3))
    return struct.pack("<iI", -1, len(metadata)) + metadata, dictionaries, batches
