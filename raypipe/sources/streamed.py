"""The files of a streamed source. Each is known from the listing alone, until a pass reaches it."""

from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from raypipe.errors import ConfigError, DataError
from raypipe.formats.arrow.reader import ArrowTable
from raypipe.formats.detect import find_format, format_by_name, open_finder
from raypipe.formats.parquet.reader import ParquetShard
from raypipe.formats.records import Contents, Kind, ReadSettings, Slice, explain_other_kind
from raypipe.formats.slices import (
    ColumnarReader,
    EndedReader,
    Place,
    SequentialReader,
    SliceReader,
    TextReader,
    as_damage,
)
from raypipe.formats.text import TextShard
from raypipe.sources.shard import Shard
from raypipe.storage.files import File, unchanged

_LOOK_BYTES = 2**16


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

    def open(self, place: Place, check_cancelled: Callable[[], object] = lambda: None) -> SliceReader:
        try:
            return open_reader(self.file.current(), self._settings, place, check_cancelled)
        except ConfigError as error:  # The settings suit the files that were tried at the start.
            return EndedReader(DataError(str(error)))

    def take(self, reader: SliceReader, size: int) -> list[Slice]:
        """The next slice, if there is one. If damage ends the file, a slice of no records follows to say so."""
        with unchanged([self.file]):
            taken = reader.take(size)
        damage = reader.damage
        if taken and (kind := taken.contents.kind) != self.kind:
            taken, damage = None, self.file.fault(explain_other_kind(kind, self.kind, repr(self.example.name)))
        return [*filter(None, [taken]), *([Slice(Contents(), reader.place.record, 0, [], 0, damage)] if damage else [])]

    def look_ahead(self, most: int) -> tuple[int, int]:
        """How many records it has, up to so many, and the size of a slice that holds those."""
        reader, records, size = self.open(Place()), 0, 0
        while records < most and (taken := self.take(reader, _LOOK_BYTES)) and taken[0].count:
            records, size = records + taken[0].count, size + taken[0].size
        return min(records, most), size

    def _read(self, start: int, stop: int) -> NoReturn:
        raise TypeError("A streamed file can only be read from the front.")


def may_have_records(file: File) -> bool:
    """An empty text file is an empty document."""
    return bool(file.size) or format_by_name(file.name) == "text"


class HeadShard(Shard):
    """The first records of a streamed file, once they are counted."""

    def __init__(self, whole: StreamedShard, count: int, size: int) -> None:
        super().__init__(whole.file, whole.format)
        self.kind, self.columns, self.has_labels, self._whole = whole.kind, whole.columns, whole.has_labels, whole
        self.set_groups([(count, size)])

    def load(self, start: int, stop: int) -> Slice:
        return self._whole.take(self._whole.open(Place()), self.num_bytes)[0]

    _read = load


def list_streamed(files: list[File], settings: ReadSettings) -> list[Shard]:
    """None of them, if no file has a record. Only files up to the first that has one are opened."""
    files = list(filter(may_have_records, files))
    damage = None
    for file in files:
        reader = open_reader(file, settings, Place())
        if first := reader.take(1):
            table = first.contents
            example = Example(file.name, table.format, table.kind, table.columns, table.has_labels)
            return [StreamedShard(each, settings, example) for each in files]
        if reader.damage and not settings.skips:
            raise reader.damage
        damage = damage or reader.damage
    if damage:
        raise damage
    return []


def open_reader(
    file: File, settings: ReadSettings, place: Place, check_cancelled: Callable[[], object] = lambda: None
) -> SliceReader:
    try:
        found = find_format(file, settings)
        with file.naming_errors():
            if finder := open_finder(file, found, settings):
                return SequentialReader(finder, settings, place, check_cancelled)
            if found in ("parquet", "arrow"):
                table = ParquetShard(file, settings) if found == "parquet" else ArrowTable(file, settings)
                return ColumnarReader(table, place, check_cancelled)
            if found == "text":
                return TextReader(TextShard(file, settings), place)
    except DataError as error:
        return EndedReader(as_damage(error))
    if found:
        raise ConfigError(f"sources.stream is for tables and text, but {file} is a token file. Those need no counting.")
    return EndedReader()
