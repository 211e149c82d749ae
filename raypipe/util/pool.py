"""A pool of threads that an interrupt cannot break.

A signal handler, such as the one for Ctrl-C, may raise between any two calls on the main thread. The standard library's
events, futures and pools may then be left holding a lock, for which their threads wait for ever. The classes here hold
no lock on the thread that submits work and waits for it.
"""

import sys
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, Generic, TypeVar, cast

Result = TypeVar("Result")


class Latch:
    """A `threading.Event` that stays set."""

    def __init__(self) -> None:
        self._is_set, self._wakeups = False, SimpleQueue[None]()

    def is_set(self) -> bool:
        return self._is_set

    def set(self) -> None:
        self._is_set = True
        self._wakeups.put(None)

    def wait(self, timeout: float | None = None) -> bool:
        if not self._is_set:
            with suppress(Empty):
                self._wakeups.put(self._wakeups.get(timeout=timeout))  # It is put back for the next who waits.
        return self._is_set


class Call(Generic[Result]):
    """A call that a pool's thread makes, and its result."""

    def __init__(self, work: Callable[[], Result], on_end: Callable[[], object]) -> None:
        self.ended = Latch()
        self._steps = [(work, on_end)]
        """They are taken out when they run, so that a result does not keep alive what its work used."""
        self._result: Result | None = None
        self._error: BaseException | None = None

    def result(self) -> Result:
        """Wait for the end, and give the work's result or raise its error."""
        self.ended.wait()
        if self._error is not None:
            raise self._error
        return cast(Result, self._result)

    def run(self, cancelled: Latch) -> None:
        work, on_end = self._steps.pop()
        try:
            if cancelled.is_set():
                raise CancelledError
            self._result = work()
        except BaseException as error:
            self._error = error
        on_end()
        self.ended.set()
        del self  # An error's traceback holds this frame, and the cycle would keep the work's memory.


class Pool:
    """Calls start in the order of their submission. It must be released or closed, or its threads stay."""

    def __init__(self, threads: int, name: str) -> None:
        self._calls, self._cancelled = SimpleQueue[Call[Any] | None](), Latch()
        arguments = ThreadPoolExecutor(threads, name), self._calls, self._cancelled
        self._feeder = threading.Thread(target=_feed, args=arguments, name=name, daemon=True)
        handled = sys.exception()
        try:
            self._feeder.start()
        except (KeyError, RuntimeError) as error:
            # An interrupt can make the cleaning up in `start` fail, and is then only the context of that error.
            raise (error if error.__context__ is handled else error.__context__ or error) from None

    def submit(self, work: Callable[[], Result], on_end: Callable[[], object] = lambda: None) -> Call[Result]:
        """`on_end` runs on the pool's thread, also if the work fails or is cancelled."""
        self._calls.put(call := Call(work, on_end))
        return call

    def release(self) -> None:
        """Let the threads end once they have made all calls. It does not wait for that."""
        self._calls.put(None)

    def close(self) -> None:
        """Cancel the calls that have not started, and wait for the others."""
        self._cancelled.set()
        self.release()
        self._feeder.join()


def _feed(executor: ThreadPoolExecutor, calls: SimpleQueue[Call[Any] | None], cancelled: Latch) -> None:
    """Only this thread touches the executor. Signal handlers never run on it."""
    with executor:
        while call := calls.get():
            try:
                executor.submit(call.run, cancelled)
            except RuntimeError:  # Python is exiting.
                cancelled.set()
                call.run(cancelled)
            del call  # Or its result would stay in memory until the next call comes.
