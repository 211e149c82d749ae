"""Parquet's page index, with which some rows of a large row group are read without the rows before them.

Field numbers are those of `parquet.thrift` in the specification. Anything unusual raises one of `thrift.ERRORS`.
"""

from bisect import bisect_right
from functools import lru_cache
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from raypipe.formats.parquet.footer import read_footer
from raypipe.formats.parquet.pages import DATA_PAGE, DETAILS, first_page, require
from raypipe.formats.parquet.sizes import DICTIONARY_ENCODINGS
from raypipe.formats.tables import thrift
from raypipe.storage.files import File, OpenFile

_ROW_GROUPS, _COLUMNS, _INDEX_OFFSET, _INDEX_LENGTH, _LOCATIONS = 4, 1, 4, 5, 1


class PageLocation(NamedTuple):
    offset: int
    size: int
    first_row: int


class Pages(NamedTuple):
    """Neighbouring pages of a column chunk. Read as a file, they lie where the chunk starts, and nothing follows."""

    file: OpenFile
    size: int
    rows: range
    """The rows that they hold, counted within the row group."""


@lru_cache(512)
def _index_places(file: File) -> list[list[tuple[int, int]]]:
    """Gives the offset and size of each chunk's index, by row group and leaf. pyarrow does not show them."""
    groups = thrift.Parser(read_footer(file)[1]).struct(last=_ROW_GROUPS)[_ROW_GROUPS]
    return [[(chunk[_INDEX_OFFSET], chunk[_INDEX_LENGTH]) for chunk in group[_COLUMNS]] for group in groups]


def locate_pages(opened: OpenFile, footer: pq.FileMetaData, part: int, leaf: int) -> list[PageLocation]:
    chunk, rows = footer.row_group(part).column(leaf), footer.row_group(part).num_rows
    require(chunk.has_offset_index)
    offset, size = _index_places(opened.file)[part][leaf]
    require(0 < offset < offset + size <= opened.file.size)
    index = thrift.Parser(opened.array(offset, size, "u1").tobytes()).struct(last=_LOCATIONS)
    pages = [PageLocation(page[1], page[2], page[3]) for page in index[_LOCATIONS]]
    end = PageLocation(first_page(chunk) + chunk.total_compressed_size, 0, rows)
    require(0 < first_page(chunk) <= pages[0].offset and not pages[0].first_row and end.offset <= opened.file.size)
    for page, following in zip(pages, [*pages[1:], end]):
        require(page.offset < page.offset + page.size == following.offset and page.first_row < following.first_row)
    return [*pages, end]


def fetch_pages(opened: OpenFile, footer: pq.FileMetaData, part: int, leaf: int, rows: range) -> Pages:
    """Fetches the pages that hold these rows, and the chunk's dictionary if they use it."""
    pages, start = locate_pages(opened, footer, part, leaf), first_page(footer.row_group(part).column(leaf))
    starts = [page.first_row for page in pages]
    first, end = pages[bisect_right(starts, rows.start) - 1], pages[bisect_right(starts, rows.stop - 1)]
    data = opened.view(first.offset, end.offset - first.offset)
    header = thrift.Parser(data).struct()
    # A writer that gives up its dictionary never goes back to it, so the first page speaks for the others.
    if header[DETAILS[header[1]]][2 if header[1] == DATA_PAGE else 4] in DICTIONARY_ENCODINGS:
        data = memoryview(b"".join([opened.view(start, pages[0].offset - start), data]))
    moved = OpenFile(opened.file, _MovedBytes(pa.py_buffer(data), start))
    return Pages(moved, len(data), range(first.first_row, end.first_row))


class _MovedBytes:
    """A handle on bytes that stand in for those of a file from some offset on."""

    def __init__(self, data: pa.Buffer, offset: int) -> None:
        self._reader, self._offset = pa.BufferReader(data), offset
        self.read_buffer = self._reader.read_buffer

    def seek(self, offset: int) -> None:
        self._reader.seek(min(offset - self._offset, self._reader.size()))
