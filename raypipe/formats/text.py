"""Text files. Each is one document, or holds many with the source's separator between them."""

import codecs
import io
import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

import pyarrow as pa

from raypipe.config import SourceConfig
from raypipe.errors import DataError
from raypipe.formats.reader import Reader, Totals
from raypipe.formats.records import RECORD_LIMIT, ReadSettings, Slice
from raypipe.formats.scans import Scanner
from raypipe.formats.slices import Place, SliceReader
from raypipe.formats.strings import explain_not_utf8
from raypipe.formats.tables.finder import RecordFinder
from raypipe.formats.tables.found import RawRecord
from raypipe.formats.tables.sequential import SequentialReader
from raypipe.storage.compression import codec_of, find_codec, open_stream
from raypipe.storage.files import File
from raypipe.storage.names import suffix_of
from raypipe.util.arrays import string_array, string_bytes
from raypipe.util.threads import Check

_READ_BYTES, _PART_BYTES = 2**18, 2**22
_SCHEMA = pa.schema({"text": pa.large_string()})
_ANY_LINE_END = rb"(?:\r\n|\r(?!\n)|\n)"
_HOLDS_NUL = "holds a NUL byte, so it is binary or UTF-16. Save it as UTF-8, or leave it out."
_TOO_LARGE = (
    f"beyond the limit of {RECORD_LIMIT:,} bytes in one record. If it holds many documents, set the source's "
    'separator to what stands between them, as in `separator: "\\n\\n"`.'
)


class TextReader(Reader):
    names = ("text",)
    suffixes = ".txt", ".text", ".md"
    holds = "text"
    kind = "text"

    @classmethod
    def claims(cls, file: File) -> bool:
        """A text may begin with any words, and so with another format's magic."""
        return suffix_of(file.name) in cls.suffixes

    @classmethod
    def reads_empty(cls, file: File) -> bool:
        """An empty text file is an empty document."""
        return cls.claims(file)

    @classmethod
    def is_implied_by(cls, source: SourceConfig) -> bool:
        return bool(source.separator)

    @classmethod
    def is_surely_data(cls, basename: str) -> bool:
        return False

    @classmethod
    def scanned_bytes(cls, file: File, source: SourceConfig) -> int:
        return file.size if source.separator else 0

    @classmethod
    def open(cls, file: File, settings: ReadSettings) -> Reader:
        if settings.source.separator:
            return SeparatedReader(file, settings)
        if file.size > RECORD_LIMIT:
            raise file.fault(f"is one document of {file.size:,} bytes, {_TOO_LARGE}")
        return cls(file, settings)

    def count(self, scanner: Scanner) -> Totals:
        return Totals.of_groups([(1, self.file.size)])

    def stream(self, place: Place, check_cancelled: Check) -> SliceReader:
        return _DocumentSliceReader(None if place.record else self.load(0, 1), place, self.file.size)

    def read(self, start: int, stop: int) -> list[bytes]:
        if self.file.size <= _READ_BYTES and not codec_of(data := self.file.head(self.file.size)):
            return [data]
        # Asking for the limit at once would map that much memory for each file, and keep a part of each mapping.
        parts: list[bytes] = []
        with open_stream(self.file, find_codec(self.file), buffer_size=2**16) as stream:
            while len(parts) * _PART_BYTES <= RECORD_LIMIT and (part := stream.read(_PART_BYTES)):
                parts.append(part)
        data = b"".join(parts)
        if len(data) > RECORD_LIMIT:
            raise self.file.fault(f"unpacks to one document {_TOO_LARGE}")
        return [data]

    def parse(self, loaded: list[bytes]) -> pa.Table:
        return pa.Table.from_arrays([string_array(map(self._decode, loaded))], schema=_SCHEMA)

    def _decode(self, data: bytes) -> str:
        try:
            text = io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()
        except UnicodeDecodeError as error:
            raise self.file.fault(explain_not_utf8(error)) from None
        if "\0" in text:
            raise self.file.fault(_HOLDS_NUL)
        return text


