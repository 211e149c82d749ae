"""A shard is one file of a catalog. It holds what is known of the file, and opens the file when that is first read."""

import json
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pydantic import ValidationError
from pydantic_core import from_json

from raypipe.errors import ConfigError, DataError
from raypipe.formats.reader import Reader
from raypipe.formats.records import Contents, Kind, ReadSettings, Slice, explain_other_kind, record_fault
from raypipe.formats.registry import open_reader, reader_named
from raypipe.formats.scans import through_cache
from raypipe.formats.slices import EndedSliceReader, Place, SliceReader, as_damage
from raypipe.formats.tokens.chunks import count_chunks
from raypipe.sources.counted import Count, as_json, count_reader, parse_layout, sidecar_row, sidecars_of
from raypipe.storage.files import File, unchanged
from raypipe.storage.pinned import REMEDY, PinnedFile
from raypipe.util.arrays import Array
from raypipe.util.documents import Documents
from raypipe.util.threads import Check


class Example(NamedTuple):
    """What a source's first file with a record holds. It speaks for the files that were not counted."""

    name: str
    format: str
    kind: Kind
    columns: dict[str, str]
    has_labels: bool


class Shard:
    """Any shard of a table can be read from the front, with `open` and `take`. A counted one can be read anywhere."""

    format: str
    kind: Kind
    columns: dict[str, str]
    has_labels: bool
    is_cut = False
    vocab_size: int | None = None
    """These six attributes are those of the file's `Reader`."""
    num_samples: Any = None
    """This is an integer if the file was counted, and else None."""
    num_bytes = 0
    num_tokens: int | None = None
    extreme_id: int | None = None
    groups: Array | None = None
    tail_tokens = 0
    """The tokens that belong to no sample, because of `tail: drop`."""
    is_blocked = False
    """A blocked file keeps its place in the order, and is never read. As an open piece, it ends at once."""
    blocked_records: Array | None = None
    """The sorted numbers of those that the blocklist names."""

    def __init__(
        self,
        file: File,
        settings: ReadSettings,
        count: Count | None,
        example: Example | None = None,
        reader: Reader | None = None,
    ) -> None:
        """A file that was not counted needs an example. `reader` is the one that counted the file in this process."""
        self.file, self._settings, self._count, self._example = file, settings, count, example
        self.reader = self._counter = reader
        if example:
            _, self.format, self.kind, self.columns, self.has_labels = example
        elif count:
            layout = parse_layout(count.layout)
            self.format, self.kind, self.columns, self.has_labels, self.is_cut, self.vocab_size = layout
        if count:
            _, self.num_samples, self.num_bytes, self.num_tokens, self.extreme_id, groups = count[:6]
            if count.samples is None:
                width = count.num_bytes // (count.tokens or 1)
                self.num_samples, self.num_bytes, self.tail_tokens = count_chunks(count.tokens or 0, width, settings)
            if groups is not None:
                self.groups = np.ndarray((len(groups) // 16, 2), "<i8", groups)

    def __reduce__(self) -> tuple[Any, ...]:
        return Shard, (self.file, self._settings, self._count, self._example, self._counter), self._blocking or None

    @property
    def _blocking(self) -> dict[str, Any]:
        return {
            name: value for name in ("is_blocked", "blocked_records") if (value := vars(self).get(name)) is not None
        }

    @property
    def portable_count(self) -> Count | None:
        """Its count as plain values, with the sizes of its sidecars and without the scan that only reading needs."""
        rows = [sidecar_row(sidecar, None) for sidecar in self.sidecars]
        return self._count and self._count._replace(scan=None, sidecars=as_json(rows) if rows else None)

    @property
    def is_empty(self) -> bool:
        return self.num_samples == 0

    @property
    def reader_class(self) -> type[Reader]:
        """The class that declares the file's format."""
        return reader_named(self.format)

    @property
    def sidecars(self) -> list[File]:
        return self._counter.sidecars if self._counter else sidecars_of(self.file, self._count) if self._count else []

    @property
    def files(self) -> list[File]:
        """The file and its sidecars. Once the file is open, they have the times that they had then."""
        return [self.reader.file, *self.reader.sidecars] if self.reader else [self.file, *self.sidecars]

    @property
    def sizes(self) -> list[int]:
        """The sizes of `files`. A manifest may have millions, so they are found without making the sidecars."""
        if self._count and self._count.sidecars:
            return [self.file.size, *(row[1] for row in from_json(self._count.sidecars))]
        return [self.file.size, *(file.size for file in self.sidecars)]

    def first(self, count: int, size: int) -> "Shard":
        """Gives a counted shard of this file's first records, which a slice of that size must hold."""
        groups = np.array([count, size], "<i8").tobytes()
        shard = Shard(self.file, self._settings, Count("", count, size, groups=groups), self._example)
        vars(shard).update(self._blocking)
        return shard

    def opened(self) -> Reader | None:
        """Gives the file's reader, unless the file was never counted. Threads that race here make equal readers."""
        if not self.reader and self._count and not self._example:
            self.reader = self._reopen(self._count)
        return self.reader

    def load(self, start: int, stop: int) -> Slice:
        """Loads some records of a counted shard. The caller checks afterwards that `files` are unchanged."""
        if reader := self.opened():
            return reader.load(start, stop)
        return self.take(self.open(Place()), self.num_bytes)[0]

    def slice(self, start: int, stop: int) -> Slice:
        self.opened()
        with unchanged(self.files):
            return self.load(start, stop)

    def read(self, start: int, stop: int) -> pa.Table | Documents:
        return self.slice(start, stop).read()

    def fault(self, record: int, reason: str) -> DataError:
        reader = self.opened()
        return reader.fault(record, reason) if reader else record_fault(self.file, record, None, reason)

    def head(self, size: int) -> Slice | None:
        """Gives a table's first records that have this size. A setting that does not suit the file is refused."""
        slices = open_slices(self.file.current(), self._settings, Place())
        if not (taken := slices.take(size)):
            return None
        return replace(taken, stored=self.file.size if taken.size < size and not slices.damage else slices.stored)

    def open(self, place: Place, check_cancelled: Check = lambda: None) -> SliceReader:
        if self.is_blocked:
            return EndedSliceReader()
        try:
            return open_slices(self.file.current(), self._settings, place, check_cancelled)
        except ConfigError as error:  # The settings suit the files that were tried at the start.
            return EndedSliceReader(DataError(str(error)))

    def take(self, slices: SliceReader, size: int) -> list[Slice]:
        """Gives the next slice, if there is one. If damage ends the file, a slice of no records follows to say so."""
        with unchanged([] if self.is_blocked else [self.file]):
            taken = slices.take(size)
        damage = slices.damage
        if taken and (kind := taken.contents.kind) != self.kind:
            usual = repr(self._example.name) if self._example else "its source"
            taken, damage = None, self.file.fault(explain_other_kind(kind, self.kind, usual))
        return [*filter(None, [taken]), *([Slice(Contents(), slices.place.record, 0, [], 0, damage)] if damage else [])]

    def _reopen(self, count: Count) -> Reader:
        """Opens a file that another process counted, and checks that it still has the same counts and sidecars."""
        file, *sidecars = (each.current() for each in (self.file, *self.sidecars))
        try:
            reader = open_reader(file, self._settings)
            if reader and [each.basename for each in reader.sidecars] == [each.basename for each in sidecars]:
                scanner = (lambda _: self._stored_scan(reader, count)) if count.scan else None
                if count_reader(reader, scanner or through_cache(file, self._settings))[:6] == count[:6]:
                    return reader
        except ConfigError as error:  # The settings suit the files that were tried at the start.
            raise DataError(str(error)) from None
        sign = "its counts, its columns or the files that belong to it differ"
        raise self.file.changed(sign) if isinstance(self.file, PinnedFile) else file.unavailable(f"changed: {sign}.")

    def _stored_scan(self, reader: Reader, count: Count) -> Any:
        """A stored scan is checked only now, because a run may never open most of its files."""
        try:
            reader.scan_shape.validate_json(count.scan or "", strict=True)
        except ValidationError:
            raise self.file.unavailable(f"has a damaged entry in the source's manifest. {REMEDY}") from None
        return json.loads(count.scan or "")


def open_slices(file: File, settings: ReadSettings, place: Place, check_cancelled: Check = lambda: None) -> SliceReader:
    """Opens a table at a place. If that fails, the result has no records and holds the error as its damage."""
    try:
        reader = open_reader(file, settings, needs_table=True)
        with file.naming_errors():
            return reader.stream(place, check_cancelled) if reader else EndedSliceReader()
    except DataError as error:
        return EndedSliceReader(as_damage(error))
