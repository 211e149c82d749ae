"""One rank's batches from a position onwards, each with the step that it belongs to."""

import copy
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise, starmap

from raypipe.config import Config
from raypipe.deal.dealer import Dealer, Position, Steps
from raypipe.deal.shares import Share
from raypipe.deal.stream import Stream
from raypipe.deal.windows import Outline, WindowRows
from raypipe.engine.base import Engine
from raypipe.engine.survey import Survey
from raypipe.place.batch import Batch
from raypipe.place.layout import Sheet
from raypipe.place.placer import Placer
from raypipe.plan.orders import Plan

_MOST_TOKENS, _MOST_STEPS = 2**23, 256
"""How much is dealt and laid out at a time."""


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
        self._most_rows = _MOST_TOKENS // setup.config.packing.seq_len
        self._windows: list[WindowRows] = []
        """Those of the steps under way."""
        self._sheet: Sheet | None = None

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
            self._sheet = copy.deepcopy(self._sheet)

    def resume(self) -> None:
        for feed in self._feeds:
            feed.resume()

    def close(self) -> None:
        for feed in self._feeds:
            feed.close()

    def _place(self) -> Iterator[Delivery]:
        while True:
            yield from self._place_steps(self._dealer.deal(_MOST_STEPS, self._most_rows))
            self._windows, self._sheet = [], None  # Or they would stay in memory while the next window is awaited.

    def _place_steps(self, steps: Steps) -> Iterator[Delivery]:
        if not steps.spans:
            yield None, steps.positions[-1], steps.left_out
            return
        placer, world_size = self._setup.placer, self._setup.world_size
        share = Share(steps, self._setup.rank, world_size, self._setup.config.batch)
        self._windows, number, first = share.windows, 0, 0
        left_out: Counter[str] | None = steps.left_out
        for (before, after), step_targets in zip(pairwise(steps.positions), share.step_targets):
            for to_come in reversed(range(share.batches_a_step)):
                if self._sheet is None or number - first == len(self._sheet):
                    self._sheet, first = Sheet(*share.rows(number, self._most_rows), placer.style), number
                batch = placer.place(self._sheet, number - first)
                batch.step, batch.epoch, batch.ends_step = before.step, before.epoch, not to_come
                batch.ends_epoch = not to_come and after.epoch != before.epoch
                batch.supervised_tokens, batch.step_supervised_tokens = share.targets[number], step_targets
                batch._world_size, batch._files = world_size, self._files
                number += 1
                yield (batch, None, None) if to_come else (batch, after, left_out)
            left_out = None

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
