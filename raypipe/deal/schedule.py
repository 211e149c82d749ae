"""Values that change at given steps."""

from bisect import bisect_right
from collections.abc import Mapping
from typing import Generic, TypeVar

Value = TypeVar("Value", int, float)


class Schedule(Generic[Value]):
    def __init__(self, setting: Value | Mapping[int, Value]) -> None:
        stages = setting if isinstance(setting, Mapping) else {0: setting}
        self.starts = list(stages)
        self.values: list[Value] = list(stages.values())

    def at(self, step: int) -> Value:
        return self.values[bisect_right(self.starts, step) - 1]

    def steps_unchanged(self, step: int, most: int) -> int:
        """For how many steps after this one the value stays the same, up to `most`."""
        return min([most, *(start - step - 1 for start in self.starts if start > step)])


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
