"""A rank's requests to the hub. It plans its own windows, and the hub recognises those that ranks share."""

import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import count, islice
from typing import TYPE_CHECKING, Any

import ray
from ray.exceptions import GetTimeoutError, ObjectLostError, RayError
from ray.experimental import get_object_locations

from raypipe.engine.base import Blocks, Packed, Request, StreamedPrefetcher, WindowPrefetcher
from raypipe.engine.ray_data.dataset import SharedMetadata
from raypipe.engine.ray_data.execution import WindowRange
from raypipe.engine.ray_data.registry import Holder, streamed_id
from raypipe.engine.ray_data.streamed import StreamedJob
from raypipe.engine.ray_data.task_result import TaskResult
from raypipe.plan.orders import Plan
from raypipe.plan.streamed import StreamedPlan
from raypipe.plan.tasks import Cursor, Repacking, Task, Window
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
    skipped: int
    """How many of the range's windows lie before these."""
    shared: Any = None
    """The reference through which the hub reads it, if it needs to."""


@dataclass
class _Handle:
    answer: Any
    """The hub's, with the number and block reference of each of a window's tasks."""
    pulls: list[Future[Any]] = field(default_factory=list)
    numbers: list[int] = field(default_factory=list)
    _blocks: Blocks | None = None

    def __post_init__(self) -> None:
        self.answer.future().add_done_callback(partial(_pull, weakref.ref(self)))

    @property
    def is_ready(self) -> bool:
        return bool(self.pulls) and all(pull.done() for pull in self.pulls)

    def blocks(self, window: Window, timeout: float) -> Blocks | None:
        """None if the hub should be asked again."""
        if self._blocks is None:
            if self.is_ready and not any(pull.exception() for pull in self.pulls):
                numbers, stored = self.numbers, [pull.result() for pull in self.pulls]
            elif (numbered := ray.get(self.answer, timeout=timeout)) is None:
                return None
            else:
                numbers = [number for number, _ in numbered]
                stored = _get_finished([reference for _, reference in numbered], timeout)
            results = [one if isinstance(one, TaskResult) else TaskResult.from_table(one) for one in stored]
            if [result.number for result in results] != numbers:
                raise RuntimeError(f"Ray Data delivered the blocks of {window} out of order.")
            self._blocks = [result.get() for result in results]
        return self._blocks

    def peek(self, window: Window) -> Blocks | None:
        """None unless they are ready, in slabs and sound. An error is raised only in its turn."""
        if self.is_ready and all(not pull.exception() and _has_slabs(pull.result()) for pull in self.pulls):
            return self.blocks(window, 0)
        return None


