"""The `local` engine: tasks run on threads of this process. It does not import Ray."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial

from raypipe.engine.base import Engine, Packed, Prefetcher
from raypipe.pack.block import Block
from raypipe.plan.base import Route
from raypipe.plan.handover import Handover
from raypipe.plan.tasks import PlannedWindow, Task, Window
from raypipe.stages import run_stages
from raypipe.stages.context import TaskContext
from raypipe.stages.metadata import Metadata
from raypipe.stages.open_pieces import LocalReaders
from raypipe.util.machine import count_cores, count_local_ranks, count_memory
from raypipe.util.pool import Call, Latch, Pool
from raypipe.util.threads import Check, cancellable, check_unset

_LEAST_DEFAULT_THREADS, _MOST_DEFAULT_THREADS = 2, 16
"""With two, a task can wait for storage while another works. Beyond the most, they would wait for the GIL."""
_MEMORY_A_THREAD = 2**31
"""A thread takes up to about an eighth of this, which leaves most of a rank's memory to its model."""

_Turn = Callable[[], AbstractContextManager[None]]
_Part = tuple[Window | None, list[Block]]
"""What one thread makes: some blocks, and the window if it had to read that first."""


class LocalEngine(Engine):
    def __init__(self, parallelism: int | None, read_ahead: int | None, world_size: int = 1) -> None:
        """Every rank of a machine runs its own engine, so by default each takes its share of the cores."""
        ranks = count_local_ranks(world_size)
        self.cores = count_cores(ranks)
        fitting = min(self.cores, int(count_memory(ranks) // _MEMORY_A_THREAD), _MOST_DEFAULT_THREADS)
        self.parallelism = parallelism or max(fitting, _LEAST_DEFAULT_THREADS)
        self.read_ahead = read_ahead
        self._pool: Pool | None = None

    def prefetch(self, metadata: Metadata, route: Route) -> "LocalPrefetcher":
        return LocalPrefetcher(self, metadata, route)

    @property
    def pool(self) -> Pool:
        self._pool = self._pool or Pool(self.parallelism, "raypipe")
        return self._pool

    def explain_wait(self) -> str:
        return f"It is read and tokenized in this process, on {self.parallelism} threads."

    def pause(self) -> None:
        # The threads finish what they were given, so that a loop that goes on finds its next windows ready.
        pool, self._pool = self._pool, None
        if pool:
            pool.release()

    def close(self) -> None:
        pool, self._pool = self._pool, None
        if pool:
            pool.close()


@dataclass
class _LocalFuture:
    window: Window | None
    """None where only reading tells what it is."""
    parts: list[Call[_Part]]
    before: Handover | None

    def wait(self, timeout: float) -> bool:
        return all(part.ended.wait(timeout) for part in self.parts)

    def result(self) -> Packed | None:
        parts = [part.result() for part in self.parts]
        window = self.window or parts[0][0]
        return (window, [block for _, blocks in parts for block in blocks]) if window else None


class LocalPrefetcher(Prefetcher[_LocalFuture]):
    """The first task tokenizes alone, so that it is ready soonest. Then the earliest tasks do, one for each core."""

    _engine: LocalEngine

    def __init__(self, engine: LocalEngine, metadata: Metadata, route: Route) -> None:
        super().__init__(engine, metadata, route)
        self._closed = Latch()
        """It ends tasks early, so that closing the loader does not wait for windows that nobody will read."""
        self._check_open = partial(check_unset, self._closed)
        self._readers = LocalReaders(metadata.shards, self._check_open)
        self._latest_handover: Handover | None = None
        self._turns: deque[Latch] = deque(maxlen=engine.cores)
        """The ends of the latest turns. The next turn waits for the oldest of them."""

    def submit(self, window: PlannedWindow) -> _LocalFuture:
        before, run = self._latest_handover, partial(_run, self._metadata, self._check_open)
        if isinstance(window, Window) and not window.holding:
            return _LocalFuture(window, [self._start(partial(run, None, [task])) for task in window.tasks], before)
        # The thread that reads the window also packs it, so only a window that has a thread holds any records.
        self._latest_handover = handover = Handover(before)
        read, readers = self._route.plan.read, self._readers

        def read_and_run(unread: PlannedWindow, take_turn: _Turn) -> _Part:
            found = handover.run(unread, read, readers)
            return run(found.without_tasks(), found.tasks, take_turn) if found else (None, [])

        known = window if isinstance(window, Window) else None
        return _LocalFuture(known, [self._start(partial(read_and_run, window), handover)], before)

    def close(self) -> None:
        self._closed.set()
        self._latest_handover = None  # The files close as soon as no thread is reading them.
        self._requests.clear()

    def _withdraw(self, future: _LocalFuture) -> None:
        self._latest_handover = future.before

    def _start(self, work: Callable[[_Turn], _Part], handover: Handover | None = None) -> Call[_Part]:
        earlier, over, check_open = self._turns[0] if self._turns else None, Latch(), self._check_open
        self._turns.append(over)

        def run() -> _Part:
            check_open()
            return work(partial(_take_turn, earlier, over, check_open))

        def end_turns() -> None:
            """The work may fail or be cancelled before its turns, and later work waits for those."""
            over.set()
            if handover:
                handover.abandon()

        return self._engine.pool.submit(cancellable(run, check_open), end_turns)


def _run(metadata: Metadata, check_open: Check, read: Window | None, tasks: list[Task], take_turn: _Turn) -> _Part:
    return read, [run_stages(TaskContext(metadata, task, take_turn, check_open)) for task in tasks]


@contextmanager
def _take_turn(earlier: Latch | None, over: Latch, check_open: Check) -> Iterator[None]:
    if earlier:
        earlier.wait()
    check_open()
    yield
    over.set()
