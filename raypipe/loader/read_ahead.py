"""A loader's windows: a prefetcher for each stream, and in a mixture one budget that they share."""

import heapq
import math
from collections.abc import Iterator
from functools import partial

import pyarrow as pa

from raypipe.deal.dealer import Outlook
from raypipe.deal.windows import WindowRows
from raypipe.engine.base import Engine, Prefetcher, WindowFuture
from raypipe.loader.anticipation import Anticipation
from raypipe.loader.metrics import Counters
from raypipe.loader.notices import NoticeLog
from raypipe.plan.base import Plan
from raypipe.plan.tasks import Cursor
from raypipe.stages.metadata import Metadata


class ReadAhead:
    """It knows nothing of the dealer but the outlook that it is given between steps."""

    def __init__(
        self,
        engine: Engine,
        metadata: Metadata,
        plans: list[Plan],
        log: NoticeLog,
        tally: Counters,
        anticipation: Anticipation,
    ) -> None:
        self._anticipation = anticipation
        self._engine, self._metadata, self._plans, self._log, self._tally = engine, metadata, plans, log, tally
        self.prefetchers: dict[int, Prefetcher[WindowFuture]] = {}
        self._is_shared = metadata.config.is_mixture
        self._budget = engine.count_ahead([plan.order.window_bytes for plan in plans]) if self._is_shared else 0
        self._outlook = Outlook({}, {})

    def follow(self, stream: int, cursor: Cursor) -> Iterator[WindowRows]:
        if earlier := self.prefetchers.get(stream):
            earlier.close()
        self.prefetchers[stream] = self._engine.prefetch(self._metadata, self._plans[stream].onwards(cursor))
        self.prefetchers[stream].step_rows = self._outlook.step_rows.get(stream)
        if self._is_shared:
            self.prefetchers[stream].read_ahead = 0
        return iter(partial(self._load, stream), None)

    def expect(self, outlook: Outlook) -> None:
        """Prepare for the steps that are dealt next."""
        self._outlook = outlook
        for stream, rows in outlook.step_rows.items():
            self.prefetchers[stream].step_rows = rows
        self._spend(self._budget)

    def _spend(self, budget: int) -> None:
        """Start the windows that will be needed soonest, until the budget is in use."""
        waits = self._outlook.waits
        counts = {stream: self.prefetchers[stream].under_way for stream in waits}
        if (spare := budget - sum(counts.values())) <= 0:
            return
        queue = [(first + each * counts[n] if counts[n] else first, n) for n, (first, each) in waits.items()]
        heapq.heapify(queue)
        for _ in range(spare if queue else 0):
            wait, stream = queue[0]
            if wait == math.inf:
                break
            counts[stream] += 1
            self.prefetchers[stream].prepare(counts[stream])
            heapq.heapreplace(queue, (wait + waits[stream][1], stream))

    def _load(self, stream: int) -> WindowRows | None:
        if self._budget == 1:  # Memory is short, and the pool would keep a few old windows. This takes milliseconds.
            pa.default_memory_pool().release_unused()
        if self._is_shared:
            self.prefetchers[stream].prepare(1)
            self._spend(self._budget + 1)  # The awaited window is not ahead.
        if (packed := next(self.prefetchers[stream], None)) is None:
            return None
        if stream in self._outlook.waits:
            first, each = self._outlook.waits[stream]
            self._outlook.waits[stream] = first + each, each
        self._tally.note_window(stream, rows := self._anticipation.take_over(stream, packed))
        self._log.tell_faults(rows.faults)
        return rows
