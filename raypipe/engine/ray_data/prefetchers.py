"""A rank's requests to the hub. It plans its own windows, and the hub recognises those that ranks share."""

import weakref
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import TYPE_CHECKING, Any

import ray
from ray.exceptions import RayError

from raypipe.engine.base import Packed, Request, StreamedPrefetcher, WindowPrefetcher
from raypipe.engine.ray_data.dataset import SharedMetadata
from raypipe.engine.ray_data.execution import WindowRange
from raypipe.engine.ray_data.registry import Holder
from raypipe.engine.ray_data.streamed import StreamedJob, streamed_id
from raypipe.engine.ray_data.task_result import TaskResult
from raypipe.pack.block import Block
from raypipe.plan.streamed import StreamedPlan
from raypipe.plan.tasks import Cursor, Window
from raypipe.stages.metadata import Metadata
from raypipe.util.digest import digest

if TYPE_CHECKING:
    from raypipe.engine.ray_data.reader import RayEngine

_RANGE_WINDOWS = 128
"""Ray Data plans all of an execution's tasks before it runs the first, so a long run is many executions."""
_prefetcher_ids = count()


@dataclass
class _PlannedRange:
    """A `WindowRange` as its reader keeps it."""

    id: str
    windows: list[Window]
    shared: Any = None
    """The reference through which the hub reads it, if it needs to."""


