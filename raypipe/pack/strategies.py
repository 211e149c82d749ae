"""Which tokens go into which row, decided from lengths alone."""

from bisect import bisect_left, insort
from dataclasses import dataclass

import numpy as np

from raypipe.config import Strategy
from raypipe.util.arrays import Array, offsets_of, ramps, ranges, run_of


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
    """The row of each segment: longest first, each into the fullest row that has room.

    Segments of one length are placed together, and so are neighbouring rows with equal room. The loop therefore runs
    a few times for each distinct length, however many short documents there are.
    """
    rooms: list[int] = []  # the distinct amounts of free space, ascending
    rows_with: dict[int, list[tuple[int, int]]] = {}  # for each amount, runs of rows as (first, how many)
    placements: list[int] = []  # in threes: first row, how many rows, segments in each. Longest segments first
    num_rows = 0
    distinct, counts = np.unique(lengths, return_counts=True)
    for length, left in zip(distinct[::-1].tolist(), counts[::-1].tolist()):
        while left:
            tightest = bisect_left(rooms, length)
            is_new = tightest == len(rooms)
            room = seq_len if is_new else rooms[tightest]
            each = left if left * length <= room else room // length
            used = left // each
            if is_new:
                first = num_rows
                num_rows += used
            else:
                runs = rows_with[room]
                first, available = runs.pop()
                if used < available:
                    runs.append((first + used, available - used))
                else:
                    used = available
                    if not runs:
                        del rooms[tightest], rows_with[room]
            placements += first, used, each
            left -= used * each
            room -= each * length
            if room in rows_with:
                rows_with[room].append((first, used))
            elif room:
                rows_with[room] = [(first, used)]
                insort(rooms, room)
    firsts, useds, eaches = np.array(placements, np.int64).reshape(-1, 3).T
    rows = np.empty(len(lengths), np.int64)
    rows[stable_order(seq_len - lengths)] = np.repeat(ranges(firsts, useds), np.repeat(eaches, useds))
    return rows


def stable_order(numbers: Array) -> Array:
    """`argsort` that keeps ties in order, for numbers from 0, and many times faster than NumPy's own."""
    largest, bits = int(numbers.max(initial=0)), len(numbers).bit_length()
    if largest < 2**16 or largest >> (63 - bits):  # NumPy sorts 16-bit keys by radix.
        return np.argsort(numbers.astype(np.uint16) if largest < 2**16 else numbers, kind="stable")
    return np.sort(numbers << bits | np.arange(len(numbers))) & ((1 << bits) - 1)
