"""The pages of a Parquet column chunk of lists, checked, decompressed and split into levels and values.

Field numbers and codes are those of `parquet.thrift` in the specification.
"""

import zlib
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.parquet as pq

from raypipe.formats.tables import thrift
from raypipe.formats.tables.expansion import FREE_BYTES
from raypipe.storage.files import OpenFile
from raypipe.util import order_constants

_CODECS = ("UNCOMPRESSED", "SNAPPY", "ZSTD")
"""pyarrow does not say how many bytes it decompressed. With these, too few cannot go unnoticed."""
DATA_PAGE, DICTIONARY_PAGE, _DATA_PAGE_V2 = 0, 2, 3
DETAILS = {DATA_PAGE: 5, DICTIONARY_PAGE: 7, _DATA_PAGE_V2: 8}
"""The field of a page's header that describes each type of page."""
RLE = 3
_LEAST_PAGE_VALUES = 2**15
"""With smaller pages, the work done for each in Python outweighs the gain. The first page speaks for all."""
_CRC, _IS_COMPRESSED = 4, 7
_MOST_BYTES_A_VALUE = 32
_MOST_VALUES = order_constants.UNCUT_BYTES // order_constants.PARQUET_ID_BYTES
_NOTHING = memoryview(b"")


@dataclass(frozen=True)
class Page:
    count: int
    encoding: int
    values: bytes | memoryview
    repetitions: memoryview = _NOTHING
    definitions: memoryview = _NOTHING


def require(condition: object) -> None:
    """Give up on the quick way, unless this holds."""
    if not condition:
        raise ValueError("This column chunk needs Arrow's own reader.")


def first_page(chunk: pq.ColumnChunkMetaData) -> int:
    """Gives the offset at which Arrow starts to read."""
    dictionary, data = chunk.dictionary_page_offset or 0, chunk.data_page_offset
    return int(dictionary if 0 < dictionary < data else data)


def read_pages(opened: OpenFile, chunk: pq.ColumnChunkMetaData) -> tuple[Page | None, list[Page]]:
    """Reads the dictionary and the data pages. Anything unusual raises, and no size is believed beyond the footer's."""
    start = first_page(chunk)
    require(0 < start < start + chunk.total_compressed_size <= opened.file.size)
    require(chunk.compression in _CODECS and 0 < chunk.num_values <= _MOST_VALUES)
    with opened.file.naming_errors():  # A failure of storage is final: Arrow would only meet it again.
        data = opened.array(start, chunk.total_compressed_size, "u1").data
    reader, dictionary, pages = thrift.Parser(data), None, list[Page]()
    values_left = chunk.num_values
    bytes_left = min(chunk.total_uncompressed_size, _MOST_BYTES_A_VALUE * values_left, FREE_BYTES)
    while values_left:
        header = reader.struct()
        kind, size, stored_size = counts_in(header, 3)
        stored = data[reader.at : reader.at + stored_size]
        reader.at += stored_size
        bytes_left -= size
        require(len(stored) == stored_size and bytes_left >= 0 and header.keys() <= {1, 2, 3, _CRC, DETAILS[kind]})
        require(_CRC not in header or zlib.crc32(stored) == header[_CRC] % 2**32)
        if kind == DICTIONARY_PAGE:
            count, encoding = counts_in(header[DETAILS[kind]], 2)
            require(not dictionary and not pages and count <= size)
            dictionary = Page(count, encoding, _decompress(stored, size, chunk.compression))
        else:
            split = _split_v1 if kind == DATA_PAGE else _split_v2
            pages.append(split(header[DETAILS[kind]], stored, size, chunk.compression))
            require(pages[0].count >= _LEAST_PAGE_VALUES and 0 < pages[-1].count <= values_left)
            values_left -= pages[-1].count
    return dictionary, pages


def _split_v1(details: thrift.Struct, stored: memoryview, size: int, codec: str) -> Page:
    """In version 1 the whole page is compressed together, and each kind of level follows its size."""
    count, encoding, *level_encodings = counts_in(details, 4)
    require(level_encodings == [RLE, RLE])
    rest, levels = _decompress(stored, size, codec), []
    for _ in level_encodings:
        end = 4 + int.from_bytes(rest[:4], "little")
        require(end <= len(rest))
        levels.append(rest[4:end])
        rest = rest[end:]
    return Page(count, encoding, rest, *levels)


def _split_v2(details: thrift.Struct, stored: memoryview, size: int, codec: str) -> Page:
    """The levels are never compressed, and their sizes are in the header."""
    count, _, _, encoding, definition_bytes, repetition_bytes = counts_in(details, 6)
    end, is_compressed = repetition_bytes + definition_bytes, details.get(_IS_COMPRESSED, True)
    require(end <= min(size, len(stored)) and isinstance(is_compressed, bool))
    values = _decompress(stored[end:], size - end, codec if is_compressed else "UNCOMPRESSED")
    return Page(count, encoding, values, stored[:repetition_bytes], stored[repetition_bytes:end])


def counts_in(struct: thrift.Struct, fields: int) -> list[int]:
    """The first fields of a struct, each of which must be an i32 and not negative."""
    require(isinstance(struct, dict))
    counts = [struct[number + 1] for number in range(fields)]
    require(all(type(count) is int and 0 <= count < 2**31 for count in counts))
    return counts


def _decompress(stored: memoryview, size: int, codec: str) -> memoryview:
    if codec == "UNCOMPRESSED":
        require(len(stored) == size)
        return stored
    require(codec != "SNAPPY" or thrift.Parser(stored).varint() == size)  # Arrow checks this for zstd.
    return memoryview(pa.decompress(stored, size, codec)).cast("B")
