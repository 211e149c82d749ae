"""A `ray.data.Dataset`, which is materialised once, when its rows are first needed."""

from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import ray

from raypipe.errors import DataError, UnavailableError
from raypipe.objects.conversion import json_column
from raypipe.objects.rows import Description, Rows
from raypipe.util.arrays import Array, offsets_of, run_of


class BlockRows(Rows):
    def __init__(self, dataset: Any) -> None:
        self._dataset, self._session = dataset, _find_session()

    def take(self, runs: Sequence[range], names: Sequence[str]) -> pa.Table:
        blocks, offsets, schema = self._materialised
        parts, fetch = [schema.empty_table().select(names)], lru_cache(1)(self._fetch)
        for run in runs:
            for number in range(int(run_of(offsets, run.start)), int(run_of(offsets, run.stop - 1)) + 1):
                block, first = fetch(blocks[number]), int(offsets[number])
                block = block.select([name for name in names if name in block.column_names])
                parts.append(_with_plain_types(block[max(run.start - first, 0) : run.stop - first]))
        return pa.concat_tables(parts, promote_options="permissive")

    def describe(self) -> Description:
        _, offsets, schema = self._materialised
        return Description(schema, int(offsets[-1]), *self._digest(schema, int(offsets[-1])))

    @cached_property
    def _materialised(self) -> tuple[list[Any], Array, pa.Schema]:
        """The blocks that have rows, the offsets of their rows, and a schema that suits them all."""
        self._check_ray()
        options = self._dataset.context.execution_options
        before, options.preserve_order = options.preserve_order, True
        try:
            blocks = self._dataset.materialize().to_arrow_refs()
        finally:
            options.preserve_order = before
        filled = [(block, *found) for block in blocks for found in self._look_at(block)]
        try:
            schema = pa.unify_schemas([its for _, _, its in filled] or [pa.schema([])], promote_options="permissive")
        except pa.ArrowException as error:
            raise DataError(f"The blocks of a Ray dataset disagree: {error}. Give each column one type.") from None
        self._dataset = None  # Whoever is sent these rows needs none of the functions that made them.
        return [block for block, _, _ in filled], offsets_of(np.array([count for _, count, _ in filled])), schema

    def _look_at(self, block: Any) -> Iterator[tuple[int, pa.Schema]]:
        if len(table := self._fetch(block)):
            yield len(table), _with_plain_types(table[:1]).schema

    def _fetch(self, block: Any) -> pa.Table:
        self._check_ray()
        return ray.get(block)

    def _check_ray(self) -> None:
        """A call into a Ray that has stopped would start another."""
        if _find_session() != self._session or not self._session:
            raise UnavailableError("A source is a Ray dataset, but its Ray has been shut down. Make the dataset again.")


def _find_session() -> str | None:
    return ray.get_runtime_context().get_session_name() if ray.is_initialized() else None


def _with_plain_types(table: pa.Table) -> pa.Table:
    """Ray has types of its own for NumPy arrays and for Python objects."""
    for number, (name, column) in enumerate(zip(table.column_names, table.columns)):
        if getattr(column.type, "extension_name", "").startswith("ray.data."):
            values = column.to_pylist()
            if "tensor" in column.type.extension_name:
                plain = pa.array([value if np.ndim(value) == 1 else value.tolist() for value in values])
            else:
                plain = json_column(name, values)
            table = table.set_column(number, name, plain)
    return table
