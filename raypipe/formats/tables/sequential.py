"""What the text formats share, whether plain or compressed. Only reading a whole such file finds its records."""

import codecs
from abc import abstractmethod
from collections.abc import Collection
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import lru_cache
from itertools import islice
from typing import Annotated, Any

import pyarrow as pa
from pydantic import AfterValidator, Field, TypeAdapter

from raypipe.config import SourceConfig
from raypipe.errors import DataError, RecordError, UnavailableError, advise_skipping
from raypipe.formats.other_files import SIGNATURE_BYTES, refuse_other_files
from raypipe.formats.reader import Reader, Totals
from raypipe.formats.records import Parsed, ReadSettings, Slice, record_fault
from raypipe.formats.scans import Scanner
from raypipe.formats.slices import Place, SliceReader
from raypipe.formats.tables.dicts import DictTable
from raypipe.formats.tables.finder import COLUMN_RECORDS, FoundSliceReader, RecordFinder
from raypipe.formats.tables.found import LOADED
from raypipe.formats.tables.roles import Shape
from raypipe.storage.checksums import Damage, find_damage
from raypipe.storage.compression import find_codec, open_stream, stored_offset
from raypipe.storage.files import File
from raypipe.util import order_constants
from raypipe.util.arrays import single_chunk
from raypipe.util.progress import Report
from raypipe.util.threads import Check

HEAD_BYTES = 2**16
"""How much of a file's decoded start is used to recognise its syntax."""
SCAN_BLOCK_BYTES = 2**22
"""How many bytes a scan decodes at a time. If it finds damage, it counts no record among those bytes."""
_Size = Annotated[int, Field(ge=0, le=2**50)]


def _check_mark(mark: tuple[int, ...]) -> None:
    if mark[2] <= mark[0]:
        raise ValueError("A group ends before it starts.")


_Marks = list[Annotated[tuple[_Size, _Size, _Size, _Size, _Size], AfterValidator(_check_mark)]]


