"""The real `Registry` under the calls of simulated readers, on a simulated clock."""

import time
from concurrent.futures import Future
from typing import Any

from benchmarks.shape import Figures
from raypipe.engine.ray_data.registry import Holder, Registry

_WINDOW_SECONDS = 2**24 / (2048 * 8 * 20_000)
"""A default window's tokens, over those that 2,048 nodes of 8 ranks use in a second."""
_RANGE_WINDOWS, _WINDOWS, _AHEAD, _BEHIND = 128, 512, 64, 8
_TICK_WINDOWS = 10


class _Execution:
    def __init__(self) -> None:
        self._results: dict[int, Future[Any]] = {}

    def want(self, windows: range) -> list[Future[Any]]:
        return [self._results.setdefault(window, Future()) for window in windows]

    def forget_before(self, window: int) -> None:
        self._results = {number: result for number, result in self._results.items() if number >= window}

    def close(self) -> None:
        self._results.clear()


def cores(readers: int) -> Figures:
    """Each reader asks for every window, and tells how far it is."""
    now, holders = 0.0, [Holder(f"reader {number}", 0) for number in range(readers)]
    registry, started = Registry(lambda: now), time.process_time()
    for holder in holders:
        registry.join(holder.reader, None)
    for window in range(_WINDOWS):
        now = window * _WINDOW_SECONDS
        asked_range, asked = divmod(window, _RANGE_WINDOWS)
        used_range, used = divmod(window - _AHEAD - _BEHIND, _RANGE_WINDOWS)
        for holder in holders:
            registry.has_execution(str(asked_range), asked, asked)
            registry.request(holder, str(asked_range), asked, range(asked, asked + 1), _Execution)
            if used == 0:
                registry.release(holder, str(used_range - 1))
            registry.reach(holder, str(used_range), used)
        if window % _TICK_WINDOWS == 0:
            registry.sweep()
            registry.next_to_check()
    return {"cores": (time.process_time() - started) / (_WINDOWS * _WINDOW_SECONDS)}