class RayPrefetcher(WindowPrefetcher):
    _engine: "RayEngine"

    def __init__(self, engine: "RayEngine", metadata: Metadata, windows: Iterator[Window], plan: Plan | None) -> None:
        """With the plan that the windows follow, it shares them with ranks that started elsewhere."""
        self._id = next(_prefetcher_ids)
        self._places: deque[tuple[_PlannedRange, int]] = deque()
        """Where each requested window lies in its range."""
        self._shared: SharedMetadata | None = None
        self._behind = engine.count_behind(metadata, plan.order.window_bytes) if plan else 0
        self._passed: deque[tuple[str, int]] = deque()
        """The places of the latest windows that were handed over. They are still kept for slower ranks."""
        self._current: str | None = None
        self._firsts: dict[str, int] = {}
        """For each range, the first of the windows that are being asked for together."""
        super().__init__(engine, metadata, _in_ranges(windows, metadata.id, self._places, partial(_earlier, plan)))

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
            tasks = [list[Task]()] * planned.skipped + [window.tasks for window in planned.windows]
            cut = self._engine.choose_cut(self._metadata, self.step_rows)
            planned.shared = ray.put(WindowRange(self._shared, tasks, self._parallelism, cut))
        broker, first = self._engine.broker, self._firsts.setdefault(planned.id, index)
        request.handle = _Handle(broker.window.remote(self._holder, planned.id, [planned.shared], first, index))

    def peek(self, skip: int) -> Iterator[Packed]:
        for request in islice(self._requests, skip, None):
            if request.handle is None or (blocks := request.handle.peek(request.window)) is None:
                return
            yield request.window, blocks

    def _is_ready(self, handle: _Handle) -> bool:
        return handle.is_ready

    def _collect(self, request: Request, timeout: float) -> Blocks | None:
        blocks = self._engine.fetch(lambda: request.handle.blocks(request.window, timeout), self.resume, self._describe)
        if blocks is None:
            return None
        planned, index = self._places.popleft()
        self._passed.append((planned.id, index))
        if len(self._passed) > self._behind:
            self._let_go_before(*self._passed.popleft())
        return blocks

    def _let_go_before(self, range_id: str, index: int) -> None:
        if self._current not in (None, range_id):
            self._engine.tell("release", self._holder, self._current)
        self._current = range_id
        if index % max(self._behind // 2, 1) == 0:  # Where memory is not short, one call does for several windows.
            self._engine.tell("reach", self._holder, range_id, index)

    def drop_handles(self) -> None:
        self._shared = None
        for request in self._requests:
            request.handle = None
        for planned, _ in self._places:
            planned.shared = None

    def close(self) -> None:
        held = {self._current, *(range_id for range_id, _ in self._passed), *(one.id for one, _ in self._places)}
        for range_id in held - {None}:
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
        self._behind = engine.count_behind(metadata, 2 * plan.order.window_bytes)
        self._passed: deque[Window] = deque()

    @property
    def _holder(self) -> Holder:
        return Holder(self._engine.reader, self._id)

    def _start(self) -> tuple[Any, _Handle]:
        broker, cut = self._engine.broker, self._engine.choose_cut(self._metadata, self.step_rows)
        if self._job is None:
            self._job = ray.put(StreamedJob(SharedMetadata.of(self._metadata), self._plan, self._engine.parallelism))
        before = self._latest or self._cursor
        self._latest = broker.read_streamed.remote(self._holder, self._data_id, [self._job], cut, before)
        return self._latest, _Handle(broker.streamed_blocks.remote(self._data_id, self._latest))

    def peek(self, skip: int) -> Iterator[Packed]:
        for read, handle in islice(self._handles, skip, None):
            if not handle.is_ready or (blocks := handle.peek(window := ray.get(read))) is None:
                return
            yield window, blocks

    def _is_ready(self, handle: tuple[Any, _Handle]) -> bool:
        return handle[1].is_ready

    def _collect(self, timeout: float) -> Packed | None:
        def attempt() -> Packed | None:
            read, handle = self._handles[0]
            if isinstance(window := ray.get(read, timeout=timeout), Exception):
                raise window
            return None if window is None or (blocks := handle.blocks(window, timeout)) is None else (window, blocks)

        if packed := self._engine.fetch(attempt, self.resume, self._describe):
            # The window before is let go no sooner, as it has the open files until the next takes them over.
            self._passed.append(packed[0])
            if len(self._passed) > 1 + self._behind:
                self._engine.tell("release", self._holder, streamed_id(self._data_id, self._passed.popleft()))
        return packed

    def drop_handles(self) -> None:
        self._job = self._latest = None
        self._handles.clear()

    def close(self) -> None:
        self._engine.tell("release_all", self._holder)
        self._wanted = 0
        self.drop_handles()


def _in_ranges(
    windows: Iterator[Window],
    metadata_id: str,
    places: deque[tuple[_PlannedRange, int]],
    earlier: Callable[[Window], Iterable[Window]],
) -> Iterator[Window]:
    """The same windows, noting for each its place in a range."""
    while True:
        members = []
        for window in windows:
            members.append(window)
            if window.is_last or (window.index + 1) % _RANGE_WINDOWS == 0 or _is_partly_used(window):
                break
        if not members:
            return
        ids = [(window.id, window.lengths_only) for window in (*earlier(members[0]), *members)]
        planned = _PlannedRange(digest(metadata_id, members[0].epoch, ids), members, len(ids) - len(members))
        for index, window in enumerate(members, planned.skipped):
            places.append((planned, index))
            yield window


def _earlier(plan: Plan | None, window: Window) -> Iterable[Window]:
    """Those before it in its range. They count towards the range's id, so that this is the same from any start."""
    if plan is None or _is_partly_used(window) or not (count := window.index % _RANGE_WINDOWS):
        return ()
    repacking = window.repacking and Repacking(window.repacking.seq_len)
    return islice(plan.onwards(Cursor(window.epoch, window.index - count, repacking=repacking)), count)


def _is_partly_used(window: Window) -> bool:
    """As when `seq_len` changed within it. A rank that starts later does not know of that."""
    return bool(window.repacking and window.repacking.used)


def _get_finished(references: list[Any], timeout: float) -> list[Any]:
    """Blocks that are late and on no node count as lost, so that the hub makes them anew.

    Ray's own repair runs the task as it was, and waits for ever if the CPU that it reserved has gone with the node.
    """
    try:
        return ray.get(references, timeout=timeout)
    except GetTimeoutError:
        _, late = ray.wait(references, num_returns=len(references), timeout=0)
        for reference, location in get_object_locations(late, int(1000 * timeout)).items():
            if not location["node_ids"]:
                raise ObjectLostError(reference.hex(), None, "") from None
        raise


def _has_slabs(stored: object) -> bool:
    return isinstance(stored, TaskResult) and not stored.error


def _pull(handle: weakref.ref[_Handle], answer: Future[Any]) -> None:
    """Bring a window's blocks or summaries to this node before they are needed. `_collect` reports what goes wrong."""
    with suppress(RayError):
        if (held := handle()) and ray.is_initialized():
            held.numbers = [number for number, _ in answer.result() or ()]
            held.pulls = [reference.future() for _, reference in answer.result() or ()]
