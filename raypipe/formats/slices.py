"""Reading a file from front to back, a slice at a time, with nothing counted beforehand."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from raypipe.errors import DataError, UnavailableError
from raypipe.formats.records import Contents, Slice
from raypipe.formats.strings import copy_alone
from raypipe.util.documents import Documents
from raypipe.util.threads import Check


class Place(NamedTuple):
    """Where a file's next record is. States store these three numbers."""

    record: int = 0
    offset: int = 0
    """The offset counts decoded bytes. Only the formats that are text use it and the line."""
    line: int = 1


class SliceReader(ABC):
    """One open file. What it gives depends on its place alone, and not on where it was opened."""

    place: Place
    stored = 0
    """About how many of the file's bytes lie before the place, once a slice was taken."""
    damage: DataError | None = None
    """The fault that ended the file's records early."""

    @abstractmethod
    def take(self, size: int) -> Slice | None:
        """Gives the fewest records that have this size, or else the rest. It gives None if there is no rest."""


class StoredBatch(NamedTuple):
    """Some of a file's records, as they are stored."""

    first: int
    records: pa.RecordBatch | pa.Table | list[Any]
    record_bytes: int
    """The mean size of a record in the row group or record batch that they come from."""
    stored: tuple[int, int]
    """About how far into the file's bytes the records begin and end."""


class BatchSliceReader(SliceReader):
    """Cuts slices from a file that is decoded a batch at a time."""

    def __init__(
        self, contents: Contents, batches: Iterator[StoredBatch], place: Place, check_cancelled: Check
    ) -> None:
        self._contents, self._batches, self.place, self._check_cancelled = contents, batches, place, check_cancelled
        self._batch: StoredBatch | None = None

    def take(self, size: int) -> Slice | None:
        first = record = self.place.record
        parts, taken = [], 0
        while taken < size and (batch := self._batch_holding(record)):
            each, skip = max(batch.record_bytes, 1), record - batch.first
            parts.append(batch.records[skip : skip + -(-(size - taken) // each)])
            record, taken = record + len(parts[-1]), taken + each * len(parts[-1])
            start, stop = batch.stored
            self.stored = start + (stop - start) * (record - batch.first) // len(batch.records)
        if not parts:
            return None
        self.place = Place(record)
        with self._contents.file.naming_errors():
            return Slice(self._contents, first, record - first, _join(parts), taken)

    def _batch_holding(self, record: int) -> StoredBatch | None:
        while not self._batch or self._batch.first + len(self._batch.records) <= record:
            self._check_cancelled()
            self._batch = None  # Otherwise two batches would be in memory at once.
            try:
                self._batch = next(self._batches, None)
            except DataError as error:
                self.damage = as_damage(error)
            if not self._batch:
                return None
        return self._batch


def cut_slice(whole: Slice, run: range, was_cut: bool = False) -> Slice:
    """Gives those of these records that a slice has, in memory of their own. That is quicker if it `was_cut` so."""
    start, stop = (min(record - whole.first, whole.count) for record in (run.start, run.stop))
    if isinstance(whole.loaded, Documents):
        return Slice(whole.contents, run.start, stop - start, whole.loaded.take(np.arange(start, stop)))
    if was_cut and stop > start and isinstance(whole.loaded, pa.Table):
        copied = pa.concat_batches(whole.loaded.slice(start, stop - start).to_batches())
        return Slice(whole.contents, run.start, stop - start, pa.Table.from_batches([copied]))
    with whole.contents.file.naming_errors():
        return Slice(whole.contents, run.start, stop - start, _join([whole.loaded[start:stop]]))


def _join(parts: list[Any]) -> pa.Table | list[Any]:
    """Arrow's records are copied, or sending a slice to a task would send all of the batches that it was cut from."""
    if isinstance(parts[0], list):
        return list(chain.from_iterable(parts))
    batches = chain.from_iterable(part.to_batches() if isinstance(part, pa.Table) else [part] for part in parts)
    return pa.Table.from_batches(list(map(copy_alone, batches)))


class EndedSliceReader(SliceReader):
    """Stands for a file that is empty, or that cannot be opened."""

    def __init__(self, damage: DataError | None = None) -> None:
        self.place, self.damage = Place(), damage

    def take(self, size: int) -> None:
        return None


def as_damage(error: DataError) -> DataError:
    """Gives an error to keep until a task meets it. A failure of storage is raised, as the next try may not have it."""
    if isinstance(error, UnavailableError):
        raise error
    return error.with_traceback(None)
