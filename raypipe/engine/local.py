"""The `local` engine: tasks run on threads of this process. It does not import Ray."""

import os
from collections.abc import Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import partial
from threading import Event

from raypipe.engine.base import Engine, Request, WindowPrefetcher
from raypipe.pack.block import Block
from raypipe.plan.tasks import Task, Window
from raypipe.stages import run_stages
from raypipe.stages.context import TaskContext
from raypipe.stages.metadata import Metadata

_MOST_DEFAULT_THREADS = 4
"""Every rank of a machine runs its own engine, and the tokenizer has threads of its own."""


class LocalEngine(Engine):
    def __init__(self, parallelism: int | None, read_ahead: int | None) -> None:
        self.parallelism = parallelism or min(os.cpu_count() or 1, _MOST_DEFAULT_THREADS)
        self.read_ahead = read_ahead
        self._pool: ThreadPoolExecutor | None = None

    def prefetch(self, metadata: Metadata, windows: Iterator[Window]) -> WindowPrefetcher:
        return LocalPrefetcher(self, metadata, windows)

    def submit(self, context: TaskContext) -> Future[Block]:
        self._pool = self._pool or ThreadPoolExecutor(self.parallelism, "raypipe")
        return self._pool.submit(run_stages, context)

    def pause(self) -> None:
        # The threads finish what they were given, so that a loop that goes on finds its next windows ready.
        if self._pool:
            self._pool.shutdown(wait=False)
        self._pool = None

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)
        self._pool = None


class LocalPrefetcher(WindowPrefetcher):
    def __init__(self, engine: LocalEngine, metadata: Metadata, windows: Iterator[Window]) -> None:
        super().__init__(metadata, windows, engine.parallelism, engine.read_ahead)
        self._engine = engine
        self._turn_over: Event | None = None
        """Set when the latest task has had its turn at all the cores."""
        self._is_closed = False

    def _start(self, request: Request) -> None:
        request.handle = list(map(self._submit, request.window.tasks))

    def _submit(self, task: Task) -> Future[Block]:
        earlier, done = self._turn_over, Event()
        context = TaskContext(self._metadata, task, partial(self._turn, earlier, done), self._check_open)
        future, self._turn_over = self._engine.submit(context), done
        future.add_done_callback(lambda _: done.set())  # It may fail or be cancelled before its turn.
        return future

    @contextmanager
    def _turn(self, earlier: Event | None, done: Event) -> Iterator[None]:
        """Tasks use all the cores one at a time and in order, so that the first window is ready soonest."""
        if earlier:
            earlier.wait()
        self._check_open()
        yield
        done.set()

    def _check_open(self) -> None:
        """Ends a task early, so that closing the loader does not wait for windows that nobody will read."""
        if self._is_closed:
            raise CancelledError

    def _collect(self, request: Request, timeout: float) -> list[Block] | None:
        return None if wait(request.handle, timeout).not_done else [future.result() for future in request.handle]

    def _explain_wait(self) -> str:
        return f"It is read and tokenized in this process, on {self._parallelism} threads."

    def close(self) -> None:
        self._is_closed = True
        while self._requests:
            for future in self._requests.pop().handle or ():
                future.cancel()
