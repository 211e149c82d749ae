"""The order of streamed sources, which needs the files' sizes and nothing else."""

import heapq
import time
from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from raypipe.config import OrderConfig
from raypipe.errors import ConfigError, StateError
from raypipe.formats.slices import Place
from raypipe.plan.base import Extent, Plan, Route
from raypipe.plan.lanes import Bookmark, OpenLanes, Readers, StreamedLane
from raypipe.plan.permutation import Permutation, epoch_slice
from raypipe.plan.pieces import Pieces
from raypipe.plan.shuffle import Shuffle
from raypipe.plan.tasks import Cursor, Repacking, SampleRange, Task, UnreadWindow, Window, repacked_id, seed_pass
from raypipe.sources.shard import Shard
from raypipe.util import order_constants
from raypipe.util.arrays import Array, offsets_of
from raypipe.util.digest import derive_key, digest

_MOST_IN_A_FILE = 2**50
"""No file has more records, bytes or lines than this."""
_DAMAGED = "The state is damaged: its bookmark does not fit the streamed files."

Dealt = list[list[tuple[int, Shard]]]
"""The shards of each lane, with their numbers."""
_Slices = list[tuple[tuple[int, int, int, int], Any]]
"""Entries of `Taken.pieces`, each with its slice."""


class StreamedPlan(Plan):
    """Each pass permutes the files, and deals them to lanes. Only reading a window tells where the next one starts."""

    unit = "bytes"
    keeps_pieces_open = True

    def __init__(
        self,
        shards: Sequence[Shard],
        chosen: Sequence[int],
        order: OrderConfig,
        shuffle: Shuffle,
        open_files: int,
        salt: str = "",
    ) -> None:
        self.order, self._seed, self._shuffled = order, (order.seed, salt), order.sampler == "shuffle"
        self._id = digest(
            order.sampler, self._seed, order.window_bytes, order.splits, open_files, shuffle, list(chosen)
        )
        self._files = [(number, shards[number]) for number in chosen]
        self.shuffle, self._most_lanes = shuffle, (shuffle.pieces or open_files) if self._shuffled else 1
        self.mixed_pieces = min(self._most_lanes, len(chosen))
        self.unverified_shards = chosen
        self.size = sum(shard.file.size for _, shard in self._files)
        if order.splits > max(self.size, 1):
            raise ConfigError(
                f"order.splits is {order.splits}, but there are only {self.size} bytes. Use fewer splits."
            )

    @property
    def open_shards(self) -> list[Shard]:
        return [lane[0][1] for lane in self.deal(0)]

    def pieces_holding(self, shards: Array, records: Array) -> Array:
        return shards

    def sampler_name(self, epoch: int) -> str:
        return self.order.sampler

    def window_at(self, cursor: Cursor, ahead: int = 0) -> UnreadWindow:
        index, repacking = cursor.window + ahead, cursor.repacking
        if ahead and repacking:
            repacking = Repacking(repacking.seq_len)
        window_id = repacked_id(f"{self._id} {cursor.epoch} {index}", repacking)
        start = None if ahead else cursor._replace(row=0)
        return UnreadWindow(window_id, cursor.epoch, index, start, self.order.window_bytes, self._files[0][0])

    def read(self, cursor: Cursor, readers: Readers) -> Iterator[Window]:
        dealt = self.deal(cursor.epoch // self.order.splits)
        at = self._find_start(cursor, dealt)
        lanes = readers.open(
            [StreamedLane([number for number, _ in files], *place) for files, place in zip(dealt, at.lanes)]
        )
        while _live_lanes(dealt, at):
            windows, at = self._take(lanes, dealt, at, cursor)
            cursor = windows[-1].next_cursor if windows else cursor
            while windows:  # A window that has been given is not held here, as it has its records.
                yield windows.popleft()

    def sample(self, epoch: int, most: int, repacking: Repacking | None = None) -> Route:
        """Visit the first windows of the epoch's pass, as others are slow to reach. Their files are a random choice."""
        first = epoch - epoch % self.order.splits

        def at(cursor: Cursor, ahead: int) -> UnreadWindow | None:
            has_enough = cursor.window + ahead >= most and (ahead or self.locate(cursor).before)
            return None if has_enough or cursor.epoch != first else self.window_at(cursor, ahead)

        return Route(self, Cursor(first, repacking=repacking), at)

    def check(self, cursor: Cursor) -> None:
        bookmark = self._find_start(cursor, self.deal(cursor.epoch // self.order.splits))
        _, start, stop = epoch_slice(self.size, self.order.splits, cursor.epoch)
        # An epoch's first window may begin in the epoch before it.
        is_in_epoch = start <= bookmark.stored <= stop if cursor.window else bookmark.stored <= start
        largest = max(max(place) for _, place in bookmark.lanes)
        if not (is_in_epoch and cursor.window <= bookmark.window and largest <= _MOST_IN_A_FILE):
            raise StateError(_DAMAGED)

    def locate(self, cursor: Cursor) -> Extent:
        _, start, stop = epoch_slice(self.size, self.order.splits, cursor.epoch)
        bookmark = Bookmark.parse(cursor.bookmark)
        before = max(bookmark.stored - start, 0) if bookmark else 0
        return Extent(before, stop - start - before, stop - start)

    def deal(self, pass_number: int) -> Dealt:
        """Each file goes to the lane with the fewest bytes so far, so that the lanes end at about the same time."""
        files = self._files
        if self._shuffled:
            shuffle = Permutation(len(files), derive_key(self._seed, "files", pass_number))
            files = [files[number] for number in shuffle.items_at(np.arange(len(files))).tolist()]
        lanes = [[file] for file in files[: self._most_lanes]]
        loads = sorted((shard.file.size, lane) for lane, ((_, shard),) in enumerate(lanes))
        for file in files[len(lanes) :]:
            load, lane = loads[0]
            lanes[lane].append(file)
            heapq.heapreplace(loads, (load + file[1].file.size, lane))
        return lanes

    def _find_start(self, cursor: Cursor, dealt: Dealt) -> Bookmark:
        if not cursor.window and not cursor.bookmark:
            return Bookmark(0, 0, [(0, Place())] * len(dealt))
        start = Bookmark.parse(cursor.bookmark)
        if start and len(start.lanes) == len(dealt) and start.stored <= self.size:
            left = [len(files) - done for files, (done, _) in zip(dealt, start.lanes)]
            if min(left) >= 0 < max(left):
                return start
        raise StateError(_DAMAGED)

    def _share_window(self, dealt: Dealt, at: Bookmark) -> list[int]:
        """Give each lane's part of a window's size. A pass opens with few lanes, so that it starts quickly."""
        live = _live_lanes(dealt, at)
        if self.shuffle.pieces and at.window < order_constants.OPENING_WINDOWS:
            live = live[: order_constants.DEFAULT_OPEN_FILES]
        shares = dict.fromkeys(live, -(-self.order.window_bytes // len(live)))
        return [shares.get(lane, 0) for lane in range(len(dealt))]

    def _take(self, lanes: OpenLanes, dealt: Dealt, before: Bookmark, cursor: Cursor) -> tuple[deque[Window], Bookmark]:
        """Take the next slices, and give a window of them for each epoch that they reach, from the cursor's on."""
        started = time.perf_counter()
        taken = lanes.take(self._share_window(dealt, before))
        seconds = time.perf_counter() - started
        stored = max(sum(one.stored for one in taken), before.stored)  # A restarted window may have been moved on.
        after = Bookmark(before.window + 1, stored, [(one.done, one.place) for one in taken])
        slices = sorted((pair for one in taken for pair in zip(one.pieces, one.slices)), key=lambda pair: pair[0][0])
        samples, size = sum(count for (_, _, count, _), _ in slices), after.stored - before.stored
        is_over, windows = not _live_lanes(dealt, after), deque[Window]()
        while True:
            pass_number, start, stop = epoch_slice(self.size, self.order.splits, cursor.epoch)
            if start and not cursor.window and after.stored <= start:
                return windows, after  # With no bookmark, an epoch within a pass is reached by reading up to it.
            low, high, is_cut = max(start, before.stored), min(stop, after.stored), after.stored > stop
            wanted = [samples * (at - before.stored) // size for at in (low, high)] if size else [0, samples]
            window = Window(
                id=self.window_at(cursor._replace(repacking=None)).id,
                epoch=cursor.epoch,
                index=cursor.window,
                epoch_windows=cursor.window + 1 if is_cut or is_over else None,
                size_before=low - start,
                size=high - low,
                epoch_size=stop - start,
                make_tasks=partial(self._tasks, slices, seconds, (pass_number, before.window), *wanted),
                next_bookmark=str(before) if is_cut else "" if is_over else str(after),
                begun_shards=tuple(shard for (shard, first, count, _), _ in slices if count and not first),
                sliced_bytes=sum(piece[3] for piece, _ in slices),
            ).repacked(cursor.repacking)
            windows.append(window)
            if not is_cut:
                return windows, after
            # A slice of no records tells of damage, and only the first of these windows does so.
            cursor, slices = window.next_cursor, [(piece, one) for piece, one in slices if piece[2]]

    def _tasks(self, slices: _Slices, seconds: float, place: tuple[int, int], start: int, stop: int) -> list[Task]:
        if start == stop and all(count for (_, _, count, _), _ in slices):
            return []
        pieces = Pieces(*np.array([piece for piece, _ in slices]).T.copy())
        offsets = offsets_of(pieces.counts)
        samples = Permutation(int(offsets[-1]), derive_key(self._seed, "samples", *place)) if self._shuffled else None
        row_seed = derive_key(self._seed, "rows", *place) if self._shuffled else None
        wanted = SampleRange(offsets[:-1], samples, start, stop)
        return [Task(pieces, wanted, row_seed, seed_pass(self.order, place[0]), [one for _, one in slices], seconds)]


def _live_lanes(dealt: Dealt, at: Bookmark) -> list[int]:
    """Give the numbers of the lanes that are not over."""
    return [lane for lane, (files, (done, _)) in enumerate(zip(dealt, at.lanes)) if done < len(files)]
