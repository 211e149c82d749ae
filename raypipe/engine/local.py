"""The `local` engine: tasks run on threads of this process. It does not import Ray."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from threading import Event

from raypipe.engine.base import Engine, Packed, Prefetcher, Request, Result, StreamedPrefetcher, WindowPrefetcher
from raypipe.pack.block import Block
from raypipe.plan.streamed import StreamedPlan
from raypipe.plan.tasks import Cursor, Task, Window
from raypipe.stages import run_stages
from raypipe.stages.context import TaskContext
from raypipe.stages.metadata import Metadata
from raypipe.util.threads import cancellable, check_unset

_MOST_DEFAULT_THREADS = 4
"""Every rank of a machine runs its own engine, and the tokenizer has threads of its own."""


class LocalEngine(Engine):
    def __init__(self, parallelism: int | None, read_ahead: int | None) -> None:
        self.parallelism = parallelism or min(os.cpu_count() or 1, _MOST_DEFAULT_THREADS)
        self.read_ahead = read_ahead
        self._pool: ThreadPoolExecutor | None = None

    def prefetch(self, metadata: Metadata, windows: Iterator[Window]) -> Prefetcher:
        return LocalPrefetcher(self, metadata, windows)

    def prefetch_streamed(self, metadata: Metadata, plan: StreamedPlan, cursor: Cursor) -> Prefetcher:
        return LocalStreamedPrefetcher(self, metadata, plan, cursor)

    def submit(self, work: Callable[[], Result], *ended: Event) -> Future[Result]:
        """The events are set however it ends."""
        self._pool = self._pool or ThreadPoolExecutor(self.parallelism, "raypipe")
        future = self._pool.submit(work)
        for event in ended:
            future.add_done_callback(partial(_set, event))
        return future

    def explain_wait(self) -> str:
        return f"It is read and tokenized in this process, on {self.parallelism} threads."

    def pause(self) -> None:
        # The threads finish what they were given, so that a loop that goes on finds its next windows ready.
        if self._pool:
            self._pool.shutdown(wait=False)
        self._pool = None

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)
        self._pool = None


class _Turns:
    """Lets tasks do something one at a time, in the order in which they were submitted."""

    def __init__(self, check_open: Callable[[], object]) -> None:
        self._check_open = check_open
        self._latest_over: Event | None = None

    def add(self) -> tuple[Callable[[], AbstractContextManager[None]], Event]:
        """The next turn, and what to set when its task ends, as that may fail or be cancelled before it."""
        earlier, self._latest_over = self._latest_over, Event()
        return partial(self._turn, earlier, self._latest_over), self._latest_over

    @contextmanager
    def _turn(self, earlier: Event | None, over: Event) -> Iterator[None]:
        if earlier:
            earlier.wait()
        self._check_open()
        yield
        over.set()


def _set(event: Event, _: object) -> None:
    event.set()


class LocalPrefetcher(WindowPrefetcher):
    """Its tasks use all the cores in turns, so that the first window is ready soonest."""

    _engine: LocalEngine

    def __init__(self, engine: LocalEngine, metadata: Metadata, windows: Iterator[Window]) -> None:
        super().__init__(engine, metadata, windows)
        self._closed = Event()
        """It ends tasks early, so that closing the loader does not wait for windows that nobody will read."""
        self._check_open = partial(check_unset, self._closed)
        self._cores = _Turns(self._check_open)

    def resume(self) -> None:
        for request in self._requests:
            if request.handle is None:
                request.handle = list(map(self._submit, request.window.tasks))

    def _submit(self, task: Task) -> Future[Block]:
        all_cores, over = self._cores.add()
        context = TaskContext(self._metadata, task, all_cores, self._check_open)
        return self._engine.submit(cancellable(partial(run_stages, context), self._check_open), over)

    def _is_ready(self, handle: list[Future[Block]]) -> bool:
        return all(future.done() for future in handle)

    def _collect(self, request: Request, timeout: float) -> list[Block] | None:
        return None if wait(request.handle, timeout).not_done else [future.result() for future in request.handle]

    def close(self) -> None:
        self._closed.set()
        while self._requests:
            for future in self._requests.pop().handle or ():
                future.cancel()


class LocalStreamedPrefetcher(StreamedPrefetcher):
    """Its tasks also take turns at the open files. So only a task that has a thread holds any records."""

    _engine: LocalEngine

    def __init__(self, engine: LocalEngine, metadata: Metadata, plan: StreamedPlan, cursor: Cursor) -> None:
        super().__init__(engine, plan, cursor, engine.parallelism if engine.read_ahead is None else engine.read_ahead)
        self._metadata, self._closed = metadata, Event()
        self._check_open = partial(check_unset, self._closed)
        self._files, self._cores = _Turns(self._check_open), _Turns(self._check_open)
        self._windows = plan.onwards(cursor, self._check_open)

    def _start(self) -> Future[Packed]:
        (open_files, read), (all_cores, tokenized) = self._files.add(), self._cores.add()

        def run() -> Packed:
            with open_files():
                window = next(self._windows)
            contexts = (TaskContext(self._metadata, task, all_cores, self._check_open) for task in window.tasks)
            return window.without_tasks(), list(map(run_stages, contexts))

        return self._engine.submit(cancellable(run, self._check_open), read, tokenized)

    def _is_ready(self, handle: Future[Packed]) -> bool:
        return handle.done()

    def _collect(self, timeout: float) -> Packed | None:
        return None if wait([self._handles[0]], timeout).not_done else self._handles[0].result()

    def close(self) -> None:
        self._closed.set()
        self._windows = iter(())  # The files close as soon as no task is reading them.
        while self._handles:
            self._handles.pop().cancel()
