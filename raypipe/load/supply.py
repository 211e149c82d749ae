"""One rank's batches from a position onwards, each with the step that it belongs to."""

from collections import deque
from dataclasses import dataclass
from itertools import starmap
from typing import NamedTuple

from raypipe.config import Config
from raypipe.deal.dealer import Dealer, Position, Step
from raypipe.deal.schedule import Schedule
from raypipe.deal.shares import count_batches, count_targets, deal_share, join_rows
from raypipe.deal.stream import Stream
from raypipe.deal.windows import Outline, Span, WindowRows
from raypipe.engine.base import Engine
from raypipe.engine.survey import Survey
from raypipe.place.batch import Batch
from raypipe.place.layout import FILLER
from raypipe.place.placer import Placer
from raypipe.plan.orders import Plan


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


class Delivery(NamedTuple):
    batch: Batch | None
    """None where an epoch ends without another step."""
    step: Step
    """Without its rows."""
    ends_step: bool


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
        self._sizes = Schedule(setup.config.batch.global_size)
        self._files = [(source.name, shard.file.url) for source in setup.survey.sources for shard in source.shards]
        self._shares: deque[list[Span]] = deque()
        """The rows of the current step's batches that are not placed yet."""
        self._placed: deque[Delivery] = deque()
        self._failure: Exception | None = None

    def next(self) -> Delivery:
        if self._failure and not self._placed:
            raise self._failure
        if not self._placed:
            self._placed.append(self._place())
        if self._setup.placer.batches_ahead and not self._failure:
            try:
                self._placed.append(self._place())
            except Exception as error:
                self._failure = error  # It belongs to the next batch, which may never be asked for.
        delivery = self._placed.popleft()
        if delivery.batch is not None:
            self._setup.placer.hand_over(delivery.batch)
        return delivery

    @property
    def loaded(self) -> list[Outline]:
        in_streams = [outline for stream in self._dealer.streams for outline in stream.loaded]
        return in_streams + [span.window for share in self._shares for span in share]

    def pause(self) -> None:
        if self._setup.engine.lends_memory:
            for outline in self.loaded:
                outline.detach()

    def resume(self) -> None:
        for feed in self._feeds:
            feed.resume()

    def close(self) -> None:
        for feed in self._feeds:
            feed.close()

    def _place(self) -> Delivery:
        setup, settings = self._setup, self._setup.config.batch
        if not self._shares:
            step = self._dealer.deal()
            if not step.spans:
                return Delivery(None, step, True)
            batches = count_batches(self._sizes.at(step.before.step), setup.world_size, settings.micro_size)
            self._shares.extend(deal_share(step.spans, setup.rank, setup.world_size, batches, settings.balance))
            self._step, self._step_targets = step._replace(spans=[]), count_targets(step.spans)
        spans, step = self._shares.popleft(), self._step
        batch = setup.placer.place(join_rows(spans) if spans else FILLER, count_targets(spans))
        batch.step, batch.epoch = step.before.step, step.before.epoch
        batch.ends_step = not self._shares
        batch.ends_epoch = batch.ends_step and step.ends_epoch
        batch.step_supervised_tokens, batch._world_size, batch._files = (
            self._step_targets,
            setup.world_size,
            self._files,
        )
        return Delivery(batch, step, batch.ends_step)
