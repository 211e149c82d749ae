"""The value of a source's `data`, and the kinds of object that it takes."""

import sys
from dataclasses import dataclass
from typing import Any, Self

import pyarrow as pa

from raypipe.errors import ConfigError
from raypipe.objects.conversion import table_of_dicts, table_of_frame
from raypipe.objects.rows import DatasetRows, Rows, TableRows

_ITERABLE = (
    "can only be read from its start, so a run could not be resumed exactly. Give the data set's name or its files as "
    "the source's path, with `stream: true` if it is large, or load it without streaming=True."
)
_REFUSED = {
    ("datasets", "IterableDataset"): _ITERABLE,
    ("datasets", "IterableDatasetDict"): _ITERABLE,
    ("polars", "LazyFrame"): "has no rows yet. Call its collect() first.",
    ("ray.data", "DataIterator"): "is one worker's share of a dataset. Pass the dataset itself.",
}


@dataclass(frozen=True, eq=False, repr=False)
class Data:
    kind: str
    """The name of the object's class."""
    splits: dict[str, Rows]
    """The rows of each split of a `DatasetDict`. Any other object has one split, whose name is empty."""

    @staticmethod
    def of(value: Any) -> "Data":
        if isinstance(value, Data):
            return value
        splits = value if _is_a(value, "datasets", "DatasetDict") else {"": value}
        return Data(type(value).__name__, {str(name): _rows_of(split) for name, split in splits.items()})

    def __repr__(self) -> str:
        return f"<{self.kind}>"

    def __deepcopy__(self, memo: object) -> Self:
        return self

    @property
    def digests(self) -> dict[str, str]:
        return {name: rows.description.digest for name, rows in self.splits.items()}


def is_object(value: object) -> bool:
    """Tells whether a value can only be meant as a source's data. A list of dicts may also be a list of sources."""
    kinds = [("datasets", "Dataset"), ("datasets", "DatasetDict"), ("ray.data", "Dataset"), *_REFUSED]
    return hasattr(value, "__arrow_c_stream__") or any(_is_a(value, *kind) for kind in kinds)


def _is_a(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _rows_of(value: Any) -> Rows:
    for (module, name), reason in _REFUSED.items():
        if _is_a(value, module, name):
            raise ConfigError(f"sources.data is a {module}.{name}, which {reason}")
    if _is_a(value, "datasets", "Dataset"):
        if value.format["type"] == "custom":
            raise ConfigError(
                "sources.data is a Dataset with a transform of its own, which would not be applied. Apply the function "
                "with Dataset.map, or pass dataset.with_format(None) and make the function the source's `transform`."
            )
        return DatasetRows(value)
    if _is_a(value, "ray.data", "Dataset"):
        from raypipe.objects.ray_blocks import BlockRows

        return BlockRows(value)
    table = _table_of(value)
    if repeated := [name for name in table.column_names if table.column_names.count(name) > 1]:
        raise ConfigError(f"sources.data has several columns called {repeated[0]!r}. Rename all but one.")
    return TableRows(table)


def _table_of(value: Any) -> pa.Table:
    if isinstance(value, list | tuple):
        return table_of_dicts(value)
    if _is_a(value, "pandas", "DataFrame"):
        return table_of_frame(value)
    try:
        return pa.RecordBatchReader.from_stream(value).read_all()
    except (TypeError, pa.ArrowException) as error:
        cause = f" ({error})" if hasattr(value, "__arrow_c_stream__") else ""
        raise ConfigError(
            f"sources.data is a {type(value).__name__}{cause}, but it should be a datasets.Dataset, a Ray dataset, a "
            "table of pandas, Polars or Arrow, or a list of dicts. For a dict of columns, pass pyarrow.table(columns)."
        ) from None
