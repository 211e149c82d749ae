"""What the two engines share: keeping a few windows under way, and handing them over in order."""

import logging
import math
import os
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, Generic, Protocol, Self, TypeVar

from raypipe.config import Config
from raypipe.errors import ConfigError
from raypipe.pack.block import Block
from raypipe.pack.slabs import SlabbedBlock
from raypipe.plan.base import Route
from raypipe.plan.tasks import PlannedWindow, Window
from raypipe.stages.metadata import Metadata
from raypipe.stages.opening import read_metadata
from raypipe.util.order_constants import TASK_BYTES

logger = logging.getLogger(__name__)

PATIENCE_SECONDS = 30.0
"""How long to wait for a window before logging a warning."""
_RANK_MIXTURE_BYTES = 2**30
"""The memory for a mixture's windows on the local engine. If they need more, only one window is prepared ahead."""

Blocks = Sequence[Block | SlabbedBlock]
Packed = tuple[Window, Blocks]


class WindowFuture(Protocol):
    """A window that was submitted."""

    def wait(self, timeout: float) -> bool:
        """Waits for at most `timeout` seconds, and tells whether the window is done."""

    def result(self) -> Packed | None:
        """Gives a finished window with its blocks, or raises its error. Gives None if the epoch ended before it."""


Submitted = TypeVar("Submitted", bound=WindowFuture, covariant=True)


@dataclass
class _Pending(Generic[Submitted]):
    """A window that was submitted and not yet handed over."""

    window: PlannedWindow
    """An `UnreadWindow` here is replaced by a `Window` as soon as it has been read."""
    future: Submitted
    task_bytes: list[int]
    tasks_so_far: int
    """The number of tasks submitted so far, this window's included. A window with no task counts as one."""


class Prefetcher(ABC, Generic[Submitted]):
    """Yields a route's windows with their blocks, in order, and keeps the next few under way.

    Only reading a streamed window tells whether it is the last of its epoch. So the following windows are submitted as
    if the epoch went on. If it does not, they are withdrawn, and windows of the next epoch take their place.
    """

    step_rows: float | None = None
    """About how many rows each step takes from this prefetcher. Blocks may come in slabs only if this is set."""

    def __init__(self, engine: "Engine", metadata: Metadata, route: Route) -> None:
        engine.claim()
        self.read_ahead = engine.read_ahead
        """How many windows are prepared beyond the one that is asked for. With None, the prefetcher decides."""
        self._engine, self._metadata, self._route = engine, metadata, route
        self._requests: deque[_Pending[Submitted]] = deque()
        self._cursor = route.start
        """Where the first window that was not handed over starts."""
        self._frontier, self._unread = route.start, 0
        """`_frontier` is the cursor after the last window whose end is known. `_unread` counts the later requests."""
        self._given_up = 0
        self._plan_error: Exception | None = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Packed:
        self._request_until(self._has_enough)
        if not self._requests:
            raise self._plan_error or StopIteration
        window, blocks = self._collect()
        self.prepare(len(self._requests))  # The window may have ended its epoch.
        self._pass(self._requests.popleft().future)
        self._cursor = window.next_cursor
        return window, blocks

    @property
    def under_way(self) -> int:
        """How many windows were submitted and not yet handed over."""
        return len(self._requests)

    @property
    def ready(self) -> int:
        """How many of the windows under way are done. Any thread may read this."""
        return sum(request.future.wait(0) for request in tuple(self._requests))

    def peek(self, skip: int) -> Iterator[Packed]:
        """Yields the windows under way after the first `skip`, up to the first that is not ready or has failed."""
        for request in islice(self._requests, skip, None):
            if (packed := _if_ready(request.future)) is None:
                return
            yield packed

    def prepare(self, count: int) -> None:
        """Submits windows until at least `count` are under way, or the route ends."""
        self._request_until(lambda: len(self._requests) >= count)

    def resume(self) -> None:
        """Submits again the windows that were given up when the engine paused."""
        count, self._given_up = self._given_up, 0
        self.prepare(count)

    @abstractmethod
    def submit(self, window: PlannedWindow) -> Submitted:
        """Starts work on a window, which must be the next after those under way."""

    @abstractmethod
    def close(self) -> None:
        """Gives up the windows that are under way."""

    @abstractmethod
    def _withdraw(self, future: Any) -> None:
        """Takes back the latest submission, which has turned out to lie beyond the end of its epoch."""

    def _send_due(self) -> None:
        """Sends off the windows that `submit` has queued, unless there is time to collect more of them first."""

    def _pass(self, future: Any) -> None:
        """Notes that a window is being handed over to the caller."""

    @property
    def _tasks_ahead(self) -> int:
        """How many tasks to keep under way beyond those of the first window, when `read_ahead` is None."""
        return self._engine.parallelism

    def _give_up(self) -> None:
        """Forgets all submissions. The windows are planned again from the first that was not handed over."""
        self._given_up = max(self._given_up, len(self._requests))
        self._requests.clear()
        self._frontier, self._unread, self._plan_error = self._cursor, 0, None

    def _request_until(self, is_enough: Callable[[], bool]) -> None:
        self._learn_ends()
        while not self._plan_error and not is_enough():
            try:
                if (planned := self._plan_next()) is None:
                    break
            except Exception as error:
                if not _fails_again(self._plan_next):
                    raise
                self._plan_error = error  # A user's sampler may fail for an epoch that the run never reaches.
                break
            window, task_bytes = planned
            tasks = max(len(task_bytes), 1) + (self._requests[-1].tasks_so_far if self._requests else 0)
            self._requests.append(_Pending(window, self.submit(window), task_bytes, tasks))
            if isinstance(window, Window):
                self._frontier = window.next_cursor
            else:
                self._unread += 1
        self._send_due()

    def _plan_next(self) -> tuple[PlannedWindow, list[int]] | None:
        window = self._route.at(self._frontier, self._unread)
        return None if window is None else (window, window.task_bytes)

    def _learn_ends(self) -> None:
        """Moves the frontier past the streamed windows that are now read, and withdraws any beyond an epoch's end."""
        while self._unread and (packed := _if_ready((request := self._requests[-self._unread]).future)):
            request.window = window = packed[0]
            self._frontier, self._unread = window.next_cursor, self._unread - 1
            while window.is_last and self._unread:
                self._withdraw(self._requests.pop().future)
                self._unread -= 1

    def _has_enough(self) -> bool:
        """Tells whether enough windows are under way."""
        if not self._requests:
            return False
        first, last, ahead = self._requests[0], self._requests[-1], len(self._requests) - 1
        if self.read_ahead is not None:
            return ahead >= self.read_ahead
        if last.window.epoch > first.window.epoch and self._frontier.epoch > last.window.epoch:
            return True  # With short epochs, or a validation set, work further ahead would be wasted.
        if last.tasks_so_far - first.tasks_so_far >= self._tasks_ahead:
            return True
        # Memory must hold three more windows: the next request, the one in use, and the previous one until Ray frees
        # it.
        return ahead > 0 and (ahead + 3) * sum(last.task_bytes) > self._engine.room

    def _collect(self) -> Packed:
        future = self._requests[0].future
        wait_patiently(future.wait, lambda: f"{self._describe()}. {self._engine.explain_wait()}")
        packed = future.result()
        assert packed
        return packed

    def _describe(self) -> str:
        return self._requests[0].window.describe(self._metadata.shards)


