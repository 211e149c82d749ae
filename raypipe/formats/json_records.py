"""JSON: lines of objects, an array of objects, or objects that each span several lines."""

import codecs
import io
import json
import re
from collections.abc import Collection, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from pydantic_core import from_json

from raypipe.errors import DataError
from raypipe.formats.json_blocks import read_columns, split_lines, split_objects
from raypipe.formats.records import OVER_LIMIT, RECORD_LIMIT
from raypipe.formats.tables.finder import RecordFinder
from raypipe.formats.tables.found import RawRecord, RawRecords, content_ends
from raypipe.formats.tables.roles import Shape
from raypipe.formats.tables.sequential import SequentialReader
from raypipe.storage.files import File
from raypipe.util.arrays import string_bytes

_READ_BYTES = 2**18
_DECODER = json.JSONDecoder(strict=False)
_GAP = re.compile("(?:[ \t\r\n,]|\xef\xbb\xbf)*")
"""This matches what may stand between records. The last alternative is a byte-order mark."""
_ARRAY_OPENING, _NO_OPENING = re.compile(rb"(\xef\xbb\xbf)?[ \t\r\n]*\["), re.compile(rb"(\xef\xbb\xbf)?")
_NUMBERED = re.compile(r'\{\s*("[^"]*"\s*:\s*\{\s*)?"\d+"\s*:')
_ESCAPES = re.compile(
    rb"\\\\|\\ud[89ab]..\\ud[c-f]..|(?P<lone>\\ud[89a-f][0-9a-f]{2}|\xed[\xa0-\xbf][\x80-\xbf])", re.IGNORECASE
)


class JsonReader(SequentialReader):
    """The reader of a JSON or JSON Lines file."""

    names = "jsonl", "json"
    suffixes = ".jsonl", ".ndjson", ".json"

    @classmethod
    def is_surely_data(cls, basename: str) -> bool:
        """Counts a plain `.json` file as doubtful, since settings and summaries have that suffix too."""
        return not basename.lower().endswith(".json")

    def explain_columns(self, present: Mapping[str, Shape]) -> str:
        return " If one of them lists the records, save that list as a file of its own." * ("list" in present.values())

    def find_syntax(self, codec: str | None, head: bytes) -> RecordFinder:
        text = head.removeprefix(codecs.BOM_UTF8).lstrip().decode("latin-1")
        if text.startswith("["):
            return JsonValues(self.file, codec, is_array=True)
        if _is_from_pandas(text):
            raise self.file.fault(
                "holds one JSON object with numbered values, as pandas writes a table by columns or by index. Save it "
                'with `to_json(path, orient="records", lines=True)`, or as Parquet.'
            )
        first_line = text.partition("\n")[0]
        try:
            spans_lines = _DECODER.raw_decode(text)[1] > len(first_line)
        except (ValueError, RecursionError):  # A broken line, or an object that is longer than the head.
            spans_lines = first_line.rstrip().endswith(("{", "["))
        return JsonValues(self.file, codec, is_array=False) if spans_lines else JsonLines(self.file, codec)


def _is_from_pandas(text: str) -> bool:
    """Tells from a file's start whether it is one object of objects, with row numbers among the keys."""
    if not _NUMBERED.match(text):
        return False
    try:
        table, stop = _DECODER.raw_decode(text)
    except (ValueError, RecursionError):  # The object is longer than the head, so its rows show by their number.
        return "\n{" not in text and len(re.findall(r'"\d+"\s*:', text)) > 1
    return not text[stop:].strip() and all(isinstance(value, dict) for value in table.values())


class JsonLines(RecordFinder):
    """The syntax of JSON Lines, in which every line that is not blank is a record."""

    format = "jsonl"
    _rule = "JSON Lines has one whole object on each line."

    def find(self, stream: io.BufferedReader, first_line: int, is_start: bool) -> Iterator[RawRecord]:
        offset = 0
        for number, line in enumerate(iter(partial(stream.readline, RECORD_LIMIT + 1), b""), first_line):
            offset += len(line)
            if len(line) > RECORD_LIMIT:
                raise DataError(f"{self.file}, line {number}, is {OVER_LIMIT}")
            if size := len(_bare(line)):
                yield number, line, size, offset, number + 1

    def split(self, data: bytes, is_start: bool, is_counted: bool) -> RawRecords | None:
        return split_lines(data, _bare)

    def parse_columns(
        self, texts: pa.Array, types: dict[str, pa.DataType], others: Collection[str]
    ) -> dict[str, pa.ChunkedArray] | None:
        return read_columns(texts, types, others, self.parse) if self._are_single(texts) else None

    def _are_single(self, texts: pa.Array) -> bool:
        """Whether no object goes on into the next record. Within an object, `{` cannot follow `}` with no comma."""
        data, offsets = string_bytes(texts)
        firsts, lasts = data[offsets[:-1]], data[content_ends(data, offsets[1:]) - 1]
        return bool(np.all((firsts == ord("{")) & (lasts == ord("}"))))

    def parse(self, raw: bytes) -> dict[str, Any]:
        try:
            value = _parse(raw := _bare(raw))
        except ValueError as error:
            reason = f"is not valid JSON in UTF-8 ({str(error).replace('line 1 ', '')})"
            if b"}\r{" in raw:
                reason = "holds records that end in a carriage return alone, with no line feed"
            raise ValueError(f"{reason}. {self._rule}") from None
        if not isinstance(value, dict | None):
            raise ValueError(f"holds a {type(value).__name__}. {self._rule}")
        return value or {}


