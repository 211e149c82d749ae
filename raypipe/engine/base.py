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
from raypipe.plan.orders import Route
from raypipe.plan.tasks import PlannedWindow, Window
from raypipe.stages.metadata import Metadata
from raypipe.stages.opening import read_metadata
from raypipe.util.order_constants import TASK_BYTES

logger = logging.getLogger(__name__)

PATIENCE_SECONDS = 30.0
"""How long to wait for a window before saying so."""
_RANK_MIXTURE_BYTES = 2**30
"""Where each rank has its own copy of a mixture's windows, it prepares only one at a time beyond this."""

Blocks = Sequence[Block | SlabbedBlock]
Packed = tuple[Window, Blocks]


class WindowFuture(Protocol):
    """A window that was submitted."""

    def wait(self, timeout: float) -> bool:
        """Tell whether it is done, after waiting for at most so many seconds."""

    def result(self) -> Packed | None:
        """Once it is done, give its blocks or raise its error. None means that its epoch ended before it."""


Submitted = TypeVar("Submitted", bound=WindowFuture, covariant=True)


@dataclass
class _Pending(Generic[Submitted]):
    window: PlannedWindow
    """It becomes a `Window` once reading has told what it is."""
    future: Submitted
    task_bytes: list[int]
    tasks_so_far: int
    """A running count that includes its own tasks. A window with none counts as one."""


class Prefetcher(ABC, Generic[Submitted]):
    """The blocks of a route's windows, in order.

    Where only reading a window tells whether it is its epoch's last, the later ones are submitted as if it were not.
    If it is, they are withdrawn, and the next epoch's take their place.
    """

    step_rows: float | None = None
    """How many of its rows a step takes. Blocks may come in slabs only if this is set."""

    def __init__(self, engine: "Engine", metadata: Metadata, route: Route) -> None:
        engine.claim()
        self.read_ahead = engine.read_ahead
        """How many windows it prepares beyond the one that is asked for. With None, it decides that itself."""
        self._engine, self._metadata, self._route = engine, metadata, route
        self._requests: deque[_Pending[Submitted]] = deque()
        self._cursor = route.start
        """Where the first window that was not handed over starts."""
        self._frontier, self._unread = route.start, 0
        """Where the last window with a known end ends, and how many requests follow that one."""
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
        """How many of those are done. Any thread may ask."""
        return sum(request.future.wait(0) for request in tuple(self._requests))

    def peek(self, skip: int) -> Iterator[Packed]:
        """Give the windows after the first few, as far as they are ready and sound."""
        for request in islice(self._requests, skip, None):
            if (packed := _if_ready(request.future)) is None:
                return
            yield packed

    def prepare(self, count: int) -> None:
        """Have at least so many windows under way."""
        self._request_until(lambda: len(self._requests) >= count)

    def resume(self) -> None:
        """Submit again the windows that were given up in a pause of the engine."""
        count, self._given_up = self._given_up, 0
        self.prepare(count)

    @abstractmethod
    def submit(self, window: PlannedWindow) -> Submitted:
        """Start on the window that follows those under way."""

    @abstractmethod
    def close(self) -> None:
        """Give up the windows that are under way."""

    @abstractmethod
    def _withdraw(self, future: Any) -> None:
        """Take back the latest submission, which lies beyond the end of its epoch."""

    def _send_due(self) -> None:
        """Start on the windows that `submit` has only noted, unless they can wait for more."""

    def _pass(self, future: Any) -> None:
        """Note that a window is handed over."""

    @property
    def _tasks_ahead(self) -> int:
        """How many tasks it has under way beyond the first window's, when `read_ahead` is None."""
        return self._engine.parallelism

    def _give_up(self) -> None:
        """Forget all submissions. The windows are planned again from the first that was not handed over."""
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
        while self._unread and (packed := _if_ready((request := self._requests[-self._unread]).future)):
            request.window = window = packed[0]
            self._frontier, self._unread = window.next_cursor, self._unread - 1
            while window.is_last and self._unread:
                self._withdraw(self._requests.pop().future)
                self._unread -= 1

    def _has_enough(self) -> bool:
        if not self._requests:
            return False
        first, last, ahead = self._requests[0], self._requests[-1], len(self._requests) - 1
        if self.read_ahead is not None:
            return ahead >= self.read_ahead
        if last.window.epoch > first.window.epoch and self._frontier.epoch > last.window.epoch:
            return True  # With short epochs, or a validation set, work further ahead would be wasted.
        if last.tasks_so_far - first.tasks_so_far >= self._tasks_ahead:
            return True
        # Three more must fit: the next request, the window in use, and the one before it until Ray frees that.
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
    if not future.wait(0):
        return None
    try:
        return future.result()
    except Exception:
        if not _fails_again(future.result):
            raise
        return None  # The error is raised when the window's turn comes.


def _fails_again(work: Callable[[], object]) -> bool:
    """An error that does not come again was raised by a signal handler, and must not be put off."""
    try:
        work()
    except Exception:
        return True
    return False


def wait_patiently(wait: Callable[[float], bool], describe: Callable[[], str]) -> None:
    since = time.monotonic()
    while not wait(PATIENCE_SECONDS):
        logger.warning("Waited %.0f s for %s", time.monotonic() - since, describe())


class Engine(ABC):
    """An engine serves one loader. It can be used again after `pause` and after `close`."""

    parallelism: int
    read_ahead: int | None
    shares_memory = False
    """Whether blocks lie in Ray's object store, which a paused loader should give back."""
    cuts_slabs = False
    _process: int | None = None
    """The process that has its threads or its connection to Ray."""

    @property
    def is_inherited(self) -> bool:
        """Whether this process was forked from the one that uses the engine."""
        return self._process not in (None, os.getpid())

    def claim(self) -> None:
        """Tie the engine to this process. A fork copies no threads, so a child would wait for them for ever."""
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
        """How many windows the streams of a mixture prepare between them, beside the one that each is using."""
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
        """Note that a slab was lost, so that work which is done already is not shared again."""

    @abstractmethod
    def pause(self) -> None:
        """Let go of threads, actors and shared memory, without waiting. Prefetchers go on when they are next used."""

    @abstractmethod
    def close(self) -> None:
        """Do as `pause` does, but keep no work for a loop that may go on."""
