"""Tables that are text, plain or compressed: JSON, JSON Lines and CSV. Only reading one through finds its records."""

import io
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import islice, starmap, takewhile
from typing import Any

import pyarrow as pa

from raypipe.errors import DataError, RecordError, UnavailableError, advise_skipping
from raypipe.formats.records import ReadSettings, Shard, Slice, record_fault
from raypipe.formats.scans import Scanner
from raypipe.formats.tables.dicts import DictTable
from raypipe.formats.tables.roles import Shape
from raypipe.storage.checksums import Damage, find_damage
from raypipe.storage.compression import is_cut_at, open_stream, stored_offset
from raypipe.storage.files import File
from raypipe.util import order_constants
from raypipe.util.documents import Documents
from raypipe.util.progress import Report

HEAD_BYTES = 2**16
"""How much of a file's decoded start its syntax is told from."""
SCAN_BLOCK_BYTES = 2**22
"""A scan decodes so much at a time, and counts no record of the block in which it meets damage."""
COLUMN_RECORDS = 1000
"""A file's columns are the keys of this many records at its start."""

RawRecord = tuple[int, Any, int, int, int]
"""Its first line's number, its unparsed value, its size, and the bytes read and the line reached once it has ended.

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
        """The stream stands at the file's start, or where a record ended."""

    def find_whole(self, stream: io.BufferedReader, offset: int, first_line: int) -> Iterator[RawRecord]:
        """From a stream that was opened at this offset, and without a last record that damage may have cut short."""
        records = self.find(stream, first_line, not offset)
        return (found for found in records if not is_cut_at(stream, offset + found[3])) if self.codec else records

    @abstractmethod
    def parse(self, raw: Any) -> dict[str, Any]:
        """A `ValueError` says what is wrong with the record."""

    def parse_texts(self, raws: list[Any], name: str) -> pa.Table | None:
        """One column of strings, where the format has a quicker way to it. None leaves the records to `parse`."""
        return None


def sound_records(records: Iterator[RawRecord], offset: int, damage: Damage | None) -> Iterator[RawRecord]:
    """Those that end before the damage, of the records of a stream that was opened at this offset."""
    return takewhile(lambda found: offset + found[3] <= damage.sound_bytes, records) if damage else records


class SequentialTable(DictTable):
    def __init__(self, finder: RecordFinder, settings: ReadSettings) -> None:
        DictTable.__init__(self, finder.file, finder.format, settings)
        self._finder = finder

    def use_columns(self, present: dict[str, Shape], has_records: bool) -> None:
        super().use_columns(present, has_records)
        self.refuse_repeated(self._finder.names)

    def parse(self, loaded: list[NumberedRecord]) -> list[dict[str, Any]] | pa.Table:
        source, name = self._settings.source, self.columns.get("text", "")
        needs_others = source.where or source.transform or source.keep or source.keep_per_token or self.has_split_column
        is_text_alone = self.kind == "text" and "." not in name and not needs_others
        texts = self._finder.parse_texts([raw for _, _, raw in loaded], name) if is_text_alone else None
        return texts or list(starmap(self.parse_one, loaded))

    def convert(self, records: list[dict[str, Any]] | pa.Table) -> pa.Table | Documents:
        if isinstance(records, pa.Table):
            return self.from_columns({"text": records.column(0)}, {})
        return super().convert(records)

    def parse_one(self, record: int, line: int, raw: Any) -> dict[str, Any]:
        try:
            return self._finder.parse(raw)
        except ValueError as error:
            raise RecordError(f"{self.file}, line {line}, {error}", record) from None

    def line_of(self, loaded: list[NumberedRecord], index: int) -> int:
        return loaded[index][1]


class SequentialShard(SequentialTable, Shard):
    def __init__(self, finder: RecordFinder, settings: ReadSettings, scanner: Scanner) -> None:
        Shard.__init__(self, finder.file, finder.format)
        SequentialTable.__init__(self, finder, settings)
        present, marks, *self._damage = scanner(self._scan)
        self.is_cut = bool(finder.codec) and _is_too_large(marks)
        self._places: dict[int, tuple[int, int, int]] = {}
        """For a group's first record: its byte offset and line number, and the offset where the group stops."""
        first = 0
        for offset, line, stop, count, _ in marks:
            self._places[first] = offset, line, stop
            first += count
        self.set_groups([(count, size) for *_, count, size in marks])
        self.use_columns(present, has_records=bool(marks))

    def _scan(self, report: Report) -> list[Any]:
        """The columns with their shapes, and for each piece [offset, line number, end offset, records, bytes].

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
                            self.note_columns(self.parse_one(record, line, raw), present)
                        except RecordError as error:
                            faults.append(error)
                    elif faults and not self._settings.skips:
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
        if faults and not self._settings.skips:
            raise advise_skipping(faults[0])
        marks += [mark] if mark[3] else []
        return [present, _merge(marks) if self._finder.codec else marks, *damage]

    def load(self, start: int, stop: int) -> Slice:
        """The slice lacks the records that were counted in a damaged frame, as they may be garbled."""
        found, damage = super().load(start, stop), None
        if stop == self.num_samples:
            known = self._find_damage()
            damage = known.error if known else DataError(f"{self.file}{self._damage[0]}") if self._damage else None
        return replace(found, count=len(found.loaded), damage=damage)

    def _find_damage(self) -> Damage | None:
        """A sound file of one piece needs no pass of its own, because reading that piece reaches the checksum."""
        is_in_doubt = self._damage or (self.is_cut and self._settings.skips)
        return find_damage(self.file, self._finder.codec) if self._finder.codec and is_in_doubt else None

    def _read(self, start: int, stop: int) -> list[NumberedRecord]:
        offset, first_line, end = self._places[start]
        known, ends_file = self._find_damage(), stop == self.num_samples and not self._damage
        if known and known.sound_bytes <= offset:
            return []
        found, further = list[RawRecord](), 0
        try:
            with open_stream(self.file, self._finder.codec, offset, min(end - offset, 2**22)) as stream:
                records = sound_records(self._finder.find(stream, first_line, not offset), offset, known)
                found.extend(islice(records, stop - start))
                further = sum(1 for _ in records) if ends_file else 0  # This reaches the checksum.
        except DataError as error:
            # Once the piece is whole, only reading ahead can have met the damage that the scan has noted.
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
    """A compressed file can only be read from its start, so it is one piece unless it is very large."""
    is_cut, merged = _is_too_large(marks), marks[:1]
    for mark in marks[1:]:
        offset, line, _, count, size = merged[-1]
        if is_cut and size >= order_constants.CUT_PIECE_BYTES:
            merged.append(mark)
        else:
            merged[-1] = [offset, line, mark[2], count + mark[3], size + mark[4]]
    return merged


@lru_cache(32)
def _line_numbers(shard: SequentialShard, first: int) -> list[int]:
    """Those of a piece's records. They are kept, as a piece may have many faults."""
    stop = min((start for start in shard._places if start > first), default=shard.num_samples)
    return [line for _, line, _ in shard._read(first, stop)]
