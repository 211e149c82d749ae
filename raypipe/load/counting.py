"""Finding steps without delivering them: from metadata where it tells, and else by packing each window once."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from operator import attrgetter
from typing import Literal, cast

import numpy as np

from raypipe import cache
from raypipe.arrays import Array, edges_of_equal
from raypipe.config import Config
from raypipe.deal.dealer import Dealer, Position
from raypipe.deal.schedule import Schedule, count_steps
from raypipe.deal.stream import Stream
from raypipe.deal.windows import Outline, WindowRows
from raypipe.engine.base import Engine
from raypipe.engine.survey import Survey
from raypipe.plan.orders import Plan
from raypipe.plan.tasks import Window
from raypipe.progress import progress_bar
from raypipe.read.chunks import ChunkShard

SAMPLED_WINDOWS = 3
"""How many an estimate rests on."""


class StepFinder:
    def __init__(self, config: Config, survey: Survey, plans: list[Plan], engine: Engine) -> None:
        self._config, self._survey, self._plans, self._engine = config, survey, plans, engine

    @contextmanager
    def dealer(
        self, position: Position, known: Sequence[Outline], on_count: Callable[[], object] = lambda: None
    ) -> Iterator[Dealer]:
        """A dealer of outlines: it moves as the real one does. `known` are windows that are loaded anyway."""
        with ExitStack() as stack:
            streams = []
            for plan, cursor in zip(self._plans, position.cursors):
                outlines = self._outlines(plan, plan.onwards(cursor.epoch, cursor.window), known, on_count)
                streams.append(Stream(plan, stack.enter_context(closing(outlines)), cursor))
            yield Dealer.of(self._config, streams, position)

    def advance(
        self,
        start: Position,
        unit: Literal["step", "epoch"],
        goal: int,
        known: Sequence[Outline] = (),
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
        first = next(plan.windows(epoch))
        if plan.is_chunked or not first.epoch_samples:
            return first.epoch_samples
        windows = plan.windows(epoch) if exact else plan.some_windows(epoch, SAMPLED_WINDOWS)
        rows = samples = 0
        for outline in self._outlines(plan, windows, [], lambda: None):
            rows, samples = rows + outline.num_rows, samples + outline.window.num_samples
        return (rows * first.epoch_samples + samples // 2) // samples

    def _outlines(
        self, plan: Plan, windows: Iterator[Window], known: Sequence[Outline], on_count: Callable[[], object]
    ) -> Generator[Outline, None, None]:
        if plan.is_chunked:
            yield from (Outline(window, window.num_samples, partial(self._chunk_lengths, window)) for window in windows)
            return
        at_hand = {outline.window.id: outline.row_tokens for outline in known}

        def recall(window: Window) -> Array | None:
            if window.id in at_hand:
                return at_hand[window.id]
            stored = cache.recall(["rows", self._survey.id, window.id])
            return None if stored is None else np.repeat(*np.array(stored, np.int64))

        # From the first window that is not known, the engine packs them all, until one is known again.
        window = next(windows, None)
        while window:
            if (row_tokens := recall(window)) is not None:
                yield Outline(window, len(row_tokens), row_tokens.view)
                window = next(windows, None)
                continue
            stopper: list[Window] = []
            with closing(self._engine.feed(self._survey, _until_known(window, windows, recall, stopper))) as feed:
                for packed, blocks in feed:
                    row_tokens = WindowRows(packed, blocks).row_tokens
                    del blocks
                    cache.remember(["rows", self._survey.id, packed.id], _run_lengths(row_tokens))
                    on_count()
                    yield Outline(packed, len(row_tokens), row_tokens.view)
            window = next(iter(stopper), None)

    def _chunk_lengths(self, window: Window) -> Array:
        lengths, positions = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]
        for task in window.tasks:
            picks = task.wanted.resolve(task.pieces.counts)
            pieces, records = task.locate(picks.samples)
            for shard in np.unique(task.pieces.shards[pieces]):
                mine = task.pieces.shards[pieces] == shard
                lengths.append(cast(ChunkShard, self._survey.shards[shard]).lengths(records[mine]))
                positions.append(picks.positions[mine])
        return np.concatenate(lengths)[np.argsort(np.concatenate(positions))]


def _until_known(
    first: Window, rest: Iterator[Window], recall: Callable[[Window], Array | None], stopper: list[Window]
) -> Iterator[Window]:
    yield first
    for window in rest:
        if recall(window) is not None:
            stopper.append(window)
            return
        yield window


def _run_lengths(values: Array) -> list[list[int]]:
    """Values and how often each repeats. Most packed rows are full, so this is short."""
    edges = edges_of_equal(values)
    return [values[edges[:-1]].tolist(), np.diff(edges).tolist()]
