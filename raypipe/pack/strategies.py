"""Which tokens go into which row, decided from lengths alone."""

from dataclasses import dataclass

import numpy as np

from raypipe.config import Strategy
from raypipe.pack.best_fit import place
from raypipe.util.arrays import Array, offsets_of, ramps, run_of


@dataclass(frozen=True)
class RowAssignment:
    """Segment i is `lengths[i]` tokens of document `parents[i]`, after `skips[i]`, and lies in row `rows[i]`.

    Segments are in the order of the documents. Rows are numbered from 0 without gaps.
    """

    parents: Array
    skips: Array
    lengths: Array
    rows: Array


def assign_rows(lengths: Array, seq_len: int, strategy: Strategy) -> RowAssignment:
    """Lay out documents of these lengths, none of them zero. Those longer than a row are split."""
    if strategy == "concat":
        offsets = offsets_of(lengths)
        starts = np.union1d(offsets[:-1], np.arange(0, offsets[-1], seq_len))
        parents = run_of(offsets, starts)
        return RowAssignment(parents, starts - offsets[parents], np.diff(starts, append=offsets[-1]), starts // seq_len)
    parts = -(-lengths // seq_len)
    parents = np.repeat(np.arange(len(lengths)), parts)
    skips = ramps(parts) * seq_len
    lengths = np.minimum(lengths[parents] - skips, seq_len)
    return RowAssignment(
        parents, skips, lengths, best_fit(lengths, seq_len) if strategy == "best_fit" else np.arange(len(skips))
    )


def best_fit(lengths: Array, seq_len: int) -> Array:
    """The row of each segment: longest first, each into the fullest row that has room."""
    distinct, counts = np.unique(lengths, return_counts=True)
    if len(distinct) and not 0 < distinct[0] <= distinct[-1] <= seq_len:
        raise ValueError("A segment is empty, or longer than a row.")  # The compiled loop would never end.
    rows = np.empty(len(lengths), np.int64)
    rows[stable_order(seq_len - lengths)] = place(distinct[::-1].astype(np.int64), counts[::-1].copy(), seq_len)
    return rows


def stable_order(numbers: Array) -> Array:
    """Gives the indices that sort the numbers. Ties keep their order, so every version of NumPy gives the same."""
    return np.argsort(numbers, kind="stable")
