"""Finding the records of a file that is text, and streaming them."""

import io
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import pyarrow as pa

from raypipe.errors import DataError, RecordError
from raypipe.formats.records import Slice
from raypipe.formats.slices import Place, SliceReader, as_damage
from raypipe.formats.tables.dicts import DictTable
from raypipe.formats.tables.found import RawRecord, RawRecords
from raypipe.formats.tables.roles import Shape
from raypipe.storage.checksums import Damage, find_damage
from raypipe.storage.compression import is_cut_at, open_stream, stored_offset
from raypipe.storage.files import File
from raypipe.util import order_constants
from raypipe.util.threads import Check

COLUMN_RECORDS = 1000
"""A file's columns are the keys of this many records at its start."""
_COLUMN_BYTES = 2**20
"""How much of a streamed file's start is searched for further columns, once the needed ones are found."""
_SPLIT_BYTES = 2**19
"""How many bytes are read and split at a time."""
_LONGEST_SPLIT_BYTES = 2**22
"""The longest record that `split` is tried on. It starts again after each read, which is slow for longer ones."""


class RecordFinder(ABC):
    """The syntax of one file.

    `find` and `parse` define it, a record at a time. `split` and `parse_columns` do the same for many records at once
    and without the GIL, and give None for anything unusual or faulty, which is then left to the first two.
    """

    format: str
    names: Sequence[str] = ()
    """The columns, where the file states them."""

    def __init__(self, file: File, codec: str | None) -> None:
        self.file, self.codec = file, codec

    @abstractmethod
    def find(self, stream: io.BufferedReader, first_line: int, is_start: bool) -> Iterator[RawRecord]:
        """Gives the records of a stream that stands at the file's start, or where a record ended."""

    def split(self, data: bytes, is_start: bool, is_counted: bool) -> RawRecords | None:
        """Gives the whole records at the start of these bytes, with lines and offsets that count from zero.

        `is_counted` tells that a scan has found their syntax sound.
        """
        return None

    def find_all(
        self, stream: io.BufferedReader, at: Place, damage: Damage | None = None, end: int = 0
    ) -> Iterator[RawRecords]:
        """Gives the records of a stream that was opened at this place, with their offsets in the file.

        It leaves out those that end after known damage, and a last one that damage may have cut. `end` is where a
        counted group ends, and nothing beyond it is read until it is asked for.
        """
        for found in self._split_or_find(stream, at.offset, at.line, end):
            sound = len(found) - is_cut_at(stream, int(found.stops[-1]))
            before = int(found.stops.searchsorted(damage.sound_bytes, "right")) if damage else len(found)
            if count := min(sound, before):
                yield found if count == len(found) else found[:count]
            if before < len(found):
                return

    def _split_or_find(self, stream: io.BufferedReader, offset: int, line: int, end: int) -> Iterator[RawRecords]:
        unread = b""
        while len(unread) < _LONGEST_SPLIT_BYTES:
            left = end - offset - len(unread)
            unread += (more := stream.read1(left if 0 < left < _SPLIT_BYTES else _SPLIT_BYTES))
            if not more or (found := self.split(unread, not offset, is_counted=left > 0)) is None:
                break
            if len(found):
                unread, found = unread[found.stops[-1] :], _moved(found, offset, line)
                offset, line = int(found.stops[-1]), int(found.next_lines[-1])
                yield found
        rest: io.BufferedReader = io.BufferedReader(_Prefixed(unread, stream))
        for records in _in_groups(self.find(rest, line, not offset), end - offset):
            yield _moved(RawRecords.of(records), offset, 0)

    @abstractmethod
    def parse(self, raw: bytes) -> dict[str, Any]:
        """Parses one record. A `ValueError` says what is wrong with the record."""

    def parse_columns(
        self, texts: pa.Array, types: dict[str, pa.DataType], others: Collection[str]
    ) -> dict[str, pa.ChunkedArray] | None:
        """Parses the columns of these types, and others of whatever type they have. A missing value is null."""
        return None

    @property
    def dialect(self) -> object:
        """A value that is equal for finders that parse a record in the same way."""
        return self.format

    def parse_numbered(self, record: int, line: int, raw: bytes) -> dict[str, Any]:
        try:
            return self.parse(raw)
        except ValueError as error:
            raise RecordError(f"{self.file}, line {line}, {error}", record) from None


