"""Operations on runs of values that lie end to end in one flat array. None loops in Python."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raypipe.memory import pooled

Array = NDArray[Any]

_INLINE_BYTES = 12
_VIEW_BITS = 30
"""A view's offset has 31 bits, so a longer array is seen through several buffers."""


def edges_of(lengths: Array) -> Array:
    """Running sums from zero: [3, 2] gives [0, 3, 5]."""
    edges = np.zeros(len(lengths) + 1, np.int64)
    np.add.accumulate(lengths, dtype=np.int64, out=edges[1:])
    return edges


def edges_of_equal(values: Array) -> Array:
    """The edges of the runs of equal values: [7, 7, 4] gives [0, 2, 3], and [] gives [0]."""
    is_edge = np.ones(len(values) + 1, bool)
    is_edge[1:-1] = values[1:] != values[:-1]
    return np.flatnonzero(is_edge)


def ramps(lengths: Array) -> Array:
    """Counts that restart with each run: [3, 2] gives [0, 1, 2, 0, 1]."""
    return ranges(0, lengths)


def ranges(starts: Array | int, lengths: Array) -> Array:
    """The indices of the runs: starts [10, 4] and lengths [3, 2] give [10, 11, 12, 4, 5]."""
    edges = edges_of(lengths)
    indices = (starts - edges[:-1]).repeat(lengths)
    indices += np.arange(len(indices))
    return indices


def run_of(edges: Array, indices: Any) -> Any:
    """The run that holds each index. Empty runs hold none."""
    return edges.searchsorted(indices, "right") - 1


def run_sums(values: Array, edges: Array) -> Array:
    """The sum of each run. No run may be empty."""
    return np.add.reduceat(values, edges[:-1], dtype=np.int64) if len(values) else np.zeros(0, np.int64)


def split(values: Array, edges: Array) -> Iterator[Array]:
    """A view of each run."""
    bounds = edges.tolist()
    return map(values.__getitem__, map(slice, bounds, bounds[1:]))


def as_type(values: Array, dtype: Any) -> Array:
    if values.dtype == dtype:
        return values
    converted = pooled(len(values), dtype)
    converted[:] = values
    return converted


def join(parts: Sequence[Array]) -> Array:
    dtype = np.result_type(*{part.dtype for part in parts})
    return np.concatenate(parts, out=pooled(sum(map(len, parts)), dtype))


class Runs:
    """Runs of an array, of which any slice can be laid end to end at the cost of one memcpy a run."""

    def __init__(self, values: Array, starts: Array, lengths: Array) -> None:
        # Each run becomes one of Arrow's binary views, and casting those to plain binary copies them.
        data, offsets = np.ascontiguousarray(values).view(np.uint8), starts * values.itemsize
        views = np.empty((len(starts), 4), np.int32)  # size, unused, buffer, offset
        views[:, 0], views[:, 2], views[:, 3] = (
            lengths * values.itemsize,
            offsets >> _VIEW_BITS,
            offsets & ((1 << _VIEW_BITS) - 1),
        )
        if len(short := np.flatnonzero(views[:, 0] <= _INLINE_BYTES)):  # These are held in the view itself.
            views.view(np.uint8)[short, 4:] = data.take(offsets[short, None] + np.arange(_INLINE_BYTES), mode="clip")
        buffers = [pa.py_buffer(data[start:]) for start in range(0, len(data), 1 << _VIEW_BITS)]
        self._views = pa.Array.from_buffers(pa.binary_view(), len(views), [None, pa.py_buffer(views), *buffers])
        self._dtype = values.dtype

    def join(self, runs: slice) -> Array:
        """They must not all be empty."""
        return np.frombuffer(self._views[runs].cast(pa.large_binary()).buffers()[2], self._dtype)


def gather(values: Array, starts: Array, lengths: Array) -> Array:
    """`values[ranges(starts, lengths)]`, many times faster."""
    return Runs(values, starts, lengths).join(slice(None)) if lengths.any() else values[:0]


def to_arrow(numbers: Array) -> pa.Array:
    """Wrap numbers without a copy. `pa.array` would first import pandas, which takes longer than a first batch."""
    buffer = pa.py_buffer(np.ascontiguousarray(numbers))
    return pa.Array.from_buffers(pa.from_numpy_dtype(numbers.dtype), len(numbers), [None, buffer])


def single_chunk(column: pa.ChunkedArray) -> pa.Array:
    """`combine_chunks` copies even a lone chunk."""
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def string_bytes(strings: pa.Array) -> tuple[Array, Array]:
    """The bytes of a `large_string` or `large_binary` array, and each string's edges among them."""
    _, offsets, data = strings.buffers()
    edges = np.frombuffer(offsets, np.int64, len(strings) + 1, 8 * strings.offset)
    return np.frombuffer(data or b"", np.uint8)[edges[0] : edges[-1]], edges - edges[0]


def id_dtype(largest: int) -> np.dtype[Any]:
    """The narrowest type that holds ids up to `largest`. Any two of these promote to one of them."""
    return np.dtype(np.uint16 if largest < 2**16 else np.int32 if largest < 2**31 else np.int64)
