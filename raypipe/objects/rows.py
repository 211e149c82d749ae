"""An object's rows, in the order that it shows them."""

import os
import pickle
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import pyarrow as pa

from raypipe.errors import UnavailableError
from raypipe.objects.content import digest_content
from raypipe.util.cache import cached
from raypipe.util.digest import digest_bytes

_DIGESTED_ROWS = 1024
"""So many rows are in memory at once while their digest is made."""


class Description(NamedTuple):
    schema: pa.Schema
    num_rows: int
    digest: str
    size: int


class Rows(ABC):
    @abstractmethod
    def take(self, runs: Sequence[range], names: Sequence[str]) -> pa.Table:
        """Gives these columns of some runs of rows. The result may share its memory with the object."""

    @abstractmethod
    def describe(self) -> Description:
        """Reads all rows."""

    @cached_property
    def description(self) -> Description:
        return self.describe()

    def _digest(self, schema: pa.Schema, num_rows: int) -> tuple[str, int]:
        starts = range(0, num_rows, _DIGESTED_ROWS)
        return digest_content(self.take([range(at, num_rows)[:_DIGESTED_ROWS]], schema.names) for at in starts)


class TableRows(Rows):
    def __init__(self, table: pa.Table) -> None:
        self._table = table

    def __getstate__(self) -> dict[str, Any]:
        """Pickling a slice would take all that it was cut from, and Ray's own way warns of the types of Polars."""
        with pa.ipc.new_stream(sink := pa.BufferOutputStream(), self._table.schema) as writer:
            writer.write_table(self._table)
        return vars(self) | {"_table": sink.getvalue()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _table=pa.ipc.open_stream(state["_table"]).read_all())

    def take(self, runs: Sequence[range], names: Sequence[str]) -> pa.Table:
        table = self._table.select(names)
        return pa.concat_tables(table[run.start : run.stop] for run in runs)

    def describe(self) -> Description:
        schema, num_rows = self._table.schema, len(self._table)
        return Description(schema, num_rows, *self._digest(schema, num_rows))


class DatasetRows(Rows):
    """A `datasets.Dataset`. One that is backed by files stays mapped, and is pickled as their paths."""

    def __init__(self, dataset: Any) -> None:
        shown = dataset.column_names if dataset.format["output_all_columns"] else dataset.format["columns"]
        self._schema = pa.schema([field for field in dataset.data.schema if field.name in shown])
        self._schema = self._schema.with_metadata(dataset.data.schema.metadata or {})
        self._dataset = dataset.with_format("arrow")
        self._versions = list(self._find_versions())

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if changed := [now[0] for now, then in zip(self._find_versions(), self._versions) if now != then]:
            raise UnavailableError(f"{changed[0]} changed after its Dataset was given to the pipeline. Load it again.")

    def take(self, runs: Sequence[range], names: Sequence[str]) -> pa.Table:
        return pa.concat_tables(self._dataset[run.start : run.stop] for run in runs).select(names)

    def describe(self) -> Description:
        """The digest of a Dataset that is backed by files is cached, under all that was done to them."""
        schema, num_rows = self._schema, len(self._dataset)
        if not self._versions:
            return Description(schema, num_rows, *self._digest(schema, num_rows))
        key = ["dataset", self._versions, schema.names, digest_bytes(pickle.dumps(self._dataset))]
        return Description(schema, num_rows, *cached(key, lambda: self._digest(schema, num_rows)))

    def _find_versions(self) -> Iterator[tuple[str, int, int]]:
        for path in (file["filename"] for file in self._dataset.cache_files):
            yield path, (status := os.stat(path)).st_size, status.st_mtime_ns
