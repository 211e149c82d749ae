"""Some steps' rows to one rank's batches."""

import heapq
from collections.abc import Callable
from typing import cast

import numpy as np

from raypipe.arrays import Array, edges_of, ranges
from raypipe.config import BatchConfig
from raypipe.deal.dealer import Steps
from raypipe.deal.windows import WindowRows
from raypipe.pack.rows import Rows, interleave
from raypipe.plan.permutation import slice_start

SHEET_BYTES, _SEGMENT_BYTES = 2**24, 200
"""The memory that laying out batches may take, and about what it takes for each segment."""


class Share:
    """A rank's batches in neighbouring steps. They are worked out together, as that costs little more than one."""

    def __init__(self, steps: Steps, rank: int, world_size: int, settings: BatchConfig) -> None:
        known: dict[object, int] = {}
        spans = [(known.setdefault(window, len(known)), start, stop - start) for window, start, stop in steps.spans]
        owners, starts, lengths = np.array(spans).T
        self.windows = cast(list[WindowRows], list(known))
        self._owners, self._rows = np.repeat(owners, lengths), ranges(starts, lengths)

        shape = num_steps, step_rows = len(steps.positions) - 1, min(steps.size, len(self._rows))
        first, last = slice_start(step_rows, world_size, rank), slice_start(step_rows, world_size, rank + 1)
        chosen = np.arange(first, last)
        if settings.balance and world_size > 1:
            costs = self._measure(lambda window: window.row_costs).reshape(shape)
            chosen = np.stack([_balance(step_costs, rank, world_size) for step_costs in costs])
        self._mine = (np.arange(num_steps)[:, None] * step_rows + chosen).ravel()

        micro_size = settings.micro_size
        self.batches_a_step = each = -(-steps.size // (world_size * micro_size)) if micro_size else 1
        """The same on every rank, however few rows it has."""
        sizes = np.diff(slice_start(last - first, each, np.arange(each + 1)))
        self._edges = edges_of(np.tile(sizes, num_steps))
        """Of the batches, among this rank's rows. A batch may be left with none."""
        targets = self._measure(lambda window: window.row_targets)
        self.step_targets: list[int] = targets.reshape(shape).sum(axis=1).tolist()
        self.targets: list[int] = np.diff(edges_of(targets[self._mine])[self._edges]).tolist()

    def rows(self, first: int) -> tuple[Rows, Array]:
        """The rows of as many batches as a sheet should hold, from number `first`, and their edges among the rows."""
        blocks = [block.rows for window in self.windows for block in window.blocks]
        is_copied = len(blocks) > 1
        size = sum(_SEGMENT_BYTES * len(rows.lengths) + is_copied * 2 * rows.tokens.nbytes for rows in blocks)
        most, edges = SHEET_BYTES * sum(map(len, blocks)) // size, self._edges[first:]
        edges = edges[: max(edges.searchsorted(edges[0] + most, side="right"), 2)]
        mine = self._mine[edges[0] : edges[-1]]
        takers = [window.take for window in self.windows]
        return interleave(takers, self._owners[mine], self._rows[mine]), edges - edges[0]

    def _measure(self, measure: Callable[[WindowRows], Array]) -> Array:
        """A number for each row of the steps."""
        values = np.empty(len(self._rows), np.int64)
        for number, window in enumerate(self.windows):
            its = self._owners == number
            values[its] = measure(window)[self._rows[its]]
        return values


def _balance(costs: Array, rank: int, world_size: int) -> Array:
    """A rank's rows of one step: costliest first, each to the rank with the least work among those that have room."""
    rooms = np.diff(slice_start(len(costs), world_size, np.arange(world_size + 1))).tolist()
    # Among idle ranks, those with fewer rows to take get the costliest.
    loads = sorted((0, room, number) for number, room in enumerate(rooms) if room)
    order = np.argsort(-costs, kind="stable")
    mine = []
    for row, cost in zip(order.tolist(), costs[order].tolist()):
        load, room, number = heapq.heappop(loads)
        if number == rank:
            mine.append(row)
        if room > 1:
            heapq.heappush(loads, (load + cost, room - 1, number))
    return np.array(sorted(mine), np.int64)
