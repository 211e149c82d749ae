"""Contenders, and how they take turns at one piece of work."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from benchmarks.process import in_fresh_process
from benchmarks.shape import Figures

Role = Literal["raypipe", "peer", "reference"]
"""A reference gives scale, as the memmap loop does. It is never counted as the best peer."""


@dataclass(frozen=True)
class Contender:
    name: str
    role: Role
    measure: Callable[[], Figures]
    setting: str = ""
    prepare: Callable[[], object] | None = None
    """Converts the data to the contender's own format. It is not timed."""
    needs_peers: bool = False
    """For a reference that is built on a peer's library."""


@dataclass(frozen=True)
class Contest:
    key: str
    title: str
    contenders: list[Contender]
    figure: str = "rate"
    """The one that is compared."""


@dataclass
class Entry:
    name: str
    role: Role
    setting: str = ""
    runs: list[Figures] = field(default_factory=list)
    error: str | None = None

    def values(self, figure: str) -> list[float]:
        return [run[figure] for run in self.runs if figure in run]

    def median(self, figure: str) -> float:
        return statistics.median(self.values(figure))


@dataclass(frozen=True)
class Result:
    key: str
    title: str
    figure: str
    entries: list[Entry]


def hold(
    contest: Contest, repeats: int, patience: float, run: Callable[[Callable[[], Figures]], Figures] = in_fresh_process
) -> Result:
    """Run the contenders in turns, so that they share the machine's noise.

    One that has taken `patience` seconds gets no further turn. Nor does one that failed, and the others go on.
    """
    entries = [Entry(contender.name, contender.role, contender.setting) for contender in contest.contenders]
    spent = [0.0] * len(entries)
    for turn in range(repeats):
        for number, (contender, entry) in enumerate(zip(contest.contenders, entries)):
            if entry.error or (turn and spent[number] >= patience):
                continue
            try:
                if contender.prepare and not turn:
                    in_fresh_process(contender.prepare)
                started = time.perf_counter()
                entry.runs.append(run(contender.measure))
                spent[number] += time.perf_counter() - started
            except Exception as error:
                entry.error = f"{type(error).__name__}: {error}"
    return Result(contest.key, contest.title, contest.figure, entries)
