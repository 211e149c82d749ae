"""One rank's batches from a position onwards, each with the step that it belongs to."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import starmap

from raypipe.config import Config
from raypipe.deal.dealer import Dealer, Position
from raypipe.deal.shares import SHEET_BYTES, Share
from raypipe.deal.stream import Stream
from raypipe.deal.windows import Outline, WindowRows
from raypipe.engine.base import Engine
from raypipe.engine.survey import Survey
from raypipe.memory import keep_pages
from raypipe.place.batch import Batch
from raypipe.place.drafting import draft_batches
from raypipe.place.layout import Draft
from raypipe.place.placer import Placer
from raypipe.plan.orders import Plan

_MOST_STEPS, _MOST_ROWS = 2**10, 2**14
"""How much is dealt at a time."""


@dataclass(frozen=True)
class Setup:
    """What stays the same for a loader's whole life."""

    config: Config
    survey: Survey
    plans: list[Plan]
    engine: Engine
    placer: Placer
    rank: int
    world_size: int


Delivery = tuple[Batch | None, Position | None, Counter[str] | None]
"""A batch, and if it ends a step, the position after it and what the step left out. An epoch may end without one."""


class Supply:
    def __init__(self, setup: Setup, position: Position) -> None:
        keep_pages(SHEET_BYTES)
        self._setup = setup
        self._feeds = [
            setup.engine.feed(setup.survey, plan.onwards(cursor.epoch, cursor.window))
            for plan, cursor in zip(setup.plans, position.cursors)
        ]
        streams = [
            Stream(plan, starmap(WindowRows, feed), cursor)
            for plan, feed, cursor in zip(setup.plans, self._feeds, position.cursors)
        ]
        self._dealer = Dealer.of(setup.config, streams, position)
        self._files = [(source.name, shard.file.url) for source in setup.survey.sources for shard in source.shards]
        self._windows: list[WindowRows] = []
        """Those of the steps under way."""
        self._drafts: Iterator[Draft] = iter(())

    def deliver(self) -> Iterator[Delivery]:
        """Endless. It can be called once."""
        return self._place_ahead(self._place()) if self._setup.placer.is_ahead else self._place()

    @property
    def loaded(self) -> list[Outline]:
        return [*(outline for stream in self._dealer.streams for outline in stream.loaded), *self._windows]

    def pause(self) -> None:
        if self._setup.engine.lends_memory:
            for outline in self.loaded:
                outline.detach()
            self._drafts = iter(())

    def resume(self) -> None:
        for feed in self._feeds:
            feed.resume()

    def close(self) -> None:
        for feed in self._feeds:
            feed.close()

    def _place(self) -> Iterator[Delivery]:
        placer, world_size, files = self._setup.placer, self._setup.world_size, self._files
        while True:
            steps = self._dealer.deal(_MOST_STEPS, _MOST_ROWS)
            left_out: Counter[str] | None = steps.left_out
            if not steps.spans:
                yield None, steps.positions[-1], left_out
                continue
            share = Share(steps, self._setup.rank, world_size, self._setup.config.batch)
            self._windows, positions, each = share.windows, steps.positions, share.batches_a_step
            for number, targets in enumerate(share.targets):
                if (draft := next(self._drafts, None)) is None:
                    self._drafts = draft_batches(*share.rows(number), placer.style)
                    draft = next(self._drafts)
                batch, step = placer.place(draft), number // each
                before, after = positions[step], positions[step + 1]
                batch.step, batch.epoch = before.step, before.epoch
                batch.supervised_tokens, batch.step_supervised_tokens = targets, share.step_targets[step]
                batch._world_size, batch._files = world_size, files
                del draft  # It points into the window.
                if (number + 1) % each:
                    batch.ends_step = False
                    yield batch, None, None
                else:
                    batch.ends_epoch = after.epoch != before.epoch
                    yield batch, after, left_out
                    left_out = None
            # Or the windows would stay in memory while the next is awaited.
            self._windows, self._drafts = [], iter(())
            del steps, share

    def _place_ahead(self, deliveries: Iterator[Delivery]) -> Iterator[Delivery]:
        """Each is handed over once the one after it is on its way to the device."""
        current = next(deliveries)
        while True:
            try:
                following, failure = next(deliveries), None
            except Exception as error:
                failure = error  # It belongs to the next batch, which may never be asked for.
            if (batch := current[0]) is not None:
                self._setup.placer.hand_over(batch)
            yield current
            if failure:
                raise failure
            current = following
