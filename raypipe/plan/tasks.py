"""What the plan hands to an engine: windows, each made of tasks."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from raypipe.plan.permutation import Permutation
from raypipe.plan.pieces import Pieces
from raypipe.util import order_constants
from raypipe.util.arrays import Array, offsets_of, ranges, run_of


@dataclass(frozen=True)
class SampleSelection:
    """The samples that a task keeps, ordered by piece."""

    samples: Array
    """Counted through the task's pieces, laid end to end."""
    keys: Array
    """Where each stands in the window's order."""

    def resolve(self, counts: Array) -> "SampleSelection":
        return self


@dataclass(frozen=True)
class SampleRange:
    """The samples from `start` to `stop` in a window's order. A task works them out itself, so it travels small."""

    firsts: Array
    """For each piece, the number of its first sample in the window before shuffling."""
    shuffle: Permutation | None
    start: int
    stop: int

    def resolve(self, counts: Array) -> SampleSelection:
        numbers = ranges(self.firsts, counts)
        keys = self.shuffle.indices_of(numbers) if self.shuffle else numbers
        kept = np.flatnonzero((self.start <= keys) & (keys < self.stop))
        return SampleSelection(kept, keys[kept])


@dataclass(frozen=True)
class Task:
    """All that one block depends on, beside the settings."""

    pieces: Pieces
    wanted: SampleRange | SampleSelection
    row_seed: int | None
    """Shuffles packed rows. With None, rows follow their first samples."""

    def locate(self, samples: Array) -> tuple[Array, Array]:
        """The piece of each picked sample, and its record in that piece's file."""
        offsets = offsets_of(self.pieces.counts)
        pieces = run_of(offsets, samples)
        return pieces, self.pieces.starts[pieces] + samples - offsets[pieces]


@dataclass(frozen=True)
class Window:
    id: str
    """Equal for two windows only if their samples and order are."""
    epoch: int
    index: int
    """Counted from the epoch's first window."""
    epoch_windows: int
    samples_before: int
    num_samples: int
    epoch_samples: int
    make_tasks: Callable[[], list[Task]]

    @property
    def is_last(self) -> bool:
        return self.index == self.epoch_windows - 1

    @cached_property
    def tasks(self) -> list[Task]:
        return self.make_tasks()

    def __str__(self) -> str:
        return f"window {self.index} of epoch {self.epoch}"


def divide(sizes: Array, chunked: Array) -> list[Array]:
    """The pieces of each task. Chunks are rows already, so they never share a task with documents."""
    tasks: list[Array] = []
    for group in np.flatnonzero(~chunked), np.flatnonzero(chunked):
        if len(group):
            offsets = offsets_of(sizes[group])
            task_bytes = -(-offsets[-1] // -(-offsets[-1] // order_constants.TASK_BYTES))
            tasks += np.split(group, np.flatnonzero(np.diff(offsets[:-1] // task_bytes)) + 1)
    return tasks
