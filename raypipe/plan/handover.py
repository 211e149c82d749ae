"""How the pieces that one window leaves open pass to the next, on any engine."""

import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future
from dataclasses import replace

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

    def run(self, planned: PlannedWindow, read: Callable[[Cursor], Iterator[Window]]) -> Window | None:
        """Give the window with its tasks, or None if its epoch ended before it. `read` is as `Plan.read`."""
        before, self._before = self._before, None
        try:
            window = planned if isinstance(planned, Window) else self._read(before, planned.cursor, read)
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

    def _take_later(self) -> Iterator[Window]:
        try:
            return self._later.pop()
        except IndexError:
            return iter(())
