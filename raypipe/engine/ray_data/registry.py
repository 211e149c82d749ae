"""The hub's bookkeeping: which readers there are, and which executions they share. It needs neither Ray nor asyncio."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

LINGER_SECONDS = 2.0
"""How long work outlives its last reader, for a loop that is left and entered again."""
_LATE_CALL_SECONDS = 120.0
"""How long a reader that left is remembered. Ray may deliver its calls in any order, so one may still be on its way."""


class Work(Protocol):
    """An execution, as far as the bookkeeping needs it."""

    def want(self, window: int) -> Any: ...

    def forget_before(self, window: int) -> None: ...

    def close(self) -> None: ...


class Holder(NamedTuple):
    """One prefetcher of a reader. A reader is a rank's loader, and has a prefetcher for each stream."""

    reader: str
    prefetcher: int


@dataclass(eq=False)
class _Shared:
    execution: Work
    first_kept: int
    wanted: int
    """Windows from `first_kept` up to this have a result, or will."""
    holders: set[Holder] = field(default_factory=set)
    expires: float = 0.0
    is_retired: bool = False


class Registry:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._ranges: dict[str, list[_Shared]] = {}
        """By the id of a window range. It has several executions only if some readers fell behind the others."""
        self._readers: dict[str, Any] = {}
        self._left_at: dict[str | Holder, float] = {}
        self._used_at = clock()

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
            if its := {holder for holder in shared.holders if holder.reader == reader}:
                shared.holders -= its
                shared.expires = self._clock() + linger * LINGER_SECONDS
        self.sweep()

    def retire(self, reader: str) -> None:
        """The reader met a failure that may pass. Its executions have that as a result, so nobody gets them again."""
        for shared in (shared for group in self._ranges.values() for shared in group):
            shared.is_retired |= any(holder.reader == reader for holder in shared.holders)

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

    def request(self, holder: Holder, range_id: str, first: int, window: int, start: Callable[[], Work]) -> Any:
        """What `want` gives, or None if the reader has left. `start` makes an execution from window `first` on.

        The holder asked for all windows from `first` to this one at once. Those calls may arrive in any order, and
        must still meet in one execution.
        """
        if self.has_left(holder):
            return None
        if (shared := self._find(range_id, first, window)) is None:
            shared = _Shared(start(), first, first)
            self._ranges.setdefault(range_id, []).append(shared)
        shared.holders.add(holder)
        shared.wanted = max(shared.wanted, window + 1)
        for other in self._ranges[range_id]:
            if other is not shared:  # The holder fell behind that one, and must not keep it alive.
                other.holders.discard(holder)
        return shared.execution.want(window)

    def reach(self, holder: Holder, range_id: str, window: int) -> None:
        """The holder is using this window, so earlier ones can go. Ranks that keep in step have fetched those."""
        for shared in self._ranges.get(range_id, []):
            if holder in shared.holders:
                shared.first_kept = max(shared.first_kept, min(window, shared.wanted))
                shared.execution.forget_before(shared.first_kept)

    def release(self, holder: Holder, range_id: str) -> None:
        for shared in self._ranges.get(range_id, []):
            shared.holders.discard(holder)
        self.sweep()

    def release_all(self, holder: Holder) -> None:
        """For good. A holder of streamed windows cannot name those that are not read yet."""
        self._left_at[holder] = self._clock()
        for shared in (shared for group in self._ranges.values() for shared in group):
            shared.holders.discard(holder)
        self.sweep()

    def sweep(self) -> None:
        """Close the executions that nobody holds."""
        now = self._clock()
        self._left_at = {reader: at for reader, at in self._left_at.items() if now - at < _LATE_CALL_SECONDS}
        for range_id, group in list(self._ranges.items()):
            for shared in [shared for shared in group if not shared.holders and shared.expires <= now]:
                group.remove(shared)
                shared.execution.close()
            if not group:
                del self._ranges[range_id]

    def _find(self, range_id: str, first: int, window: int) -> _Shared | None:
        group = [shared for shared in self._ranges.get(range_id, []) if not shared.is_retired]
        return next((one for at in (first, window) for one in group if one.first_kept <= at <= one.wanted), None)
