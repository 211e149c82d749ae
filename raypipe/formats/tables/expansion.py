"""How far a Parquet or Arrow file may expand, and how large Arrow's arrays are once nothing in them is shared."""

import numpy as np
import pyarrow as pa

from raypipe.errors import DataError
from raypipe.storage.files import File
from raypipe.util.arrays import Array

FREE_BYTES = 2**30
"""Any file may decode to this much."""
AT_ONCE_BYTES = 2**31
"""Any of its parts may decode to this much, if the file may."""
ROW_BYTES = 64
"""A record costs a task so many bytes, even if it is empty."""
_USUAL, _HIGH, _EXTREME = 16, 100, 1000
"""Ratios of expansion."""
_NULL_BYTES = 8


def file_limit(stored: int, planned: float = np.inf, share: float = 1.0) -> float:
    """The most that a file may decode to, or a share of it. `planned` is the size that windows are planned by."""
    return max(share * max(FREE_BYTES, _USUAL * stored), min(share * _EXTREME * stored, _HIGH * planned))


def part_limit(stored: float, planned: int) -> float:
    """The most that one row group or record batch may decode to."""
    return max(AT_ONCE_BYTES, _USUAL * stored, _USUAL * planned)


def inflation_limit(stored: int) -> int:
    """The most that so many bytes may be decompressed to in one go."""
    return max(AT_ONCE_BYTES, _HIGH * stored)


def too_large(file: File, limit: float) -> DataError:
    return file.fault(
        f"has {file.size:,} bytes, but expands beyond its limit of {int(limit):,}. Unless it is damaged, write it "
        "again in smaller files and parts, or without dictionaries and compression."
    )


def expanded_size(batch: pa.RecordBatch) -> float:
    """The batch needs only the quick validation, as the full one would itself go through every repeat."""
    whole = np.array([0]), np.array([len(batch)])
    return ROW_BYTES * len(batch) + sum(float(_sizes(column, *whole)[0]) for column in batch.columns)


def _sizes(array: pa.Array, starts: Array, stops: Array) -> Array:
    """The bytes in each of these runs of items, as floats, which cannot overflow. The array must not be a slice."""
    if not len(array):
        return np.zeros(len(starts))
    starts = starts.astype(np.int64).clip(0, len(array))
    stops, datatype = stops.astype(np.int64).clip(starts, len(array)), array.type

    def in_runs(each: Array) -> Array:
        sums = np.append(0.0, np.cumsum(each * np.asarray(array.is_valid()) if array.null_count else each, dtype=float))
        return sums[stops] - sums[starts]

    if isinstance(array, pa.ExtensionArray):
        return _sizes(array.storage, starts, stops)
    if isinstance(array, pa.ListArray | pa.LargeListArray):
        offsets = array.offsets.to_numpy()
        return 4.0 * (stops - starts) + _sizes(array.values, offsets[starts], offsets[stops])
    if datatype in (pa.string(), pa.binary(), pa.large_string(), pa.large_binary()):
        width = 4 if datatype in (pa.string(), pa.binary()) else 8
        offsets = np.frombuffer(array.buffers()[1], f"i{width}", len(array) + 1)
        return 4.0 * (stops - starts) + np.maximum(offsets[stops] - offsets[starts], 0)
    if datatype in (pa.string_view(), pa.binary_view()):
        return in_runs(4.0 + np.frombuffer(array.buffers()[1], np.uint32, 4 * len(array))[::4])
    if isinstance(array, pa.DictionaryArray):
        indices = array.indices.fill_null(0).to_numpy().astype(np.int64)
        return in_runs(_sizes(array.dictionary, indices, indices + 1))
    if isinstance(array, pa.ListViewArray | pa.LargeListViewArray):
        firsts = array.offsets.to_numpy().astype(np.int64)
        return in_runs(4.0 + _sizes(array.values, firsts, firsts + array.sizes.to_numpy()))
    if isinstance(array, pa.FixedSizeListArray):
        return 4.0 * (stops - starts) + _sizes(array.values, starts * datatype.list_size, stops * datatype.list_size)
    if isinstance(array, pa.RunEndEncodedArray):
        ends, runs = np.append(0, array.run_ends.to_numpy()), np.arange(len(array.run_ends))
        sums = np.append(0.0, np.cumsum(_sizes(array.values, runs, runs + 1) * np.abs(np.diff(ends))))
        return np.abs(np.interp(stops, ends, sums) - np.interp(starts, ends, sums))
    fields = map(array.field, range(datatype.num_fields)) if pa.types.is_nested(datatype) else None
    if fields and isinstance(datatype, pa.DenseUnionType):  # As if each item were of every type.
        places = np.frombuffer(array.buffers()[2], np.int32, len(array)).astype(np.int64)
        return in_runs(sum((_sizes(field, places, places + 1) for field in fields), np.ones(len(array))))
    if fields:
        return sum((_sizes(field, starts, stops) for field in fields), 1.0 * (stops - starts))
    return (stops - starts) * float(_NULL_BYTES if pa.types.is_null(datatype) else max(datatype.bit_width // 8, 1))
