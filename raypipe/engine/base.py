"""What the two engines share: keeping a few windows under way, and handing them over in order."""

import logging
import math
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self, TypeVar

from raypipe.config import Config
from raypipe.pack.block import Block
from raypipe.pack.slabs import SlabbedBlock
from raypipe.plan.orders import Plan
from raypipe.plan.streamed import StreamedPlan
from raypipe.plan.tasks import Cursor, Window
from raypipe.stages.metadata import Metadata
from raypipe.stages.opening import read_metadata
from raypipe.util.order_constants import TASK_BYTES

logger = logging.getLogger(__name__)

PATIENCE_SECONDS = 30.0
"""How long to wait for a window before saying so."""
_RANK_MIXTURE_BYTES = 2**30
"""Where each rank has its own copy of a mixture's windows, it prepares only one at a time beyond this."""

Result = TypeVar("Result")
Blocks = Sequence[Block | SlabbedBlock]
Packed = tuple[Window, Blocks]


@dataclass
class Request:
    window: Window
    tasks_so_far: int
    """A running count that includes its own. A window with none counts as one."""
    handle: Any = None
    """What the engine needs to collect or cancel the work. None until it starts, and again after a pause."""


class Prefetcher(ABC):
    """The blocks of some windows, in order."""

    read_ahead: int | None
    """Windows that it prepares beyond the one that is asked for. With None it decides."""
    step_rows: float | None = None
    """How many of its rows a step takes. Only with this may blocks come in slabs."""

    def __iter__(self) -> Self:
        return self

    @abstractmethod
    def __next__(self) -> Packed: ...

    @property
    @abstractmethod
    def under_way(self) -> int:
        """Windows that were requested, and not yet handed over."""

    @property
    @abstractmethod
    def ready(self) -> int:
        """Those of them that are done."""

    def peek(self, skip: int) -> Iterator[Packed]:
        """After the first few, the next windows as far as they are ready. Only an engine with slabs gives any."""
        return iter(())

    @abstractmethod
    def prepare(self, count: int) -> None:
        """Have at least so many under way."""

    @abstractmethod
    def resume(self) -> None:
        """Start what is not started yet, or was given up in a pause of the engine."""

    @abstractmethod
    def close(self) -> None:
        """Give up the windows that are under way."""

    @abstractmethod
    def _is_ready(self, handle: Any) -> bool: ...


class WindowPrefetcher(Prefetcher):
    """For windows that are planned before they are read."""

    def __init__(self, engine: "Engine", metadata: Metadata, windows: Iterator[Window]) -> None:
        self._engine, self._metadata, self._windows = engine, metadata, windows
        self._parallelism, self.read_ahead, self._room = engine.parallelism, engine.read_ahead, engine.room
        self._requests: deque[Request] = deque()
        self._plan_error: Exception | None = None

    def __next__(self) -> Packed:
        self._request_until(self._has_enough)
        if not self._requests:
            raise self._plan_error or StopIteration
        blocks = wait_patiently(
            partial(self._collect, self._requests[0]), lambda: f"{self._describe()}. {self._engine.explain_wait()}"
        )
        return self._requests.popleft().window, blocks

    @property
    def under_way(self) -> int:
        return len(self._requests)

    @property
    def ready(self) -> int:
        return sum(request.handle is not None and self._is_ready(request.handle) for request in self._requests)

    def prepare(self, count: int) -> None:
        self._request_until(lambda: len(self._requests) >= count)

    def _request_until(self, is_enough: Callable[[], bool]) -> None:
        while not self._plan_error and not is_enough():
            try:
                self._add(next(self._windows))
            except StopIteration:
                break
            except Exception as error:
                # A user's sampler may fail for an epoch that the run never reaches.
                self._plan_error = error
        self.resume()

    def _add(self, window: Window) -> None:
        before = self._requests[-1].tasks_so_far if self._requests else 0
        self._requests.append(Request(window, before + max(len(window.tasks), 1)))

    def _has_enough(self) -> bool:
        if not self._requests:
            return False
        first, last, ahead = self._requests[0], self._requests[-1], len(self._requests) - 1
        if self.read_ahead is not None:
            return ahead >= self.read_ahead
        if last.window.epoch > first.window.epoch and last.window.is_last:
            return True  # With short epochs, or a validation set, work further ahead would be wasted.
        if last.tasks_so_far - first.tasks_so_far >= self._parallelism:
            return True
        # Three more must fit: the next request, the window in use, and the one before it until Ray frees that.
        return ahead > 0 and (ahead + 3) * sum(task.pieces.sizes.sum() for task in last.window.tasks) > self._room

    @abstractmethod
    def _collect(self, request: Request, timeout: float) -> Blocks | None:
        """The window's blocks, or None if they are not ready in time."""

    def _describe(self) -> str:
        window = self._requests[0].window
        shards = {int(shard) for task in window.tasks for shard in task.pieces.shards}
        example = self._metadata.shards[min(shards)].file
        return f"{window}, which reads {len(shards)} files such as {example}"