class JsonValues(JsonLines):
    """The items of one array, or objects one after another. Only a few are in memory at a time."""

    format = "json"
    _rule = 'Each record should be an object, such as {"text": "…"}.'

    def __init__(self, file: File, codec: str | None, is_array: bool) -> None:
        super().__init__(file, codec)
        self._is_array = is_array

    def split(self, data: bytes, is_start: bool, is_counted: bool) -> RawRecords | None:
        if not (opening := (_ARRAY_OPENING if self._is_array and is_start else _NO_OPENING).match(data)):
            return None
        return split_objects(data, opening.end(), is_counted)

    def _are_single(self, texts: pa.Array) -> bool:
        """Whether each is an object. Arrow 25 crashes on a text that starts with `null`."""
        data, offsets = string_bytes(texts)
        return bool(np.all(data[offsets[1:] - 1] == ord("}")))

    def find(self, stream: io.BufferedReader, first_line: int, is_start: bool) -> Iterator[RawRecord]:
        # As Latin-1, each byte is one character, so the standard decoder tells at which byte a value ends.
        text, at, passed, line = "", 0, 0, first_line
        awaited = "[" if self._is_array and is_start else "]" if self._is_array else ""
        is_closed = at_end = False
        while True:
            start = _GAP.match(text, at).end()  # type: ignore[union-attr]
            line, at, fault = line + text.count("\n", at, start), start, None
            if at_end and at == len(text):
                if awaited:
                    raise self.file.fault("is truncated: its JSON array has no closing bracket.")
                return
            if at < len(text) - 2 or at_end:  # Or a byte-order mark may be cut.
                if text[at] == awaited:
                    at, awaited, is_closed = at + 1, "]" if awaited == "[" else "", awaited == "]"
                    continue
                if is_closed:
                    raise DataError(
                        f"{self.file}, line {line}, follows the end of a JSON array. "
                        "A file may hold one array of records, or one object on each line."
                    )
                try:
                    stop = _DECODER.raw_decode(text, at)[1]
                except json.JSONDecodeError as error:
                    its_line = line + text.count("\n", at, error.pos)
                    fault = f"line {its_line}, is not valid JSON ({error.msg.removesuffix(' starting at')})"
                    if error.pos < len(text) - 16 and not error.msg.startswith("Unterminated"):
                        raise DataError(f"{self.file}, {fault}.") from None
                except (ValueError, RecursionError) as error:
                    raise DataError(f"{self.file}, line {line}, starts JSON that cannot be read: {error}") from None
                else:
                    if stop < len(text) or at_end:  # Or a number may go on.
                        raw = text[at:stop].encode("latin-1")
                        size, first = sum(len(part.strip()) for part in raw.splitlines()), line
                        line, at = line + raw.count(b"\n"), stop
                        yield first, raw, size, passed + stop, line
                        continue
            if at_end:
                raise DataError(f"{self.file}, {fault}. It may be truncated.")
            if len(text) - at > RECORD_LIMIT:
                raise DataError(f"{self.file}, line {line}, starts a record {OVER_LIMIT}")
            more = stream.read(max(_READ_BYTES, len(text) - at))
            text, at, passed, at_end = text[at:] + more.decode("latin-1"), 0, passed + at, not more


def _bare(text: bytes) -> bytes:
    """Strips a line of blanks and of a byte-order mark. Files joined by `cat` have those marks in the middle."""
    return text.removeprefix(codecs.BOM_UTF8).strip()


def _parse(raw: bytes) -> Any:
    try:
        return from_json(raw, cache_strings="keys")
    except ValueError:
        # Scraped text has lone surrogates, which are half of a character that was cut in two.
        mended = _ESCAPES.sub(lambda found: "\ufffd".encode() if found["lone"] else found[0], raw)
        return from_json(mended, cache_strings="keys")