@dataclass
class _Handle:
    answer: Any
    """The hub's, with the number and block reference of each of a window's tasks."""
    pulls: list[Future[Any]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.answer.future().add_done_callback(partial(_pull, weakref.ref(self)))

    @property
    def is_ready(self) -> bool:
        return bool(self.pulls) and all(pull.done() for pull in self.pulls)

    def blocks(self, window: Window, timeout: float) -> list[Block] | None:
        """None if the hub should be asked again."""
        if (numbered := ray.get(self.answer, timeout=timeout)) is None:
            return None
        results = list(map(TaskResult.from_table, ray.get([reference for _, reference in numbered], timeout=timeout)))
        if [result.number for result in results] != [number for number, _ in numbered]:
            raise RuntimeError(f"Ray Data delivered the blocks of {window} out of order.")
        return [result.get() for result in results]


class RayPrefetcher(WindowPrefetcher):
    _engine: "RayEngine"

    def __init__(self, engine: "RayEngine", metadata: Metadata, windows: Iterator[Window]) -> None:
        self._id = next(_prefetcher_ids)
        self._places: deque[tuple[_PlannedRange, int]] = deque()
        """Where each requested window lies in its range."""
        self._shared: SharedMetadata | None = None
        self._current: str | None = None
        self._firsts: dict[str, int] = {}
        """For each range, the first of the windows that are being asked for together."""
        super().__init__(engine, metadata, _in_ranges(windows, metadata.id, self._places))

    @property
    def _holder(self) -> Holder:
        return Holder(self._engine.reader, self._id)

    def resume(self) -> None:
        self._firsts.clear()
        super().resume()

    def _start(self, request: Request) -> None:
        planned, index = self._places[next(n for n, other in enumerate(self._requests) if other is request)]
        self._shared = self._shared or SharedMetadata.of(self._metadata)
        if planned.shared is None:
            planned.shared = ray.put(
                WindowRange(self._shared, [window.tasks for window in planned.windows], self._parallelism)
            )
        hub, first = self._engine.hub, self._firsts.setdefault(planned.id, index)
        request.handle = _Handle(hub.window.remote(self._holder, planned.id, [planned.shared], first, index))

    def _is_ready(self, handle: _Handle) -> bool:
        return handle.is_ready

    def _collect(self, request: Request, timeout: float) -> list[Block] | None:
        blocks = self._engine.fetch(lambda: request.handle.blocks(request.window, timeout), self.resume, self._describe)
        if blocks is None:
            return None
        planned, index = self._places.popleft()
        if self._current not in (None, planned.id):
            self._engine.tell("release", self._holder, self._current)
        self._current = planned.id
        self._engine.tell("reach", self._holder, planned.id, index)
        return blocks

    def drop_handles(self) -> None:
        self._shared = None
        for request in self._requests:
            request.handle = None
        for planned, _ in self._places:
            planned.shared = None

    def close(self) -> None:
        for range_id in {self._current, *(planned.id for planned, _ in self._places)} - {None}:
            self._engine.tell("release", self._holder, range_id)
        self._requests.clear()
        self._places.clear()


class RayStreamedPrefetcher(StreamedPrefetcher):
    _engine: "RayEngine"

    def __init__(self, engine: "RayEngine", metadata: Metadata, plan: StreamedPlan, cursor: Cursor) -> None:
        # A window lies in the store as records and as a block. Beside those ahead, three must fit, as counted ones do.
        fitting = min(engine.room // (2 * plan.order.window_bytes) - 3, engine.parallelism)
        super().__init__(engine, plan, cursor, max(int(fitting), 1) if engine.read_ahead is None else engine.read_ahead)
        self._id, self._metadata, self._data_id = next(_prefetcher_ids), metadata, digest(metadata.id, plan.id)
        self._job: Any = None
        self._latest: Any = None
        """The hub's answer for the latest window that was asked for, which tells where the next starts."""
        self._in_use: Window | None = None

    @property
    def _holder(self) -> Holder:
        return Holder(self._engine.reader, self._id)

    def _start(self) -> tuple[Any, _Handle]:
        hub = self._engine.hub
        if self._job is None:
            self._job = ray.put(StreamedJob(SharedMetadata.of(self._metadata), self._plan, self._engine.parallelism))
        self._latest = hub.read_streamed.remote(self._holder, self._data_id, [self._job], self._latest or self._cursor)
        return self._latest, _Handle(hub.streamed_blocks.remote(self._data_id, self._latest))

    def _is_ready(self, handle: tuple[Any, _Handle]) -> bool:
        return handle[1].is_ready

    def _collect(self, timeout: float) -> Packed | None:
        def attempt() -> Packed | None:
            read, handle = self._handles[0]
            if isinstance(window := ray.get(read, timeout=timeout), Exception):
                raise window
            return None if window is None or (blocks := handle.blocks(window, timeout)) is None else (window, blocks)

        if packed := self._engine.fetch(attempt, self.resume, self._describe):
            # The window before is let go only now, as it has the open files until the next takes them over.
            if done := self._in_use:
                self._engine.tell(
                    "release", self._holder, streamed_id(self._data_id, done.epoch, done.index, done.repacking)
                )
            self._in_use = packed[0]
        return packed

    def drop_handles(self) -> None:
        self._job = self._latest = None
        self._handles.clear()

    def close(self) -> None:
        self._engine.tell("release_all", self._holder)
        self._wanted = 0
        self.drop_handles()


def _in_ranges(
    windows: Iterator[Window], metadata_id: str, places: deque[tuple[_PlannedRange, int]]
) -> Iterator[Window]:
    """The same windows, noting for each its place in a range. Ranks that start apart meet at a range's end."""
    while True:
        members = []
        for window in windows:
            members.append(window)
            if window.is_last or (window.index + 1) % _RANGE_WINDOWS == 0:
                break
        if not members:
            return
        planned = _PlannedRange(
            digest(metadata_id, members[0].epoch, [(w.id, w.lengths_only) for w in members]), members
        )
        for index, window in enumerate(members):
            places.append((planned, index))
            yield window


def _pull(handle: weakref.ref[_Handle], answer: Future[Any]) -> None:
    """Bring a window's blocks to this node before they are needed. `_collect` reports whatever goes wrong."""
    with suppress(RayError):
        if (held := handle()) and ray.is_initialized():
            held.pulls = [reference.future() for _, reference in answer.result() or ()]
