"""The `local` engine: tasks run on threads of this process. It does not import Ray."""

import os
from collections.abc import Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager
from threading import Event

from raypipe.engine.base import Engine, Feed, Request
from raypipe.engine.stages import Check, make_block
from raypipe.engine.survey import Survey
from raypipe.pack.rows import Block
from raypipe.plan.tasks import Task, Window

_MOST_DEFAULT_THREADS = 4
"""Every rank of a machine runs its own engine, and the tokenizer has threads of its own."""


class LocalEngine(Engine):
    def __init__(self, parallelism: int | None, read_ahead: int | None) -> None:
        self.parallelism = parallelism or min(os.cpu_count() or 1, _MOST_DEFAULT_THREADS)
        self.read_ahead = read_ahead
        self._pool: ThreadPoolExecutor | None = None

    def feed(self, survey: Survey, windows: Iterator[Window]) -> Feed:
        return LocalFeed(self, survey, windows)

    def submit(self, survey: Survey, task: Task, turn: AbstractContextManager[Check]) -> Future[Block]:
        self._pool = self._pool or ThreadPoolExecutor(self.parallelism, "raypipe")
        return self._pool.submit(make_block, survey, task, turn)

    def pause(self) -> None:
        # The threads finish what they were given, so that a loop that goes on finds its next windows ready.
        if self._pool:
            self._pool.shutdown(wait=False)
        self._pool = None

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)
        self._pool = None


class LocalFeed(Feed):
    def __init__(self, engine: LocalEngine, survey: Survey, windows: Iterator[Window]) -> None:
        super().__init__(survey, windows, engine.parallelism, engine.read_ahead)
        self._engine = engine
        self._tokenized: Event | None = None
        """Set when the latest task has had its turn."""
        self._is_closed = False

    def _start(self, request: Request) -> None:
        request.ticket = list(map(self._submit, request.window.tasks))

    def _submit(self, task: Task) -> Future[Block]:
        """Tasks tokenize one at a time, in order: a tokenizer uses every core, so the first is ready soonest."""
        earlier, done = self._tokenized, Event()
        future, self._tokenized = self._engine.submit(self._survey, task, self._turn(earlier, done)), done
        future.add_done_callback(lambda _: done.set())  # It may fail or be cancelled before its turn.
        return future

    @contextmanager
    def _turn(self, earlier: Event | None, done: Event) -> Iterator[Check]:
        if earlier:
            earlier.wait()
        self._check_open()
        yield self._check_open
        done.set()

    def _check_open(self) -> None:
        """Or closing the loader would wait for windows that nobody will read."""
        if self._is_closed:
            raise CancelledError

    def _collect(self, request: Request, timeout: float) -> list[Block] | None:
        return None if wait(request.ticket, timeout).not_done else [future.result() for future in request.ticket]

    def _explain_wait(self) -> str:
        return f"It is read and tokenized in this process, on {self._parallelism} threads."

    def close(self) -> None:
        self._is_closed = True
        while self._requests:
            for future in self._requests.pop().ticket or ():
                future.cancel()
