"""Packing by best-fit decreasing.

For all but small inputs the loop is compiled, which leaves the GIL to the thread that builds batches.
"""

from typing import Any

import numpy as np

from raypipe.util.arrays import Array
from raypipe.util.deferred import DeferredLoop

_NO_RUN = -1


def place(lengths: Array, counts: Array, seq_len: int) -> Array:
    """Gives the row of each segment, from the distinct lengths in descending order and the count of each.

    Segments of one length are placed together, and so are runs of neighbouring rows with equal room. Of the runs with
    one amount of room, the latest is filled first. That decides the order, so it must stay.
    """
    rows = np.empty(counts.sum(), np.int64)
    loop = _place.for_turns(len(rows) + len(lengths) ** 2)
    loop(lengths, counts, seq_len, rows, *np.empty((5, len(rows)), np.int64))
    return rows


@DeferredLoop
def _place(
    lengths: Array,
    counts: Array,
    seq_len: int,
    rows: Array,
    rooms: Array,
    latest: Array,
    firsts: Array,
    sizes: Array,
    earlier: Array,
) -> None:
    """Fills `rows` for `place`. The five arrays after `rows` are scratch space.

    `rooms` holds the distinct amounts of free room in ascending order, and `latest` the latest run of rows with each
    amount. For each run, `firsts` holds its first row, `sizes` its number of rows, and `earlier` the previous run with
    the same room.

    The loop calls no function of NumPy, as that would triple the time that it takes to compile.
    """

    def count_less(ascending: Array, stop: Any, value: Any) -> int:
        start = 0
        while start < stop:
            middle = start + stop >> 1
            start, stop = (middle + 1, stop) if ascending[middle] < value else (start, middle)
        return start

    placed = num_rows = num_rooms = num_runs = np.int64(0)
    for number in range(len(lengths)):
        length, left = np.int64(lengths[number]), counts[number]
        while left:
            tightest = count_less(rooms, num_rooms, length)
            room = seq_len if tightest == num_rooms else rooms[tightest]
            each = min(left, room // length)
            used = left // each
            if tightest == num_rooms:
                first, num_rows = num_rows, num_rows + used
            else:
                run = latest[tightest]
                first, used = firsts[run], min(used, sizes[run])
                firsts[run], sizes[run] = first + used, sizes[run] - used
                if not sizes[run]:
                    latest[tightest] = earlier[run]
                if latest[tightest] == _NO_RUN:
                    num_rooms -= 1
                    for at in range(tightest, num_rooms):
                        rooms[at], latest[at] = rooms[at + 1], latest[at + 1]
            for row in range(first, first + used):
                for at in range(placed, placed + each):
                    rows[at] = row
                placed += each
            left, room = left - used * each, room - each * length
            if room:
                slot = count_less(rooms, num_rooms, room)
                if slot == num_rooms or rooms[slot] != room:
                    for at in range(num_rooms, slot, -1):
                        rooms[at], latest[at] = rooms[at - 1], latest[at - 1]
                    rooms[slot], latest[slot], num_rooms = room, _NO_RUN, num_rooms + 1
                firsts[num_runs], sizes[num_runs], earlier[num_runs] = first, used, latest[slot]
                latest[slot], num_runs = num_runs, num_runs + 1
