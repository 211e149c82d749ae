"""Operations on runs of values that lie end to end in one flat array. None loops in Python."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

Array = NDArray[Any]


def edges_of(lengths: Array) -> Array:
    """Running sums from zero: [3, 2] gives [0, 3, 5]."""
    edges = np.zeros(len(lengths) + 1, np.int64)
    np.add.accumulate(lengths, dtype=np.int64, out=edges[1:])
    return edges


def ramps(lengths: Array) -> Array:
    """Counts that restart with each run: [3, 2] gives [0, 1, 2, 0, 1]."""
    edges = edges_of(lengths)
    return np.arange(edges[-1]) - np.repeat(edges[:-1], lengths)


def ranges(starts: Array, lengths: Array) -> Array:
    """The indices of the runs: starts [10, 4] and lengths [3, 2] give [10, 11, 12, 4, 5]."""
    return np.repeat(starts, lengths) + ramps(lengths)


def run_of(edges: Array, indices: Any) -> Any:
    """The run that holds each index. Empty runs hold none."""
    return np.searchsorted(edges, indices, side="right") - 1


def run_sums(values: Array, edges: Array) -> Array:
    """The sum of each run. No run may be empty."""
    return np.add.reduceat(values, edges[:-1], dtype=np.int64) if len(values) else np.zeros(0, np.int64)


def gather(values: Array, starts: Array, lengths: Array) -> Array:
    """`values[ranges(starts, lengths)]`, at the cost of one memcpy a run."""
    if not lengths.any():
        return values[:0]
    # Arrow's `take` sees each run as a binary string. The gaps between runs are strings too, and are never taken.
    bounds = np.empty(2 * len(starts) + 2, np.int64)
    bounds[0], bounds[-1] = 0, len(values)
    bounds[1:-1:2] = starts
    bounds[2:-1:2] = bounds[1:-1:2] + lengths
    buffers = [None, pa.py_buffer(bounds * values.itemsize), pa.py_buffer(np.ascontiguousarray(values))]
    strings = pa.Array.from_buffers(pa.large_binary(), len(bounds) - 1, buffers)
    taken = strings.take(to_arrow(np.arange(1, len(bounds) - 1, 2)))
    return np.frombuffer(taken.buffers()[2], values.dtype, int(lengths.sum()))


def to_arrow(numbers: Array) -> pa.Array:
    """Wrap numbers without a copy. `pa.array` would first import pandas, which takes longer than a first batch."""
    buffer = pa.py_buffer(np.ascontiguousarray(numbers))
    return pa.Array.from_buffers(pa.from_numpy_dtype(numbers.dtype), len(numbers), [None, buffer])


def string_bytes(strings: pa.Array) -> tuple[Array, Array]:
    """The UTF-8 bytes of a `large_string` array, and each string's edges among them."""
    _, offsets, data = strings.buffers()
    edges = np.frombuffer(offsets, np.int64, len(strings) + 1, 8 * strings.offset)
    return np.frombuffer(data or b"", np.uint8)[edges[0] : edges[-1]], edges - edges[0]


def id_dtype(largest: int) -> np.dtype[Any]:
    """The narrowest type that holds ids up to `largest`. Any two of these promote to one of them."""
    return np.dtype(np.uint16 if largest < 2**16 else np.int32 if largest < 2**31 else np.int64)
