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
    pass_seed: int
    """From `seed_pass`."""
    slices: list[Slice] | None = None
    """In a streamed plan, the records of each piece. Otherwise the task reads them itself."""
    read_seconds: float = 0.0
    """What reading those took."""
    seq_len: int | None = None
    """None for the config's first."""
    used: tuple[tuple[int, int], ...] = ()
    """For each earlier length that it was packed for: that length, and how many of those rows were dealt."""
    lengths_only: bool = False
    """Whether its rows are only counted, so that its block needs no tokens."""

    def read_each(self, shards: Sequence[Shard]) -> Iterator[pa.Table | Documents]:
        """All the samples of each piece, in stored order."""
        return (one.read() for one in self.slices if one.count) if self.slices else self.pieces.read_each(shards)

    def describe(self, shards: Sequence[Shard]) -> list[str]:
        """Its files, each with the records of its pieces."""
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
        """The piece of each picked sample, and its record in that piece's file."""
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
    """Equal for two windows only if their samples and order are."""
    epoch: int
    index: int
    """Counted from the epoch's first window."""
    epoch_windows: int | None
    """A streamed plan knows this only at the last."""
    size_before: int
    size: int
    epoch_size: int
    """These three count samples, or in a streamed plan stored bytes."""
    make_tasks: Callable[[], list[Task]] = list
    next_bookmark: str = ""
    repacking: Repacking | None = None
    lengths_only: bool = False
    """As in its tasks."""
    begun_shards: tuple[int, ...] = ()
    """The streamed shards whose first record it holds."""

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
        """Those of a streamed window hold its records."""
        return replace(self, make_tasks=list)

    @cached_property
    def tasks(self) -> list[Task]:
        tasks = self.make_tasks()
        return [replace(task, lengths_only=True) for task in tasks] if self.lengths_only else tasks

    def __str__(self) -> str:
        return f"window {self.index} of epoch {self.epoch}"


def repacked_id(window_id: str, repacking: Repacking | None) -> str:
    return f"{window_id} {tuple(repacking)}" if repacking else window_id


def _repack_tasks(make_tasks: Callable[[], list[Task]], repacking: Repacking) -> list[Task]:
    tasks = make_tasks()
    if any(len(stage) != 1 + len(tasks) for stage in repacking.used):
        raise StateError("The state is damaged: it does not tell what each task of its window has given.")
    return [
        replace(task, seq_len=repacking.seq_len, used=tuple((stage[0], stage[number]) for stage in repacking.used))
        for number, task in enumerate(tasks, 1)
    ]


def seed_pass(order: OrderConfig, pass_number: int) -> int:
    """What a transform's seeds are made from, with each record's file and number."""
    return derive_key(order.seed, "transform", pass_number)


def divide(sizes: Array, chunked: Array) -> list[Array]:
    """The pieces of each task. Chunks are rows already, so they never share a task with documents."""
    tasks: list[Array] = []
    for group in np.flatnonzero(~chunked), np.flatnonzero(chunked):
        if len(group):
            offsets = offsets_of(sizes[group])
            task_bytes = -(-offsets[-1] // (count := -(-offsets[-1] // order_constants.TASK_BYTES)))
            tasks += np.split(group, np.flatnonzero(np.diff(offsets[:-1] // task_bytes)) + 1) if count > 1 else [group]
    return tasks
