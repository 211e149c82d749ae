"""Best-fit decreasing. It is compiled, as in Python it would keep the GIL from the thread that builds batches."""

import numpy as np

from raypipe.util.arrays import Array
from raypipe.util.compiled import compiled

_NO_RUN = -1


@compiled
def place(lengths: Array, counts: Array, seq_len: int) -> Array:
    """The row of each segment, given their distinct lengths from the longest down, and how many have each.

    Segments of one length are placed together, and so are runs of neighbouring rows with equal room. Of the runs with
    one amount of room, the latest is filled first. That decides the order, so it must stay.
    """
    rows = np.empty(counts.sum(), np.int64)
    rooms, latest = np.empty_like(rows), np.empty_like(rows)  # The distinct amounts, ascending, and a run for each.
    firsts, sizes, earlier = np.empty_like(rows), np.empty_like(rows), np.empty_like(rows)  # For each run.
    placed = num_rows = num_rooms = num_runs = 0
    for length, left in zip(lengths, counts):
        while left:
            tightest = np.searchsorted(rooms[:num_rooms], length)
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
                rows[placed : placed + each] = row
                placed += each
            left, room = left - used * each, room - each * length
            if room:
                slot = np.searchsorted(rooms[:num_rooms], room)
                if slot == num_rooms or rooms[slot] != room:
                    for at in range(num_rooms, slot, -1):
                        rooms[at], latest[at] = rooms[at - 1], latest[at - 1]
                    rooms[slot], latest[slot], num_rooms = room, _NO_RUN, num_rooms + 1
                firsts[num_runs], sizes[num_runs], earlier[num_runs] = first, used, latest[slot]
                latest[slot], num_runs = num_runs, num_runs + 1
    return rows
