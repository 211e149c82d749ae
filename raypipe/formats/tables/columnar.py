"""What the formats with Arrow's types share: typed columns, in parts that can only be decoded from their start."""

import json
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raypipe.config.condition import paths_of
from raypipe.formats import records
from raypipe.formats.partitions import partition_texts
from raypipe.formats.reader import Reader, Totals
from raypipe.formats.strings import is_list, to_values
from raypipe.formats.tables import expansion
from raypipe.formats.tables.columns import SPLIT_COLUMN, Table, unknown_column
from raypipe.formats.tables.outlines import outline_column
from raypipe.formats.tables.roles import EXTRA_COLUMNS, Shape, beside_ids, named_columns, unsettled_grades
from raypipe.formats.tables.values import look_up, to_column, type_fault
from raypipe.util import order_constants
from raypipe.util.arrays import offsets_of, run_of
from raypipe.util.documents import Documents


class Field(NamedTuple):
    """Where a column's values are stored."""

    names: list[str]
    """The names of the table's column, and of the fields of structs within it."""
    datatype: pa.DataType
    json_path: str
    """The rest of the dotted path, where it leads into a value of Arrow's JSON type."""

    @property
    def shape(self) -> Shape:
        if self.json_path:  # Its type is not known, and most are text.
            return "scalar"
        is_nested = pa.types.is_nested(self.datatype) or isinstance(self.datatype, pa.JsonType)
        return "list" if is_list(self.datatype) else "object" if is_nested else "scalar"


def _locate(fields: Iterable[pa.Field], path: str) -> Field | None:
    """A name that itself holds dots comes before a path."""
    for field in sorted(fields, key=lambda field: field.name != path):
        if field.name == path:
            return Field([path], field.type, "")
        if (rest := path.removeprefix(f"{field.name}.")) != path:
            if isinstance(field.type, pa.JsonType):
                return Field([field.name], field.type, rest)
            if pa.types.is_struct(field.type) and (inner := _locate(field.type, rest)):
                return inner._replace(names=[field.name, *inner.names])
    return None


def _dotted_names(fields: Iterable[pa.Field], prefix: str = "") -> Iterator[str]:
    for field in fields:
        yield prefix + field.name
        if pa.types.is_struct(field.type):
            yield from _dotted_names(field.type, f"{prefix}{field.name}.")


