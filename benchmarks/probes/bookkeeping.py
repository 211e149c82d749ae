"""The real `Registry` under the calls of simulated readers, on a simulated clock."""

import time

from benchmarks.shape import Figures
from raypipe.engine.ray_data.registry import Registry, Request, Wanted

_WINDOW_SECONDS = 2**24 / (2048 * 8 * 20_000)
"""A default window's tokens, over those that 2,048 nodes of 8 ranks use in a second."""
_WINDOWS, _A_REQUEST, _HELD = 512, 8, 80


class _NoWork:
    def __init__(self, *details: object) -> None:
        pass

    def close(self) -> None:
        pass


def cores(readers: int) -> Figures:
    """Each reader asks for every window, several at a time, and gives back those that lie well behind."""
    now, clients = 0.0, [f"reader {number}" for number in range(readers)]
    registry, started = Registry(lambda: now), time.process_time()
    for client in clients:
        registry.join(client, None)
    for first in range(0, _WINDOWS, _A_REQUEST):
        now, tickets = first * _WINDOW_SECONDS, range(first, first + _A_REQUEST)
        wanted = [Wanted(str(ticket), ticket - first, ticket - 1 if ticket else None) for ticket in tickets]
        released = [ticket - _HELD for ticket in tickets if ticket >= _HELD]
        for client in clients:
            registry.is_early(request := Request(client, first, wanted, None, released))
            registry.request(request, _NoWork)
        registry.sweep()
        registry.next_to_check()
    return {"cores": (time.process_time() - started) / (_WINDOWS * _WINDOW_SECONDS)}
