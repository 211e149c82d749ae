"""The files of a streamed source. Each is known from the listing alone, until a pass reaches it."""

from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from raypipe.errors import ConfigError
from raypipe.read.detect import FINDERS, find_format, format_by_name, open_finder
from raypipe.read.shard import Kind, ReadSettings, Shard, explain_other_kind
from raypipe.read.slices import ColumnarReader, Place, SequentialReader, Slice, SliceReader, TextReader
from raypipe.read.storage.files import File
from raypipe.read.tables.arrow import ArrowTable
from raypipe.read.tables.parquet import ParquetShard
from raypipe.read.tables.text import TextShard


class Example(NamedTuple):
    """What the first file with a record holds. It speaks for all of a streamed source's."""

    name: str
    format: str
    kind: Kind
    columns: dict[str, str]
    has_labels: bool


class StreamedShard(Shard):
    num_samples: Any = None

    def __init__(self, file: File, settings: ReadSettings, example: Example) -> None:
        super().__init__(file, example.format)
        self.kind, self.columns, self.has_labels = example.kind, example.columns, example.has_labels
        self.example, self._settings = example, settings

    def open(self, place: Place, check_cancelled: Callable[[], object]) -> SliceReader | None:
        self.check_unchanged()
        return _open_reader(self.file, self._settings, place, check_cancelled)

    def take(self, reader: SliceReader, size: int) -> Slice | None:
        try:
            taken = reader.take(size)
        finally:
            self.check_unchanged()  # Its error replaces any other, since a changed file is then the likely cause.
        if taken and taken.table.kind != self.kind:
            raise self.file.fault(explain_other_kind(taken.table.kind, self.kind, repr(self.example.name)))
        return taken

    def _read(self, start: int, stop: int) -> NoReturn:
        raise TypeError("A streamed file can only be read from the front.")


def may_have_records(file: File) -> bool:
    """An empty text file is an empty document."""
    return bool(file.size) or format_by_name(file.name) == "text"


def list_streamed(files: list[File], settings: ReadSettings) -> list[Shard]:
    """None of them, if no file has a record. Only files up to the first that has one are opened."""
    files = list(filter(may_have_records, files))
    for file in files:
        reader = _open_reader(file, settings, Place(), lambda: None)
        if first := reader and reader.take(1):
            table = first.table
            example = Example(file.name, table.format, table.kind, table.columns, table.has_labels)
            return [StreamedShard(each, settings, example) for each in files]
    return []


def _open_reader(
    file: File, settings: ReadSettings, place: Place, check_cancelled: Callable[[], object]
) -> SliceReader | None:
    found = find_format(file, settings)
    with file.naming_errors():
        if found in FINDERS:
            return SequentialReader(open_finder(file, found), settings, place, check_cancelled)
        if found in ("parquet", "arrow"):
            table = ParquetShard(file, settings) if found == "parquet" else ArrowTable(file, settings)
            return ColumnarReader(table, place, check_cancelled)
        if found == "text":
            return TextReader(TextShard(file, settings), place)
    if found:
        raise ConfigError(f"sources.stream is for tables and text, but {file} is a token file. Those need no counting.")
    return None
