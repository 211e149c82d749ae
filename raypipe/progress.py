"""Showing how far slow work has come."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress_bar(title: str, total: int, shown: bool = True) -> Iterator[Callable[[int], None]]:
    """Gives a function that takes the amount done. Nothing is drawn before that is called: quick work is silent."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    bar = Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=Console(stderr=True))
    task = bar.add_task(title, total=total)

    def report(done: int) -> None:
        if shown:
            bar.start()
            bar.update(task, completed=done)

    try:
        yield report
        bar.update(task, completed=total)
    finally:
        if bar.live.is_started:
            bar.stop()