def _read_class_names(schema: pa.Schema, column: str) -> tuple[str, ...]:
    """`datasets` stores a `ClassLabel` as numbers, and keeps its names in the schema's metadata."""
    try:
        return tuple(map(str, json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"][column]["names"]))
    except (LookupError, TypeError, ValueError, RecursionError):
        return ()


class TypedReader(Reader, Table):
    """A table with a schema, whose records are read as Arrow tables."""

    class_names: tuple[str, ...] = ()
    """What the numbers under `label` stand for, if the schema tells."""
    passed_over: tuple[str, ...] = ()
    """The usual columns that the table has beside those that were guessed."""

    def use_schema(self, schema: pa.Schema, has_records: bool) -> None:
        """Chooses the columns, and checks their types."""
        named = list(named_columns(self.settings.source).values())
        if ids := self.settings.source.tokens:
            named += [name for role in ("labels", *EXTRA_COLUMNS["tokens"]) for name in beside_ids(ids, role, ())]
        fields = {field.name: Field([field.name], field.type, "") for field in schema}
        fields |= {name: found for name in named if (found := _locate(schema, name))}
        self.choose_columns({name: field.shape for name, field in fields.items()}, has_records)
        self.fields = {role: fields[name] for role, name in self.roles.columns.items()}
        self.refuse_repeated(schema.names)
        self.passed_over = tuple(name for names in self.other_choices if {*names} <= {*fields} for name in names)
        source = self.settings.source
        self.class_names = _read_class_names(schema, source.label) if source.label and not source.transform else ()
        if self.settings.reads_all_columns:
            self.fields = {name: fields[name] for name in schema.names}
        others = {".".join(path): "where" for path in (paths_of(source.where) if source.where else ())}
        if not self.settings.reads_all_columns:
            others |= dict.fromkeys(source.keep, "keep") | dict.fromkeys(source.keep_per_token, "keep_per_token")
        self.other_fields = {SPLIT_COLUMN: fields[SPLIT_COLUMN]} if self.has_split_column else {}
        grades = [name for name in unsettled_grades(source) if name in fields and fields[name].shape == "scalar"]
        self.other_fields |= {name: fields[name] for name in grades}
        for name, setting in others.items() if has_records else ():
            if found := _locate(schema, name):
                self.other_fields[name] = found
            elif name not in (partitions := partition_texts(self.file)):
                raise unknown_column(setting, name, [*_dotted_names(schema), *partitions], str(self.file))
        for role, name in self.roles.columns.items() if has_records else ():
            datatype = self.fields[role].datatype
            is_checked_by_value = isinstance(datatype, pa.JsonType) or (
                role in self.roles.extra and self.kind != "tokens"
            )
            if not is_checked_by_value and (wanted := type_fault(self.roles, role, datatype)):
                raise self.file.fault(f"has column {name!r} of type {str(datatype)!r}, but `{role}` needs {wanted}.")

    @property
    def stored_fields(self) -> list[Field]:
        """All the fields that are read."""
        return [*self.fields.values(), *self.other_fields.values()]

    @property
    def sized_roles(self) -> Iterable[str]:
        """The roles whose bytes count towards the order. A transform is given every column, each under its own name."""
        return self.columns or self.fields

    def values_at(self, table: pa.Table, name: str) -> pa.ChunkedArray | list[Any]:
        """Gives the values of a column that `where` reads, or that is kept."""
        (top, *inner), datatype, rest = self.other_fields[name]
        column = pc.struct_field(table[top], inner) if inner else table[top]
        if isinstance(datatype, pa.JsonType):
            return [look_up(value, rest) for value in to_values(column)] if rest else to_values(column)
        return column

    def doubts_guess(self, table: pa.Table) -> bool:
        """Tells whether some rows lack the guessed column, and may have their content in `passed_over`."""
        return bool(self.passed_over and table[next(iter(self.columns.values()))].null_count)

    def check_passed_over(self, table: pa.Table) -> None:
        """Applies `check_guess` to rows that were read with the columns in `passed_over`."""
        if self.doubts_guess(table):
            names = [next(iter(self.columns.values())), *self.passed_over]
            self.check_guess(table.select(names).to_pylist())

    @property
    def likeness(self) -> object:
        return type(self), self.roles, self.fields, self.other_fields

    def convert(self, table: pa.Table) -> pa.Table | Documents:
        columns, plain_chats = {}, dict[str, pa.Array]()
        for role, ((top, *inner), datatype, rest) in self.fields.items():
            column = pc.struct_field(table[top], inner) if inner else table[top]
            if role == "messages":
                column, plain_chats = outline_column(column)
            if isinstance(datatype, pa.JsonType) or self.roles.is_json(role) or type_fault(self.roles, role, datatype):
                values = [look_up(value, rest) for value in to_values(column)] if rest else to_values(column)
                column = to_column(self.roles, role, values)
            columns[role] = column
        return self.from_columns(columns, plain_chats)


class ColumnarReader(TypedReader):
    """A part is what the format decodes in one go: a row group, or a record batch."""

    reads_runs = True
    group_bytes = 0.0
    """The mean size of a group, once the file is counted."""
    _is_measured = False

    @abstractmethod
    def read_part(self, part: int, skip: int, count: int) -> pa.Table:
        """Gives some of one part's records, with the columns in `stored_fields`."""

    @abstractmethod
    def measure_parts(self) -> Iterator[tuple[float, int]]:
        """Reads the file, and gives the size that each part decodes to and the size that it is planned by."""

    def check_expansion(self, decoded: float, planned: int, share: float) -> None:
        """Checks a part that is this share of the file. If it expands beyond its share, the whole file is measured."""
        if decoded > (most := expansion.part_limit(self.file.size * share, planned)):
            raise expansion.too_large(self.file, most)
        if decoded > expansion.file_limit(self.file.size, planned, share) and not self._is_measured:
            decoded = planned = 0
            for its_decoded, its_planned in self.measure_parts():
                decoded, planned = decoded + its_decoded, planned + its_planned
                self.check_total(decoded)
            self.check_total(decoded, planned)
            self._is_measured = True

    def check_total(self, decoded: float, planned: float = np.inf) -> None:
        if decoded > (limit := expansion.file_limit(self.file.size, planned)):
            raise expansion.too_large(self.file, limit)

    def set_parts(self, parts: list[tuple[int, int]]) -> Totals:
        """Takes each part's records and bytes. A part is one group, unless it is too large to hold in memory."""
        self.check_total(expansion.ROW_BYTES * sum(count for count, _ in parts), sum(size for _, size in parts))
        self._parts = np.array(parts, np.int64).reshape(-1, 2)
        self._part_offsets = offsets_of(self._parts[:, 0])
        totals = Totals.of_groups(groups := [group for part in parts for group in self._cut(*part)])
        self.group_bytes = totals.num_bytes / max(len(groups), 1)
        return totals

    def check_part(self, part: int, decoded: float) -> None:
        self.check_expansion(decoded, int(self._parts[part, 1]), 1 / len(self._parts))

    def read(self, start: int, stop: int) -> pa.Table:
        part = int(run_of(self._part_offsets, start))
        return self.read_part(part, start - int(self._part_offsets[part]), stop - start)

    def _cut(self, count: int, size: int) -> list[tuple[int, int]]:
        if size > max(count, 1) * 4 * records.RECORD_LIMIT:
            raise self.file.fault(f"has {count} records in {size} bytes, {records.OVER_LIMIT}")
        if expansion.ROW_BYTES * count > (most := expansion.part_limit(0, size)):
            raise expansion.too_large(self.file, most)
        if size <= order_constants.UNCUT_BYTES:
            return [(count, size)]
        self.is_cut = True
        each = max(count * order_constants.CUT_PIECE_BYTES // size, 1)
        return [(min(each, count - first), size * min(each, count - first) // count) for first in range(0, count, each)]
