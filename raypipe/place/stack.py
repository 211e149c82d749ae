"""Drafts of batches that are all alike, as those of chunks mostly are. They need none of a sheet's bookkeeping."""

from collections.abc import Iterable, Iterator
from itertools import repeat

import numpy as np

from raypipe.arrays import Array
from raypipe.pack.rows import Rows
from raypipe.place.layout import Draft, Style, find_odd_labels, fits_int32
from raypipe.tuples import from_columns


def can_stack(rows: Rows, batch_edges: Array, style: Style) -> bool:
    """Whether the batches have equally many rows, each of which is one segment as wide as the batch."""
    heights = batch_edges[1:] - batch_edges[:-1]
    is_full = len(rows.lengths) == len(rows) > 0 and (rows.lengths == style.width).all()
    return bool(is_full and (heights == heights[0]).all())


def stack(rows: Rows, count: int, style: Style) -> Iterator[Draft]:
    """The drafts that a sheet would give for `count` batches."""
    height, width, is_shifted = len(rows) // count, int(rows.lengths[0]), style.alignment == "shifted"
    if (rows.starts[1:] - rows.starts[:-1] != width).any():
        rows = Rows.of(rows.gather(), rows.origins, rows.edges)

    def cut(values: Array, skip: int = 0, count: int = count) -> Array:
        return values[rows.starts[0] + skip :][: count * height * width].reshape(count, height, width)

    labels: Iterable[Array | None] = repeat(None) if rows.labels is None else cut(rows.labels)
    if is_shifted:  # Nothing may follow the last batch. A batch's last label is an odd one in any case.
        unshifted = rows.tokens if rows.labels is None else rows.labels
        labels = [*cut(unshifted, 1, count - 1), np.roll(cut(unshifted)[-1], -1)]
    offsets = np.arange(height + 1) * width
    segments = np.empty((count, height, 5), np.int64)
    segments[..., 0], segments[..., 1], segments[..., 2:] = width, np.arange(height), rows.origins.reshape(count, -1, 3)
    return from_columns(
        Draft,
        cut(rows.tokens),
        labels,
        repeat(np.broadcast_to(np.arange(width), (height, width))),  # Wide already: one row stays in the cache.
        repeat(rows.labels is not None),
        repeat(fits_int32(rows, style)),
        repeat(offsets[:0]),
        repeat(offsets[1:] - 1 if is_shifted else offsets[:-1]),
        find_odd_labels(rows, style).reshape(count, height),
        map(np.ndarray.copy, repeat(offsets.astype(np.int32))),
        repeat(width),
        map(np.ndarray.copy, segments),
        repeat(height * width),
    )
