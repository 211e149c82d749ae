"""Reading the pieces that stay open over many windows. Their slices then go to a task, as its first stage's input."""

import os
from collections.abc import Sequence
from operator import methodcaller

from raypipe.formats.slices import Place, SliceReader
from raypipe.plan.lanes import Lane, OpenLanes, Taken
from raypipe.sources.shard import Shard
from raypipe.util.threads import READ_THREADS, Check, in_parallel


class LocalReaders:
    """Reads lanes on threads of this process."""

    def __init__(self, shards: Sequence[Shard], check_cancelled: Check = lambda: None) -> None:
        self._shards, self._check_cancelled = shards, check_cancelled

    def open(self, lanes: Sequence[Lane]) -> OpenLanes:
        # Remote files are waited for. Local ones are decoded, and more threads than cores would only slow the rank.
        is_remote = any(self._shards[number].file.scheme for lane in lanes for number in lane.shards)
        threads = READ_THREADS if is_remote else min(os.cpu_count() or 1, READ_THREADS)
        return _LocalLanes([_LaneReader(self._shards, lane, self._check_cancelled) for lane in lanes], threads)


class _LaneReader:
    def __init__(self, shards: Sequence[Shard], lane: Lane, check_cancelled: Check) -> None:
        self._shards, self._check_cancelled = shards, check_cancelled
        self._numbers, self._done, self._place = lane
        self._bytes_done = sum(shards[number].file.size for number in lane.shards[: lane.done])
        self._reader: SliceReader | None = None

    def take(self, size: int) -> Taken:
        pieces, slices = [], []
        while size > 0 and self._done < len(self._numbers):
            self._check_cancelled()
            shard = self._shards[number := self._numbers[self._done]]
            self._reader = self._reader or shard.open(self._place, self._check_cancelled)
            for taken in shard.take(self._reader, size):
                pieces.append((number, taken.first, taken.count, taken.size))
                slices.append(taken)
                size, self._place = size - taken.size, self._reader.place
            if size > 0:
                self._done, self._place, self._reader = self._done + 1, Place(), None
                self._bytes_done += shard.file.size
        stored = self._bytes_done + (self._reader.stored if self._reader else 0)
        return Taken(pieces, slices, self._done, self._place, stored)


class _LocalLanes:
    def __init__(self, lanes: list[_LaneReader], threads: int) -> None:
        self._lanes, self._threads = lanes, threads

    def take(self, size: int) -> list[Taken]:
        return in_parallel(methodcaller("take", size), self._lanes, self._threads)
