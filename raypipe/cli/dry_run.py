"""A config made ready to be examined, in this process and without torch."""

from collections.abc import Callable
from typing import Self

from raypipe.cli.sampling import streaming_the_slow
from raypipe.config import Config
from raypipe.deal.dealer import Dealer, Position
from raypipe.engine.local import LocalEngine
from raypipe.loader.notices import NoticeLog
from raypipe.loader.seeking import StepFinder, Unit
from raypipe.loader.state import StateCodec
from raypipe.stages.metadata import Metadata
from raypipe.stages.opening import read_metadata


class DryRun:
    """Making one refuses whatever making a loader would refuse."""

    def __init__(self, config: Config, metadata: Metadata | None = None, may_sample: bool = False) -> None:
        config, self.uncounted = streaming_the_slow(config) if may_sample else (config, [])
        self.config, self.metadata = config, metadata or read_metadata(config)
        self.plans = self.metadata.plans(config.order)
        self.engine, self.log = LocalEngine(None, None), NoticeLog()
        _ = self.metadata.pad_id, StateCodec(config, self.metadata, self.plans)

    def deal(
        self, goal: int, unit: Unit = "step", on_move: Callable[[Dealer], object] = lambda dealer: None
    ) -> Position:
        """Where a new run stands after so many steps, epochs or tokens."""
        finder = StepFinder(self.config, self.metadata, self.plans, self.engine)
        return finder.advance(Position.first(len(self.plans)), unit, goal, on_move=on_move)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.engine.close()
