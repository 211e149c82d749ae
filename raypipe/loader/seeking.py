"""Finding steps without delivering them: from metadata where it tells, and else by packing each window once."""

import math
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from operator import attrgetter
from typing import Any, Literal, NamedTuple

import numpy as np

from raypipe.config import Config
from raypipe.deal.choice import make_dealer
from raypipe.deal.dealer import Dealer, Position
from raypipe.deal.projection import PassSize, project
from raypipe.deal.schedule import Schedule, count_steps, may_run_out
from raypipe.deal.stream import Stream
from raypipe.deal.windows import WindowRows, WindowSummary
from raypipe.engine.base import Engine
from raypipe.pack.strategies import stable_order
from raypipe.plan.base import Plan, Route
from raypipe.plan.tasks import Cursor, PlannedWindow, Repacking, Window
from raypipe.stages.metadata import Metadata
from raypipe.util import cache
from raypipe.util.arrays import Array, offsets_of_equal
from raypipe.util.progress import progress_bar

Unit = Literal["step", "epoch", "tokens"]

SAMPLED_WINDOWS = 3
"""How many windows an estimate rests on."""
_STORED_FIELDS = "id", "epoch", "index", "epoch_windows", "size_before", "size", "epoch_size", "next_bookmark"


class Measure(NamedTuple):
    """What some windows of an epoch hold together."""

    rows: int
    tokens: int
    size: int
    """Their size, in the plan's unit."""
    last: Window


