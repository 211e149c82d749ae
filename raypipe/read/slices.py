"""Reading a table from front to back, a slice at a time, with nothing counted beforehand."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import pyarrow as pa

from raypipe.errors import DataError, RecordError, SampleError
from raypipe.read.shard import ReadSettings
from raypipe.read.storage.compression import open_stream, stored_offset
from raypipe.read.tables.columnar import ColumnarTable, StoredBatch
from raypipe.read.tables.roles import Shape, choose_roles
from raypipe.read.tables.sequential import COLUMN_RECORDS, RawRecord, RecordFinder, SequentialTable
from raypipe.read.tables.text import TextShard
from raypipe.util import order_constants
from raypipe.util.documents import Documents

_COLUMN_BYTES = 2**20
"""Once the columns to read are found, no more of a file's start than this is searched for others."""


class Place(NamedTuple):
    """Where a file's next record is."""

    record: int = 0
    offset: int = 0
    """Among the decoded bytes. It and the line stay as they are in a table that is not text."""
    line: int = 1


@dataclass(frozen=True)
class Slice:
    """Neighbouring records of one file, decompressed but not yet parsed or checked."""

    table: SequentialTable | ColumnarTable | TextShard
    first: int
    count: int
    size: int
    loaded: Any

    def read(self) -> pa.Table | Documents:
        try:
            with self.table.file.naming_errors():
                return self.table.convert(self.loaded)
        except SampleError as error:
            raise self.fault(self.first + error.index, error.reason) from None

    def fault(self, record: int, reason: str) -> DataError:
        if isinstance(self.table, SequentialTable):
            return self.table.fault_at(record, self.loaded[record - self.first][1], reason)
        return RecordError(f"{self.table.file}, record {record}, {reason}", record)


class SliceReader(ABC):
    """One open file. What it gives depends on its place alone, and not on where it was opened."""

    place: Place
    stored = 0
    """About how many of the file's bytes lie before the place, once a slice was taken."""

    @abstractmethod
    def take(self, size: int) -> Slice | None:
        """The fewest records that have this size, or else the rest. None if there is no rest."""


class SequentialReader(SliceReader):
    def __init__(
        self, finder: RecordFinder, settings: ReadSettings, place: Place, check_cancelled: Callable[[], object]
    ) -> None:
        self._table, self._start, self.place = SequentialTable(finder, settings), place.offset, place
        self._opened = opened = list[Any]()
        """Holds the stream. The generator must not refer to this object, or its file would stay open until a GC."""

        def records(at: Place) -> Iterator[RawRecord]:
            block_bytes = order_constants.DECODED_BLOCK_BYTES
            with open_stream(finder.file, finder.codec, at.offset, block_bytes, check_cancelled) as stream:
                opened[:] = [stream]
                yield from finder.find(stream, at.line, not at.offset)

        from_start = records(Place())
        head = self._find_columns(from_start, settings)
        self._records = records(place) if place.offset else chain(head, from_start)

    def take(self, size: int) -> Slice | None:
        first, loaded, taken = self.place.record, [], 0
        for record, found in enumerate(self._records, first):
            loaded.append((record, found[0], found[1]))
            if (taken := taken + found[2]) >= size:
                break
        if not loaded:
            return None
        self.place = Place(first + len(loaded), self._start + found[3], found[4])
        self.stored = stored_offset(self._opened[0], self.place.offset)
        return Slice(self._table, first, len(loaded), taken, loaded)

    def _find_columns(self, records: Iterator[RawRecord], settings: ReadSettings) -> list[RawRecord]:
        """Gives the records that it used. A bad one among them is left for the task that reads it."""
        head, present, faults = list[RawRecord](), dict[str, Shape](), list[RecordError]()
        for number, found in zip(range(COLUMN_RECORDS), records):
            head.append(found)
            try:
                self._table.note_columns(self._table.parse(number, found[0], found[1]), present)
            except RecordError as error:
                faults.append(error)
            if found[3] >= _COLUMN_BYTES and choose_roles(settings.source, present):
                break
        if faults and not choose_roles(settings.source, present):
            raise faults[0]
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
            loaded = pa.Table.from_batches([pa.concat_batches([part]) for part in parts])
        return Slice(self._table, first, record - first, taken, loaded)

    def _batch_holding(self, record: int) -> StoredBatch | None:
        while not self._batch or self._batch.first + len(self._batch.records) <= record:
            self._check_cancelled()
            self._batch = None  # Or two would be in memory at once.
            if (batch := next(self._batches, None)) is None:
                return None
            self._batch = batch
        return self._batch


class TextReader(SliceReader):
    def __init__(self, shard: TextShard, place: Place) -> None:
        self._shard, self.place, self.stored = shard, place, shard.file.size

    def take(self, size: int) -> Slice | None:
        if self.place.record:
            return None
        self.place, data = Place(1), self._shard.load()
        return Slice(self._shard, 0, 1, max(len(data), 1), data)