def _if_ready(future: WindowFuture) -> Packed | None:
    """Gives a window's result without waiting, or None if the window is not done or has failed."""
    if not future.wait(0):
        return None
    try:
        return future.result()
    except Exception:
        if not _fails_again(future.result):
            raise
        return None  # The error is raised when the window's turn comes.


def _fails_again(work: Callable[[], object]) -> bool:
    """Runs failed work again, to tell whether the error was the work's own.

    An error that does not recur came from a signal handler, and the caller must raise it at once.
    """
    try:
        work()
    except Exception:
        return True
    return False


def wait_patiently(wait: Callable[[float], bool], describe: Callable[[], str]) -> None:
    """Waits for as long as it takes, and logs a warning every `PATIENCE_SECONDS` that says what is awaited."""
    since = time.monotonic()
    while not wait(PATIENCE_SECONDS):
        logger.warning("Waited %.0f s for %s", time.monotonic() - since, describe())


class Engine(ABC):
    """Runs the tasks of one loader. An engine can be used again after `pause` and after `close`."""

    parallelism: int
    read_ahead: int | None
    shares_memory = False
    """Whether blocks lie in Ray's object store, which a paused loader should give back."""
    cuts_slabs = False
    _process: int | None = None
    """The id of the process that owns the engine's threads or its connection to Ray."""

    @property
    def is_inherited(self) -> bool:
        """Whether this process was forked from the one that uses the engine."""
        return self._process not in (None, os.getpid())

    def claim(self) -> None:
        """Ties the engine to this process. A fork copies no threads, so a child would wait for them for ever."""
        if self.is_inherited:
            raise ConfigError(
                "This loader was in use before its process was forked, and its threads stayed in the parent. Iterate "
                "it there. Or start the child with the `spawn` method, and load the state into a new loader."
            )
        self._process = os.getpid()

    @property
    def room(self) -> float:
        """The bytes that a loader's windows may take up together."""
        return math.inf

    def count_ahead(self, window_bytes: list[int]) -> int:
        """Gives how many windows a mixture's streams may prepare in all, beyond the one that each stream is using."""
        if self.read_ahead is not None:
            return self.read_ahead
        tasks = -(-max(window_bytes) // TASK_BYTES)
        spare = (self.room if self.shares_memory else _RANK_MIXTURE_BYTES) - sum(window_bytes)
        return max(int(min(self.parallelism // tasks, spare / max(window_bytes) - 2)), 1)

    def read_metadata(self, config: Config) -> Metadata:
        return read_metadata(config)

    @abstractmethod
    def prefetch(self, metadata: Metadata, route: Route) -> Prefetcher[WindowFuture]: ...

    @abstractmethod
    def explain_wait(self) -> str: ...

    def note_loss(self) -> None:  # noqa: B027
        """Notes that a slab was lost, so that the next request computes its window again and gets no lost result."""

    @abstractmethod
    def pause(self) -> None:
        """Releases threads, actors and shared memory, without waiting. Prefetchers go on when they are next used."""

    @abstractmethod
    def close(self) -> None:
        """Acts like `pause`, but also discards the prepared windows that `pause` keeps for a later loop."""
