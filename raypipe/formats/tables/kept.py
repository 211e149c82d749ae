"""The values of columns that a source keeps, as arrays."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raypipe.errors import SampleError
from raypipe.formats.strings import is_list, to_python
from raypipe.util.arrays import Array, objects, offsets_of, single_chunk
from raypipe.util.documents import Kept

Values: TypeAlias = pa.ChunkedArray | list[Any]

_HOLDS = {"b": "b", "i": "biu", "f": "biuf"}
"""For each of NumPy's kinds of number, this has the kinds that it can stand for."""
_NAMES = {"b": "bools", "i": "64-bit integers", "f": "numbers"}


def find_type(name: str, runs: Sequence[Values], per_token: bool) -> Kept | None:
    """Finds a column's type from some runs of its values. It gives None if all are null and no schema types them."""
    if per_token:
        found = [numbers for run in runs for numbers in _numbers_of_each(run) if numbers is not None and numbers.size]
        found = [numbers for numbers in found if numbers.ndim]
        return Kept(name, _common_type(found), found[0].shape[1:]) if found else None
    filled = [run.drop_null() if isinstance(run, pa.ChunkedArray) else _without_nulls(run) for run in runs]
    arrays = [_numbers(run) for run in filled if len(run)]
    types = [run.type for run in runs if isinstance(run, pa.ChunkedArray)]
    arrays += [np.zeros(0, its.to_pandas_dtype()) for its in types if pa.types.is_floating(its)]
    found = [numbers for numbers in arrays if numbers is not None and numbers.ndim == 1]
    if not arrays:
        return None
    if len(found) < len(arrays):
        return Kept(name, "object")
    dtype, has_nulls = _common_type(found), sum(map(len, filled)) < sum(map(len, runs))
    return Kept(name, "object" if has_nulls and not dtype.startswith("float") else dtype)


def to_array(kept: Kept, values: Values) -> Array:
    """Gives an entry for each record. In a column for each token, that is an array."""
    if kept.shape is not None:
        arrays = _numbers_of_each(values)
        for index, numbers in enumerate(arrays):
            if numbers is None or not numbers.ndim or (len(numbers) and not _fits(numbers, kept, kept.shape)):
                raise _fault(kept, values, index)
        return objects(arrays)
    if kept.dtype == "object":
        return objects(_listed(values))
    if (numbers := _numbers(values)) is None or not _fits(numbers, kept, ()):
        values = _listed(values)
        for index, value in enumerate(values):
            if value is not None and ((one := _numbers([value])) is None or not _fits(one, kept, ())):
                raise _fault(kept, values, index)
        # Among floats, a null becomes NaN. Integers and bools have no value that could stand for it.
        return objects(values) if None in values and np.dtype(kept.dtype).kind != "f" else np.array(values, kept.dtype)
    return numbers.astype(kept.dtype)


def _fault(kept: Kept, values: Values, index: int) -> SampleError:
    wanted = _NAMES[np.dtype(kept.dtype).kind]
    if kept.shape is not None:
        wanted = f"lists of {wanted}" + (f", shaped {list(kept.shape)} for each token" if kept.shape else "")
    return SampleError(
        index,
        f"has {_listed(values[index : index + 1])[0]!r:.60} under {kept.name!r}, where the first records have "
        f"{wanted}. Make them alike, as with a transform.",
    )


def _fits(numbers: Array, kept: Kept, shape: tuple[int, ...]) -> bool:
    return numbers.shape[1:] == shape and numbers.dtype.kind in _HOLDS[np.dtype(kept.dtype).kind]


def _common_type(arrays: list[Array]) -> str:
    dtypes = {numbers.dtype for numbers in arrays}
    return "int64" if np.result_type(*dtypes).kind in "iu" else np.result_type(*dtypes).name


def _without_nulls(values: list[Any]) -> list[Any]:
    return [value for value in values if value is not None]


def _listed(values: Values) -> list[Any]:
    return values if isinstance(values, list) else to_python(values)


def _numbers(values: Any) -> Array | None:
    """Gives None unless all values are numbers or bools, or lists of those that are equally long."""
    if isinstance(values, pa.ChunkedArray):
        numbers = _from_arrow(single_chunk(values))
        return _numbers(to_python(values) if numbers is None else numbers)
    if isinstance(values, str) or (isinstance(values, list) and values and isinstance(values[0], str | bytes)):
        return None  # NumPy would give every string the room of the longest.
    with suppress(ValueError):
        numbers = np.asarray(values)
        if numbers.dtype == np.uint64:  # Joined with signed integers, these would become floats.
            return numbers.astype(np.int64) if numbers.max(initial=0) < 2**63 else None
        # So do Python's integers beyond 63 bits, which would lose their last digits.
        is_rounded = numbers is not values and numbers.dtype.kind == "f" and _has_huge_integer(values, numbers)
        return numbers if numbers.dtype.kind in "biuf" and not is_rounded else None
    return None


def _has_huge_integer(values: Any, numbers: Array) -> bool:
    return numbers.ndim == 1 and any(isinstance(values[at], int) for at in np.flatnonzero(numbers >= 2**63))


def _numbers_of_each(values: Values) -> list[Array | None]:
    """A null is an empty list."""
    if isinstance(values, pa.ChunkedArray) and is_list(values.type) and not values.null_count:
        lists = single_chunk(values)
        if (flat := _from_arrow(lists.flatten())) is not None and (flat := _numbers(flat)) is not None:
            offsets = offsets_of(pc.list_value_length(lists).to_numpy()).tolist()
            return [flat[start:stop] for start, stop in pairwise(offsets)]
    return [_numbers([] if value is None else value) for value in _listed(values)]


def _from_arrow(values: pa.Array) -> Array | None:
    """Converts without making a Python object of each number, and gives None where that is not possible."""
    if values.null_count or not len(values):
        return None
    if is_list(values.type):
        sizes, inner = pc.list_value_length(values).to_numpy(), _from_arrow(values.flatten())
        return None if inner is None or (sizes != sizes[0]).any() else inner.reshape(len(sizes), -1, *inner.shape[1:])
    is_number = pa.types.is_integer(values.type) or pa.types.is_floating(values.type)
    return np.asarray(values) if is_number or pa.types.is_boolean(values.type) else None
