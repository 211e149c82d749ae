"""What the plan hands to an engine: windows, each made of tasks."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from raypipe.config import OrderConfig
from raypipe.errors import StateError
from raypipe.formats.records import Slice
from raypipe.plan.lanes import Holding
from raypipe.plan.permutation import Permutation
from raypipe.plan.pieces import Pieces
from raypipe.sources.shard import Shard
from raypipe.util import order_constants
from raypipe.util.arrays import Array, offsets_of, ranges, run_of
from raypipe.util.digest import derive_key
from raypipe.util.documents import Documents


@dataclass(frozen=True)
class SampleSelection:
    """The samples that a task keeps, ordered by piece."""

    samples: Array
    """They are counted through the task's pieces, laid end to end."""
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
    """It shuffles the packed rows. With None, rows follow their first samples."""
    pass_seed: int
    """It comes from `seed_pass`."""
    slices: list[Slice] | None = None
    """The records of each piece, if the pieces are kept open elsewhere. Otherwise the task reads them itself."""
    read_seconds: float = 0.0
    """How long it took to read those slices."""
    seq_len: int | None = None
    """None stands for the config's first length."""
    used: tuple[tuple[int, int], ...] = ()
    """For each earlier length that it was packed for: that length, and how many of those rows were dealt."""
    window_tasks: int = 1
    """How many tasks its window has. It is set along with `used`."""
    lengths_only: bool = False
    """Whether its rows are only counted, so that its block needs no tokens."""

    def read_each(self, shards: Sequence[Shard]) -> Iterator[pa.Table | Documents]:
        """All the samples of each piece, in stored order."""
        return (one.read() for one in self.slices if one.count) if self.slices else self.pieces.read_each(shards)

    def describe(self, shards: Sequence[Shard]) -> list[str]:
        """Name its files, each with the records of its pieces."""
        by_shard: dict[int, list[list[int]]] = {}
        pieces = self.pieces[np.flatnonzero(self.pieces.counts)]
        for shard, start, count in zip(pieces.shards.tolist(), pieces.starts.tolist(), pieces.counts.tolist()):
            runs = by_shard.setdefault(shard, [])
            runs.append([runs.pop()[0] if runs and runs[-1][1] == start - 1 else start, start + count - 1])
        return [
            f"{shards[shard].file}, records {', '.join(f'{first} to {last}' for first, last in runs)}"
            for shard, runs in by_shard.items()
        ]

    def locate(self, samples: Array) -> tuple[Array, Array]:
        """Find the piece of each picked sample, and its record in that piece's file."""
        offsets = offsets_of(self.pieces.counts)
        pieces = run_of(offsets, samples)
        return pieces, self.pieces.starts[pieces] + samples - offsets[pieces]


class Repacking(NamedTuple):
    """How a window is packed once `seq_len` has changed."""

    seq_len: int
    used: tuple[tuple[int, ...], ...] = ()
    """For each length at which rows of it were dealt: that length, and then how many came from each task."""
    done: int = 0
    """The part of the window's size that those rows stand for."""


class Cursor(NamedTuple):
    """The next row of a stream. In a mixture, a stream's epochs are its passes."""

    epoch: int = 0
    window: int = 0
    row: int = 0
    bookmark: str = ""
    """In a streamed plan, where in its files the window starts. A pass's first needs none."""
    repacking: Repacking | None = None
    """The row counts among those of the window as it is packed now."""

    @property
    def has_begun(self) -> bool:
        """Whether rows of its epoch were dealt."""
        return bool(self.window or self.row or (self.repacking and self.repacking.used))


