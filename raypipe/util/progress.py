"""Showing how far slow work has come."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

Report = Callable[[int], None]

LINE_SECONDS = 10.0
"""The least time between two lines of progress in a log."""


@contextmanager
def progress_bar(title: str, total: int, shown: bool = True) -> Iterator[Report]:
    """Gives a function that takes the amount done. Nothing is drawn before that is called: quick work is silent."""
    if shown:
        with (_draw_bar if sys.stderr.isatty() else _print_lines)(title, total) as report:
            yield report
    else:
        yield lambda done: None


@contextmanager
def _draw_bar(title: str, total: int) -> Iterator[Report]:
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    bar = Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=Console(stderr=True))
    task = bar.add_task(title, total=total)

    def report(done: int) -> None:
        bar.start()
        bar.update(task, completed=done)

    try:
        yield report
        bar.update(task, completed=total)
    finally:
        if bar.live.is_started:
            bar.stop()


@contextmanager
def _print_lines(title: str, total: int) -> Iterator[Report]:
    """For a job's log, which cannot redraw a bar."""
    since, printed = time.monotonic(), None

    def say(done: int) -> None:
        nonlocal since, printed
        since, printed = time.monotonic(), done
        print(f"{title}: {done:,} of {total:,}", file=sys.stderr, flush=True)

    yield lambda done: say(done) if time.monotonic() - since >= LINE_SECONDS else None
    if printed not in (None, total):
        say(total)
