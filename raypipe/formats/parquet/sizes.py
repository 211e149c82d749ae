"""What a row group's pages will decode to, found as their bytes pass by on the way to Arrow.

The footer may be wrong or silent about that, and Arrow believes every page.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from raypipe.formats.parquet import repeats
from raypipe.formats.parquet.footer import WIDTHS, has_known_codecs
from raypipe.formats.parquet.pages import DATA_PAGE, DETAILS, DICTIONARY_PAGE, counts_in, first_page
from raypipe.formats.tables import expansion, thrift
from raypipe.storage.files import OpenFile
from raypipe.util.arrays import Array

_LEVEL_BYTES = 4
DICTIONARY_ENCODINGS, _DELTA_BYTE_ARRAY = (2, 8), 7
_HEADER_BYTES = 2**12, 2**16, 2**24
"""These sizes are tried in turn, because a header may hold long statistics."""


class _StoredPage(NamedTuple):
    start: int
    header: thrift.Struct


class _Chunk:
    """The pages of a column chunk, as far as they have been seen."""

    def __init__(self, fetch: Callable[[int, int], memoryview], footer: pq.FileMetaData, part: int, leaf: int) -> None:
        self._fetch, self._place = fetch, (footer, part, [leaf])
        self._chunk, self._column = chunk, column = footer.row_group(part).column(leaf), footer.schema.column(leaf)
        self.at = first_page(chunk)
        self.values_left, self._is_text = chunk.num_values, column.physical_type == "BYTE_ARRAY"
        self._width = _LEVEL_BYTES + max(WIDTHS.get(column.physical_type, 8), column.length or 0)
        self.least = 0
        """The chunk's size without what strings repeat."""
        self.largest_page = self._unopened_size = 0
        self._dictionary: _StoredPage | None = None
        self._unopened: list[_StoredPage] = []
        """Pages that may repeat strings. Each counts as its worst case, until that is too much."""
        self._uses = np.zeros(0)

    def pass_page(self, header: thrift.Struct, start: int) -> None:
        kind, size, stored_size = counts_in(header, 3)
        self.at = start + stored_size
        if kind not in DETAILS:
            self.least += size
            return
        count, *_ = details = counts_in(header[DETAILS[kind]], 2 if kind in (DATA_PAGE, DICTIONARY_PAGE) else 6)
        self.least += max(size, count * self._width)
        self.largest_page = max(self.largest_page, count * self._width)
        if kind == DICTIONARY_PAGE:
            self._dictionary = self._dictionary or _StoredPage(start, header)
            return
        self.values_left -= count
        encoding = details[1 if kind == DATA_PAGE else 3]
        if encoding == _DELTA_BYTE_ARRAY or (self._is_text and encoding in DICTIONARY_ENCODINGS):
            self._unopened.append(_StoredPage(start, header))
            self._unopened_size += count * (size if encoding == _DELTA_BYTE_ARRAY else self._dictionary_size)

    def estimates(self) -> Iterator[float]:
        """Upper bounds on its size. Each is closer than the one before, and costs more."""
        yield self.least + self._unopened_size + self._uses.max(initial=0) * self._dictionary_size
        while self._unopened:
            self._open(self._unopened.pop())
        self._unopened_size = 0
        yield self.least + self._uses.max(initial=0) * self._dictionary_size
        yield self.least + (float(self._uses @ self._entry_sizes[: len(self._uses)]) if len(self._uses) else 0)

    @property
    def _dictionary_size(self) -> int:
        return int(self._dictionary.header[2]) if self._dictionary else 0

    @property
    def _entries(self) -> int:
        return int(self._dictionary.header[DETAILS[DICTIONARY_PAGE]][1]) if self._dictionary else 0

    @cached_property
    def _entry_sizes(self) -> Array:
        assert self._dictionary
        return repeats.string_sizes(self._decompress(self._dictionary), self._entries)

    def _open(self, page: _StoredPage) -> None:
        details = page.header[DETAILS[page.header[1]]]
        if page.header[1] == DATA_PAGE:
            levels = (self._column.max_repetition_level, details[4]), (self._column.max_definition_level, details[3])
            encoding, values = details[2], repeats.after_levels(self._decompress(page), details[1], levels)
        else:
            encoding, values = details[4], self._decompress(page, details[5] + details[6], details.get(7, True))
        if encoding == _DELTA_BYTE_ARRAY:
            self.least += repeats.prefix_bytes(values, details[1])
        elif self._entries:
            uses = repeats.count_uses(values, details[1], self._entries)
            self._uses = self._uses + uses if len(self._uses) else uses

    def _decompress(self, page: _StoredPage, skip: int = 0, is_compressed: bool = True) -> memoryview:
        stored, size = self._fetch(page.start + skip, page.header[3] - skip), page.header[2] - skip
        if not is_compressed or not size or self._codec == "UNCOMPRESSED":
            return stored
        return repeats.decompress(stored, size, self._codec)

    @cached_property
    def _codec(self) -> str:
        if not has_known_codecs(*self._place):
            raise ValueError("The codec is unknown.")
        return str(self._chunk.compression)


