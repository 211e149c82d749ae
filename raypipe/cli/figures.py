"""Numbers that say how sure they are."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Figure:
    value: float
    estimated: bool = False

    @staticmethod
    def count(value: float, estimated: bool) -> "Figure":
        return Figure(int(value + 0.5), estimated)