class SequentialReader(Reader, DictTable):
    """The base of the text formats. A subclass only has to say how its records are found, in `find_syntax`."""

    record_overhead = 24  # Each has a number, a line and an offset.
    scan_shape = TypeAdapter(tuple[dict[str, Shape], _Marks] | tuple[dict[str, Shape], _Marks, str])

    def __init__(self, file: File, settings: ReadSettings) -> None:
        super().__init__(file, settings)
        codec, head = find_codec(file), b""
        try:
            with open_stream(file, codec, buffer_size=HEAD_BYTES) as stream:
                head = stream.read(HEAD_BYTES)
        except DataError as error:  # The damage is reported later, after the records before it.
            if not head or isinstance(error, UnavailableError):
                raise
        if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise file.fault("is UTF-16. Save it as UTF-8.")
        refuse_other_files(file, head[:SIGNATURE_BYTES], is_text=True)
        self._finder = self.find_syntax(codec, head)
        self.format = self._finder.format

    @abstractmethod
    def find_syntax(self, codec: str | None, head: bytes) -> RecordFinder:
        """Tells from the start of the decoded file how its records are written."""

    @classmethod
    def scanned_bytes(cls, file: File, source: SourceConfig) -> int:
        return file.size

    def stream(self, place: Place, check_cancelled: Check) -> SliceReader:
        return FoundSliceReader(self, self._finder, place, check_cancelled)

    def peek(self, count: int) -> list[dict[str, Any]]:
        """Gives a file's first sound records. A file that has none gives an empty list, and no error."""
        records = []
        with open_stream(self.file, self._finder.codec, buffer_size=HEAD_BYTES) as stream:
            for _, raw, *_ in islice(self._finder.find(stream, 1, True), count):
                with suppress(ValueError):
                    records.append(self._finder.parse(raw))
        return records

    def use_columns(self, present: dict[str, Shape], has_records: bool) -> None:
        super().use_columns(present, has_records)
        self.refuse_repeated(self._finder.names)

    def parse(self, loaded: pa.Table) -> list[dict[str, Any]]:
        try:
            return list(map(self._finder.parse, loaded["text"].to_pylist()))
        except ValueError:  # Only an error needs the records' numbers and lines.
            return list(map(self._finder.parse_numbered, *(column.to_pylist() for column in loaded.columns)))

    def parse_columns(self, loaded: pa.Table, others: Collection[str]) -> Parsed | None:
        if not len(loaded) or not (types := self.plain_types()):
            return None
        columns = self._finder.parse_columns(single_chunk(loaded["text"]), types, set(others) - types.keys())
        # If a record lacks a main column, its meaning depends on all its other columns, so it is parsed alone.
        if not columns or any(columns[name].null_count for name in self.columns.values()):
            return None
        return pa.table(columns)

    @property
    def likeness(self) -> object:
        return self._finder.dialect, self.roles, self.has_split_column

    def line_of(self, loaded: pa.Table, index: int) -> int:
        return int(loaded["line"][index].as_py())

    def portable(self) -> "SequentialReader":
        light = copy(self)
        light._places = {}
        return light

    def count(self, scanner: Scanner) -> Totals:
        present, marks, *self._damage = scanner(self._scan)
        self.is_cut = bool(self._finder.codec) and _is_too_large(marks)
        self._places: dict[int, tuple[int, int, int]] = {}
        """For each group's first record, this has its byte offset and line, and the offset where the group stops."""
        first = 0
        for offset, line, stop, count, _ in marks:
            self._places[first] = offset, line, stop
            first += count
        self._records = first
        self.use_columns(present, has_records=bool(marks))
        return Totals.of_groups([(count, size) for *_, count, size in marks])

    def _scan(self, report: Report) -> list[Any]:
        """Gives the columns with their shapes, and for each group [offset, line number, end offset, records, bytes].

        If damage ends the records early and is to be skipped, what is wrong comes third.
        """
        present: dict[str, Shape] = {}
        marks: list[list[int]] = []
        mark, faults, damage = [0, 1, 0, 0, 0], list[DataError](), list[str]()
        first = 0
        report(0)
        try:
            with open_stream(self.file, self._finder.codec, 0, SCAN_BLOCK_BYTES) as stream:
                for found in self._finder.find_all(stream, Place()):
                    for record in found[: max(COLUMN_RECORDS - first, 0)].each(first):
                        try:
                            self.note_columns(self._finder.parse_numbered(*record), present)
                        except RecordError as error:
                            faults.append(error)
                    if (first := first + len(found)) > COLUMN_RECORDS and faults and not self.settings.skips:
                        break
                    while len(found):
                        sizes = mark[4] + found.sizes.cumsum()
                        last = min(int(sizes.searchsorted(order_constants.PIECE_BYTES)), len(found) - 1)
                        mark[2:] = (stop := int(found.stops[last])), mark[3] + last + 1, int(sizes[last])
                        if mark[4] >= order_constants.PIECE_BYTES:
                            marks.append(mark)
                            mark = [stop, int(found.next_lines[last]), stop, 0, 0]
                            report(stored_offset(stream, stop))
                        found = found[last + 1 :]
        except UnavailableError:
            raise
        except DataError as error:
            faults.append(error)
            damage.append(str(error).removeprefix(str(self.file)))
        if faults and not self.can_read(present):
            raise faults[0]
        if faults and not self.settings.skips:
            raise advise_skipping(faults[0])
        marks += [mark] if mark[3] else []
        return [present, _merge(marks) if self._finder.codec else marks, *damage]

    def load(self, start: int, stop: int) -> Slice:
        """Loads a group, without any records that were counted in a damaged frame, as those may be garbled."""
        found, damage = super().load(start, stop), None
        if stop == self._records:
            known = self._find_damage()
            damage = known.error if known else DataError(f"{self.file}{self._damage[0]}") if self._damage else None
        return replace(found, count=len(found.loaded), damage=damage)

    def _find_damage(self) -> Damage | None:
        """Searches a compressed file for damage, if there is reason to.

        A sound file of one group needs no such search, because reading that group reaches the checksum.
        """
        is_in_doubt = self._damage or (self.is_cut and self.settings.skips)
        return find_damage(self.file, self._finder.codec) if self._finder.codec and is_in_doubt else None

    def read(self, start: int, stop: int) -> pa.Table:
        offset, first_line, end = self._places[start]
        known, ends_file = self._find_damage(), stop == self._records and not self._damage
        if known and known.sound_bytes <= offset:
            return pa.Table.from_batches([], LOADED)
        parts, record, reached = [], start, offset
        try:
            with open_stream(self.file, self._finder.codec, offset, min(end - offset, 2**22)) as stream:
                for found in self._finder.find_all(stream, Place(start, offset, first_line), known, end):
                    if wanted := found[: max(stop - record, 0)]:
                        parts.append(wanted.numbered(record))
                        reached = int(wanted.stops[-1])
                    record += len(found if ends_file else wanted)
                    if record == stop and not ends_file:  # The last group is read on, to reach the checksum.
                        break
        except DataError as error:
            # Once the group is whole, only reading ahead can have met the damage that the scan has noted.
            if isinstance(error, UnavailableError) or (not known and (ends_file or record < stop)):
                raise
        if not known and (record, reached) != (stop, end):
            raise self.file.unavailable(
                f"has changed: its records from record {start} on are not where they were when it was counted."
            )
        return pa.Table.from_batches(parts, LOADED)

    def fault(self, record: int, reason: str) -> DataError:
        first = max(start for start in self._places if start <= record)
        return record_fault(self.file, record, _line_numbers(self, first)[record - first], reason)


def _is_too_large(marks: list[list[int]]) -> bool:
    return sum(size for *_, size in marks) > order_constants.UNCUT_BYTES


def _merge(marks: list[list[int]]) -> list[list[int]]:
    """Merges a compressed file's groups, as it can only be read from its start. A very large file keeps several."""
    is_cut, merged = _is_too_large(marks), marks[:1]
    for mark in marks[1:]:
        offset, line, _, count, size = merged[-1]
        if is_cut and size >= order_constants.CUT_PIECE_BYTES:
            merged.append(mark)
        else:
            merged[-1] = [offset, line, mark[2], count + mark[3], size + mark[4]]
    return merged


@lru_cache(32)
def _line_numbers(reader: SequentialReader, first: int) -> list[int]:
    """Gives the lines of a group's records. They are kept, because a group may have many faults."""
    stop = min((start for start in reader._places if start > first), default=reader._records)
    return list(reader.read(first, stop)["line"].to_pylist())
