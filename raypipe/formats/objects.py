"""An object of the program, read as one file whose records are its rows."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import pyarrow as pa
from pyarrow import fs

from raypipe.errors import ConfigError
from raypipe.formats.reader import Reader
from raypipe.formats.records import ReadSettings
from raypipe.formats.strings import to_values
from raypipe.formats.tables.columnar import Field
from raypipe.formats.tables.finder import COLUMN_RECORDS
from raypipe.formats.tables.roles import Shape
from raypipe.formats.tables.seekable import SeekableReader
from raypipe.objects.data import Data
from raypipe.objects.rows import Rows
from raypipe.storage.files import File
from raypipe.util.documents import Documents


@dataclass(frozen=True, eq=False, kw_only=True)
class ObjectFile(File):
    """Its name holds the digest of its content, so whatever knows a file by its name knows an object by that."""

    data: Data = field(repr=False)
    split: str
    source: str
    """The name of its source, for messages."""

    @staticmethod
    def of(data: Data, split: str, source: str) -> "ObjectFile":
        _, _, digest, size = data.splits[split].description
        name = f"{split}-{digest}" if split else digest
        place = fs.LocalFileSystem(), "object://", name
        return ObjectFile(*place, name, size, None, tag=digest, data=data, split=split, source=source)

    def __str__(self) -> str:
        return f"<{self.data.kind}{f'[{self.split!r}]' if self.split else ''} of source {self.source!r}>"

    @property
    def rows(self) -> Rows:
        return self.data.splits[self.split]

    def read_at(self, offset: int, size: int) -> bytes:
        """An object has no bytes."""
        return b""

    def check_unchanged(self) -> None:
        """Arrow's tables cannot change, and other objects were converted to one."""


class ObjectReader(SeekableReader):
    names = ("object",)
    suffixes = ()
    file: ObjectFile

    @classmethod
    def claims(cls, file: File) -> bool:
        return isinstance(file, ObjectFile)

    @classmethod
    def open(cls, file: File, settings: ReadSettings) -> Reader:
        if not cls.claims(file):
            raise ConfigError("sources.format is 'object', which is no format of files. Pass an object as `data`.")
        return cls(file, settings)

    def choose_columns(self, present: Mapping[str, Shape], has_records: bool) -> None:
        """A column whose values differ in type is held as JSON. As in JSON Lines, its first values show its shape."""
        schema, num_rows = self.describe()
        shapes = dict(present)
        for name in [column.name for column in schema if isinstance(column.type, pa.JsonType) and has_records]:
            values = to_values(self.take([range(min(COLUMN_RECORDS, num_rows))], [name])[name])
            nested = next((value for value in values if isinstance(value, list | dict)), None)
            shapes[name] = "scalar" if nested is None else "list" if isinstance(nested, list) else "object"
        super().choose_columns(shapes, has_records)

    def use_schema(self, schema: pa.Schema, has_records: bool) -> None:
        """Rows may have had differing keys, so the columns that the guess passed over are read to be checked."""
        super().use_schema(schema, has_records)
        self.other_fields |= {name: Field([name], schema.field(name).type, "") for name in self.passed_over}

    def convert(self, table: pa.Table) -> pa.Table | Documents:
        self.check_passed_over(table)
        return super().convert(table)

    def describe(self) -> tuple[pa.Schema, int]:
        return self.file.rows.description[:2]

    def take(self, runs: list[range], names: list[str]) -> pa.Table:
        return self.file.rows.take(runs, names)
