"""Fetching a rank's slabs before its steps need them. A wrong guess costs bytes and a wait, and changes no batch."""

from collections import defaultdict, deque
from collections.abc import Mapping
from itertools import chain
from typing import cast
from weakref import WeakSet

import numpy as np

from raypipe.deal.dealer import Dealer, Outlook
from raypipe.deal.windows import WindowRows
from raypipe.engine.base import Packed, Prefetcher, WindowFuture
from raypipe.plan.permutation import slice_start
from raypipe.util.arrays import Array, ranges

_STEPS_AHEAD, _WINDOWS_AHEAD = 2, 4
"""Slabs are fetched for so many steps or windows beyond those in use, whichever reaches further."""
_ROUNDING = 1e-6


class Anticipation:
    def __init__(self, rank: int, world_size: int, is_mixture: bool) -> None:
        self._rank, self._world_size, self._is_mixture = rank, world_size, is_mixture
        self._early: defaultdict[int, deque[WindowRows]] = defaultdict(deque)
        """For each stream, the first windows that are ready in its prefetcher."""
        self._requested: WeakSet[WindowRows] = WeakSet()

    def request(self, dealer: Dealer, outlook: Outlook, prefetchers: Mapping[int, Prefetcher[WindowFuture]]) -> None:
        """Start to fetch the slabs of the next steps. The loader calls this between steps."""
        size = dealer.step_size
        first, last = (slice_start(size, self._world_size, rank) / size for rank in (self._rank, self._rank + 1))
        for number, step_rows in outlook.step_rows.items():
            stream, early = dealer.streams[number], self._early[number]
            _extend(early, prefetchers[number], step_rows)
            ahead = -stream.cursor.row
            for rows in chain(cast(deque[WindowRows], stream.loaded), early):
                if rows not in self._requested:
                    self._requested.add(rows)
                    rows.request(own_rows(ahead, rows.num_rows, step_rows, first, last))
                ahead = 0 if rows.window.is_last and not self._is_mixture else ahead + rows.num_rows

    def take_over(self, stream: int, packed: Packed) -> WindowRows:
        early = self._early[stream]
        if early and early[0].window is packed[0]:
            return early.popleft()
        early.clear()  # The prefetcher has asked for them again.
        return WindowRows(*packed)

    def forget(self) -> None:
        self._early.clear()


def _extend(early: deque[WindowRows], prefetcher: Prefetcher[WindowFuture], step_rows: float) -> None:
    ready, missing = prefetcher.peek(len(early)), _STEPS_AHEAD * step_rows - sum(rows.num_rows for rows in early)
    while (missing > 0 or len(early) < _WINDOWS_AHEAD) and (packed := next(ready, None)):
        early.append(WindowRows(*packed))
        missing -= early[-1].num_rows


def own_rows(ahead: int, num_rows: int, step_rows: float, first: float, last: float) -> Array:
    """A window's rows that lie between these fractions of a step, if the next step starts `ahead` rows before it."""
    if step_rows < 1:
        return np.arange(0)  # Which rank gets such a rare source's next row is anyone's guess.
    steps = np.arange(max(ahead, 0) // step_rows, (ahead + num_rows) / step_rows)
    starts = np.floor((steps + first) * step_rows + _ROUNDING).astype(np.int64) - ahead
    stops = np.ceil((steps + last) * step_rows - _ROUNDING).astype(np.int64) - ahead
    rows = ranges(starts, np.maximum(stops - starts, 0))
    return rows[(rows >= 0) & (rows < num_rows)]
