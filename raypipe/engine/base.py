"""What the two engines share: keeping a few windows under way, and handing them over in order."""

import logging
import math
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from raypipe.config import Config
from raypipe.pack.block import Block
from raypipe.plan.tasks import Window
from raypipe.stages.metadata import Metadata, read_metadata

logger = logging.getLogger(__name__)

PATIENCE_SECONDS = 30.0
"""How long to wait for a window before saying so."""


@dataclass
class Request:
    window: Window
    handle: Any = None
    """What the engine needs to collect or cancel the work. None until it starts, and again after a pause."""


class WindowPrefetcher(ABC):
    """The blocks of some windows, in order."""

    _room = math.inf
    """Bytes that its windows may take up together."""

    def __init__(self, metadata: Metadata, windows: Iterator[Window], parallelism: int, read_ahead: int | None) -> None:
        self._metadata, self._windows = metadata, windows
        self._parallelism, self._read_ahead = parallelism, read_ahead
        self._requests: deque[Request] = deque()
        self._plan_error: Exception | None = None

    def __iter__(self) -> "WindowPrefetcher":
        return self

    def __next__(self) -> tuple[Window, list[Block]]:
        self._request_more()
        if not self._requests:
            raise self._plan_error or StopIteration
        request, since = self._requests[0], time.monotonic()
        while (blocks := self._collect(request, PATIENCE_SECONDS)) is None:
            shards = {int(shard) for task in request.window.tasks for shard in task.pieces.shards}
            logger.warning(
                "Waited %.0f s for %s, which reads %d files such as %s. %s",
                *(time.monotonic() - since, request.window, len(shards), self._metadata.shards[min(shards)].file),
                self._explain_wait(),
            )
        self._requests.popleft()
        return request.window, blocks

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

    @abstractmethod
    def _explain_wait(self) -> str: ...

    @abstractmethod
    def close(self) -> None:
        """Give up the windows that are under way."""


class Engine(ABC):
    """Serves one loader. It can be used again after `pause` and after `close`."""

    shares_memory = False
    """Whether blocks lie in Ray's object store, which a paused loader should give back."""

    def read_metadata(self, config: Config) -> Metadata:
        return read_metadata(config)

    @abstractmethod
    def prefetch(self, metadata: Metadata, windows: Iterator[Window]) -> WindowPrefetcher: ...

    @abstractmethod
    def pause(self) -> None:
        """Let go of threads, actors and shared memory, without waiting. Prefetchers go on when they are next used."""

    @abstractmethod
    def close(self) -> None:
        """Like `pause`, but no work is kept for a loop that may go on."""
