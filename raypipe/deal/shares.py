"""Some steps' rows to one rank's batches."""

from collections.abc import Callable
from typing import cast

import numpy as np

from raypipe.config import BatchConfig
from raypipe.deal.dealer import Steps
from raypipe.deal.schedule import Schedule
from raypipe.deal.windows import WindowRows
from raypipe.pack.block import Block, interleave
from raypipe.plan.permutation import slice_start
from raypipe.util.arrays import Array, offsets_of, run_of


class Share:
    """A rank's batches in neighbouring steps. They are worked out together, as that costs little more than one."""

    def __init__(self, steps: Steps, rank: int, world_size: int, settings: BatchConfig) -> None:
        self._steps, known = steps, dict[object, int]()
        runs = [(known.setdefault(window, len(known)), start, stop - start) for window, start, stop in steps.rows]
        self._owners, self._starts, lengths = np.array(runs).T
        self._offsets = offsets_of(lengths)
        self.windows = cast(list[WindowRows], list(known))

        shape = num_steps, step_rows = len(steps.positions) - 1, min(steps.size, int(self._offsets[-1]))
        first, last = slice_start(step_rows, world_size, rank), slice_start(step_rows, world_size, rank + 1)
        chosen = np.arange(first, last)
        if settings.balance and world_size > 1:
            from raypipe.deal.balancing import balanced_rows  # It loads Numba.

            costs = self._measure(lambda window: window.row_costs).reshape(shape)
            chosen = np.stack([balanced_rows(step_costs, rank, world_size) for step_costs in costs])
        self._mine = (np.arange(num_steps)[:, None] * step_rows + chosen).ravel()

        rank_rows = -(-steps.size // world_size)
        self.batch_rows = min(Schedule(settings.micro_size or rank_rows).at(steps.positions[0].step), rank_rows)
        """The most rows that a batch may have."""
        self.batches_a_step = each = -(-rank_rows // self.batch_rows)
        """The same on every rank, however few rows it has."""
        sizes = np.diff(slice_start(last - first, each, np.arange(each + 1)))
        self.batch_offsets: list[int] = offsets_of(np.tile(sizes, num_steps)).tolist()
        """Of the batches, among this rank's rows. A batch may be left with none."""
        _, targets, _ = counts = self._measure(lambda window: window.row_counts)
        self.step_tokens, self.step_targets, self.step_segments = counts.reshape(3, *shape).sum(2, np.int64).tolist()
        self.targets: list[int] = np.diff(offsets_of(targets[self._mine])[self.batch_offsets]).tolist()

    def block(self) -> Block:
        """This rank's rows, in order."""
        places = self._mine if self._steps.order is None else self._steps.order[self._mine]
        runs = run_of(self._offsets, places)
        rows = self._starts[runs] + places - self._offsets[runs]
        return interleave([window.take for window in self.windows], self._owners[runs], rows)

    def _measure(self, measure: Callable[[WindowRows], Array]) -> Array:
        """Numbers for each row of the steps, along the last axis."""
        parts = [measure(cast(WindowRows, its))[..., start:stop] for its, start, stop in self._steps.rows]
        values = np.concatenate(parts, axis=-1)
        return values if self._steps.order is None else values.take(self._steps.order, axis=-1)
