"""How often a Parquet page repeats strings, through a dictionary or shared prefixes, without writing them out."""

from collections.abc import Iterable
from contextlib import suppress

import numpy as np
import pyarrow as pa

from raypipe.formats.parquet.pages import RLE, Page, require
from raypipe.formats.parquet.values import decode
from raypipe.formats.tables import thrift
from raypipe.util.arrays import Array

_DELTA_BINARY_PACKED = 5
_PACKED_AT_ONCE = 2**13
"""Groups of eight."""


def decompress(stored: memoryview, size: int, codec: str) -> memoryview:
    if codec in ("LZ4", "LZ4_RAW", "UNKNOWN"):  # pyarrow's names do not tell Hadoop's framed blocks from a bare one.
        with suppress(ValueError, OSError):
            return memoryview(b"".join(_hadoop_blocks(stored, size)))
        codec = "lz4_raw"
    return memoryview(pa.decompress(stored, size, codec)).cast("B")


def _hadoop_blocks(stored: memoryview, left: int) -> Iterable[pa.Buffer]:
    while stored:
        size, end = int.from_bytes(stored[:4]), 8 + int.from_bytes(stored[4:8])
        require(0 < size <= left and end <= len(stored))
        yield pa.decompress(stored[8:end], size, "lz4_raw")
        stored, left = stored[end:], left - size


def after_levels(page: memoryview, count: int, levels: Iterable[tuple[int, int]]) -> memoryview:
    """The values of a page of version 1. Each kind of level is given by its highest value and its encoding."""
    for highest, encoding in levels:
        if highest:
            size = 4 + int.from_bytes(page[:4], "little") if encoding == RLE else -(-count * highest.bit_length() // 8)
            page = page[size:]
    return page


def string_sizes(dictionary: memoryview, count: int) -> Array:
    require(4 * count <= len(dictionary))
    sizes, at = np.zeros(count), 0
    for number in range(count):
        sizes[number] = size = int.from_bytes(dictionary[at : at + 4], "little")
        at += 4 + size
    require(at <= len(dictionary))
    return sizes


def count_uses(values: memoryview, count: int, entries: int) -> Array:
    """Counts the uses of each entry of the dictionary by at most `count` indices, which lie in runs, as levels do."""
    uses, packed, reader = np.zeros(entries + 1), bytearray(), thrift.Parser(values, 1)
    width = values[0] if values else 0
    require(width <= 32)
    # A header of 0 is padding.
    while count > 0 and reader.at < len(values) and (header := reader.varint()) > 1:
        is_packed, start = header & 1, reader.at
        length = min(header >> 1 << 3 if is_packed else header >> 1, count)
        reader.at += -(-length // 8) * width if is_packed else -(-width // 8)
        if is_packed and width:
            packed += values[start : reader.at]
        else:
            uses[min(int.from_bytes(values[start : reader.at], "little"), entries)] += length
        count -= length
    for start in range(0, len(packed), step := _PACKED_AT_ONCE * max(width, 1)):
        bits = np.unpackbits(np.frombuffer(packed[start : start + step], np.uint8), bitorder="little")
        indices = bits[: len(bits) // width * width].reshape(-1, width) @ (1 << np.arange(width))
        np.add.at(uses, np.minimum(indices, entries), 1.0)
    return uses[:-1]  # Arrow refuses an index beyond the dictionary.


def prefix_bytes(values: memoryview, most: int) -> int:
    """Gives the bytes that the strings of a page take over from the ones before them. The page starts with these
    lengths.
    """
    reader = thrift.Parser(values)
    _, _, count = (reader.varint() if values else 0 for _ in range(3))
    require(count <= most)
    batches = decode(None, [Page(count, _DELTA_BINARY_PACKED, values)], "INT32") if count else ()
    return sum(int(lengths.clip(0).sum(dtype=np.int64)) for lengths in batches)
