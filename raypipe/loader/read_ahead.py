"""A loader's windows: a prefetcher for each stream, and in a mixture one budget that they share."""

import heapq
from collections.abc import Iterator
from functools import partial

import pyarrow as pa

from raypipe.deal.dealer import Dealer
from raypipe.deal.windows import WindowRows
from raypipe.engine.base import Engine, Prefetcher
from raypipe.loader.anticipation import Anticipation
from raypipe.loader.metrics import Tally
from raypipe.loader.notices import NoticeLog
from raypipe.plan.orders import Plan
from raypipe.plan.tasks import Cursor
from raypipe.stages.metadata import Metadata


class ReadAhead:
    dealer: Dealer
    """A weak proxy. Its streams refer to this, and with a cycle the windows would wait for the garbage collector."""

    def __init__(
        self,
        engine: Engine,
        metadata: Metadata,
        plans: list[Plan],
        log: NoticeLog,
        tally: Tally,
        anticipation: Anticipation,
    ) -> None:
        self._anticipation = anticipation
        self._engine, self._metadata, self._plans, self._log, self._tally = engine, metadata, plans, log, tally
        self.prefetchers: dict[int, Prefetcher] = {}
        self._is_shared = metadata.config.is_mixture
        self._budget = engine.count_ahead([plan.order.window_bytes for plan in plans]) if self._is_shared else 0

    def follow(self, stream: int, cursor: Cursor) -> Iterator[WindowRows]:
        if earlier := self.prefetchers.get(stream):
            earlier.close()
        self.prefetchers[stream] = self._engine.follow(self._metadata, self._plans[stream], cursor)
        if self._is_shared:
            self.prefetchers[stream].read_ahead = 0
        return iter(partial(self._load, stream), None)

    def spend(self, extra: int = 0) -> None:
        """Start the windows that will be needed soonest, until the budget is in use."""
        self._tell_step_rows()
        waits = self.dealer.waits()
        counts = {stream: self.prefetchers[stream].under_way for stream in waits}
        if (spare := self._budget + extra - sum(counts.values())) <= 0:
            return
        queue = [(first + each * counts[n] if counts[n] else first, n) for n, (first, each) in waits.items()]
        heapq.heapify(queue)
        for _ in range(spare if queue else 0):
            wait, stream = queue[0]
            if wait == float("inf"):
                break
            counts[stream] += 1
            self.prefetchers[stream].prepare(counts[stream])
            heapq.heapreplace(queue, (wait + waits[stream][1], stream))

    def _load(self, stream: int) -> WindowRows:
        self._tell_step_rows()
        if self._budget == 1:  # Memory is short, and the pool would keep a few old windows. This takes milliseconds.
            pa.default_memory_pool().release_unused()
        if self._is_shared:
            self.prefetchers[stream].prepare(1)
            self.spend(extra=1)  # The awaited one is not ahead.
        self._tally.note_window(stream, rows := self._anticipation.take_over(stream, next(self.prefetchers[stream])))
        self._log.tell_faults(rows.faults)
        return rows

    def _tell_step_rows(self) -> None:
        if self._engine.cuts_slabs:
            for stream, rows in self.dealer.rows_a_step().items():
                self.prefetchers[stream].step_rows = rows
