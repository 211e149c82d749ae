"""Finding the documents of a text file that holds many, with a separator between them."""

import codecs
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import pyarrow as pa

from raypipe.errors import DataError
from raypipe.formats.records import RECORD_LIMIT
from raypipe.formats.tables.sequential import RawRecord, RecordFinder
from raypipe.formats.tables.strings import explain_not_utf8
from raypipe.formats.text import HOLDS_NUL
from raypipe.storage.files import File

_READ_BYTES = 2**18
_ANY_LINE_END = rb"(?:\r\n|\r(?!\n)|\n)"


class SeparatedText(RecordFinder):
    """A document is what lies between two separators, without the line breaks at its ends. Blank text is none."""

    format = "text"

    def __init__(self, file: File, codec: str | None, separator: str) -> None:
        super().__init__(file, codec)
        lines = [re.escape(line) for line in _with_line_feeds(separator.encode()).split(b"\n")]
        self._line_breaks = len(lines) - 1
        self._literal, self._with_any_line_ends = (re.compile(end.join(lines)) for end in (b"\n", _ANY_LINE_END))

    def find(self, stream: io.BufferedReader, first_line: int, is_start: bool) -> Iterator[RawRecord]:
        line = first_line
        for stored, stop in self._split(stream):
            text = _with_line_feeds(stored)
            next_line = line + text.count(b"\n") + self._line_breaks
            # Files that were joined by `cat` have byte-order marks in the middle.
            document = text.lstrip(b"\n").removeprefix(codecs.BOM_UTF8).strip(b"\n")
            if document and not document.isspace():
                yield line + len(text) - len(text.lstrip(b"\n")), document, len(document), stop, next_line
            line = next_line

    def parse(self, raw: bytes) -> dict[str, Any]:
        if b"\0" in raw:
            raise ValueError(HOLDS_NUL)
        try:
            return {"text": raw.decode()}
        except UnicodeDecodeError as error:
            raise ValueError(f"starts a document that {explain_not_utf8(error)}") from None

    def parse_texts(self, raws: list[bytes], name: str) -> pa.Table | None:
        with suppress(pa.ArrowInvalid):
            if not any(b"\0" in raw for raw in raws):
                return pa.table({name: pa.array(raws, pa.large_binary()).cast(pa.large_string())})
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
