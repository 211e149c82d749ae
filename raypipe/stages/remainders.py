"""What earlier row lengths have left of a window. Remembering that saves packing it for each of those again."""

import weakref
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from raypipe.stages.context import TaskContext
from raypipe.util.arrays import Array
from raypipe.util.digest import digest_bytes
from raypipe.util.documents import Documents


class Remainder(NamedTuple):
    used: tuple[tuple[int, int], ...]
    """The first entries of `Task.used`, whose rows were taken out."""
    begun: Array
    """The keys of the samples that those rows have begun."""
    rests: Documents
    """What is left of those samples."""


_remembered: dict[int, dict[str, Remainder]] = {}
"""For the id of each `Metadata` that is alive, the remainders of the tasks that this process has packed last."""


class RemainderCache:
    """One task's entry. A block is still a pure function of its task, as an entry only saves working it out."""

    def __init__(self, context: TaskContext, documents: Iterable[Documents]) -> None:
        task, metadata = context.task, context.metadata
        self._used, self._entries = task.used, _remembered.setdefault(id(metadata), new := dict[str, Remainder]())
        if self._entries is new:
            weakref.finalize(metadata, _remembered.pop, id(metadata), None)
        samples = [its.segment_column(name).tobytes() for its in documents for name in ("shard", "record", "key")]
        self._key = digest_bytes(
            b"".join([repr((task.row_seed, task.pass_seed, task.lengths_only)).encode(), *samples])
        )
        # Each source has one window open, whose tasks may be packed both for their tokens and for their lengths alone.
        self._room = 2 * len(metadata.sources) * task.window_tasks

    def recall(self) -> Remainder:
        """Gives the remainder after as many of the task's earlier lengths as are known, which may be none."""
        known = self._entries.get(self._key)
        if known and known.used == self._used[: len(known.used)]:
            return known
        return Remainder((), np.zeros(0, np.int64), Documents.join([]))

    def remember(self, remainder: Remainder) -> None:
        self._entries.pop(self._key, None)
        self._entries[self._key] = remainder
        for key in list(self._entries)[: -self._room]:
            self._entries.pop(key, None)
