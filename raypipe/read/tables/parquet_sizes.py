"""The decoded size of a Parquet column chunk of strings.

A dictionary can hold gigabytes of repeated text in a few bytes. Writers since 2024 record the true size in the footer,
but pyarrow does not show it, so that one field is read here from the footer's Thrift compact encoding.
"""

import pyarrow.parquet as pq

from raypipe.read.tables import thrift

_SIZE_STATISTICS = 16  # In ColumnMetaData. Its first field is the size.
_TOTAL_COMPRESSED_SIZE = 7
_NEXT_IS_I64 = b"\x16"


class DecodedSizes:
    def __init__(self, footer: bytes) -> None:
        self._data, self._at = footer, 0

    def of(self, chunk: pq.ColumnChunkMetaData) -> int:
        """Ask in the footer's order. Parsing all of it would be slow, so a chunk is found by its two stored sizes."""
        stored = chunk.total_uncompressed_size
        mark = b"".join(_NEXT_IS_I64 + thrift.encode(abs(size)) for size in (stored, chunk.total_compressed_size))
        if chunk.physical_type != "BYTE_ARRAY" or (found := self._data.find(mark, self._at)) < 0:
            return stored
        reader = thrift.Reader(self._data, found + len(mark))
        try:
            size = max(reader.struct(_TOTAL_COMPRESSED_SIZE)[_SIZE_STATISTICS][1], stored)
        except thrift.ERRORS:  # The field is missing, or the mark was part of something else.
            size = stored
        self._at = found + len(mark)
        return size
