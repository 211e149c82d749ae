"""Work on threads that stops waiting once nobody wants its result."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeVar

READ_THREADS = 16
"""Requests in flight, where most of the time goes to waiting for storage."""

Item = TypeVar("Item")
Result = TypeVar("Result")
Check = Callable[[], object]
"""Raises if the work is no longer wanted."""


def check_unset(cancelled: threading.Event) -> None:
    if cancelled.is_set():
        raise CancelledError


_exiting = threading.Event()
# `atexit` would be too late: Python first waits for every pool's threads.
threading._register_atexit(_exiting.set)  # type: ignore[attr-defined]
_checks = ContextVar[tuple[Check, ...]]("checks", default=(partial(check_unset, _exiting),))


def current_checks() -> tuple[Check, ...]:
    """Those that apply to the caller. Code that waits long calls them now and then."""
    return _checks.get()


def cancellable(function: Callable[..., Result], check: Check) -> Callable[..., Result]:
    """The same function, for any thread, under this check and the caller's own."""
    checks = (*_checks.get(), check)

    def run(*arguments: Any) -> Result:
        token = _checks.set(checks)
        try:
            return function(*arguments)
        finally:
            _checks.reset(token)

    return run


def in_parallel(function: Callable[[Item], Result], items: Iterable[Item], threads: int = READ_THREADS) -> list[Result]:
    """As `map`. The first error in the items' order is raised, and cancels the rest."""
    if len(items := list(items)) <= 1 or threads == 1:
        return list(map(function, items))
    over = threading.Event()
    with ThreadPoolExecutor(threads, "raypipe-read") as pool:
        try:
            return list(pool.map(cancellable(function, partial(check_unset, over)), items))
        except BaseException:
            over.set()
            raise
