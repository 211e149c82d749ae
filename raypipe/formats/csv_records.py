"""CSV and TSV. Every value is text."""

import codecs
import csv
import io
import re
import uuid
from collections.abc import Collection, Iterator, Mapping
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa

from raypipe.errors import DataError
from raypipe.formats.csv_blocks import read_fields, split_rows
from raypipe.formats.records import OVER_LIMIT, RECORD_LIMIT
from raypipe.formats.strings import explain_not_utf8
from raypipe.formats.tables.columns import SPLIT_COLUMN
from raypipe.formats.tables.finder import RecordFinder
from raypipe.formats.tables.found import RawRecord, RawRecords
from raypipe.formats.tables.roles import EXTRA_COLUMNS, USUAL_COLUMNS, Shape
from raypipe.formats.tables.sequential import HEAD_BYTES, SequentialReader
from raypipe.storage.compression import open_stream
from raypipe.storage.files import File

_BOM = codecs.BOM_UTF8.decode("latin-1")
_ESCAPE = re.compile(r'\\(["\\])')
_USUAL_NAMES = {name for names in [*map(dict.values, USUAL_COLUMNS), *EXTRA_COLUMNS.values()] for name in names}
_USUAL_NAMES.add(SPLIT_COLUMN)


class CsvReader(SequentialReader):
    """The reader of a CSV or TSV file."""

    names = ("csv",)
    suffixes = ".csv", ".tsv"
    is_untyped = True

    @classmethod
    def is_surely_data(cls, basename: str) -> bool:
        return False

    def explain_columns(self, present: Mapping[str, Shape]) -> str:
        return " If the first row is a title and not the header, remove it."

    def find_syntax(self, codec: str | None, head: bytes) -> RecordFinder:
        return CsvRows(self.file, codec, head)


class CsvRows(RecordFinder):
    """The syntax of one CSV file.

    The first row that is not empty names the columns. Empty rows, and repeats of that header, are not records. Whatever
    the file's dialect, a record's text has no backslash escapes and no space after a delimiter.
    """

    format = "csv"

    def __init__(self, file: File, codec: str | None, head: bytes) -> None:
        super().__init__(file, codec)
        (self._dialect, self._has_escapes), self._header = _find_dialect(file, head), list[str]()
        self._delimiter, self._is_quoted = self._dialect["delimiter"], self._dialect["quoting"] != csv.QUOTE_NONE
        with open_stream(file, codec, buffer_size=len(head) + 1) as stream:
            line, header, *_ = next(self.find(stream, 1, True), (1, b""))
        self._header = self._to_fields(header)
        try:
            self.names = [name.strip() for name in _decoded(self._header)]
        except ValueError as error:
            raise DataError(f"{file}, line {line}, {error}") from None
        # Spreadsheets' headers are often capitalised. The column is then known by both names.
        self._aliases = {
            name.lower(): name for name in self.names if name.lower() in _USUAL_NAMES.difference(self.names)
        }

    def find(self, stream: io.BufferedReader, first_line: int, is_start: bool) -> Iterator[RawRecord]:
        offset = 0

        def lines() -> Iterator[str]:
            nonlocal offset
            # As Latin-1, each byte is one character, so the lines' lengths add up to byte offsets.
            text = io.TextIOWrapper(stream, "latin-1", newline="")
            for line in iter(partial(text.readline, RECORD_LIMIT + 1), ""):
                if len(line) > RECORD_LIMIT:
                    raise DataError(f"{self.file} has a line {OVER_LIMIT}")
                # Excel reads such a line.
                is_hint = is_start and not offset and line.removeprefix(_BOM).startswith("sep=")
                offset += len(line)
                if self._has_escapes:  # The parser's own `escapechar` would also drop the backslash of C:\dir.
                    line = _ESCAPE.sub(lambda found: '""' if found[1] == '"' else "\\", line)
                yield "\n" if is_hint else line.removeprefix(_BOM).rstrip("\r\n") + "\n"

        csv.field_size_limit(max(csv.field_size_limit(), RECORD_LIMIT))
        reader, line = csv.reader(lines(), strict=True, **self._dialect), first_line
        try:
            for fields in reader:
                first, line = line, first_line + reader.line_num
                if self._is_record(fields):
                    yield first, self._to_text(fields), sum(map(len, fields)), offset, line
        except csv.Error as error:
            raise DataError(f"{self.file}, line {line}, is not valid CSV: {error}. Is a quote left open?") from None

    def _is_record(self, fields: list[str]) -> bool:
        return fields != self._header and any(field.strip(" \t") for field in fields)

    def _to_text(self, fields: list[str]) -> bytes:
        written = ['"' + field.replace('"', '""') + '"' for field in fields] if self._is_quoted else fields
        return f"{self._delimiter.join(written)}\n".encode("latin-1")

    def _to_fields(self, text: bytes) -> list[str]:
        csv.field_size_limit(max(csv.field_size_limit(), RECORD_LIMIT))
        row = text.decode("latin-1").replace("\r\n", "\n")
        return next(csv.reader([row], delimiter=self._delimiter, quoting=self._dialect["quoting"]), [])

    def split(self, data: bytes, is_start: bool, is_counted: bool) -> RawRecords | None:
        start = len(_BOM) * (is_start and data.startswith(codecs.BOM_UTF8))
        if self._has_escapes or self._dialect["skipinitialspace"] or (is_start and data.startswith(b"sep=", start)):
            return None
        if not (split := split_rows(data, start, self._delimiter, self._is_quoted)):
            return None
        rows, may_be_blank = split
        is_record = ~may_be_blank & (rows.sizes != sum(map(len, self._header)))
        for row in np.flatnonzero(~is_record).tolist():
            is_record[row] = self._is_record(self._to_fields(rows.texts[row].as_py()))
        return rows[is_record]

    @property
    def dialect(self) -> object:
        return self._delimiter, self._is_quoted, self.names

    def parse_columns(
        self, texts: pa.Array, types: dict[str, pa.DataType], others: Collection[str]
    ) -> dict[str, pa.ChunkedArray] | None:
        places = {name: place for place, name in enumerate(self.names)}
        places |= {alias: places[name] for alias, name in self._aliases.items()}
        if any(types.get(name) == pa.null() for name in places):
            return None
        wanted = {name: places.get(name) for name in (*types, *others)}
        return read_fields(texts, len(self.names), wanted, self._delimiter, self._is_quoted)

    def parse(self, raw: bytes) -> dict[str, Any]:
        fields = self._to_fields(raw)
        # A delimiter may end each row, except that in a single column it would be part of the text.
        if len(fields) < len(self.names) or any(fields[len(self.names) :]) or len(fields) > len(self.names) == 1:
            raise ValueError(
                f"has {len(fields)} fields, but the first row names {len(self.names)}: {self.names!s:.200}. That row "
                f"should be the header, and text with a {self._delimiter!r} or a line break needs quotes."
            )
        record = dict(zip(self.names, _decoded(fields)))
        return record | {alias: record[name] for alias, name in self._aliases.items()}


