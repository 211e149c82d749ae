"""Reading the pieces that stay open over many windows. Their slices then go to a task, as its first stage's input."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa

from raypipe.errors import DataError
from raypipe.formats.records import Contents, Slice
from raypipe.formats.slices import Place, SliceReader, as_damage, cut_slice
from raypipe.plan.lanes import HeldPiece, Lane, OpenLanes, StreamedLane, Taken
from raypipe.sources.shard import Shard
from raypipe.util.machine import count_cores, count_local_ranks
from raypipe.util.threads import READ_THREADS, Check, in_parallel

_SLACK = 1.25
"""A piece may exceed its room by this factor, and still be held whole."""
_FIRST_SLICES = 3
"""Where a piece is held in parts, the first part has so many slices, which keeps a start quick."""
_NOTHING = Slice(Contents(), 0, 0, [])


class LocalReaders:
    """Reads lanes on threads of this process."""

    def __init__(self, shards: Sequence[Shard], check_cancelled: Check = lambda: None) -> None:
        self._shards, self._check_cancelled = shards, check_cancelled

    def open(self, lanes: Sequence[Lane]) -> OpenLanes:
        # Remote files are waited for. Local ones are decoded, and more threads than cores would only slow the rank.
        numbers = (
            number for lane in lanes for number in ([lane.shard] if isinstance(lane, HeldPiece) else lane.shards)
        )
        is_remote = any(self._shards[number].file.scheme for number in numbers)
        threads = READ_THREADS if is_remote else min(count_cores(count_local_ranks()), READ_THREADS)
        return _LocalLanes(list(map(self._open_lane, lanes)), threads)

    def _open_lane(self, lane: Lane) -> "_PieceHolder | _LaneReader":
        if isinstance(lane, HeldPiece):
            return _PieceHolder(self._shards[lane.shard], lane, self._check_cancelled)
        return _LaneReader(self._shards, lane, self._check_cancelled)


class _PieceHolder:
    """Holds a counted piece, or as much of it as has room. What it gives never depends on what it holds."""

    def __init__(self, shard: Shard, piece: HeldPiece, check_cancelled: Check) -> None:
        self._shard, self._piece, self._check_cancelled = shard, piece, check_cancelled
        self._all = range(piece.start, piece.start + piece.records)
        self._covered, self._held = range(0), _NOTHING

    def has(self, run: range) -> bool:
        return not run or self._shard.is_blocked or self._covered.start <= run.start < run.stop <= self._covered.stop

    def take(self, run: range) -> Taken:
        if not run:
            return Taken([], [])
        if self._shard.is_blocked:  # A task leaves its records out without looking at them.
            return Taken([(self._piece.shard, run.start, len(run), 0)], [_NOTHING])
        if not self.has(run):
            self._check_cancelled()
            self._load(self._choose_part(run), run)
        taken = self._cut(run, was_cut=True)
        if run == self._all:
            self._covered, self._held = range(0), _NOTHING
        return Taken([(self._piece.shard, run.start, len(run), 0)], [taken])

    def _choose_part(self, run: range) -> range:
        part = self._fitting(run, self._piece.size) if self._shard.reader_class.reads_runs else self._all
        return part if self._covered or part is self._all else part[: _FIRST_SLICES * len(run)]

    def _load(self, wanted: range, run: range) -> None:
        self._held = _NOTHING
        try:
            held = self._shard.slice(wanted.start, wanted.stop)
        except DataError as error:
            self._covered, self._held = wanted, Slice(Contents(), wanted.start, 0, None, damage=as_damage(error))
            if wanted is not self._all and wanted != run:  # Or what is lost would depend on where the run resumed.
                self._load(run, run)
            return
        self._covered, self._held = wanted, replace(held, contents=held.contents.portable())
        # The plan's sizes leave out the columns that only `where` reads, and those that are kept.
        size = self._piece.size + self._shard.reader_class.record_overhead * len(self._all)
        if isinstance(held.loaded, pa.Table):
            size = held.loaded.nbytes * len(self._all) // len(wanted)
        self._covered = min(wanted, self._fitting(run, size), key=len)
        self._held = self._cut(self._covered)  # Even a whole piece is copied, as a decoder's buffers have spare room.

    def _fitting(self, run: range, size: int) -> range:
        """Gives the records to hold for this run and the next ones, if the whole piece has this size."""
        if size <= _SLACK * self._piece.room:
            return self._all
        slices = max(len(self._all) * self._piece.room // size // len(run), 1)
        return range(run.start, min(run.start + slices * (len(run) + 1), self._all.stop))

    def _cut(self, run: range, was_cut: bool = False) -> Slice:
        """Damage that lies after the piece goes with its last record."""
        if self._held.is_lost:
            return self._held
        part, damage = cut_slice(self._held, run, was_cut), self._held.damage
        return replace(part, damage=damage) if damage and run.stop == self._all.stop else part


class _LaneReader:
    def __init__(self, shards: Sequence[Shard], lane: StreamedLane, check_cancelled: Check) -> None:
        self._shards, self._check_cancelled = shards, check_cancelled
        self._numbers, self._done, self._place = lane
        self._bytes_done = sum(shards[number].file.size for number in lane.shards[: lane.done])
        self._reader: SliceReader | None = None

    def has(self, size: int) -> bool:
        return not size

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
    def __init__(self, lanes: list[Any], threads: int) -> None:
        self._lanes, self._threads = lanes, threads

    def take(self, amounts: Sequence[int | range]) -> list[Taken]:
        """Only the lanes that have to read get a thread."""
        asked = list(zip(self._lanes, amounts, strict=True))
        slow = [(lane, amount) for lane, amount in asked if not lane.has(amount)]
        read = dict(zip(slow, in_parallel(lambda pair: pair[0].take(pair[1]), slow, self._threads)))
        return [read.get((lane, amount)) or lane.take(amount) for lane, amount in asked]