class _DocumentSliceReader(SliceReader):
    def __init__(self, unread: Slice | None, place: Place, stored: int) -> None:
        self._unread, self.place, self.stored = unread, place, stored

    def take(self, size: int) -> Slice | None:
        self.place, whole, self._unread = Place(1), self._unread, None
        return whole and replace(whole, size=max(len(whole.loaded[0]), 1))


class SeparatedReader(SequentialReader):
    names = TextReader.names

    def find_syntax(self, codec: str | None, head: bytes) -> RecordFinder:
        return SeparatedText(self.file, codec, self.settings.source.separator or "")


class SeparatedText(RecordFinder):
    """A document is what lies between two separators, without the blank lines at its ends. Blank text is none."""

    format = "text"

    def __init__(self, file: File, codec: str | None, separator: str) -> None:
        super().__init__(file, codec)
        lines = [re.escape(line) for line in _with_line_feeds(separator.encode()).split(b"\n")]
        lines[1:-1] = [line or rb"[ \t]*" for line in lines[1:-1]]  # The blank lines of WikiText hold a space.
        self._line_breaks = len(lines) - 1
        self._literal, self._with_any_line_ends = (re.compile(end.join(lines)) for end in (b"\n", _ANY_LINE_END))

    def find(self, stream: io.BufferedReader, first_line: int, is_start: bool) -> Iterator[RawRecord]:
        line = first_line
        for stored, stop in self._split(stream):
            text = _with_line_feeds(stored)
            next_line = line + text.count(b"\n") + self._line_breaks
            # Files that were joined by `cat` have byte-order marks in the middle.
            if text.lstrip(b"\n").startswith(codecs.BOM_UTF8):
                text = text.replace(codecs.BOM_UTF8, b"", 1)
            if words := text.lstrip():
                start = text.rfind(b"\n", 0, len(text) - len(words)) + 1
                end = text.find(b"\n", len(text.rstrip()))
                document = text[start : end if end >= 0 else None]
                yield line + text.count(b"\n", 0, start), document, len(document), stop, next_line
            line = next_line

    def parse(self, raw: bytes) -> dict[str, Any]:
        if b"\0" in raw:
            raise ValueError(_HOLDS_NUL)
        try:
            return {"text": raw.decode()}
        except UnicodeDecodeError as error:
            raise ValueError(f"starts a document that {explain_not_utf8(error)}") from None

    def parse_columns(
        self, texts: pa.Array, types: dict[str, pa.DataType], others: Collection[str]
    ) -> dict[str, pa.ChunkedArray] | None:
        if others or types.keys() != {"text"} or not string_bytes(texts)[0].all():
            return None
        try:
            return {"text": pa.chunked_array([texts.cast(pa.large_string())])}
        except pa.ArrowInvalid:
            return None

    def _split(self, stream: io.BufferedReader) -> Iterator[tuple[bytes, int]]:
        """Gives the bytes before each separator and before the end, and how many bytes are used up with them."""
        unread, passed = b"", 0
        while True:
            more = stream.read(max(_READ_BYTES, len(unread)))
            unread, start = unread + more, 0
            for separator in (self._with_any_line_ends if b"\r" in unread else self._literal).finditer(unread):
                if separator.end() == len(unread) and more:  # A line feed may yet follow a carriage return.
                    break
                yield unread[start : separator.start()], passed + separator.end()
                start = separator.end()
            unread, passed = unread[start:], passed + start
            if not more:
                yield unread, passed + len(unread)
                return
            if len(unread) > RECORD_LIMIT:
                raise DataError(
                    f"{self.file} has no separator in more than {RECORD_LIMIT:,} bytes, which is the limit of one "
                    "document. Set the source's separator to what stands between the file's documents."
                )


def _with_line_feeds(text: bytes) -> bytes:
    return text.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in text else text