def _decoded(fields: list[str]) -> list[str]:
    try:
        return [field.encode("latin-1").decode() for field in fields]
    except UnicodeDecodeError as error:
        raise ValueError(f"has a field that {explain_not_utf8(error)}") from None


def _find_dialect(file: File, head: bytes) -> tuple[dict[str, Any], bool]:
    """Gives the parser's settings, and whether a backslash escapes quotes.

    The quote is always ", because DuckDB would take apostrophes for quotes.
    """
    import duckdb
    from fsspec.implementations.memory import MemoryFileSystem

    text = io.TextIOWrapper(io.BytesIO(head), "utf-8-sig", "replace").read()
    text = _whole_rows(text) if len(head) >= HEAD_BYTES else text
    offline: Any = {"autoinstall_known_extensions": False, "autoload_known_extensions": False, "threads": 1}
    memory, sample = MemoryFileSystem(), f"memory://{uuid.uuid4().hex}.csv"  # The disk may be full.
    with duckdb.connect(config=offline) as connection:
        connection.register_filesystem(memory)
        memory.pipe_file(sample, text.encode())
        options = "header = true, all_varchar = true, comment = '', ignore_errors = true"
        try:
            query = f"SELECT Delimiter, Quote, Escape FROM sniff_csv(?, {options})"
            ((delimiter, quote, escape),) = connection.execute(query, [sample]).fetchall()
        except duckdb.Error as error:
            raise file.fault(f"is not CSV with a header: {str(error).splitlines()[0]}") from None
        finally:
            memory.rm_file(sample)
    header = text.lstrip().partition("\n")[0]
    if delimiter not in header and ".tsv" in file.basename.lower():  # The file has one column.
        delimiter = "\t"
    has_escapes = (quote, escape) == ('"', "\\") and '""' not in _ESCAPE.sub("x", text)
    # TSV is often written with no quoting, and its text may then start with a quote.
    is_unquoted = delimiter == "\t" and not has_escapes and not _is_quoted_properly(text)
    dialect = {
        "delimiter": delimiter,
        "quoting": csv.QUOTE_NONE if is_unquoted else csv.QUOTE_MINIMAL,
        "skipinitialspace": header.count(f"{delimiter} ") == header.count(delimiter) > 0,
    }
    return dialect, has_escapes


def _whole_rows(text: str) -> str:
    """Cuts a sample at its last line break outside quotes, because one that ends inside them misleads DuckDB."""
    lines = text.split("\n")[:-1]
    quotes = accumulate(line.count('"') for line in lines)
    unescaped = accumulate(_ESCAPE.sub("", line).count('"') for line in lines)
    ends = [number for number, counts in enumerate(zip(quotes, unescaped), 1) if counts[0] % 2 == counts[1] % 2 == 0]
    return "".join(f"{line}\n" for line in lines[: max(ends, default=None)]) or text


def _is_quoted_properly(tsv: str) -> bool:
    try:
        list(csv.reader(io.StringIO(tsv), delimiter="\t", strict=True))
    except csv.Error as error:
        return "end of data" in str(error)  # The sample may end inside quotes.
    return True
