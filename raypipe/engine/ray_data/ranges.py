"""Which windows make up a range. Ranks must agree on that wherever they started, or they would not share the work."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from raypipe.plan.orders import Plan
from raypipe.plan.tasks import Cursor, Repacking, Window
from raypipe.util.digest import digest

_RANGE_WINDOWS = 128
"""Ray Data plans all of an execution's tasks before it runs the first, so a long run is many executions."""


@dataclass
class PlannedRange:
    """A `WindowRange` as its reader keeps it."""

    id: str
    windows: list[Window]
    skipped: int
    """How many of the range's windows lie before these."""
    shared: Any = None
    """The reference through which the hub reads it, if it needs to."""

    @property
    def stop(self) -> int:
        return self.skipped + len(self.windows)


def in_ranges(
    windows: Iterator[Window], plan: Plan | None, metadata_id: str, places: deque[tuple[PlannedRange, int]]
) -> Iterator[Window]:
    """The same windows, noting for each its place in a range. `plan` is the one that they follow, if any."""
    while True:
        members = []
        for window in windows:
            members.append(window)
            if _is_partly_used(window) or _range_start(plan, *window.next_cursor[:2]) == window.next_cursor[:2]:
                break
        if not members:
            return
        ids = [(window.epoch, window.id, window.lengths_only) for window in (*_earlier(plan, members[0]), *members)]
        planned = PlannedRange(digest(metadata_id, ids), members, len(ids) - len(members))
        for index, window in enumerate(members, planned.skipped):
            places.append((planned, index))
            yield window


def _range_start(plan: Plan | None, epoch: int, window: int) -> tuple[int, int]:
    """Short epochs share a range, as an execution is slow to start. At first few do, as a run may have no more."""
    epochs = _RANGE_WINDOWS // plan.most_windows if plan and plan.most_windows else 0
    if epochs <= 1:
        return epoch, window - window % _RANGE_WINDOWS
    return epoch - epoch % epochs if epoch >= epochs else 2 ** epoch.bit_length() // 2, 0


def _earlier(plan: Plan | None, window: Window) -> list[Window]:
    """Those before it in its range. They count towards the range's id, so that this is the same from any start."""
    place = window.epoch, window.index
    if plan is None or _is_partly_used(window) or (start := _range_start(plan, *place)) == place:
        return []
    cursor = Cursor(*start, repacking=window.repacking and Repacking(window.repacking.seq_len))
    return list(takewhile(lambda other: (other.epoch, other.index) < place, plan.onwards(cursor)))


def _is_partly_used(window: Window) -> bool:
    """As when `seq_len` changed within it. A rank that starts later does not know of that."""
    return bool(window.repacking and window.repacking.used)
