"""JSON Lines, plain or compressed. Every line that is not blank is a record."""

import codecs
import io
import json
from collections.abc import Iterable, Iterator
from functools import lru_cache, partial
from itertools import starmap
from typing import Any

import pyarrow as pa
from pydantic_core import from_json

from raypipe.errors import DataError, RecordError, SampleError
from raypipe.read.shard import OVER_LIMIT, RECORD_LIMIT, ReadSettings
from raypipe.read.storage.compression import find_codec, open_stream
from raypipe.read.storage.files import File
from raypipe.read.tables.columns import USUAL_COLUMNS, TableShard, type_fault
from raypipe.util import order_constants
from raypipe.util.cache import cached
from raypipe.util.documents import Documents

_KEY_RECORDS = 1000
"""A file's columns are the keys of this many records at its start."""

Line = tuple[int, int, bytes]
"""A record's number, its line number and its text."""


class JsonlShard(TableShard):
    def __init__(self, file: File, settings: ReadSettings, lenient: bool = False) -> None:
        """`lenient` leaves bad lines among the first records to be found when they are read."""
        super().__init__(file, "jsonl", settings)
        head = file.head(4)
        if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise file.fault("is UTF-16. Save it as UTF-8.")
        self._codec, self._lenient = find_codec(head), lenient
        keys, marks = cached(["jsonl", file.url, file.size, file.mtime_ns, lenient], self._scan)
        if self._codec:
            marks = self._merge(marks)
        self._places: dict[int, tuple[int, int, int]] = {}
        """For a group's first record: its byte offset and line number, and the offset where the group stops."""
        first = 0
        for offset, line, stop, count, _ in marks:
            self._places[first] = offset, line, stop
            first += count
        self.set_groups([(count, size) for *_, count, size in marks])
        self.choose_columns(
            [*keys, "tools"] if "messages" in keys and "tools" not in keys else list(keys), keys.get("labels", False)
        )

    def _scan(self) -> list[Any]:
        """The keys and whether they hold lists, and for each piece [offset, line number, end offset, records, bytes].

        Sizes leave out line ends and blank lines, so that the order does not depend on how the file was saved.
        """
        keys: dict[str, bool] = {}
        marks: list[list[int]] = []
        mark, records = [0, 1, 0, 0, 0], 0
        with open_stream(self.file, self._codec) as stream:
            for number, stop, line in self._lines(stream, 1):
                if records < _KEY_RECORDS:
                    try:
                        for key, value in self._parse(records, number, line).items():
                            keys[key] = keys.get(key) or isinstance(value, list)
                    except RecordError:
                        if not self._lenient:
                            raise
                records += 1
                mark[2:] = stop, mark[3] + 1, mark[4] + len(line)
                if mark[4] >= order_constants.PIECE_BYTES:
                    marks.append(mark)
                    mark = [stop, number + 1, stop, 0, 0]
        return [keys, [*marks, mark] if mark[3] else marks]

    def _merge(self, marks: list[list[int]]) -> list[list[int]]:
        """A compressed file can only be read from its start, so it is one piece unless it is very large."""
        self.is_cut = sum(size for *_, size in marks) > order_constants.UNCUT_BYTES
        merged = marks[:1]
        for mark in marks[1:]:
            offset, line, _, count, size = merged[-1]
            if self.is_cut and size >= order_constants.CUT_PIECE_BYTES:
                merged.append(mark)
            else:
                merged[-1] = [offset, line, mark[2], count + mark[3], size + mark[4]]
        return merged

    def _lines(self, stream: io.BufferedReader, first_number: int) -> Iterator[tuple[int, int, bytes]]:
        """Each record's line number, the bytes read so far, and its text."""
        offset = 0
        for number, line in enumerate(iter(partial(stream.readline, RECORD_LIMIT + 1), b""), first_number):
            offset += len(line)
            if len(line) > RECORD_LIMIT:
                raise DataError(f"{self.file}, line {number}, is {OVER_LIMIT}")
            # Files joined by `cat` have byte-order marks in the middle.
            if line := line.removeprefix(codecs.BOM_UTF8).strip():
                yield number, offset, line

    def read_lines(self, start: int, stop: int) -> Iterator[Line]:
        offset, first_number, end = self._places[start]
        with open_stream(self.file, self._codec, offset, min(end - offset, 2**22)) as stream:
            for record, (number, _, line) in zip(range(start, stop), self._lines(stream, first_number)):
                yield record, number, line

    def _parse(self, record: int, number: int, line: bytes) -> dict[str, Any]:
        try:
            value = from_json(line, cache_strings="keys")
        except ValueError as error:
            reason = f"is not valid JSON in UTF-8 ({str(error).replace('line 1 ', '')})"
            if b"}\r{" in line:
                reason = "holds records that end in a carriage return alone, with no line feed"
        else:
            if isinstance(value, dict | None):
                return value or {}
            reason = f"holds a {type(value).__name__}"
        remedy = "JSON Lines has one whole object on each line."
        raise RecordError(f"{self.file}, line {number}, {reason}. {remedy}", record)

    def _read(self, start: int, stop: int) -> pa.Table | Documents:
        return self.from_lines(self.read_lines(start, stop))

    def from_lines(self, lines: Iterable[Line]) -> pa.Table | Documents:
        records = list(starmap(self._parse, lines))
        self._check_nothing_is_missed(records)
        columns = {
            role: _to_column(role, name, [record.get(name) for record in records])
            for role, name in self.columns.items()
        }
        return self.from_columns(columns)

    def _check_nothing_is_missed(self, records: list[dict[str, Any]]) -> None:
        """Keys may vary, but not so that the columns chosen from the first records would misread a later one."""
        if self.columns.keys() == {"tokens"}:
            for index, record in enumerate(records):
                if isinstance(record.get("labels"), list):
                    raise SampleError(
                        index, "has labels, and the file's first records have none. Give all of them labels."
                    )
        if self._is_guess:
            chosen = next(iter(self.columns.values()))
            others = [choice for choice in USUAL_COLUMNS if chosen not in choice.values()]
            for index in [index for index, record in enumerate(records) if record.get(chosen) is None]:
                for choice in others:
                    if all(records[index].get(name) for name in choice.values()):
                        names = list(choice.values())
                        raise SampleError(index, f"has {names} where others have {chosen!r}. Name the column to read.")

    def fault(self, record: int, reason: str) -> DataError:
        first = max(start for start in self._places if start <= record)
        number = _line_numbers(self, first)[record - first]
        return RecordError(f"{self.file}, record {record} (line {number}), {reason}", record)


@lru_cache(32)
def _line_numbers(lines: JsonlShard, first: int) -> list[int]:
    """Those of a piece's records. They are kept, as a piece may have many faults."""
    stop = min((start for start in lines._places if start > first), default=lines.num_samples)
    return [number for _, number, _ in lines.read_lines(first, stop)]


def _to_column(role: str, name: str, values: list[Any]) -> pa.ChunkedArray:
    if role in ("messages", "tools"):
        values = [value if isinstance(value, str | None) else json.dumps(value) for value in values]
    elif role == "mask":
        values = [
            [int(bit) if isinstance(bit, bool) else bit for bit in v] if isinstance(v, list) else v for v in values
        ]
    column = _convert(role, values)
    if column is None:
        index = next((index for index, value in enumerate(values) if _convert(role, [value]) is None), 0)
        wanted = type_fault(role, pa.float64())
        raise SampleError(index, f"has {values[index]!r:.60} under {name!r}, but `{role}` needs {wanted}.")
    return column


def _convert(role: str, values: list[Any]) -> pa.ChunkedArray | None:
    try:
        column = pa.chunked_array([values])
    except (pa.ArrowException, OverflowError):
        return None
    return None if type_fault(role, column.type) else column
