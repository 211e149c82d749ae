"""A broker's bookkeeping: which clients there are, and which windows they hold. It needs no Ray and no asyncio.

A client is a rank's loader, or a relay. The work on a window is shared by all clients that ask for its key, and lasts
until the last of them has given its ticket back.
"""

import time
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

LINGER_SECONDS = 2.0
"""How long work outlives its last client, for a loop that is left and entered again."""
FIRST_CLIENT_SECONDS = 60.0
"""How long a broker waits for its first client, which may be a relay that is still starting."""
_LATE_CALL_SECONDS = 120.0
"""How long a client that left is remembered. Ray may deliver its calls in any order, so one may still be on its way."""


class Work(Protocol):
    """The making of one window, as far as the bookkeeping needs it."""

    def close(self) -> None: ...


class Wanted(NamedTuple):
    key: str
    """It is equal for all ranks that need the same blocks."""
    place: int
    """Where the window is in the request's parcel."""
    after: int | None
    """The client's ticket for the window before this one."""


class Request(NamedTuple):
    client: str
    first_ticket: int
    """The ticket of its first window. Tickets count up from 0, so this also puts a client's requests in order."""
    windows: list[Wanted]
    parcel: Any
    """A reference to the `Parcel` that describes the windows."""
    released: list[int]
    """The tickets of windows that the client no longer needs."""


@dataclass(eq=False)
class _Shared:
    key: str
    work: Work
    holds: int = 0


@dataclass
class _Tickets:
    issued: int = 0
    held: dict[int, _Shared] = field(default_factory=dict)


class Registry:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._offered: dict[str, _Shared] = {}
        self._tickets: defaultdict[str, _Tickets] = defaultdict(_Tickets)
        self._signs_of_life: dict[str, Any] = {}
        self._lingering: deque[tuple[float, Iterable[_Shared]]] = deque()
        self._left_at: OrderedDict[str, float] = OrderedDict()
        self._used_at = clock() + FIRST_CLIENT_SECONDS

    @property
    def is_idle(self) -> bool:
        return not self._signs_of_life and self._clock() - self._used_at >= LINGER_SECONDS

    def join(self, client: str, sign_of_life: Any) -> None:
        if client not in self._left_at:
            self._signs_of_life[client] = sign_of_life

    def leave(self, client: str, linger: bool) -> None:
        self._signs_of_life.pop(client, None)
        self._left_at[client] = self._used_at = self._clock()
        held = self._tickets.pop(client, _Tickets()).held.values()
        if linger:
            self._lingering.append((self._clock() + LINGER_SECONDS, held))
        else:
            self._let_go(held)

    def retire(self, client: str) -> None:
        """The client met a failure that may pass. Its windows may have that as a result, so nobody else gets them."""
        for shared in self._tickets.get(client, _Tickets()).held.values():
            self._stop_offering(shared)

    def next_to_check(self) -> tuple[str, Any] | None:
        """Give each client in turn, with its sign of life."""
        for client in self._signs_of_life:
            self._signs_of_life[client] = self._signs_of_life.pop(client)
            return client, self._signs_of_life[client]
        return None

    def is_early(self, request: Request) -> bool:
        """Tell whether it has overtaken another request of its client, for which it must wait."""
        return request.client not in self._left_at and request.first_ticket > self._tickets[request.client].issued

    def request(self, request: Request, start: Callable[[Wanted, Any], Work]) -> list[Any] | None:
        """Give the work on each window, or None if the client has left.

        `start` is called for a window that is new, with the work on the window before it, if there is any.
        """
        if request.client in self._left_at:
            return None
        tickets, works = self._tickets[request.client], []
        for wanted in request.windows:
            if (shared := self._offered.get(wanted.key)) is None:
                before = None if wanted.after is None else tickets.held[wanted.after].work
                shared = self._offered[wanted.key] = _Shared(wanted.key, start(wanted, before))
            shared.holds += 1
            tickets.held[tickets.issued] = shared
            tickets.issued += 1
            works.append(shared.work)
        self._let_go(map(tickets.held.pop, request.released))
        return works

    def sweep(self) -> None:
        while self._left_at and self._clock() - next(iter(self._left_at.values())) >= _LATE_CALL_SECONDS:
            self._left_at.popitem(last=False)
        while self._lingering and self._lingering[0][0] <= self._clock():
            self._let_go(self._lingering.popleft()[1])

    def _let_go(self, held: Iterable[_Shared]) -> None:
        for shared in held:
            shared.holds -= 1
            if not shared.holds:
                self._stop_offering(shared)
                shared.work.close()

    def _stop_offering(self, shared: _Shared) -> None:
        if self._offered.get(shared.key) is shared:
            del self._offered[shared.key]
