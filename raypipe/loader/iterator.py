"""One rank's batches from a position onwards, each with the step that it belongs to."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import cast

import numpy as np

from raypipe.batch.batch import Batch
from raypipe.batch.builder import BatchBuilder
from raypipe.config import Config
from raypipe.deal.choice import make_dealer
from raypipe.deal.dealer import Position
from raypipe.deal.schedule import Schedule
from raypipe.deal.shares import Share
from raypipe.deal.stream import Stream
from raypipe.deal.windows import WindowRows, WindowSummary
from raypipe.engine.base import Engine
from raypipe.loader.anticipation import Anticipation
from raypipe.loader.first_uses import FirstUses
from raypipe.loader.metrics import Counters
from raypipe.loader.notices import NoticeLog
from raypipe.loader.read_ahead import ReadAhead
from raypipe.loader.weights import NewWeights, reweighted
from raypipe.plan.base import Plan
from raypipe.stages.metadata import Metadata

_MOST_STEPS, _MOST_ROWS, _MOST_COPIED_TOKENS = 2**10, 2**14, 2**21
"""How much is dealt at a time. The last bounds the copy that a rank makes of rows that come from several blocks."""
_MOST_LOADED = 4


@dataclass(frozen=True)
class LoaderContext:
    """What a loader works with. It stays the same until a state is loaded or weights are set."""

    config: Config
    metadata: Metadata
    plans: list[Plan]
    engine: Engine
    builder: BatchBuilder
    rank: int
    world_size: int
    first_uses: FirstUses = field(default_factory=FirstUses)
    weights: Sequence[NewWeights] = ()

    @cached_property
    def reweighted(self) -> Config:
        """The config by which steps are dealt, whose schedules include the calls of `set_weights`."""
        return reweighted(self.config, self.weights)


Progress = tuple[Batch | None, Position | None, Counter[str] | None, int]
"""A batch, and if it ends a step, the position after it, what the step left out, and its tokens on all ranks.

An epoch may end without a batch.
"""


class BatchIterator:
    def __init__(self, context: LoaderContext, position: Position, log: NoticeLog, tally: Counters) -> None:
        self._context, self._log = context, log
        self._explaining = partial(context.first_uses.explaining, context.metadata, context.plans, position.step)
        self._anticipation = Anticipation(context.rank, context.world_size, context.config.is_mixture)
        self._read_ahead = ReadAhead(context.engine, context.metadata, context.plans, log, tally, self._anticipation)
        streams = [
            Stream(plan, partial(self._read_ahead.follow, number), cursor)
            for number, (plan, cursor) in enumerate(zip(context.plans, position.cursors))
        ]
        self._dealer = make_dealer(context.reweighted, streams, position)
        self._lengths = Schedule(context.config.packing.seq_len)
        self._source_numbers = np.array(context.metadata.source_numbers, np.int64)
        self._files = [(source.name, shard.file.url) for source in context.metadata.sources for shard in source.shards]
        self._windows: list[WindowRows] = []
        """The windows of the steps under way."""
        self._batches: Iterator[Batch] | None = None
        """The remaining batches of those steps. They refer to the windows' tokens."""

    @property
    def loaded(self) -> list[WindowRows]:
        """The windows that are in memory. Those of each stream are in order."""
        return [*self._windows, *(cast(WindowRows, rows) for stream in self._dealer.streams for rows in stream.loaded)]

    @property
    def has_run_out(self) -> bool:
        return self._dealer.has_run_out

    @property
    def windows_ready(self) -> int:
        return sum(prefetcher.ready for prefetcher in tuple(self._read_ahead.prefetchers.values()))

    def look_ahead(self) -> Iterator[WindowSummary]:
        """Give the loaded windows, and then load a few more where reading those apart would cost a resume."""
        yield from self.loaded
        for stream in self._dealer.streams:
            if stream.plan.keeps_pieces_open:
                with self._explaining():
                    yield from stream.load_ahead(_MOST_LOADED)

    def pause(self) -> None:
        if self._context.engine.shares_memory:
            for window in self.loaded:
                window.detach()
            self._batches = None
            self._anticipation.forget()

    def resume(self) -> None:
        for prefetcher in self._read_ahead.prefetchers.values():
            prefetcher.resume()

    def close(self) -> None:
        for prefetcher in self._read_ahead.prefetchers.values():
            prefetcher.close()

    def redeal(self, config: Config, position: Position) -> bool:
        """Take back the steps that were dealt beyond a position, and keep their windows. False if those are gone."""
        streams = self._dealer.streams
        if not all(stream.rewind(cursor) for stream, cursor in zip(streams, position.cursors)):
            return False
        self._dealer, self._windows, self._batches = make_dealer(config, streams, position), [], None
        return True

    def run(self) -> Iterator[Progress]:
        """Deal without end. This can be called only once, and again after each `redeal`."""
        context = self._context
        self._read_ahead.expect(self._dealer.outlook())
        while True:
            with self._explaining():
                steps = self._dealer.deal(_MOST_STEPS, self._most_rows())
            context.first_uses.note(steps)
            self._read_ahead.expect(outlook := self._dealer.outlook())
            if context.engine.cuts_slabs and not context.config.batch.balance:
                self._anticipation.request(self._dealer, outlook, self._read_ahead.prefetchers)
            self._log.tell(self._dealer.notices)
            if not steps.rows:
                yield None, steps.positions[-1], steps.left_out, 0
                continue
            share = Share(steps, context.rank, context.world_size, context.config.batch)
            self._windows = share.windows
            for number, targets in enumerate(share.targets):
                if self._batches is None:
                    self._batches = context.builder.build_each(
                        share.block(), share.batch_offsets[number:], steps.seq_len, share.batch_rows, steps.source
                    )
                batch, step = next(self._batches), number // share.batches_a_step
                before, after = steps.positions[step], steps.positions[step + 1]
                batch.step, batch.epoch = before.step, before.epoch
                batch.supervised_tokens, batch.step_supervised_tokens = targets, share.step_targets[step]
                batch._world_size, batch._files = context.world_size, self._files
                batch._source_numbers, batch._step_segments = self._source_numbers, share.step_segments[step]
                if (number + 1) % share.batches_a_step:
                    batch.ends_step = False
                    yield batch, None, None, 0
                else:
                    batch.ends_epoch = after.epoch != before.epoch
                    yield batch, after, None if step else steps.left_out, share.step_tokens[step]
            # Or the windows would stay in memory while the next one is awaited.
            self._windows, self._batches = [], None
            del steps, share

    def _most_rows(self) -> int:
        config, loaded = self._context.config, self.loaded
        if loaded and not config.is_mixture and all(window.is_one_block for window in loaded):
            return _MOST_ROWS
        seq_len = self._lengths.at(self._dealer.position.step)
        return min(_MOST_COPIED_TOKENS * self._context.world_size // seq_len, _MOST_ROWS)