class StepFinder:
    def __init__(self, config: Config, metadata: Metadata, plans: list[Plan], engine: Engine) -> None:
        self._config, self._metadata, self._plans, self._engine = config, metadata, plans, engine
        self._counted: dict[str, Any] | None = {} if any(source.transform for source in config.sources) else None
        """This stands in for the disk's cache, as nothing tells whether a transform's code has changed since."""

    @contextmanager
    def dealer(
        self, position: Position, known: Iterable[WindowSummary], on_count: Callable[[], object] = lambda: None
    ) -> Iterator[Dealer]:
        """Give a dealer of summaries, which moves as the real one does. `known` are windows that are loaded anyway."""
        opened: dict[int, Generator[WindowSummary, None, None]] = {}

        def follow(stream: int, cursor: Cursor) -> Iterator[WindowSummary]:
            if stream in opened:
                opened[stream].close()
            opened[stream] = self._summaries(self._plans[stream].onwards(cursor), known, on_count)
            return opened[stream]

        try:
            places = enumerate(zip(self._plans, position.cursors))
            streams = [Stream(plan, partial(follow, number), cursor) for number, (plan, cursor) in places]
            yield make_dealer(self._config, streams, position)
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
        """Find the first position from `start` that has reached the goal, or else where a mixture runs out."""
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

    def measure(self, plan: Plan, epoch: int, exact: bool, repacking: Repacking | None = None) -> Measure:
        """Count what all windows of an epoch hold, or unless `exact` a sample of windows."""
        route = plan.epochs(epoch, epoch + 1, repacking) if exact else plan.sample(epoch, SAMPLED_WINDOWS, repacking)
        rows = tokens = size = 0
        for summary in self._summaries(route):
            rows, tokens, size = rows + summary.num_rows, tokens + summary.num_tokens, size + summary.window.size
        return Measure(rows, tokens, size, summary.window)

    def _measure_pass(self, stream: int, seq_len: int) -> PassSize:
        plan, repacking = self._plans[stream], None if seq_len == self._config.packing.first_len else Repacking(seq_len)
        rows, tokens, size = (max(count, 1) for count in self.measure(plan, 0, False, repacking)[:3])
        return PassSize(rows * plan.size / size, tokens * plan.size / size)

    def _count_rows(self, epoch: int, exact: bool) -> int:
        (plan,) = self._plans
        # Each chunk is one row, so a sample of chunks gives the exact count.
        rows, _, size, last = self.measure(plan, epoch, exact and not plan.is_chunked)
        if last.epoch != epoch and last.is_last:  # The sample was all of another epoch, so this one is short too.
            return self._count_rows(epoch, exact=True)
        return (rows * last.epoch_size + size // 2) // size if size else rows

    def _summaries(
        self, route: Route, known: Iterable[WindowSummary] = (), on_count: Callable[[], object] = lambda: None
    ) -> Generator[WindowSummary, None, None]:
        """From the first window whose rows are not known, the engine packs them all, until one is known again."""
        loaded: dict[str, tuple[Window, Array]] = {}
        later = iter(known)

        def recall(planned: PlannedWindow) -> tuple[Window, Array] | None:
            if isinstance(planned, Window) and route.plan.is_chunked and not planned.repacking:
                return planned, self._chunk_lengths(planned)
            while planned.id not in loaded and (summary := next(later, None)):  # Taking one may load it.
                loaded[summary.window.id] = summary.window, summary.source_tokens
            found = loaded.get(planned.id) or self._recall(planned.id)
            return (planned, found[1]) if found and isinstance(planned, Window) else found

        def unknown_at(cursor: Cursor, ahead: int) -> PlannedWindow | None:
            planned = route.at(cursor, ahead)
            if planned is None or (recall(planned) and (cursor, ahead) != (start, 0)):
                return None
            return replace(planned, lengths_only=True)

        start = route.start
        while planned := route.at(start, 0):
            if found := recall(planned):
                yield WindowSummary(*found, partial(self._pack, route.plan, found[0]))
                start = found[0].next_cursor
                continue
            with closing(self._engine.prefetch(self._metadata, Route(route.plan, start, unknown_at))) as prefetcher:
                if len(self._plans) > 1:  # A stream gets no more than its part of the tasks.
                    prefetcher.read_ahead = -(-self._engine.parallelism // len(self._plans))
                for window, blocks in prefetcher:
                    tokens = WindowRows(window, blocks).source_tokens
                    del blocks
                    self._remember(window, tokens)
                    on_count()
                    yield WindowSummary(window, tokens, partial(self._pack, route.plan, window))
            start = window.next_cursor

    def _pack(self, plan: Plan, window: Window) -> WindowRows:
        start, counted = Cursor(window.epoch, window.index), replace(window, lengths_only=True)
        route = Route(plan, start, lambda cursor, _: counted if cursor == start else None)
        with closing(self._engine.prefetch(self._metadata, route)) as prefetcher:
            return WindowRows(*next(prefetcher))

    def _recall(self, window_id: str) -> tuple[Window, Array] | None:
        """Give a window that was counted before, without its tasks, and each source's tokens in each of its rows."""
        key = ["window tokens", self._metadata.id, window_id]
        if (stored := cache.recall(key) if self._counted is None else self._counted.get(window_id)) is None:
            return None
        fields, repacking, lines = stored
        if repacking:
            repacking = Repacking(repacking[0], tuple(map(tuple, repacking[1])), repacking[2])
        return Window(**fields, repacking=repacking), np.stack([np.repeat(*np.array(runs, np.int64)) for runs in lines])

    def _remember(self, window: Window, source_tokens: Array) -> None:
        fields = {name: getattr(window, name) for name in _STORED_FIELDS}
        stored = [fields, window.repacking, list(map(_run_lengths, source_tokens))]
        if self._counted is None:
            cache.remember(["window tokens", self._metadata.id, window.id], stored)
        else:
            self._counted[window.id] = stored

    @cached_property
    def _stored_tokens(self) -> Array:
        return np.array([shard.num_tokens or 0 for shard in self._metadata.shards])

    def _chunk_lengths(self, window: Window) -> Array:
        """Every chunk is full, except the last of a file."""
        seq_len, stored, all_pieces = (
            self._config.packing.first_len,
            self._stored_tokens,
            [t.pieces for t in window.tasks],
        )
        sources = self._config.sources_a_stream
        if sources == 1 and all(
            ((pieces.starts + pieces.counts) * seq_len <= stored[pieces.shards]).all() for pieces in all_pieces
        ):
            return np.full((1, window.size), seq_len)
        lengths, keys, shards = [], [], []
        for task in window.tasks:
            selection = task.wanted.resolve(task.pieces.counts)
            pieces, records = task.locate(selection.samples)
            lengths.append(np.minimum(stored[task.pieces.shards[pieces]] - records * seq_len, seq_len))
            keys.append(selection.keys)
            shards.append(task.pieces.shards[pieces])
        owners = np.searchsorted([its.stop for its in self._metadata.shard_ranges], np.concatenate(shards), "right")
        is_own = owners % sources == np.arange(sources)[:, None]
        return (is_own * np.concatenate(lengths))[:, stable_order(np.concatenate(keys))]


def _run_lengths(values: Array) -> list[list[int]]:
    """Give the values and how often each repeats. Most packed rows are full, so this is short."""
    offsets = offsets_of_equal(values)
    return [values[offsets[:-1]].tolist(), np.diff(offsets).tolist()]
