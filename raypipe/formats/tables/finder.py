"""Finding the records of a file that is text, and streaming them."""

import io
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from itertools import chain, takewhile
from typing import Any

from raypipe.errors import DataError, RecordError
from raypipe.formats.records import Slice
from raypipe.formats.slices import Place, SliceReader, as_damage
from raypipe.formats.tables.dicts import DictTable
from raypipe.formats.tables.roles import Shape
from raypipe.storage.checksums import Damage, find_damage
from raypipe.storage.compression import is_cut_at, open_stream, stored_offset
from raypipe.storage.files import File
from raypipe.util import order_constants
from raypipe.util.threads import Check

COLUMN_RECORDS = 1000
"""A file's columns are the keys of this many records at its start."""
_COLUMN_BYTES = 2**20
"""Once a stream has found the columns to read, it searches no more of the file's start than this for others."""

RawRecord = tuple[int, Any, int, int, int]
"""A raw record is its first line, its unparsed value, its size, and the offset and the line that follow its end.

The size leaves out line ends and indentation, so that the order does not depend on how the file was saved.
"""
NumberedRecord = tuple[int, int, Any]
"""A record's number, its line's number and its unparsed value."""


class RecordFinder(ABC):
    """The syntax of one file."""

    format: str
    names: Sequence[str] = ()
    """The columns, where the file states them."""

    def __init__(self, file: File, codec: str | None) -> None:
        self.file, self.codec = file, codec

    @abstractmethod
    def find(self, stream: io.BufferedReader, first_line: int, is_start: bool) -> Iterator[RawRecord]:
        """Gives the records of a stream that stands at the file's start, or where a record ended."""

    def find_whole(self, stream: io.BufferedReader, offset: int, first_line: int) -> Iterator[RawRecord]:
        """Calls `find` on a stream that was opened at this offset, and drops a last record that damage may have cut."""
        records = self.find(stream, first_line, not offset)
        return (found for found in records if not is_cut_at(stream, offset + found[3])) if self.codec else records

    @abstractmethod
    def parse(self, raw: Any) -> dict[str, Any]:
        """Parses one record. A `ValueError` says what is wrong with the record."""

    def parse_numbered(self, record: int, line: int, raw: Any) -> dict[str, Any]:
        try:
            return self.parse(raw)
        except ValueError as error:
            raise RecordError(f"{self.file}, line {line}, {error}", record) from None


def sound_records(records: Iterator[RawRecord], offset: int, damage: Damage | None) -> Iterator[RawRecord]:
    """Keeps the records that end before the damage. Their stream was opened at this offset."""
    return takewhile(lambda found: offset + found[3] <= damage.sound_bytes, records) if damage else records


class _Found:
    """The records of a table that is text, from a place until its end or its damage."""

    stream: io.BufferedReader
    damage: DataError | None = None

    def __init__(self, known: Damage | None) -> None:
        """`known` is the damage that reading the file through has shown."""
        self._known = known

    def each(self, finder: RecordFinder, at: Place, check_cancelled: Check) -> Iterator[RawRecord]:
        block_bytes = order_constants.DECODED_BLOCK_BYTES
        try:
            with open_stream(finder.file, finder.codec, at.offset, block_bytes, check_cancelled) as self.stream:
                records = finder.find_whole(self.stream, at.offset, at.line)
                yield from sound_records(records, at.offset, self._known)
        except DataError as error:
            self.damage = as_damage(error)
        if self._known:
            self.damage = self._known.error


class FoundSliceReader(SliceReader):
    """Opening one reads the file's first records, wherever its place is, to choose the table's columns."""

    def __init__(self, table: DictTable, finder: RecordFinder, place: Place, check_cancelled: Check) -> None:
        self._table, self._finder, self._start, self.place = table, finder, place.offset, place
        known = (
            find_damage(finder.file, finder.codec, check_cancelled) if finder.codec and table.settings.skips else None
        )
        self._found = _Found(known)
        self._records = self._found.each(finder, Place(), check_cancelled)
        self._records = chain(self._find_columns(), self._records)
        if place.offset:
            self._found = _Found(known)
            self._records = self._found.each(finder, place, check_cancelled)

    def take(self, size: int) -> Slice | None:
        first, loaded, taken = self.place.record, [], 0
        for record, found in enumerate(self._records, first):
            loaded.append((record, found[0], found[1]))
            if (taken := taken + found[2]) >= size:
                break
        else:
            self.damage = self._found.damage
        if not loaded:
            return None
        self.place = Place(first + len(loaded), self._start + found[3], found[4])
        self.stored = stored_offset(self._found.stream, self.place.offset)
        return Slice(self._table, first, len(loaded), loaded, taken)

    def _find_columns(self) -> list[RawRecord]:
        """Gives the records that it used. A bad one among them is left for the task that reads it."""
        head, present, faults = list[RawRecord](), dict[str, Shape](), list[RecordError]()
        for number, found in zip(range(COLUMN_RECORDS), self._records):
            head.append(found)
            try:
                self._table.note_columns(self._finder.parse_numbered(number, found[0], found[1]), present)
            except RecordError as error:
                faults.append(error)
            if found[3] >= _COLUMN_BYTES and self._table.can_read(present):
                break
        if faults and not self._table.can_read(present):
            raise DataError(str(faults[0]))  # It is the whole file that is lost.
        self._table.use_columns(present, has_records=bool(head))
        return head
