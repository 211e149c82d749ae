"""The decoded size of a Parquet column chunk of strings.

A dictionary can hold gigabytes of repeated text in a few bytes. Writers since 2024 record the true size in the footer,
but pyarrow does not show it, so that one field is read here from the footer's Thrift compact encoding.
"""

import io

import pyarrow.parquet as pq

_SIZE_STATISTICS = 16  # In ColumnMetaData. Its first field is the size.
_TOTAL_COMPRESSED_SIZE = 7
_NEXT_IS_I64 = b"\x16"
_BYTE, _DOUBLE, _BINARY, _LIST, _STRUCT = 3, 7, 8, 9, 12
_INTEGERS = (4, 5, 6)


class DecodedSizes:
    def __init__(self, footer: pq.FileMetaData) -> None:
        sink = io.BytesIO()
        footer.write_metadata_file(sink)
        self._data, self._at = sink.getvalue(), 0

    def of(self, chunk: pq.ColumnChunkMetaData) -> int:
        """Ask in the footer's order. Parsing all of it would be slow, so a chunk is found by its two stored sizes."""
        stored = chunk.total_uncompressed_size
        mark = _NEXT_IS_I64 + _encode(stored) + _NEXT_IS_I64 + _encode(chunk.total_compressed_size)
        if chunk.physical_type != "BYTE_ARRAY" or (found := self._data.find(mark, self._at)) < 0:
            return stored
        self._at = found + len(mark)
        if self._seek_field(_SIZE_STATISTICS, _TOTAL_COMPRESSED_SIZE) and self._seek_field(1):
            return max(self._varint() // 2, stored)
        return stored

    def _seek_field(self, wanted: int | None, number: int = 0) -> bool:
        """Move to the value of a field of the current struct, or else past the struct's end."""
        while header := self._byte():
            number = number + (header >> 4) if header >> 4 else self._varint() // 2
            if number == wanted:
                return True
            self._skip(header & 15)
        return False

    def _skip(self, kind: int) -> None:
        if kind in _INTEGERS:
            self._varint()
        elif kind == _STRUCT:
            self._seek_field(None)
        elif kind == _LIST:
            header = self._byte()
            for _ in range(self._varint() if header >> 4 == 15 else header >> 4):
                self._skip(header & 15)
        else:  # A boolean is all in its header.
            size = self._varint() if kind == _BINARY else {_BYTE: 1, _DOUBLE: 8}.get(kind, 0)
            self._at += size

    def _byte(self) -> int:
        self._at += 1
        return self._data[self._at - 1]

    def _varint(self) -> int:
        value = shift = 0
        while (byte := self._byte()) & 128:
            value, shift = value | (byte & 127) << shift, shift + 7
        return value | byte << shift


def _encode(number: int) -> bytes:
    """A zigzag varint."""
    rest, data = 2 * abs(number), bytearray()
    while rest > 127:
        data.append(rest & 127 | 128)
        rest >>= 7
    return bytes([*data, rest])
