"""Tables that are text, plain or compressed: JSON, JSON Lines and CSV. Only reading one through finds its records."""

import io
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import starmap
from typing import Any

import pyarrow as pa

from raypipe.errors import DataError, RecordError, SampleError
from raypipe.read.scans import Scanner
from raypipe.read.shard import ReadSettings, Shard
from raypipe.read.storage.compression import open_stream, stored_offset
from raypipe.read.storage.files import File
from raypipe.read.tables.columns import Table
from raypipe.read.tables.roles import EXTRA_COLUMNS, LOSS_MASKS, USUAL_COLUMNS, Shape, named_columns
from raypipe.read.tables.values import look_up, to_column
from raypipe.util import order_constants
from raypipe.util.documents import Documents
from raypipe.util.progress import Report

HEAD_BYTES = 2**16
"""How much of a file's decoded start its syntax is told from."""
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

    @abstractmethod
    def parse(self, raw: Any) -> dict[str, Any]:
        """A `ValueError` says what is wrong with the record."""


class SequentialTable(Table):
    def __init__(self, finder: RecordFinder, settings: ReadSettings) -> None:
        Table.__init__(self, finder.file, finder.format, settings)
        self._finder = finder
        self._paths = [name for name in named_columns(settings.source).values() if "." in name]

    def note_columns(self, record: dict[str, Any], present: dict[str, Shape], prefix: str = "") -> None:
        for key, value in record.items():
            shape: Shape = "list" if isinstance(value, list) else "object" if isinstance(value, dict) else "scalar"
            if present.get(name := prefix + key, "scalar") == "scalar":
                present[name] = shape
            if shape == "object" and any(path.startswith(f"{name}.") for path in self._paths):
                self.note_columns(value, present, f"{name}.")

    def use_columns(self, present: dict[str, Shape], has_records: bool) -> None:
        """From those that the file's first records have."""
        self.choose_columns(present | ({"tools": "list"} if "messages" in present else {}), has_records)
        self.refuse_repeated(self._finder.names)
        # Any record may have these, whatever the first ones have.
        optional = EXTRA_COLUMNS[self.kind] if self.kind != "tokens" else ()
        self.roles.extra.update(
            {name: name for name in optional if name not in {*self.columns, *self.columns.values()}}
        )

    def convert(self, loaded: Iterable[NumberedRecord]) -> pa.Table | Documents:
        records = list(starmap(self.parse, loaded))
        self._check_nothing_is_missed(records)
        columns = {}
        for role, name in self.roles.columns.items():
            values = (
                [look_up(record, name) for record in records]
                if "." in name
                else [record.get(name) for record in records]
            )
            columns[role] = to_column(self.roles, role, values)
        return self.from_columns(columns)

    def parse(self, record: int, line: int, raw: Any) -> dict[str, Any]:
        try:
            return self._finder.parse(raw)
        except ValueError as error:
            raise RecordError(f"{self.file}, line {line}, {error}", record) from None

    def _check_nothing_is_missed(self, records: list[dict[str, Any]]) -> None:
        """Keys may vary, but not so that the columns chosen from the first records would misread a later one."""
        if self.kind == "tokens":
            is_decided = self._settings.source.labels or self._settings.source.mask
            masks = (
                ["attention_mask", *(() if is_decided else LOSS_MASKS)] if self.columns["tokens"] == "input_ids" else []
            )
            for name in [*masks, *(() if is_decided else ["labels"])]:
                for index, record in enumerate(() if name in self.roles.columns else records):
                    if isinstance(record.get(name), list):
                        raise SampleError(
                            index, f"has {name}, and the file's first records have none. Give all of them {name}."
                        )
        if self.roles.is_guess:
            chosen = next(iter(self.columns.values()))
            others = [choice for choice in USUAL_COLUMNS if chosen not in choice.values()]
            for index in [index for index, record in enumerate(records) if record.get(chosen) is None]:
                for choice in others:
                    if all(records[index].get(name) for name in choice.values()):
                        names = list(choice.values())
                        raise SampleError(index, f"has {names} where others have {chosen!r}. Name the column to read.")

    def fault_at(self, record: int, line: int, reason: str) -> DataError:
        return RecordError(f"{self.file}, record {record} (line {line}), {reason}", record)


class SequentialShard(SequentialTable, Shard):
    def __init__(self, finder: RecordFinder, settings: ReadSettings, scanner: Scanner) -> None:
        Shard.__init__(self, finder.file, finder.format)
        SequentialTable.__init__(self, finder, settings)
        present, marks = scanner(self._scan)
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
        """The columns with their shapes, and for each piece [offset, line number, end offset, records, bytes]."""
        present: dict[str, Shape] = {}
        marks: list[list[int]] = []
        mark = [0, 1, 0, 0, 0]
        report(0)
        with open_stream(self.file, self._finder.codec) as stream:
            for record, (line, raw, size, stop, next_line) in enumerate(self._finder.find(stream, 1, True)):
                if record < COLUMN_RECORDS:
                    try:
                        self.note_columns(self.parse(record, line, raw), present)
                    except RecordError:
                        if not self._settings.is_lenient:
                            raise
                mark[2:] = stop, mark[3] + 1, mark[4] + size
                if mark[4] >= order_constants.PIECE_BYTES:
                    marks.append(mark)
                    mark = [stop, next_line, stop, 0, 0]
                    report(stored_offset(stream, stop))
        marks += [mark] if mark[3] else []
        return [present, _merge(marks) if self._finder.codec else marks]

    def load(self, start: int, stop: int) -> Iterator[NumberedRecord]:
        """A group's records, unparsed."""
        offset, first_line, end = self._places[start]
        with open_stream(self.file, self._finder.codec, offset, min(end - offset, 2**22)) as stream:
            for record, found in zip(range(start, stop), self._finder.find(stream, first_line, not offset)):
                yield record, found[0], found[1]

    def _read(self, start: int, stop: int) -> pa.Table | Documents:
        return self.convert(self.load(start, stop))

    def fault(self, record: int, reason: str) -> DataError:
        first = max(start for start in self._places if start <= record)
        return self.fault_at(record, _line_numbers(self, first)[record - first], reason)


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
    return [line for _, line, _ in shard.load(first, stop)]
