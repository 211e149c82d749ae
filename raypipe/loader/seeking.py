"""Finding steps without delivering them: from metadata where it tells, and else by packing each window once."""

import math
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from operator import attrgetter
from typing import Any, Literal

import numpy as np

from raypipe.config import Config
from raypipe.deal.dealer import Dealer, Position
from raypipe.deal.projection import PassSize, project
from raypipe.deal.schedule import Schedule, count_steps, may_run_out
from raypipe.deal.stream import Stream
from raypipe.deal.windows import WindowRows, WindowSummary
from raypipe.engine.base import Engine, Prefetcher
from raypipe.pack.strategies import stable_order
from raypipe.plan.orders import Plan
from raypipe.plan.streamed import StreamedPlan
from raypipe.plan.tasks import Cursor, Repacking, Window
from raypipe.stages.metadata import Metadata
from raypipe.util import cache
from raypipe.util.arrays import Array, offsets_of_equal
from raypipe.util.progress import progress_bar

Unit = Literal["step", "epoch", "tokens"]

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
        opened: dict[int, Generator[WindowSummary, None, None]] = {}

        def follow(stream: int, cursor: Cursor) -> Iterator[WindowSummary]:
            if stream in opened:
                opened[stream].close()
            if isinstance(plan := self._plans[stream], StreamedPlan):
                opened[stream] = self._streamed_summaries(plan, cursor, known, on_count)
            else:
                opened[stream] = self._summaries(plan, plan.onwards(cursor), known, on_count)
            return opened[stream]

        try:
            places = enumerate(zip(self._plans, position.cursors))
            streams = [Stream(plan, partial(follow, number), cursor) for number, (plan, cursor) in places]
            yield Dealer.of(self._config, streams, position)
        finally:
            for summaries in opened.values():
                summaries.close()

    def advance(
        self,
        start: Position,
        unit: Unit,
        goal: int,
        known: Sequence[WindowSummary] = (),
        shown: bool = True,
        on_move: Callable[[Dealer], object] = lambda dealer: None,
    ) -> Position:
        """The first position from `start` that has reached the goal, or else the one at which a mixture runs out."""
        counter, sizes = attrgetter(unit), Schedule(self._config.batch.global_size)
        step_tokens = max(sizes.values) * max(self._config.packing.lengths) * self._metadata.lines_a_row
        with (
            progress_bar(f"Counting {unit.removesuffix('s')}s", goal - counter(start), shown) as report,
            self.dealer(start, known, lambda: report(counter(dealer.position) - counter(start))) as dealer,
        ):
            while (left := goal - counter(dealer.position)) > 0:
                if dealer.has_run_out:
                    return dealer.position._replace(epoch=goal) if unit == "epoch" else dealer.position
                dealer.skip({"step": left, "epoch": 2**62, "tokens": max(left // step_tokens, 1)}[unit])
                on_move(dealer)
            return dealer.position

    def count_steps(self, epoch: int, exact: bool) -> int:
        config = self._config
        if may_run_out(config) or (not config.is_mixture and len(set(config.packing.lengths)) > 1):
            return self._steps_before(epoch + 1, exact) - self._steps_before(epoch, exact)
        if config.order.epoch_steps:
            return config.order.epoch_steps
        sizes, keep_short = Schedule(config.batch.global_size), config.batch.last == "pad"
        first_step = 0
        for earlier in range(epoch):
            if first_step >= sizes.starts[-1]:  # From there on, it does not matter at which step an epoch starts.
                break
            first_step += count_steps(self._count_rows(earlier, exact), sizes, first_step, keep_short)
        return count_steps(self._count_rows(epoch, exact), sizes, first_step, keep_short)

    def _steps_before(self, epoch: int, exact: bool) -> int:
        order = self._config.order
        if exact:
            return self.advance(Position.first(len(self._plans)), "epoch", epoch).step
        goal = {"steps": epoch * order.epoch_steps} if order.epoch_steps else {"passes": epoch / order.splits}
        return math.ceil(project(self._config, self._measure_pass, **goal).steps)

    def _measure_pass(self, stream: int, seq_len: int) -> PassSize:
        """From a few windows."""
        plan, repacking = self._plans[stream], None if seq_len == self._config.packing.first_len else Repacking(seq_len)
        windows = (window.repacked(repacking) for window in plan.some_windows(0, SAMPLED_WINDOWS))
        sampled = [(s.num_rows, s.num_tokens, s.window.size) for s in self._summaries(plan, windows, [], lambda: None)]
        rows, tokens, size = np.maximum(np.sum(sampled, axis=0), 1).tolist()
        return PassSize(rows * plan.size / size, tokens * plan.size / size)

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
                yield WindowSummary(summary.window, summary.row_tokens)
                cursor = summary.window.next_cursor
        while stored := self._recall(f"{plan.window_id(cursor)} streamed"):
            window, row_tokens = (
                Window(**stored[0], repacking=cursor.repacking),
                np.repeat(*np.array(stored[1], np.int64)),
            )
            yield WindowSummary(window, row_tokens)
            cursor = window.next_cursor
        with self._sharing(self._engine.follow(self._metadata, plan, cursor)) as prefetcher:
            for window, blocks in prefetcher:
                row_tokens = WindowRows(window, blocks).row_tokens
                del blocks
                fields = {name: value for name, value in vars(window).items() if isinstance(value, int | str | None)}
                fields.pop("repacking", None)
                self._remember(f"{window.id} streamed", [fields, _run_lengths(row_tokens)])
                on_count()
                yield WindowSummary(window, row_tokens)

    def _summaries(
        self, plan: Plan, windows: Iterator[Window], known: Iterable[WindowSummary], on_count: Callable[[], object]
    ) -> Generator[WindowSummary, None, None]:
        loaded = {summary.window.id: summary.row_tokens for summary in known}
        windows = (replace(window, lengths_only=True) for window in windows)

        def summarize(window: Window, row_tokens: Array) -> WindowSummary:
            return WindowSummary(window, row_tokens, partial(self._pack, window))

        def recall(window: Window) -> Array | None:
            if plan.is_chunked and not window.repacking:
                return self._chunk_lengths(window)
            if window.id in loaded:
                return loaded[window.id]
            stored = self._recall(window.id)
            return None if stored is None else np.repeat(*np.array(stored, np.int64))

        # From the first window that is not known, the engine packs them all, until one is known again.
        window = next(windows, None)
        while window:
            if (row_tokens := recall(window)) is not None:
                yield summarize(window, row_tokens)
                window = next(windows, None)
                continue
            next_known: list[Window] = []
            with self._sharing(
                self._engine.prefetch(self._metadata, _until_known(window, windows, recall, next_known))
            ) as prefetcher:
                for packed, blocks in prefetcher:
                    row_tokens = WindowRows(packed, blocks).row_tokens
                    del blocks
                    self._remember(packed.id, _run_lengths(row_tokens))
                    on_count()
                    yield summarize(packed, row_tokens)
            window = next(iter(next_known), None)

    def _sharing(self, prefetcher: Prefetcher) -> AbstractContextManager[Prefetcher]:
        """With no more than its stream's part of the tasks."""
        if len(self._plans) > 1:
            prefetcher.read_ahead = -(-self._engine.parallelism // len(self._plans))
        return closing(prefetcher)

    def _pack(self, window: Window) -> WindowRows:
        with closing(self._engine.prefetch(self._metadata, iter([window]))) as prefetcher:
            return WindowRows(*next(prefetcher))

    def _recall(self, window_id: str) -> Any:
        if self._counted is None:
            return cache.recall(["rows", self._metadata.id, window_id])
        return self._counted.get(window_id)

    def _remember(self, window_id: str, rows: object) -> None:
        if self._counted is None:
            cache.remember(["rows", self._metadata.id, window_id], rows)
        else:
            self._counted[window_id] = rows

    @cached_property
    def _stored_tokens(self) -> Array:
        return np.array([shard.num_tokens or 0 for shard in self._metadata.shards])

    def _chunk_lengths(self, window: Window) -> Array:
        """All are full, but for a file's last."""
        seq_len, stored, all_pieces = (
            self._config.packing.first_len,
            self._stored_tokens,
            [t.pieces for t in window.tasks],
        )
        if all(((pieces.starts + pieces.counts) * seq_len <= stored[pieces.shards]).all() for pieces in all_pieces):
            return np.full(window.size, seq_len)
        lengths, keys = [], []
        for task in window.tasks:
            selection = task.wanted.resolve(task.pieces.counts)
            pieces, records = task.locate(selection.samples)
            lengths.append(np.minimum(stored[task.pieces.shards[pieces]] - records * seq_len, seq_len))
            keys.append(selection.keys)
        return np.concatenate(lengths)[stable_order(np.concatenate(keys))]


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
