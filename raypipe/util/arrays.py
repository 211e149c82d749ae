"""Operations on runs of values that lie end to end in one flat array."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

Array = NDArray[Any]

_FEW_RUNS = 64
"""Up to so many, slicing is quicker than a call into Arrow."""
_SUMMED_AT_ONCE = 2**17
"""NumPy first widens all that it is given to 64 bits, which for a whole window would take many times its memory."""
_INLINE_BYTES = 12
_VIEW_BITS = 30
"""A view's offset has 31 bits, so a longer array is seen through several buffers."""


def offsets_of(lengths: Array) -> Array:
    """Running sums from zero: [3, 2] gives [0, 3, 5]."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.add.accumulate(lengths, dtype=np.int64, out=offsets[1:])
    return offsets


def offsets_of_equal(values: Array) -> Array:
    """The offsets of the runs of equal values: [7, 7, 4] gives [0, 2, 3], and [] gives [0]."""
    is_boundary = np.ones(len(values) + 1, bool)
    is_boundary[1:-1] = values[1:] != values[:-1]
    return np.flatnonzero(is_boundary)


def ramps(lengths: Array) -> Array:
    """Counts that restart with each run: [3, 2] gives [0, 1, 2, 0, 1]."""
    return ranges(0, lengths)


def ranges(starts: Array | int, lengths: Array) -> Array:
    """The indices of the runs: starts [10, 4] and lengths [3, 2] give [10, 11, 12, 4, 5]."""
    offsets = offsets_of(lengths)
    indices = (starts - offsets[:-1]).repeat(lengths)
    indices += np.arange(len(indices))
    return indices


def run_of(offsets: Array, indices: Any) -> Any:
    """The run that holds each index. Empty runs hold none."""
    return offsets.searchsorted(indices, "right") - 1


def run_sums(values: Array, offsets: Array) -> Array:
    """The sum of each run. No run may be empty."""
    if len(values) <= _SUMMED_AT_ONCE or len(offsets) == 2:
        return np.add.reduceat(values, offsets[:-1], dtype=np.int64) if len(values) else np.zeros(0, np.int64)
    half = len(offsets) // 2
    middle = offsets[half]
    return np.concatenate(
        [run_sums(values[:middle], offsets[: half + 1]), run_sums(values[middle:], offsets[half:] - middle)]
    )


def allocate(count: int, dtype: Any) -> Array:
    """Works as `np.empty` does, but from Arrow's pool, which reuses memory. Fresh pages cost more than filling them."""
    return np.frombuffer(pa.allocate_buffer(int(count) * np.dtype(dtype).itemsize), dtype)


def as_type(values: Array, dtype: Any) -> Array:
    if values.dtype == dtype:
        return values
    converted = allocate(len(values), dtype)
    converted[:] = values
    return converted


def objects(values: Sequence[Any]) -> Array:
    """A flat array of them, even if they are lists."""
    return np.fromiter(values, object, len(values))


def join(parts: Sequence[Array]) -> Array:
    """Where some parts have further dimensions, a flat one is repeated along those."""
    if shape := max({part.shape[1:] for part in parts}):
        columns = (part if part.ndim > 1 else part.reshape(-1, *[1] * len(shape)) for part in parts)
        return np.concatenate([np.broadcast_to(column, (len(column), *shape)) for column in columns])
    dtype = np.result_type(*{part.dtype for part in parts})
    return np.concatenate(parts, out=allocate(sum(map(len, parts)), dtype))


def gather(values: Array, starts: Array, lengths: Array) -> Array:
    """`values[ranges(starts, lengths)]`, at the cost of one memcpy a run."""
    if not lengths.any():
        return values[:0]
    if values.ndim > 1:
        width = values[0].size
        return gather(values.reshape(-1), starts * width, lengths * width).reshape(-1, *values.shape[1:])
    # Arrow trusts a view, so a wrong one would read memory outside the array.
    if min(starts.min(), lengths.min()) < 0 or (lengths > len(values) - starts).any():
        raise IndexError(f"A run lies outside its array of {len(values)} values.")
    if len(starts) <= _FEW_RUNS or lengths.max() * values.itemsize >= 2**31:  # The second is too long for a view.
        runs = [values[start : start + length] for start, length in zip(starts.tolist(), lengths.tolist())]
        return np.concatenate(runs)
    # Each run becomes one of Arrow's binary views, and casting those to plain binary copies them.
    data, first_bytes = np.ascontiguousarray(values).view(np.uint8), starts * values.itemsize
    views = np.empty((len(starts), 4), np.int32)  # size, unused, buffer, offset
    views[:, 0] = lengths * values.itemsize
    views[:, 2], views[:, 3] = first_bytes >> _VIEW_BITS, first_bytes & ((1 << _VIEW_BITS) - 1)
    if len(short := np.flatnonzero(views[:, 0] <= _INLINE_BYTES)):  # These are held in the view itself.
        views.view(np.uint8)[short, 4:] = data.take(first_bytes[short, None] + np.arange(_INLINE_BYTES), mode="clip")
    buffers = [pa.py_buffer(data[start:]) for start in range(0, len(data), 1 << _VIEW_BITS)]
    runs = pa.Array.from_buffers(pa.binary_view(), len(views), [None, pa.py_buffer(views), *buffers])
    return np.frombuffer(runs.cast(pa.large_binary()).buffers()[2], values.dtype)


def string_array(texts: Iterable[str | None]) -> pa.Array:
    """Makes an array of large strings, whose offsets are 64 bits wide, as `string_bytes` expects."""
    return pa.array(texts, pa.large_string())


def take_rows(values: Any, indices: Array) -> Any:
    """Takes rows of an Arrow table, batch or column, of any type."""
    try:
        return values.take(indices)
    except pa.ArrowNotImplementedError:  # Arrow cannot take from string views.
        offsets = offsets_of_equal(indices - np.arange(len(indices))).tolist()
        runs = [values[:0], *(values.slice(indices[start], stop - start) for start, stop in pairwise(offsets))]
        if isinstance(values, pa.Table):
            return pa.concat_tables(runs).combine_chunks()
        return pa.chunked_array([chunk for run in runs for chunk in run.chunks], values.type)


def single_chunk(column: pa.ChunkedArray) -> pa.Array:
    """`combine_chunks` copies even a lone chunk."""
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def string_bytes(strings: pa.Array) -> tuple[Array, Array]:
    """The bytes of a `large_string` or `large_binary` array, and each string's offsets among them."""
    _, stored, data = strings.buffers()
    offsets = np.frombuffer(stored, np.int64, len(strings) + 1, 8 * strings.offset)
    return np.frombuffer(data or b"", np.uint8)[offsets[0] : offsets[-1]], offsets - offsets[0]


def id_dtype(largest: int) -> np.dtype[Any]:
    """The narrowest type that holds ids up to `largest`. Any two of these promote to one of them."""
    return np.dtype(np.uint16 if largest < 2**16 else np.int32 if largest < 2**31 else np.int64)
