"""One rank's batches from a position onwards, each with the step that it belongs to."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import starmap

from raypipe.batch.batch import Batch
from raypipe.batch.builder import BatchBuilder
from raypipe.config import Config
from raypipe.deal.dealer import Dealer, Position
from raypipe.deal.shares import Share
from raypipe.deal.stream import Stream
from raypipe.deal.windows import WindowRows, WindowSummary
from raypipe.engine.base import Engine
from raypipe.loader.notices import NoticeLog
from raypipe.pack.block import Block
from raypipe.plan.orders import Plan
from raypipe.plan.streamed import StreamedPlan
from raypipe.plan.tasks import Window
from raypipe.stages.metadata import Metadata

_MOST_STEPS, _MOST_ROWS, _MOST_RANK_TOKENS = 2**10, 2**14, 2**23
"""How much is dealt at a time. The last bounds the copy that a rank makes of rows that come from several blocks."""
_MOST_LOADED = 4


@dataclass(frozen=True)
class LoaderContext:
    """What stays the same for a loader's whole life."""

    config: Config
    metadata: Metadata
    plans: list[Plan]
    engine: Engine
    builder: BatchBuilder
    rank: int
    world_size: int


Progress = tuple[Batch | None, Position | None, Counter[str] | None]
"""A batch, and if it ends a step, the position after it and what the step left out. An epoch may end without one."""


class BatchIterator:
    def __init__(self, context: LoaderContext, position: Position, log: NoticeLog) -> None:
        def to_rows(window: Window, blocks: list[Block]) -> WindowRows:
            log.tell((rows := WindowRows(window, blocks)).notices)
            return rows

        self._context = context
        self._prefetchers = [
            context.engine.follow(context.metadata, plan, cursor)
            for plan, cursor in zip(context.plans, position.cursors)
        ]
        streams = [
            Stream(plan, starmap(to_rows, prefetcher), cursor)
            for plan, prefetcher, cursor in zip(context.plans, self._prefetchers, position.cursors)
        ]
        self._dealer = Dealer.of(context.config, streams, position)
        self._files = [(source.name, shard.file.url) for source in context.metadata.sources for shard in source.shards]
        self._windows: list[WindowRows] = []
        """Those of the steps under way."""
        self._batches: Iterator[Batch] | None = None
        """The rest of those steps. It refers to the windows' tokens."""

    @property
    def loaded(self) -> list[WindowSummary]:
        """Those of each stream are in order."""
        return [*self._windows, *(window for stream in self._dealer.streams for window in stream.loaded)]

    def look_ahead(self) -> Iterator[WindowSummary]:
        """The loaded windows, and then the next few streamed ones, as reading those apart would cost a resume."""
        yield from self.loaded
        for stream in self._dealer.streams:
            if isinstance(stream.plan, StreamedPlan):
                yield from stream.load_ahead(_MOST_LOADED)

    def pause(self) -> None:
        if self._context.engine.shares_memory:
            for window in self.loaded:
                window.detach()
            self._batches = None

    def resume(self) -> None:
        for prefetcher in self._prefetchers:
            prefetcher.resume()

    def close(self) -> None:
        for prefetcher in self._prefetchers:
            prefetcher.close()

    def run(self) -> Iterator[Progress]:
        """Endless. It can be called once."""
        context = self._context
        most_rows = min(_MOST_ROWS, _MOST_RANK_TOKENS * context.world_size // context.config.packing.seq_len)
        while True:
            steps = self._dealer.deal(_MOST_STEPS, most_rows)
            if not steps.rows:
                yield None, steps.positions[-1], steps.left_out
                continue
            share = Share(steps, context.rank, context.world_size, context.config.batch)
            self._windows = share.windows
            for number, targets in enumerate(share.targets):
                if self._batches is None:
                    self._batches = context.builder.build_each(share.block(), share.batch_offsets[number:])
                batch, step = next(self._batches), number // share.batches_a_step
                before, after = steps.positions[step], steps.positions[step + 1]
                batch.step, batch.epoch = before.step, before.epoch
                batch.supervised_tokens, batch.step_supervised_tokens = targets, share.step_targets[step]
                batch._world_size, batch._files = context.world_size, self._files
                if (number + 1) % share.batches_a_step:
                    batch.ends_step = False
                    yield batch, None, None
                else:
                    batch.ends_epoch = after.epoch != before.epoch
                    yield batch, after, None if step else steps.left_out
            # Or the windows would stay in memory while the next one is awaited.
            self._windows, self._batches = [], None
            del steps, share
