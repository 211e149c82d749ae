"""How the pieces that one window leaves open pass to the next, on any engine."""

import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future, wait
from dataclasses import replace
from functools import partial

from raypipe.plan.lanes import Holding, OpenLanes, Readers
from raypipe.plan.tasks import Cursor, PlannedWindow, Window


class Handover:
    """One window's turn at the open pieces. Each turn may run on a thread of its own, and waits for the one before.

    A window remains a pure function of its cursor. If the pieces have gone to another window, they are opened again.
    """

    def __init__(self, before: "Handover | None") -> None:
        self._before = before
        self._window = Future[Window | None]()
        self._later: list[Iterator[Window]] = []
        """The reading of the later windows, until one of them takes it."""
        self._held: dict[str, OpenLanes] = {}
        """Likewise the pieces of a counted window, under the id of its holding."""

    def run(
        self, planned: PlannedWindow, read: Callable[[Cursor, Readers], Iterator[Window]], readers: Readers | None
    ) -> Window | None:
        """Give the window with its tasks, or None if its epoch ended before it. `read` is as `Plan.read`."""
        before, self._before = self._before, None
        try:
            window: Window | None
            if not isinstance(planned, Window):
                assert readers
                window = self._read(before, planned.cursor, lambda cursor: read(cursor, readers))
            elif planned.holding and readers:
                window = self._fill(before, planned, planned.holding, readers)
            else:
                window = planned
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # The frames that have ended would keep the pieces open.
            self._window.set_exception(error)
            raise
        self._window.set_result(window and window.without_tasks())
        return replace(window, lengths_only=True) if window and planned.lengths_only else window

    def abandon(self) -> None:
        """End a turn that will never run, so that the next does not wait for it."""
        if not self._window.done():
            self._before = None
            self._window.set_exception(CancelledError())

    def _read(
        self, before: "Handover | None", cursor: Cursor | None, read: Callable[[Cursor], Iterator[Window]]
    ) -> Window | None:
        if cursor is None:
            assert before
            if (earlier := before._window.result()) is None or earlier.is_last:
                return None
            cursor = earlier.next_cursor
        windows = before._take_later() if before else iter(())
        if (window := next(windows, None)) is None:
            window = next(windows := read(cursor))
        self._later.append(windows)
        return window

    def _fill(self, before: "Handover | None", window: Window, holding: Holding, readers: Readers) -> Window:
        lanes = before._take_held(holding.id) if before else None
        lanes, started = lanes or readers.open(holding.lanes), time.perf_counter()
        slices = {
            piece[:2]: one for taken in lanes.take(holding.runs) for piece, one in zip(taken.pieces, taken.slices)
        }
        self._held[holding.id], seconds = lanes, time.perf_counter() - started
        tasks = [
            replace(
                task,
                slices=[slices[place] for place in zip(task.pieces.shards.tolist(), task.pieces.starts.tolist())],
                read_seconds=seconds / len(window.tasks),
            )
            for task in window.tasks
        ]
        return replace(window, make_tasks=partial(list, tasks), holding=None)

    def _take_held(self, wanted: str) -> OpenLanes | None:
        """Any other pieces are let go here, before the next ones are decoded."""
        wait([self._window])
        lanes = self._held.pop(wanted, None)
        self._held.clear()
        return lanes

    def _take_later(self) -> Iterator[Window]:
        try:
            return self._later.pop()
        except IndexError:
            return iter(())