@dataclass(frozen=True)
class Window:
    id: str
    """Two windows have the same id only if they have the same samples in the same order."""
    epoch: int
    index: int
    """Its number, counted from the epoch's first window."""
    epoch_windows: int | None
    """A streamed plan knows this only at the epoch's last window."""
    size_before: int
    size: int
    epoch_size: int
    """These three count samples, or in a streamed plan stored bytes."""
    make_tasks: Callable[[], list[Task]] = list
    next_bookmark: str = ""
    repacking: Repacking | None = None
    lengths_only: bool = False
    """Whether its rows are only counted, so that its blocks need no tokens."""
    begun_shards: tuple[int, ...] = ()
    """The unverified shards whose first record it holds."""
    sliced_bytes: int = 0
    """The size of the slices that it took from streamed files."""
    holding: Holding | None = None
    """If this is set, its tasks' pieces are slices of larger ones, and a `Handover` must give them their records."""

    @property
    def is_last(self) -> bool:
        return self.index + 1 == self.epoch_windows

    @property
    def next_cursor(self) -> Cursor:
        epoch, index = (self.epoch + 1, 0) if self.is_last else (self.epoch, self.index + 1)
        return Cursor(epoch, index, 0, self.next_bookmark, self.repacking and Repacking(self.repacking.seq_len))

    def repacked(self, repacking: Repacking | None) -> "Window":
        if repacking is None:
            return self
        return replace(
            self,
            id=repacked_id(self.id, repacking),
            size_before=self.size_before + repacking.done,
            size=self.size - repacking.done,
            make_tasks=partial(_repack_tasks, self.make_tasks, repacking),
            repacking=repacking,
        )

    def without_tasks(self) -> "Window":
        """Give a copy that is small, as tasks may hold their records."""
        return replace(self, make_tasks=list, holding=None)

    def without_plan(self) -> "Window":
        """Give a copy that can go to another process, as it has its tasks and not the plan that makes them."""
        return replace(self, make_tasks=partial(list, self.tasks))

    @cached_property
    def tasks(self) -> list[Task]:
        tasks = self.make_tasks()
        return [replace(task, lengths_only=True) for task in tasks] if self.lengths_only else tasks

    @property
    def task_bytes(self) -> list[int]:
        """About how much memory each of its tasks takes up until the window is used, with any slices for it."""
        return [int(task.pieces.sizes.sum()) * (2 if self.holding else 1) for task in self.tasks]

    @property
    def read_bytes(self) -> int:
        """About how large its records are once they are decoded."""
        return self.sliced_bytes or sum(int(task.pieces.sizes.sum()) for task in self.tasks)

    def describe(self, shards: Sequence[Shard]) -> str:
        numbers = {int(shard) for task in self.tasks for shard in task.pieces.shards}
        files = f", which reads {len(numbers)} files such as {shards[min(numbers)].file}" if numbers else ""
        return f"window {self.index} of epoch {self.epoch}{files}"


@dataclass(frozen=True)
class UnreadWindow:
    """A window whose samples only reading will tell. A `Handover` makes a `Window` of it, with one task at most."""

    id: str
    epoch: int
    index: int
    cursor: Cursor | None
    """Where it starts. None if the window before it is unread too, so that the epoch may even end before this one."""
    window_bytes: int
    example_shard: int
    lengths_only: bool = False

    @property
    def task_bytes(self) -> list[int]:
        """For a while, both its records and its block take up memory."""
        return [2 * self.window_bytes]

    def describe(self, shards: Sequence[Shard]) -> str:
        return (
            f"window {self.index} of epoch {self.epoch}, which streams files such as {shards[self.example_shard].file}."
            " A resume first decodes the open files up to their places"
        )


PlannedWindow = Window | UnreadWindow


def repacked_id(window_id: str, repacking: Repacking | None) -> str:
    return f"{window_id} {tuple(repacking)}" if repacking else window_id


def _repack_tasks(make_tasks: Callable[[], list[Task]], repacking: Repacking) -> list[Task]:
    tasks = make_tasks()
    if any(len(stage) != 1 + len(tasks) for stage in repacking.used):
        raise StateError("The state is damaged: it does not tell what each task of its window has given.")
    return [
        replace(
            task,
            seq_len=repacking.seq_len,
            used=tuple((stage[0], stage[number]) for stage in repacking.used),
            window_tasks=len(tasks),
        )
        for number, task in enumerate(tasks, 1)
    ]


def seed_pass(order: OrderConfig, pass_number: int) -> int:
    """What a transform's seeds are made from, with each record's file and number."""
    return derive_key(order.seed, "transform", pass_number)


def divide(sizes: Array, chunked: Array) -> list[Array]:
    """Give the pieces of each task. Chunks are rows already, so they never share a task with documents."""
    tasks: list[Array] = []
    for group in np.flatnonzero(~chunked), np.flatnonzero(chunked):
        if len(group):
            offsets = offsets_of(sizes[group])
            task_bytes = -(-offsets[-1] // (count := -(-offsets[-1] // order_constants.TASK_BYTES)))
            tasks += np.split(group, np.flatnonzero(np.diff(offsets[:-1] // task_bytes)) + 1) if count > 1 else [group]
    return tasks