class StreamedPrefetcher(Prefetcher):
    """For the windows of a streamed plan, through all epochs. Only reading one tells where the next starts."""

    def __init__(self, engine: "Engine", plan: StreamedPlan, cursor: Cursor, read_ahead: int) -> None:
        self._engine, self._plan, self.read_ahead = engine, plan, read_ahead
        self._cursor = cursor
        """Of the first window that was not handed over."""
        self._handles: deque[Any] = deque()
        self._wanted = 0

    def __next__(self) -> Packed:
        self.prepare((self.read_ahead or 0) + 1)
        window, blocks = wait_patiently(self._collect, self._describe_wait)
        self._handles.popleft()
        self._cursor, self._wanted = window.next_cursor, self._wanted - 1
        return window, blocks

    @property
    def under_way(self) -> int:
        return self._wanted

    @property
    def ready(self) -> int:
        return sum(map(self._is_ready, self._handles))

    def prepare(self, count: int) -> None:
        self._wanted = max(self._wanted, count)
        self.resume()

    def resume(self) -> None:
        while len(self._handles) < self._wanted:
            self._handles.append(self._start())

    @abstractmethod
    def _start(self) -> Any:
        """The window after those that are under way."""

    @abstractmethod
    def _collect(self, timeout: float) -> Packed | None:
        """The first of them, or None if it is not ready in time."""

    def _describe(self) -> str:
        cursor = self._cursor
        return f"window {cursor.window} of epoch {cursor.epoch}, which streams files such as {self._plan.example}"

    def _describe_wait(self) -> str:
        resume = "A resume first decodes the open files up to their places."
        return f"{self._describe()}. {resume} {self._engine.explain_wait()}"


def wait_patiently(collect: Callable[[float], Result | None], describe: Callable[[], str]) -> Result:
    since = time.monotonic()
    while (result := collect(PATIENCE_SECONDS)) is None:
        logger.warning("Waited %.0f s for %s", time.monotonic() - since, describe())
    return result


class Engine(ABC):
    """Serves one loader. It can be used again after `pause` and after `close`."""

    parallelism: int
    read_ahead: int | None
    shares_memory = False
    """Whether blocks lie in Ray's object store, which a paused loader should give back."""
    cuts_slabs = False

    @property
    def room(self) -> float:
        """The bytes that a loader's windows may take up together."""
        return math.inf

    def count_ahead(self, window_bytes: list[int]) -> int:
        """How many windows the streams of a mixture prepare between them, beside the one that each is using."""
        if self.read_ahead is not None:
            return self.read_ahead
        tasks = -(-max(window_bytes) // TASK_BYTES)
        fitting = ((self.room if self.shares_memory else _RANK_MIXTURE_BYTES) - sum(window_bytes)) / max(
            window_bytes
        ) - 2
        return max(int(min(self.parallelism // tasks, fitting)), 1)

    def read_metadata(self, config: Config) -> Metadata:
        return read_metadata(config)

    def follow(self, metadata: Metadata, plan: Plan, cursor: Cursor) -> Prefetcher:
        """A plan's windows from the cursor's on, through all epochs."""
        if isinstance(plan, StreamedPlan):
            return self.prefetch_streamed(metadata, plan, cursor)
        return self.prefetch(metadata, plan.onwards(cursor))

    @abstractmethod
    def prefetch(self, metadata: Metadata, windows: Iterator[Window]) -> Prefetcher: ...

    @abstractmethod
    def prefetch_streamed(self, metadata: Metadata, plan: StreamedPlan, cursor: Cursor) -> Prefetcher: ...

    @abstractmethod
    def explain_wait(self) -> str: ...

    def note_loss(self) -> None:  # noqa: B027
        """A slab was lost, so work that is done already must not be shared again."""

    @abstractmethod
    def pause(self) -> None:
        """Let go of threads, actors and shared memory, without waiting. Prefetchers go on when they are next used."""

    @abstractmethod
    def close(self) -> None:
        """Like `pause`, but no work is kept for a loop that may go on."""
