"""Values that change at given steps."""

import math
import operator
from bisect import bisect_right
from collections.abc import Iterable, Mapping
from functools import reduce
from typing import Generic, TypeVar

from raypipe.config import Config
from raypipe.errors import ConfigError

Value = TypeVar("Value", int, float)


class Schedule(Generic[Value]):
    def __init__(self, setting: Value | Mapping[int, Value]) -> None:
        stages = setting if isinstance(setting, Mapping) else {0: setting}
        self.starts = list(stages)
        self.values: list[Value] = list(stages.values())

    def at(self, step: int) -> Value:
        return self.values[bisect_right(self.starts, step) - 1]


def stage_starts(config: Config) -> list[int]:
    """The steps at which any setting that decides a step's rows changes, and 0."""
    settings = config.batch.global_size, config.packing.seq_len, *(source.weight for source in config.sources)
    return sorted({0, *(step for setting in settings if isinstance(setting, dict) for step in setting)})


def weight_schedules(config: Config) -> list[Schedule[float]]:
    schedules = [Schedule(source.weight or 0.0) for source in config.sources]
    for step in sorted({start for schedule in schedules for start in schedule.starts}):
        if not (total := add_in_order([schedule.at(step) for schedule in schedules])):
            raise ConfigError(f"Every source has weight 0 at step {step}. Give at least one of them a weight.")
        if math.isinf(total):
            raise ConfigError(f"The weights at step {step} add up to more than 1e308. Only their ratios matter.")
    return schedules


def may_run_out(config: Config, step: int | None = None) -> bool:
    """Whether all sources that have a weight at this step, or at some step, have `max_passes`."""
    steps = stage_starts(config) if step is None else [step]
    unlimited = [Schedule(source.weight or 0.0) for source in config.sources if not source.max_passes]
    return config.is_mixture and any(not any(weights.at(at) for weights in unlimited) for at in steps)


def add_in_order(values: Iterable[float]) -> float:
    """`sum` as Python 3.11 has it. Later versions correct rounding errors, which would deal other rows."""
    return reduce(operator.add, values, 0.0)


def count_steps(rows: int, sizes: Schedule[int], first_step: int, keep_short: bool) -> int:
    """How many steps an epoch of so many rows has, if it begins at `first_step`."""
    step = first_step
    for stop in sizes.starts:
        if stop > step and rows >= (needed := (stop - step) * sizes.at(step)):
            rows, step = rows - needed, stop
        elif stop > step:
            break
    full, rest = divmod(rows, sizes.at(step))
    return step - first_step + full + (keep_short and rest > 0)
