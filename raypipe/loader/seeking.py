"""Finding steps without delivering them: from metadata where it tells, and else by packing each window once."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict
from functools import partial
from operator import attrgetter
from typing import Any, Literal

import numpy as np

from raypipe.config import Config
from raypipe.deal.dealer import Dealer, Position
from raypipe.deal.schedule import Schedule, count_steps
from raypipe.deal.stream import Stream
from raypipe.deal.windows import WindowRows, WindowSummary
from raypipe.engine.base import Engine
from raypipe.plan.orders import Plan
from raypipe.plan.streamed import StreamedPlan
from raypipe.plan.tasks import Cursor, Window
from raypipe.stages.metadata import Metadata
from raypipe.util import cache
from raypipe.util.arrays import Array, offsets_of_equal
from raypipe.util.progress import progress_bar

SAMPLED_WINDOWS = 3
"""How many an estimate rests on."""


class StepFinder:
    def __init__(self, config: Config, metadata: Metadata, plans: list[Plan], engine: Engine) -> None:
        self._config, self._metadata, self._plans, self._engine = config, metadata, plans, engine
        self._counted: dict[str, Any] | None = {} if any(source.transform for source in config.sources) else None
        """Stands in for the disk's cache, as nothing tells whether a transform's code has changed since."""

    @contextmanager
    def dealer(
        self, position: Position, known: Iterable[WindowSummary], on_count: Callable[[], object] = lambda: None
    ) -> Iterator[Dealer]:
        """A dealer of summaries: it moves as the real one does. `known` are windows that are loaded anyway."""
        with ExitStack() as stack:
            streams = []
            for plan, cursor in zip(self._plans, position.cursors):
                if isinstance(plan, StreamedPlan):
                    summaries = self._streamed_summaries(plan, cursor, known, on_count)
                else:
                    summaries = self._summaries(plan, plan.onwards(cursor), known, on_count)
                streams.append(Stream(plan, stack.enter_context(closing(summaries)), cursor))
            yield Dealer.of(self._config, streams, position)

    def advance(
        self,
        start: Position,
        unit: Literal["step", "epoch"],
        goal: int,
        known: Sequence[WindowSummary] = (),
        shown: bool = True,
    ) -> Position:
        """The first position from `start` that is at this step or epoch."""
        counter = attrgetter(unit)
        with (
            progress_bar(f"Counting {unit}s", goal - counter(start), shown) as report,
            self.dealer(start, known, lambda: report(counter(dealer.position) - counter(start))) as dealer,
        ):
            while (left := goal - counter(dealer.position)) > 0:
                dealer.deal(left)
            return dealer.position

    def count_steps(self, epoch: int, exact: bool) -> int:
        if self._config.order.epoch_steps:
            return self._config.order.epoch_steps
        sizes, keep_short = Schedule(self._config.batch.global_size), self._config.batch.last == "pad"
        first_step = 0
        for earlier in range(epoch):
            if first_step >= sizes.starts[-1]:  # From there on, it does not matter at which step an epoch starts.
                break
            first_step += count_steps(self._count_rows(earlier, exact), sizes, first_step, keep_short)
        return count_steps(self._count_rows(epoch, exact), sizes, first_step, keep_short)

    def _count_rows(self, epoch: int, exact: bool) -> int:
        (plan,) = self._plans
        if isinstance(plan, StreamedPlan):
            return self._count_streamed_rows(plan, epoch, exact)
        first = next(plan.windows(epoch))
        if plan.is_chunked or not first.epoch_size:
            return first.epoch_size
        windows = plan.windows(epoch) if exact else plan.some_windows(epoch, SAMPLED_WINDOWS)
        rows = samples = 0
        for summary in self._summaries(plan, windows, [], lambda: None):
            rows, samples = rows + summary.num_rows, samples + summary.window.size
        return (rows * first.epoch_size + samples // 2) // samples

    def _count_streamed_rows(self, plan: StreamedPlan, epoch: int, exact: bool) -> int:
        """A pass's epochs are alike in size, and its first is the one that is quick to reach."""
        sampled, rows = epoch if exact else epoch - epoch % plan.order.splits, 0
        with closing(self._streamed_summaries(plan, Cursor(sampled), [], lambda: None)) as summaries:
            while not (summary := next(summaries)).window.is_last:
                rows, window = rows + summary.num_rows, summary.window
                if not exact and window.index + 1 >= SAMPLED_WINDOWS and (size := window.size_before + window.size):
                    return (rows * window.epoch_size + size // 2) // size
        return rows + summary.num_rows if sampled == epoch else self._count_streamed_rows(plan, epoch, exact=True)

    def _streamed_summaries(
        self, plan: StreamedPlan, cursor: Cursor, known: Iterable[WindowSummary], on_count: Callable[[], object]
    ) -> Generator[WindowSummary, None, None]:
        """Once the engine has opened the files it packs every later window, since opening them again costs more."""
        for summary in known:
            if summary.window.id == plan.window_id(cursor):
                yield WindowSummary(summary.window, summary.num_rows, summary.row_tokens.view)
                cursor = summary.window.next_cursor
        while stored := self._recall(plan.window_id(cursor)):
            window, row_tokens = Window(**stored[0]), np.repeat(*np.array(stored[1], np.int64))
            yield WindowSummary(window, len(row_tokens), row_tokens.view)
            cursor = window.next_cursor
        with closing(self._engine.follow(self._metadata, plan, cursor)) as prefetcher:
            for window, blocks in prefetcher:
                row_tokens = WindowRows(window, blocks).row_tokens
                del blocks
                fields = {name: value for name, value in asdict(window).items() if name != "make_tasks"}
                self._remember(window.id, [fields, _run_lengths(row_tokens)])
                on_count()
                yield WindowSummary(window, len(row_tokens), row_tokens.view)

    def _summaries(
        self, plan: Plan, windows: Iterator[Window], known: Iterable[WindowSummary], on_count: Callable[[], object]
    ) -> Generator[WindowSummary, None, None]:
        if plan.is_chunked:
            yield from (WindowSummary(window, window.size, partial(self._chunk_lengths, window)) for window in windows)
            return
        loaded = {summary.window.id: summary.row_tokens for summary in known}

        def recall(window: Window) -> Array | None:
            if window.id in loaded:
                return loaded[window.id]
            stored = self._recall(window.id)
            return None if stored is None else np.repeat(*np.array(stored, np.int64))

        # From the first window that is not known, the engine packs them all, until one is known again.
        window = next(windows, None)
        while window:
            if (row_tokens := recall(window)) is not None:
                yield WindowSummary(window, len(row_tokens), row_tokens.view)
                window = next(windows, None)
                continue
            next_known: list[Window] = []
            with closing(
                self._engine.prefetch(self._metadata, _until_known(window, windows, recall, next_known))
            ) as prefetcher:
                for packed, blocks in prefetcher:
                    row_tokens = WindowRows(packed, blocks).row_tokens
                    del blocks
                    self._remember(packed.id, _run_lengths(row_tokens))
                    on_count()
                    yield WindowSummary(packed, len(row_tokens), row_tokens.view)
            window = next(iter(next_known), None)

    def _recall(self, window_id: str) -> Any:
        if self._counted is None:
            return cache.recall(["rows", self._metadata.id, window_id])
        return self._counted.get(window_id)

    def _remember(self, window_id: str, rows: object) -> None:
        if self._counted is None:
            cache.remember(["rows", self._metadata.id, window_id], rows)
        else:
            self._counted[window_id] = rows

    def _chunk_lengths(self, window: Window) -> Array:
        lengths, keys = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]
        seq_len = self._config.packing.seq_len
        for task in window.tasks:
            selection = task.wanted.resolve(task.pieces.counts)
            pieces, records = task.locate(selection.samples)
            for shard in np.unique(task.pieces.shards[pieces]):
                mine = task.pieces.shards[pieces] == shard
                stored = self._metadata.shards[shard].num_tokens or 0
                lengths.append(np.minimum(stored - records[mine] * seq_len, seq_len))
                keys.append(selection.keys[mine])
        return np.concatenate(lengths)[np.argsort(np.concatenate(keys), kind="stable")]


def _until_known(
    first: Window, rest: Iterator[Window], recall: Callable[[Window], Array | None], next_known: list[Window]
) -> Iterator[Window]:
    yield first
    for window in rest:
        if recall(window) is not None:
            next_known.append(window)
            return
        yield window


def _run_lengths(values: Array) -> list[list[int]]:
    """Values and how often each repeats. Most packed rows are full, so this is short."""
    offsets = offsets_of_equal(values)
    return [values[offsets[:-1]].tolist(), np.diff(offsets).tolist()]