def _moved(found: RawRecords, offset: int, line: int) -> RawRecords:
    return replace(found, lines=found.lines + line, stops=found.stops + offset, next_lines=found.next_lines + line)


def _in_groups(records: Iterator[RawRecord], end: int) -> Iterator[list[RawRecord]]:
    """Gathers records into lists, one of which ends at the offset `end`.

    If there is a fault, the records before it are yielded before it is raised.
    """
    group, start = list[RawRecord](), 0
    try:
        for record in records:
            group.append(record)
            if record[3] >= start + _SPLIT_BYTES or start < end <= record[3]:
                yield group
                group, start = [], record[3]
    except DataError:
        yield from filter(None, [group])
        raise
    yield from filter(None, [group])


class _Prefixed(io.RawIOBase):
    """Bytes that were read from a stream, and then the rest of it."""

    def __init__(self, start: bytes, rest: io.BufferedReader) -> None:
        self._start, self._rest = io.BytesIO(start), rest

    def readable(self) -> bool:
        return True

    def readinto(self, target: Any) -> int:
        return self._start.readinto(target) or self._rest.readinto1(target)


class _Found:
    """The records of a table that is text, from a place until its end or its damage."""

    stream: io.BufferedReader
    damage: DataError | None = None

    def __init__(self, known: Damage | None) -> None:
        """`known` is the damage that reading the file through has shown."""
        self._known = known

    def each(self, finder: RecordFinder, at: Place, check_cancelled: Check) -> Iterator[RawRecords]:
        block_bytes = order_constants.DECODED_BLOCK_BYTES
        try:
            with open_stream(finder.file, finder.codec, at.offset, block_bytes, check_cancelled) as self.stream:
                yield from finder.find_all(self.stream, at, self._known)
        except DataError as error:
            self.damage = as_damage(error)
        if self._known:
            self.damage = self._known.error


class FoundSliceReader(SliceReader):
    """Streams a table that is text. It first reads the file's start to choose the columns, wherever its place is."""

    def __init__(self, table: DictTable, finder: RecordFinder, place: Place, check_cancelled: Check) -> None:
        self._table, self._finder, self.place = table, finder, place
        self._unread: RawRecords | None = None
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
        first, parts, taken = self.place.record, list[pa.RecordBatch](), 0
        while taken < size or not parts:
            if not (found := self._unread or next(self._records, None)):
                self.damage = self._found.damage
                break
            sizes = found.sizes.cumsum()
            count = min(int(sizes.searchsorted(size - taken)) + 1, len(found))
            parts.append(found[:count].numbered(self.place.record))
            self._unread, taken = found[count:], taken + int(sizes[count - 1])
            self.place = Place(self.place.record + count, int(found.stops[count - 1]), int(found.next_lines[count - 1]))
        if not parts:
            return None
        self.stored = stored_offset(self._found.stream, self.place.offset)
        # The records are copied, or sending the slice to a task would send all that was read with them.
        records = pa.Table.from_batches([pa.concat_batches(parts)])
        return Slice(self._table, first, self.place.record - first, records, taken)

    def _find_columns(self) -> list[RawRecords]:
        """Chooses the table's columns from the file's first records, and gives the records that were read for that.

        A bad record among them is left for the task that reads it.
        """
        head, present, faults = list[RawRecords](), dict[str, Shape](), list[RecordError]()

        def each() -> Iterator[tuple[int, bytes, int]]:
            for found in self._records:
                head.append(found)
                some = found[:COLUMN_RECORDS]
                yield from zip(some.lines.tolist(), some.texts.to_pylist(), some.stops.tolist())

        for number, (line, text, stop) in zip(range(COLUMN_RECORDS), each()):
            try:
                self._table.note_columns(self._finder.parse_numbered(number, line, text), present)
            except RecordError as error:
                faults.append(error)
            if stop >= _COLUMN_BYTES and self._table.can_read(present):
                break
        if faults and not self._table.can_read(present):
            raise DataError(str(faults[0]))  # As a plain `DataError`, the fault loses the whole file.
        self._table.use_columns(present, has_records=bool(head))
        return head
