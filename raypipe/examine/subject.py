"""A config made ready to be examined, in this process and without torch."""

from typing import Self

from raypipe.config import Config
from raypipe.deal.dealer import Position
from raypipe.engine.local import LocalEngine
from raypipe.engine.survey import Survey, take_survey
from raypipe.load.counting import StepFinder
from raypipe.load.state import StateCodec


class Subject:
    """Making one refuses whatever making a loader would refuse."""

    def __init__(self, config: Config, survey: Survey | None = None) -> None:
        self.config, self.survey = config, survey or take_survey(config)
        self.plans = self.survey.plans(config.order)
        self.engine = LocalEngine(None, None)
        _ = self.survey.pad_id, StateCodec(config, self.survey, self.plans)

    def deal(self, steps: int) -> Position:
        """Where a new run stands after so many steps."""
        finder = StepFinder(self.config, self.survey, self.plans, self.engine)
        return finder.advance(Position.first(len(self.plans)), "step", steps)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.engine.close()
