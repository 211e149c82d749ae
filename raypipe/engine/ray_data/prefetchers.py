"""A rank's requests to the hub. It plans its own windows, and the hub recognises those that ranks share."""

from collections import deque
from collections.abc import Iterator
from itertools import count, islice
from typing import TYPE_CHECKING, Any

import ray

from raypipe.engine.base import Blocks, Packed, Request, StreamedPrefetcher, WindowPrefetcher
from raypipe.engine.ray_data.dataset import SharedMetadata
from raypipe.engine.ray_data.execution import WindowRange
from raypipe.engine.ray_data.handles import Handle
from raypipe.engine.ray_data.ranges import PlannedRange, in_ranges
from raypipe.engine.ray_data.registry import Holder, streamed_id
from raypipe.engine.ray_data.streamed import StreamedJob
from raypipe.plan.orders import Plan
from raypipe.plan.streamed import StreamedPlan
from raypipe.plan.tasks import Cursor, Task, Window
from raypipe.stages.metadata import Metadata
from raypipe.util.digest import digest

if TYPE_CHECKING:
    from raypipe.engine.ray_data.reader import RayEngine

_AHEAD_A_WINDOW = 8
"""A call covers one window for so many that are under way before them, as its answer waits for the last."""
_prefetcher_ids = count()


class RayPrefetcher(WindowPrefetcher):
    _engine: "RayEngine"

    def __init__(self, engine: "RayEngine", metadata: Metadata, windows: Iterator[Window], plan: Plan | None) -> None:
        """With the plan that the windows follow, it shares them with ranks that started elsewhere."""
        self._id = next(_prefetcher_ids)
        self._places: deque[tuple[PlannedRange, int]] = deque()
        """Where each requested window lies in its range."""
        self._shared: SharedMetadata | None = None
        self._behind = engine.count_behind(metadata, plan.order.window_bytes) if plan else 0
        self._passed: deque[tuple[str, range, int]] = deque()
        """The latest windows that were handed over, which are kept for slower ranks: range, call and place in that."""
        self._current: str | None = None
        self._reached: tuple[object, ...] = ()
        """A range and a window in it, which the hub is told with the next call."""
        super().__init__(engine, metadata, in_ranges(windows, plan, metadata.id, self._places))

    @property
    def _holder(self) -> Holder:
        return Holder(self._engine.reader, self._id)

    def resume(self) -> None:
        """The last few may be held back, until there are enough for a call."""
        firsts: dict[str, int] = {}
        start = len(self._requests)
        while start and self._requests[start - 1].handle is None:
            start -= 1
        while start < len(self._requests):
            planned, index = self._places[start]
            wanted = range(index, min(index + max(start // _AHEAD_A_WINDOW, 1), planned.stop))
            if start + len(wanted) > len(self._requests):
                break
            answer = self._ask(planned.id, [self._share(planned)], firsts.setdefault(planned.id, index), wanted)
            for handle in Handle.for_each(answer, wanted):
                self._requests[start].handle, start = handle, start + 1

    def _ask(self, *asked: object) -> Any:
        broker, reached, self._reached = self._engine.broker, self._reached, ()
        return (broker.reach_and_ask if reached else broker.windows).remote(self._holder, *reached, *asked)

    def _share(self, planned: PlannedRange) -> Any:
        self._shared = self._shared or SharedMetadata.of(self._metadata)
        if planned.shared is None:
            tasks = [list[Task]()] * planned.skipped + [window.tasks for window in planned.windows]
            cut = self._engine.choose_cut(self._metadata, self.step_rows)
            planned.shared = ray.put(WindowRange(self._shared, tasks, self._parallelism, cut))
        return planned.shared

    def peek(self, skip: int) -> Iterator[Packed]:
        for request in islice(self._requests, skip, None):
            if request.handle is None or (blocks := request.handle.peek(request.window)) is None:
                return
            yield request.window, blocks

    def _is_ready(self, handle: Handle) -> bool:
        return handle.is_ready

    def _collect(self, request: Request, timeout: float) -> Blocks | None:
        blocks = self._engine.fetch(lambda: request.handle.blocks(request.window, timeout), self.resume, self._describe)
        if blocks is None:
            return None
        self._passed.append((self._places.popleft()[0].id, request.handle.windows, request.handle.place))
        if len(self._passed) > self._behind:
            self._let_go_before(*self._passed.popleft())
        return blocks

    def _let_go_before(self, range_id: str, call: range, place: int) -> None:
        if self._current not in (None, range_id):
            self._engine.tell("release", self._holder, self._current)
        self._current = range_id
        # An answer keeps all its windows alive. And where memory is not short, one message does for several answers.
        if place == 0 and any(index % max(self._behind // 2, 1) == 0 for index in call):
            if self._behind:
                self._reached = range_id, call.start
            else:
                self._engine.tell("reach", self._holder, range_id, call.start)

    def drop_handles(self) -> None:
        self._shared = None
        for request in self._requests:
            request.handle = None
        for planned, _ in self._places:
            planned.shared = None

    def close(self) -> None:
        self._engine.tell("release_all", self._holder)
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

    def _start(self) -> tuple[Any, Handle]:
        broker, cut = self._engine.broker, self._engine.choose_cut(self._metadata, self.step_rows)
        if self._job is None:
            self._job = ray.put(StreamedJob(SharedMetadata.of(self._metadata), self._plan, self._engine.parallelism))
        before = self._latest or self._cursor
        self._latest = broker.read_streamed.remote(self._holder, self._data_id, [self._job], cut, before)
        (handle,) = Handle.for_each(broker.streamed_blocks.remote(self._data_id, self._latest), range(1))
        return self._latest, handle

    def peek(self, skip: int) -> Iterator[Packed]:
        for read, handle in islice(self._handles, skip, None):
            if not handle.is_ready or (blocks := handle.peek(window := ray.get(read))) is None:
                return
            yield window, blocks

    def _is_ready(self, handle: tuple[Any, Handle]) -> bool:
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
