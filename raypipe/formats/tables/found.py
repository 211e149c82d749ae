"""The unparsed records of a file that is text, held in arrays so that they cost no Python object each."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from raypipe.util.arrays import Array, offsets_of

LINE_FEED, CARRIAGE_RETURN, QUOTE = b'\n\r"'

RawRecord = tuple[int, bytes, int, int, int]
"""A raw record is its first line, its unparsed text, its size, and the offset and the line that follow its end.

The size leaves out line ends and indentation, so that the order does not depend on how the file was saved.
"""


@dataclass(frozen=True)
class RawRecords:
    """Neighbouring records, with an array for each part of a `RawRecord`."""

    lines: Array
    texts: pa.Array
    sizes: Array
    stops: Array
    next_lines: Array

    @staticmethod
    def of(records: Sequence[RawRecord]) -> "RawRecords":
        lines, texts, *others = zip(*records)
        joined = cut_text(b"".join(texts), offsets_of(np.fromiter(map(len, texts), np.int64, len(texts))))
        return RawRecords(np.array(lines), joined, *map(np.array, others))

    def __len__(self) -> int:
        return len(self.lines)

    def __getitem__(self, which: slice | Array) -> "RawRecords":
        """Gives some of the records. If `which` is an array, it is a mask of the records to keep."""
        if isinstance(which, slice):
            texts = self.texts[which]
        else:
            texts = self.texts if which.all() else self.texts.filter(which)
        return RawRecords(self.lines[which], texts, self.sizes[which], self.stops[which], self.next_lines[which])

    def numbered(self, first: int) -> pa.RecordBatch:
        """Gives the records as a slice holds them: each one's number, line and text."""
        columns = [np.arange(first, first + len(self)), self.lines, self.texts]
        return pa.RecordBatch.from_arrays(columns, schema=LOADED)

    def each(self, first: int) -> Iterator[tuple[int, int, bytes]]:
        return zip(range(first, first + len(self)), self.lines.tolist(), self.texts.to_pylist())


LOADED = pa.schema({"record": pa.int64(), "line": pa.int64(), "text": pa.large_binary()})


def cut_text(data: bytes | Array, offsets: Array, datatype: pa.DataType | None = None) -> pa.Array:
    """Gives the bytes between each two offsets, without a copy."""
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data)]
    return pa.Array.from_buffers(datatype or pa.large_binary(), len(offsets) - 1, buffers)


def content_ends(data: Array, stops: Array) -> Array:
    """Gives where each line ends without its LF or CRLF."""
    ends = stops - (data[stops - 1] == LINE_FEED)
    return ends - (data[np.maximum(ends - 1, 0)] == CARRIAGE_RETURN)


def has_lone_return(data: Array, returns: Array) -> bool:
    """Tells whether one of these carriage returns has no line feed. One at the very end may get it in the next read."""
    return bool((data[returns[returns < len(data) - 1] + 1] != LINE_FEED).any())


def is_among(data: Array, wanted: bytes) -> Array:
    """Acts as `np.isin` for bytes. A few comparisons are many times as quick as the table that `np.isin` builds."""
    found = data == wanted[0]
    for byte in wanted[1:]:
        found |= data == byte
    return found
