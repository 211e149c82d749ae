"""What the two engines share: keeping a few windows under way, and handing them over in order."""

import logging
import math
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Self, TypeVar

from raypipe.config import Config
from raypipe.pack.block import Block
from raypipe.plan.orders import Plan
from raypipe.plan.streamed import StreamedPlan
from raypipe.plan.tasks import Cursor, Window
from raypipe.stages.metadata import Metadata, read_metadata

logger = logging.getLogger(__name__)

PATIENCE_SECONDS = 30.0
"""How long to wait for a window before saying so."""

Result = TypeVar("Result")
Packed = tuple[Window, list[Block]]


@dataclass
class Request:
    window: Window
    handle: Any = None
    """What the engine needs to collect or cancel the work. None until it starts, and again after a pause."""


class Prefetcher(ABC):
    """The blocks of some windows, in order."""

    def __iter__(self) -> Self:
        return self

    @abstractmethod
    def __next__(self) -> Packed: ...

    @abstractmethod
    def resume(self) -> None:
        """Start again what a pause of the engine gave up."""

    @abstractmethod
    def close(self) -> None:
        """Give up the windows that are under way."""


class WindowPrefetcher(Prefetcher):
    """For windows that are planned before they are read."""

    _room = math.inf
    """Bytes that its windows may take up together."""

    def __init__(self, engine: "Engine", metadata: Metadata, windows: Iterator[Window]) -> None:
        self._engine, self._metadata, self._windows = engine, metadata, windows
        self._parallelism, self._read_ahead = engine.parallelism, engine.read_ahead
        self._requests: deque[Request] = deque()
        self._plan_error: Exception | None = None

    def __next__(self) -> Packed:
        self._request_more()
        if not self._requests:
            raise self._plan_error or StopIteration
        blocks = _wait(
            partial(self._collect, self._requests[0]), lambda: f"{self._describe()}. {self._engine.explain_wait()}"
        )
        return self._requests.popleft().window, blocks

    def resume(self) -> None:
        for request in self._requests:
            if request.handle is None:
                self._start(request)

    def _request_more(self) -> None:
        while not self._plan_error and not (self._requests and self._has_enough(list(self._requests)[1:])):
            try:
                self._requests.append(Request(next(self._windows)))
            except StopIteration:
                break
            except Exception as error:
                # A user's sampler may fail for an epoch that the run never reaches.
                self._plan_error = error
        self.resume()

    def _has_enough(self, ahead: list[Request]) -> bool:
        if self._read_ahead is not None:
            return len(ahead) >= self._read_ahead
        if ahead and ahead[-1].window.is_last and ahead[-1].window.epoch > self._requests[0].window.epoch:
            return True  # With short epochs, or a validation set, work further ahead would be wasted.
        # Three more must fit: the next request, the window in use, and the one before it until Ray frees that.
        if ahead and (len(ahead) + 3) * sum(task.pieces.sizes.sum() for task in ahead[-1].window.tasks) > self._room:
            return True
        return sum(max(len(request.window.tasks), 1) for request in ahead) >= self._parallelism

    @abstractmethod
    def _start(self, request: Request) -> None: ...

    @abstractmethod
    def _collect(self, request: Request, timeout: float) -> list[Block] | None:
        """The window's blocks, or None if they are not ready in time."""

    def _describe(self) -> str:
        window = self._requests[0].window
        shards = {int(shard) for task in window.tasks for shard in task.pieces.shards}
        example = self._metadata.shards[min(shards)].file
        return f"{window}, which reads {len(shards)} files such as {example}"


class StreamedPrefetcher(Prefetcher):
    """For the windows of a streamed plan, through all epochs. Only reading one tells where the next starts."""

    def __init__(self, engine: "Engine", plan: StreamedPlan, cursor: Cursor, read_ahead: int) -> None:
        self._engine, self._plan, self._read_ahead = engine, plan, read_ahead
        self._cursor = cursor
        """Of the first window that was not handed over."""
        self._handles: deque[Any] = deque()
        self._is_started = False

    def __next__(self) -> Packed:
        self._is_started = True
        self.resume()
        window, blocks = _wait(self._collect, self._describe_wait)
        self._handles.popleft()
        self._cursor = window.next_cursor
        return window, blocks

    def resume(self) -> None:
        while self._is_started and len(self._handles) <= self._read_ahead:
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


def _wait(collect: Callable[[float], Result | None], describe: Callable[[], str]) -> Result:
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

    @abstractmethod
    def pause(self) -> None:
        """Let go of threads, actors and shared memory, without waiting. Prefetchers go on when they are next used."""

    @abstractmethod
    def close(self) -> None:
        """Like `pause`, but no work is kept for a loop that may go on."""
