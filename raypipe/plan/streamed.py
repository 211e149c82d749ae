"""The order of streamed sources, which needs the files' sizes and nothing else."""

import heapq
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, islice, pairwise

import numpy as np

from raypipe.config import OrderConfig
from raypipe.errors import ConfigError, StateError
from raypipe.formats.slices import Place
from raypipe.formats.tables import thrift
from raypipe.plan.lanes import Bookmark, LaneFiles, Lanes, Slices
from raypipe.plan.orders import Plan
from raypipe.plan.permutation import Permutation, epoch_slice
from raypipe.plan.pieces import Pieces
from raypipe.plan.tasks import Cursor, SampleRange, Task, Window, repacked_id, seed_pass
from raypipe.sources.shard import Shard
from raypipe.util.arrays import offsets_of
from raypipe.util.digest import derive_key, digest


class StreamedPlan(Plan):
    """Each pass permutes the files, and deals them to lanes. Iterating its windows reads them.

    A window is still a pure function of its cursor. Keeping the files open only saves decoding them again.
    """

    def __init__(
        self, shards: Sequence[Shard], chosen: Sequence[int], order: OrderConfig, open_files: int, salt: str = ""
    ) -> None:
        self.order, self._seed, self._shuffled = order, (order.seed, salt), order.sampler == "shuffle"
        self.id = digest(order.sampler, self._seed, order.window_bytes, order.splits, open_files, list(chosen))
        self._files = [(number, shards[number]) for number in chosen]
        self._most_lanes = open_files if self._shuffled else 1
        self.example = self._files[0][1].file
        self.size = sum(shard.file.size for _, shard in self._files)
        if order.splits > max(self.size, 1):
            raise ConfigError(
                f"order.splits is {order.splits}, but there are only {self.size} bytes. Use fewer splits."
            )

    def sampler_name(self, epoch: int) -> str:
        return self.order.sampler

    def window_id(self, cursor: Cursor) -> str:
        return repacked_id(f"{self.id} {cursor.epoch} {cursor.window}", cursor.repacking)

    def windows(self, epoch: int, first: int = 0) -> Iterator[Window]:
        return islice(self.windows_of([epoch]), first, None)

    def windows_of(self, epochs: Iterable[int]) -> Iterator[Window]:
        """The files stay open from one epoch to the next, where that follows it."""
        windows: Iterator[Window] = iter(())
        for before, epoch in pairwise(chain([-2], epochs)):
            if epoch != before + 1:
                windows = self.onwards(Cursor(epoch))
            while not (window := next(windows)).is_last:
                yield window
            yield window

    def some_windows(self, epoch: int, most: int) -> Iterator[Window]:
        """The first, as no others can be reached. Their files are a random choice."""
        for window in self.windows(epoch):
            yield window
            if window.index + 1 >= most and window.size_before + window.size:
                return

    def onwards(self, cursor: Cursor, check_cancelled: Callable[[], object] = lambda: None) -> Iterator[Window]:
        """`check_cancelled` is called now and then, and raises if the next window is no longer wanted."""
        while True:
            dealt = self.deal(cursor.epoch // self.order.splits)
            lanes = Lanes(dealt, self._find_start(cursor, dealt), check_cancelled)
            while not lanes.is_over:
                windows = deque(self._read(lanes, cursor))
                cursor = windows[-1].next_cursor if windows else cursor
                while windows:  # So that their records are not held here.
                    yield windows.popleft()

    def check(self, cursor: Cursor) -> None:
        """Refuse one from a state, unless it fits."""
        self._find_start(cursor, self.deal(cursor.epoch // self.order.splits))

    def deal(self, pass_number: int) -> Sequence[LaneFiles]:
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

    def _find_start(self, cursor: Cursor, dealt: Sequence[LaneFiles]) -> Bookmark:
        if not cursor.window and not cursor.bookmark:
            return Bookmark(0, 0, [(0, Place())] * len(dealt))
        with suppress(*thrift.ERRORS):
            start = Bookmark.parse(cursor.bookmark)
            left = [len(files) - done for files, (done, _) in zip(dealt, start.lanes, strict=True)]
            if min(left) >= 0 < max(left) and start.stored <= self.size:
                return start
        raise StateError("The state is damaged: its bookmark does not fit the streamed files.")

    def _read(self, lanes: Lanes, cursor: Cursor) -> Iterator[Window]:
        """The lanes' next window, from the cursor's epoch on. Each epoch that it reaches has a share of its samples."""
        started = time.perf_counter()
        before, slices, after = lanes.bookmark, lanes.take(self.order.window_bytes), lanes.bookmark
        seconds = time.perf_counter() - started
        samples, size = sum(one.count for _, one in slices), after.stored - before.stored
        while True:
            pass_number, start, stop = epoch_slice(self.size, self.order.splits, cursor.epoch)
            if start and not cursor.window and after.stored <= start:
                return  # With no bookmark, an epoch within a pass is reached by reading up to it.
            low, high, is_cut = max(start, before.stored), min(stop, after.stored), after.stored > stop
            wanted = [samples * (at - before.stored) // size for at in (low, high)] if size else [0, samples]
            window = Window(
                id=self.window_id(cursor._replace(repacking=None)),
                epoch=cursor.epoch,
                index=cursor.window,
                epoch_windows=cursor.window + 1 if is_cut or lanes.is_over else None,
                size_before=low - start,
                size=high - low,
                epoch_size=stop - start,
                make_tasks=partial(self._tasks, slices, seconds, (pass_number, before.window), *wanted),
                next_bookmark=str(before) if is_cut else "" if lanes.is_over else str(after),
                begun_shards=tuple(number for number, one in slices if one.count and not one.first),
            ).repacked(cursor.repacking)
            yield window
            if not is_cut:
                return
            cursor, slices = window.next_cursor, [each for each in slices if each[1].count]  # Damage is told once.

    def _tasks(self, slices: Slices, seconds: float, place: tuple[int, int], start: int, stop: int) -> list[Task]:
        if start == stop and all(one.count for _, one in slices):
            return []
        pieces = Pieces(*np.array([(number, one.first, one.count, one.size) for number, one in slices]).T.copy())
        offsets = offsets_of(pieces.counts)
        samples = Permutation(int(offsets[-1]), derive_key(self._seed, "samples", *place)) if self._shuffled else None
        row_seed = derive_key(self._seed, "rows", *place) if self._shuffled else None
        wanted = SampleRange(offsets[:-1], samples, start, stop)
        return [Task(pieces, wanted, row_seed, seed_pass(self.order, place[0]), [one for _, one in slices], seconds)]
