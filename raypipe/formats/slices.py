"""Reading a table from front to back, a slice at a time, with nothing counted beforehand."""

import io
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import pyarrow as pa

from raypipe.errors import DataError, RecordError, UnavailableError
from raypipe.formats.records import ReadSettings, Slice
from raypipe.formats.tables.columnar import ColumnarTable, StoredBatch
from raypipe.formats.tables.roles import Shape
from raypipe.formats.tables.sequential import COLUMN_RECORDS, RawRecord, RecordFinder, SequentialTable, sound_records
from raypipe.formats.tables.strings import copy_alone
from raypipe.formats.text import TextShard
from raypipe.storage.checksums import Damage, find_damage
from raypipe.storage.compression import open_stream, stored_offset
from raypipe.util import order_constants

_COLUMN_BYTES = 2**20
"""Once the columns to read are found, no more of a file's start than this is searched for others."""


class Place(NamedTuple):
    """Where a file's next record is."""

    record: int = 0
    offset: int = 0
    """Among the decoded bytes. It and the line stay as they are in a table that is not text."""
    line: int = 1


class SliceReader(ABC):
    """One open file. What it gives depends on its place alone, and not on where it was opened."""

    place: Place
    stored = 0
    """About how many of the file's bytes lie before the place, once a slice was taken."""
    damage: DataError | None = None
    """What ended its records early."""

    @abstractmethod
    def take(self, size: int) -> Slice | None:
        """The fewest records that have this size, or else the rest. None if there is no rest."""


class _Found:
    """The records of a table that is text, from a place until its end or its damage."""

    stream: io.BufferedReader
    damage: DataError | None = None

    def __init__(self, known: Damage | None) -> None:
        """`known` is the damage that reading the file through has shown."""
        self._known = known

    def each(self, finder: RecordFinder, at: Place, check_cancelled: Callable[[], object]) -> Iterator[RawRecord]:
        block_bytes = order_constants.DECODED_BLOCK_BYTES
        try:
            with open_stream(finder.file, finder.codec, at.offset, block_bytes, check_cancelled) as self.stream:
                records = finder.find_whole(self.stream, at.offset, at.line)
                yield from sound_records(records, at.offset, self._known)
        except DataError as error:
            self.damage = as_damage(error)
        if self._known:
            self.damage = self._known.error


class SequentialReader(SliceReader):
    def __init__(
        self, finder: RecordFinder, settings: ReadSettings, place: Place, check_cancelled: Callable[[], object]
    ) -> None:
        self._table, self._start, self.place = SequentialTable(finder, settings), place.offset, place
        known = find_damage(finder.file, finder.codec, check_cancelled) if finder.codec and settings.skips else None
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
                self._table.note_columns(self._table.parse_one(number, found[0], found[1]), present)
            except RecordError as error:
                faults.append(error)
            if found[3] >= _COLUMN_BYTES and self._table.can_read(present):
                break
        if faults and not self._table.can_read(present):
            raise DataError(str(faults[0]))  # It is the whole file that is lost.
        self._table.use_columns(present, has_records=bool(head))
        return head


class ColumnarReader(SliceReader):
    def __init__(self, table: ColumnarTable, place: Place, check_cancelled: Callable[[], object]) -> None:
        self._table, self.place, self._check_cancelled = table, place, check_cancelled
        self._batches = table.batches(place.record)
        self._batch: StoredBatch | None = None

    def take(self, size: int) -> Slice | None:
        first = record = self.place.record
        parts, taken = [], 0
        while taken < size and (batch := self._batch_holding(record)):
            each = max(batch.record_bytes, 1)
            parts.append(batch.records.slice(record - batch.first, -(-(size - taken) // each)))
            record, taken = record + len(parts[-1]), taken + each * len(parts[-1])
            start, stop = batch.stored
            self.stored = start + (stop - start) * (record - batch.first) // len(batch.records)
        if not parts:
            return None
        self.place = Place(record)
        with self._table.file.naming_errors():
            # Copied, or sending the slice to a task would send all of the batches that it was cut from.
            loaded = pa.Table.from_batches(list(map(copy_alone, parts)))
        return Slice(self._table, first, record - first, loaded, taken)

    def _batch_holding(self, record: int) -> StoredBatch | None:
        while not self._batch or self._batch.first + len(self._batch.records) <= record:
            self._check_cancelled()
            self._batch = None  # Or two would be in memory at once.
            try:
                self._batch = next(self._batches, None)
            except DataError as error:
                self.damage = as_damage(error)
            if not self._batch:
                return None
        return self._batch


class TextReader(SliceReader):
    def __init__(self, shard: TextShard, place: Place) -> None:
        self.place, self.stored = place, shard.file.size
        self._unread = None if place.record else shard.slice(0, 1)

    def take(self, size: int) -> Slice | None:
        self.place, whole, self._unread = Place(1), self._unread, None
        return whole and replace(whole, size=max(len(whole.loaded[0]), 1))


class EndedReader(SliceReader):
    """For a file that is empty, or cannot be opened."""

    def __init__(self, damage: DataError | None = None) -> None:
        self.place, self.damage = Place(), damage

    def take(self, size: int) -> None:
        return None


def as_damage(error: DataError) -> DataError:
    """To keep until a task meets it. A failure of storage is raised instead, as the next try may not have it."""
    if isinstance(error, UnavailableError):
        raise error
    return error.with_traceback(None)
