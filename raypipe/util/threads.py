"""Work on threads that stops waiting once nobody wants its result."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import closing
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeVar

from raypipe.util.pool import Latch, Pool

READ_THREADS = 16
"""How many requests are in flight, where most of the time goes to waiting for storage."""

Item = TypeVar("Item")
Result = TypeVar("Result")
Check = Callable[[], object]
"""A check raises if the work is no longer wanted."""


def check_unset(cancelled: threading.Event | Latch) -> None:
    if cancelled.is_set():
        raise CancelledError


def _check_not_exiting() -> None:
    """Python waits for every pool's threads before it runs `atexit`. By then, the pools refuse new work."""
    try:
        with ThreadPoolExecutor(1) as pool:
            pool.submit(int)
    except RuntimeError:
        raise CancelledError from None


_checks = ContextVar[tuple[Check, ...]]("checks", default=(_check_not_exiting,))


def current_checks() -> tuple[Check, ...]:
    """Give the checks that apply to the caller. Code that waits long calls them now and then."""
    return _checks.get()


def cancellable(function: Callable[..., Result], check: Check) -> Callable[..., Result]:
    """Give the same function, to run on any thread under this check and the caller's own."""
    checks = (*_checks.get(), check)

    def run(*arguments: Any) -> Result:
        token = _checks.set(checks)
        try:
            return function(*arguments)
        finally:
            _checks.reset(token)

    return run


def in_parallel(function: Callable[[Item], Result], items: Iterable[Item], threads: int = READ_THREADS) -> list[Result]:
    """Do as `map` does. The first error in the items' order is raised, and cancels the rest."""
    if len(items := list(items)) <= 1 or threads == 1:
        return list(map(function, items))
    over = Latch()
    work = cancellable(function, partial(check_unset, over))
    with closing(Pool(threads, "raypipe-read")) as pool:
        try:
            calls = [pool.submit(partial(work, item)) for item in items]
            return [call.result() for call in calls]
        finally:
            over.set()
