"""A broker's bookkeeping: which readers there are, and which executions they share. It needs no Ray or asyncio."""

import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from raypipe.plan.tasks import Cursor, Window, repacked_id

LINGER_SECONDS = 2.0
"""How long work outlives its last reader, for a loop that is left and entered again."""
FIRST_READER_SECONDS = 60.0
"""How long a broker waits for its first reader, which may be a relay that is still starting."""
_LATE_CALL_SECONDS = 120.0
"""How long a reader that left is remembered. Ray may deliver its calls in any order, so one may still be on its way."""


class Work(Protocol):
    """An execution, as far as the bookkeeping needs it."""

    def want(self, windows: range) -> Any: ...

    def forget_before(self, window: int) -> None: ...

    def close(self) -> None: ...


class Holder(NamedTuple):
    """One prefetcher of a reader. A reader is a relay, or a rank's loader with a prefetcher for each stream."""

    reader: str
    prefetcher: int


@dataclass(eq=False)
class _Shared:
    execution: Work
    first_kept: int
    wanted: int
    """Windows from `first_kept` up to this have a result, or will."""
    holders: dict[Holder, int] = field(default_factory=dict)
    """Each with the last window that it asked of this execution."""
    expires: float = 0.0
    is_retired: bool = False


class Registry:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._ranges: dict[str, list[_Shared]] = {}
        """By the id of a window range. It has several executions only if some readers fell behind the others."""
        self._readers: dict[str, Any] = {}
        self._left_at: OrderedDict[str | Holder, float] = OrderedDict()
        self._used_at = clock() + FIRST_READER_SECONDS

    @property
    def executions(self) -> list[Any]:
        return [shared.execution for group in self._ranges.values() for shared in group]

    @property
    def is_idle(self) -> bool:
        return not self._readers and self._clock() - self._used_at >= LINGER_SECONDS

    def join(self, reader: str, sign_of_life: Any) -> None:
        if reader not in self._left_at:
            self._readers[reader] = sign_of_life

    def has_left(self, holder: Holder) -> bool:
        return holder.reader in self._left_at or holder in self._left_at

    def leave(self, reader: str, linger: bool) -> None:
        self._readers.pop(reader, None)
        self._left_at[reader] = self._used_at = self._clock()
        for shared in (shared for group in self._ranges.values() for shared in group):
            for holder in [holder for holder in shared.holders if holder.reader == reader]:
                del shared.holders[holder]
                shared.expires = self._clock() + linger * LINGER_SECONDS
        self.sweep()

    def retire(self, reader: str) -> None:
        """The reader met a failure that may pass. Its executions have that as a result, so nobody gets them again."""
        for shared in (shared for group in self._ranges.values() for shared in group):
            shared.is_retired |= any(holder.reader == reader for holder in shared.holders)

    def retire_execution(self, execution: object) -> None:
        for shared in (shared for group in self._ranges.values() for shared in group):
            shared.is_retired |= shared.execution is execution

    def next_to_check(self) -> tuple[str, Any] | None:
        """Each reader in turn, with its sign of life."""
        for reader in self._readers:
            self._readers[reader] = self._readers.pop(reader)
            return reader, self._readers[reader]
        return None

    def has_execution(self, range_id: str, first: int, window: int) -> bool:
        return self._find(range_id, first, window) is not None

    def execution_of(self, range_id: str) -> Any:
        """That of a range of one window, or None."""
        return (shared := self._find(range_id, 0, 0)) and shared.execution

    def request(self, holder: Holder, range_id: str, first: int, windows: range, start: Callable[[], Work]) -> Any:
        """What `want` gives, or None if the reader has left. `start` makes an execution from window `first` on.

        The holder asked for all windows from `first` to these at once. Those calls may arrive in any order, and
        must still meet in one execution.
        """
        if self.has_left(holder):
            return None
        if (shared := self._find(range_id, first, windows.start)) is None:
            shared = _Shared(start(), first, first)
            self._ranges.setdefault(range_id, []).append(shared)
        shared.holders[holder] = max(shared.holders.get(holder, 0), windows[-1])
        shared.wanted = max(shared.wanted, windows.stop)
        return shared.execution.want(windows)

    def reach(self, holder: Holder, range_id: str, window: int) -> None:
        """The holder has no use for earlier windows, so those can go. Ranks that keep in step have fetched them."""
        for shared in self._ranges.get(range_id, []):
            if (last := shared.holders.get(holder)) is None:
                continue
            if last < window:  # It fell behind this execution, or has caught up with another and left this.
                del shared.holders[holder]
            elif shared.first_kept < window:
                shared.first_kept = window
                shared.execution.forget_before(window)

    def release(self, holder: Holder, range_id: str) -> None:
        for shared in self._ranges.get(range_id, []):
            shared.holders.pop(holder, None)
        self._close_unheld(range_id)

    def release_all(self, holder: Holder) -> None:
        """For good, as a request of the holder may still be on its way."""
        self._left_at[holder] = self._clock()
        for range_id in [key for key, group in self._ranges.items() for shared in group if holder in shared.holders]:
            self.release(holder, range_id)

    def sweep(self) -> None:
        """Close the executions that nobody holds."""
        while self._left_at and self._clock() - next(iter(self._left_at.values())) >= _LATE_CALL_SECONDS:
            self._left_at.popitem(last=False)
        for range_id in list(self._ranges):
            self._close_unheld(range_id)

    def _close_unheld(self, range_id: str) -> None:
        group = self._ranges.get(range_id, [])
        for shared in [shared for shared in group if not shared.holders and shared.expires <= self._clock()]:
            group.remove(shared)
            shared.execution.close()
        if not group:
            self._ranges.pop(range_id, None)

    def _find(self, range_id: str, first: int, window: int) -> _Shared | None:
        """Best one that has the window, by which a rank that has caught up rejoins the others. Else one that can."""
        group = [shared for shared in self._ranges.get(range_id, []) if not shared.is_retired]
        for shared in group:
            if shared.first_kept <= window < shared.wanted:
                return shared
        return next((one for at in (first, window) for one in group if one.first_kept <= at <= one.wanted), None)


def streamed_id(data_id: str, start: Cursor | Window) -> str:
    """The id of a streamed window's range of one. `data_id` stands for the metadata and the plan."""
    index = start.window if isinstance(start, Cursor) else start.index
    return repacked_id(f"{data_id} {start.epoch} {index}", start.repacking)
