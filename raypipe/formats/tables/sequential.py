"""What the formats share that are text, plain or compressed. Only reading such a file through finds its records."""

import codecs
from abc import abstractmethod
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import lru_cache
from itertools import islice, starmap
from typing import Annotated, Any

from pydantic import AfterValidator, Field, TypeAdapter

from raypipe.config import SourceConfig
from raypipe.errors import DataError, RecordError, UnavailableError, advise_skipping
from raypipe.formats.other_files import SIGNATURE_BYTES, refuse_other_files
from raypipe.formats.reader import Reader, Totals
from raypipe.formats.records import ReadSettings, Slice, record_fault
from raypipe.formats.scans import Scanner
from raypipe.formats.slices import Place, SliceReader
from raypipe.formats.tables.dicts import DictTable
from raypipe.formats.tables.finder import (
    COLUMN_RECORDS,
    FoundSliceReader,
    NumberedRecord,
    RawRecord,
    RecordFinder,
    sound_records,
)
from raypipe.formats.tables.roles import Shape
from raypipe.storage.checksums import Damage, find_damage
from raypipe.storage.compression import find_codec, open_stream, stored_offset
from raypipe.storage.files import File
from raypipe.util import order_constants
from raypipe.util.progress import Report
from raypipe.util.threads import Check

HEAD_BYTES = 2**16
"""A file's syntax is told from so much of its decoded start."""
SCAN_BLOCK_BYTES = 2**22
"""A scan decodes so much at a time, and counts no record of the block in which it meets damage."""
_Size = Annotated[int, Field(ge=0, le=2**50)]


def _check_mark(mark: tuple[int, ...]) -> None:
    if mark[2] <= mark[0]:
        raise ValueError("A group ends before it starts.")


_Marks = list[Annotated[tuple[_Size, _Size, _Size, _Size, _Size], AfterValidator(_check_mark)]]


class SequentialReader(Reader, DictTable):
    """A format of this family only has to say how its records are found, in `find_syntax`."""

    record_overhead = 190  # A `NumberedRecord` is four Python objects.
    scan_shape = TypeAdapter(tuple[dict[str, Shape], _Marks] | tuple[dict[str, Shape], _Marks, str])

    def __init__(self, file: File, settings: ReadSettings) -> None:
        super().__init__(file, settings)
        codec, head = find_codec(file), b""
        try:
            with open_stream(file, codec, buffer_size=HEAD_BYTES) as stream:
                head = stream.read(HEAD_BYTES)
        except DataError as error:  # The damage is met again after the records before it.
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
        """A file with no sound record gives none, where streaming it would be an error."""
        records = []
        with open_stream(self.file, self._finder.codec, buffer_size=HEAD_BYTES) as stream:
            for _, raw, *_ in islice(self._finder.find(stream, 1, True), count):
                with suppress(ValueError):
                    records.append(self._finder.parse(raw))
        return records

    def use_columns(self, present: dict[str, Shape], has_records: bool) -> None:
        super().use_columns(present, has_records)
        self.refuse_repeated(self._finder.names)

    def parse(self, loaded: list[NumberedRecord]) -> list[dict[str, Any]]:
        return list(starmap(self._finder.parse_numbered, loaded))

    def line_of(self, loaded: list[NumberedRecord], index: int) -> int:
        return loaded[index][1]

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
        report(0)
        try:
            with open_stream(self.file, self._finder.codec, 0, SCAN_BLOCK_BYTES) as stream:
                for record, (line, raw, size, stop, next_line) in enumerate(self._finder.find_whole(stream, 0, 1)):
                    if record < COLUMN_RECORDS:
                        try:
                            self.note_columns(self._finder.parse_numbered(record, line, raw), present)
                        except RecordError as error:
                            faults.append(error)
                    elif faults and not self.settings.skips:
                        break
                    mark[2:] = stop, mark[3] + 1, mark[4] + size
                    if mark[4] >= order_constants.PIECE_BYTES:
                        marks.append(mark)
                        mark = [stop, next_line, stop, 0, 0]
                        report(stored_offset(stream, stop))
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
        """The slice lacks the records that were counted in a damaged frame, as they may be garbled."""
        found, damage = super().load(start, stop), None
        if stop == self._records:
            known = self._find_damage()
            damage = known.error if known else DataError(f"{self.file}{self._damage[0]}") if self._damage else None
        return replace(found, count=len(found.loaded), damage=damage)

    def _find_damage(self) -> Damage | None:
        """A sound file of one group needs no pass of its own, because reading that group reaches the checksum."""
        is_in_doubt = self._damage or (self.is_cut and self.settings.skips)
        return find_damage(self.file, self._finder.codec) if self._finder.codec and is_in_doubt else None

    def read(self, start: int, stop: int) -> list[NumberedRecord]:
        offset, first_line, end = self._places[start]
        known, ends_file = self._find_damage(), stop == self._records and not self._damage
        if known and known.sound_bytes <= offset:
            return []
        found, further = list[RawRecord](), 0
        try:
            with open_stream(self.file, self._finder.codec, offset, min(end - offset, 2**22)) as stream:
                records = sound_records(self._finder.find(stream, first_line, not offset), offset, known)
                found.extend(islice(records, stop - start))
                further = sum(1 for _ in records) if ends_file else 0  # This reaches the checksum.
        except DataError as error:
            # Once the group is whole, only reading ahead can have met the damage that the scan has noted.
            if isinstance(error, UnavailableError) or (not known and (ends_file or len(found) < stop - start)):
                raise
        if not known and (further or len(found) < stop - start or offset + found[-1][3] != end):
            raise self.file.unavailable(
                f"has changed: its records from record {start} on are not where they were when it was counted."
            )
        return [(record, each[0], each[1]) for record, each in enumerate(found, start)]

    def fault(self, record: int, reason: str) -> DataError:
        first = max(start for start in self._places if start <= record)
        return record_fault(self.file, record, _line_numbers(self, first)[record - first], reason)


def _is_too_large(marks: list[list[int]]) -> bool:
    return sum(size for *_, size in marks) > order_constants.UNCUT_BYTES


def _merge(marks: list[list[int]]) -> list[list[int]]:
    """A compressed file can only be read from its start, so it is one group unless it is very large."""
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
    return [line for _, line, _ in reader.read(first, stop)]