class PageMeter:
    """A file for Arrow to read row groups from, one at a time."""

    closed = False

    def __init__(self, opened: OpenFile, footer: pq.FileMetaData, leaves: list[int]) -> None:
        self._opened, self._footer, self._leaves = opened, footer, leaves
        self._chunks: list[_Chunk] = []
        self._position, self._last_start, self._last = 0, 0, memoryview(b"")

    def watch(self, part: int, allowed: float, most: float, check: Callable[[float], object]) -> None:
        """`check` gets this row group's size so far whenever that is over `allowed`, and must refuse over `most`."""
        self._part, self._allowed, self._most, self._check = part, allowed, most, check
        self._chunks = [_Chunk(self._fetch, self._footer, part, leaf) for leaf in self._leaves]

    def measure(self, part: int, most: float) -> float:
        """A row group's size, without Arrow. It is exact unless it is over `most`."""
        self.watch(part, 0, most, lambda _: None)
        return self._advance(0, self._opened.file.size, 0, most)

    def read_buffer(self, size: int) -> pa.Buffer:
        self._opened.handle.seek(start := self._position)
        data = self._opened.handle.read_buffer(size)
        self._position, self._last_start, self._last = start + data.size, start, memoryview(data).cast("B")
        if (decoded := self._advance(start, self._position, self._allowed, self._most)) > self._allowed:
            self._check(decoded)
        self._last = memoryview(b"")
        return data

    def read(self, size: int) -> bytes:
        return bytes(self.read_buffer(size))

    def seek(self, offset: int, whence: int = 0) -> None:
        self._position = offset + (0, self._position, self._opened.file.size)[whence]

    def tell(self) -> int:
        return self._position

    def _fetch(self, start: int, size: int) -> memoryview:
        if 0 <= (skip := start - self._last_start) <= len(self._last) - size:
            return self._last[skip : skip + size]
        return self._opened.array(start, size, np.uint8).data

    def _advance(self, start: int, stop: int, allowed: float, most: float) -> float:
        """Pass the pages that begin in these bytes. The size so far is exact if it lies between the two limits."""
        try:
            for chunk in self._chunks:
                while chunk.values_left > 0 and start <= chunk.at < stop:
                    chunk.pass_page(*self._header_at(chunk.at))
                if chunk.largest_page > expansion.AT_ONCE_BYTES:  # It may be one record, which no batch size divides.
                    raise expansion.too_large(self._opened.file, expansion.AT_ONCE_BYTES)
            if (least := sum(chunk.least for chunk in self._chunks)) > most:
                return least  # Finding out more would mean decompressing them.
            size = 0.0
            for sizes in zip(*(chunk.estimates() for chunk in self._chunks)):
                if (size := sum(sizes)) <= allowed:
                    break
            return size
        except thrift.ERRORS:
            raise self._opened.file.fault(f"cannot be read: a page of row group {self._part} is damaged.") from None

    def _header_at(self, start: int) -> tuple[thrift.Struct, int]:
        """Gives the header, and the offset at which the page's body starts."""
        at_hand = self._last_start + len(self._last) - start
        for size in [at_hand] * (0 < at_hand <= len(self._last)) + list(_HEADER_BYTES):
            reader = thrift.Parser(self._fetch(start, min(size, self._opened.file.size - start)))
            with suppress(IndexError):
                return reader.struct(), start + reader.at
        raise ValueError("The header has no end.")
