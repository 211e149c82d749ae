"""Contenders, and how they take turns at one piece of work."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Literal

from benchmarks.process import Process, in_fresh_process
from benchmarks.shape import Figures

Role = Literal["raypipe", "peer", "reference"]
"""A reference gives scale, as the memmap loop does. It is never counted as the best peer."""


@dataclass(frozen=True)
class Contender:
    name: str
    role: Role
    measure: Callable[[], Figures]
    setting: str = ""
    folder: Path | None = None
    """What it reads."""
    convert: Callable[[Path], Path] | None = None
    """Writes the folder in the contender's own format, which it then reads instead. This is not timed."""
    needs_peers: bool = False
    """For a reference that is built on a peer's library."""
    process: Process = "forked"
    is_slow: bool = False
    """A slow contender gets one turn, however many the others get."""


@dataclass(frozen=True)
class Contest:
    key: str
    title: str
    contenders: list[Contender]
    figure: str = "rate"
    """The one that is compared."""
    turns: int = 1


@dataclass
class Entry:
    name: str
    role: Role
    setting: str = ""
    runs: list[Figures] = field(default_factory=list)
    error: str | None = None
    seconds_spent: float = 0
    """On all its runs, with starting their processes."""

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


def hold(contest: Contest, run: Callable[[Callable[[], Figures], Process], Figures] = in_fresh_process) -> Result:
    """Runs the contenders in turns, so that they share the machine's noise. If one fails, the others go on."""
    entries = [Entry(contender.name, contender.role, contender.setting) for contender in contest.contenders]
    folders = [contender.folder for contender in contest.contenders]
    for turn in range(contest.turns):
        for number, (contender, entry) in enumerate(zip(contest.contenders, entries)):
            if entry.error or (turn and contender.is_slow):
                continue
            try:
                if contender.folder and contender.convert and not turn:
                    folders[number] = in_fresh_process(partial(contender.convert, contender.folder))
                if folder := folders[number]:
                    _warm_page_cache(folder)
                started = time.perf_counter()
                entry.runs.append(run(contender.measure, contender.process))
                entry.seconds_spent += time.perf_counter() - started
            except Exception as error:
                entry.error = f"{type(error).__name__}: {error}"
    return Result(contest.key, contest.title, contest.figure, entries)


def _warm_page_cache(folder: Path) -> None:
    """Before every run, as the system may have dropped the files since the last. Links to one file are read once."""
    buffer = bytearray(2**20)
    for file in {file.stat().st_ino: file for file in folder.iterdir()}.values():
        with file.open("rb", buffering=0) as opened:
            while opened.readinto(buffer):
                pass
