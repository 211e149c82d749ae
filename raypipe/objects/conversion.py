"""Python values as Arrow columns. Where no Arrow type would give the values back as they are, they become JSON."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import date, time
from typing import Any

import numpy as np
import pyarrow as pa

from raypipe.errors import DataError
from raypipe.util.arrays import string_array


def table_of_dicts(records: Sequence[Any]) -> pa.Table:
    """The columns are the keys of all the records."""
    for number, record in enumerate(records):
        if not isinstance(record, Mapping):
            raise DataError(f'Row {number} of sources.data is {record!r:.60}, and not a dict such as {{"text": …}}.')
    names = dict.fromkeys(name for record in records for name in record)
    return pa.table({str(name): _column(name, [record.get(name) for record in records]) for name in names})


def table_of_frame(frame: Any) -> pa.Table:
    """Converts a pandas frame, without its index. Later changes to the frame do not reach the table."""
    return pa.table([_series_column(*item) for item in frame.items()], list(map(str, frame.columns)))


def json_column(name: object, values: list[Any]) -> pa.Array:
    def encode(value: Any) -> str | None:
        try:
            return None if value is None else json.dumps(value, default=_as_json)
        except (TypeError, ValueError) as error:
            raise DataError(
                f"The column {name!r} of sources.data holds {value!r:.60}, which is not plain data ({error}). "
                "Convert it to text, numbers, lists or dicts, or leave the column out."
            ) from None

    texts = string_array(map(encode, values))
    return pa.ExtensionArray.from_storage(pa.json_(pa.large_string()), texts)


def _series_column(name: object, series: Any) -> pa.Array | pa.ChunkedArray:
    """Arrow has no type for a sparse column, nor for categories that differ in type."""
    if series.dtype != object:
        with suppress(pa.ArrowException):
            return pa.array(series.copy())
    return _column(name, series.tolist())


def _column(name: object, values: list[Any]) -> pa.Array | pa.ChunkedArray:
    values = list(map(_plain, values))
    with suppress(pa.ArrowException, OverflowError, TypeError, ValueError):
        column = pa.array(values)
        if not _has_structs(column.type) or _is_exact(column, values):
            return column
    return json_column(name, values)


def _plain(value: Any) -> Any:
    """Arrow takes flat arrays of numbers as they are. pandas has NaN and NA for a missing value."""
    if isinstance(value, str) or (isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind in "biuf"):
        return value
    value = value.tolist() if hasattr(value, "tolist") else list(value) if isinstance(value, tuple) else value
    return None if (isinstance(value, float) and value != value) or type(value).__name__ == "NAType" else value


def _has_structs(datatype: pa.DataType) -> bool:
    return pa.types.is_struct(datatype) or (pa.types.is_list(datatype) and _has_structs(datatype.value_type))


def _is_exact(column: pa.Array, values: list[Any]) -> bool:
    """A struct gives all dicts the same keys in one order, and loses their nulls. A chat template would show that."""
    spelt = json.dumps(values, default=_as_json)
    return '": null' not in spelt and json.dumps(column.to_pylist(), default=_as_json) == spelt


def _as_json(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"it has a value of type {type(value).__name__}")
