"""A rank's side of the `ray` engine. It plans its own windows, and the hub recognises those that ranks share."""

import math
import pickle
import time
import uuid
import weakref
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any

import ray
from ray.exceptions import ActorUnavailableError, GetTimeoutError, ObjectLostError, RayActorError, RayError

from raypipe.config import Config
from raypipe.engine.base import Engine, Request, WindowPrefetcher
from raypipe.engine.ray_data.dataset import SharedMetadata
from raypipe.engine.ray_data.execution import WindowRange
from raypipe.engine.ray_data.hub import Hub
from raypipe.engine.ray_data.registry import Holder
from raypipe.engine.ray_data.start import init_ray
from raypipe.engine.ray_data.task_result import TaskResult
from raypipe.pack.block import Block
from raypipe.plan.tasks import Window
from raypipe.stages.metadata import Metadata, without_order
from raypipe.util.digest import digest

NAMESPACE = "raypipe"
_RANGE_WINDOWS = 128
"""Ray Data plans all of an execution's tasks before it runs the first, so a long run is many executions."""
_MOST_DEFAULT_TASKS = 64
_STORE_SHARE = 0.7
"""Ray starts to spill when an object store is 0.8 full."""
_RETRY_SECONDS = (0, 0.2, 1, 2, 5, 10, 20, 30, 60)
"""Between attempts to reach a hub. Ray hands out the name of one on a lost node until it has noticed the loss."""
_prefetcher_ids = count()
_HUB_LOST = (RayActorError, ActorUnavailableError, ObjectLostError)


class RayEngine(Engine):
    shares_memory = True

    def __init__(self, parallelism: int | None, read_ahead: int | None, world_size: int) -> None:
        init_ray(include_dashboard=False)
        cpus = int(ray.cluster_resources().get("CPU", 1))
        self.parallelism = parallelism or max(min(cpus, max(4, world_size // 4), _MOST_DEFAULT_TASKS), 1)
        self.read_ahead = read_ahead
        self.reader = ""
        self._world_size = world_size
        self._worker = ray.get_runtime_context().get_worker_id()
        self._hub: Any = None
        self._prefetchers: weakref.WeakSet[RayPrefetcher] = weakref.WeakSet()

    @property
    def hub(self) -> Any:
        if self._hub is None:
            # Outside the trainers' placement group, and on this node: it dies with this process in any case.
            options: dict[str, Any] = {"num_cpus": 0, "scheduling_strategy": "DEFAULT", "max_concurrency": 10**6}
            options["label_selector"] = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
            name = f"hub-{ray.get_runtime_context().get_job_id()}"
            self._hub = ray.remote(Hub).options(name=name, namespace=NAMESPACE, get_if_exists=True, **options).remote()
            self.reader = uuid.uuid4().hex
            self._hub.join.remote(self.reader, [ray.put(None)], self._hub)
        return self._hub

    def read_metadata(self, config: Config) -> Metadata:
        if self._world_size == 1:
            return super().read_metadata(config)
        shared = without_order(config)
        for pause in _RETRY_SECONDS:
            try:
                answer = ray.get(self.hub.metadata.remote(self._worker, digest(shared.model_dump_json()), shared))
                return pickle.loads(answer) if answer else super().read_metadata(config)
            except _HUB_LOST:
                self.close()
                time.sleep(pause)
        return super().read_metadata(config)

    def prefetch(self, metadata: Metadata, windows: Iterator[Window]) -> WindowPrefetcher:
        self._prefetchers.add(prefetcher := RayPrefetcher(self, metadata, windows))
        return prefetcher

    def tell(self, method: str, *arguments: object) -> None:
        """A message that needs no answer, and no hub if there is none. Calling into a stopped Ray would start one."""
        if self._hub is not None and ray.is_initialized() and ray.get_runtime_context().get_worker_id() == self._worker:
            getattr(self._hub, method).remote(*arguments)

    def pause(self) -> None:
        self._leave(linger=True)

    def close(self) -> None:
        self._leave(linger=False)

    def _leave(self, linger: bool) -> None:
        self.tell("leave", self.reader, linger)
        self._hub = None
        for prefetcher in list(self._prefetchers):
            prefetcher.drop_handles()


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
    pulls: list[Future[Any]] = field(default_factory=list)


class RayPrefetcher(WindowPrefetcher):
    def __init__(self, engine: RayEngine, metadata: Metadata, windows: Iterator[Window]) -> None:
        self._engine, self._id = engine, next(_prefetcher_ids)
        self._places: deque[tuple[_PlannedRange, int]] = deque()
        """Where each requested window lies in its range."""
        stores = [node["Resources"].get("object_store_memory", math.inf) for node in ray.nodes() if node["Alive"]]
        self._room = _STORE_SHARE * min(stores) / (len(metadata.sources) if metadata.config.is_mixture else 1)
        self._shared: SharedMetadata | None = None
        self._current: str | None = None
        self._firsts: dict[str, int] = {}
        """For each range, the first of the windows that are being asked for together."""
        super().__init__(
            metadata, _in_ranges(windows, metadata.id, self._places), engine.parallelism, engine.read_ahead
        )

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
        answer = hub.window.remote(self._holder, planned.id, [planned.shared], first, index)
        request.handle = _Handle(answer)
        answer.future().add_done_callback(partial(_pull, weakref.ref(request.handle)))

    def _collect(self, request: Request, timeout: float) -> list[Block] | None:
        for pause in *_RETRY_SECONDS, None:
            try:
                while (numbered := ray.get(request.handle.answer, timeout=timeout)) is None:
                    self._engine.pause()
                    self.resume()
                tables = ray.get([reference for _, reference in numbered], timeout=timeout)
                break
            except GetTimeoutError:
                return None
            except _HUB_LOST:
                if pause is None:
                    raise
                self._engine.close()
                time.sleep(pause)
                self.resume()
        results = list(map(TaskResult.from_table, tables))
        if [result.number for result in results] != [number for number, _ in numbered]:
            raise RuntimeError(f"Ray Data delivered the blocks of {request.window} out of order.")
        blocks = [result.get() for result in results]
        planned, index = self._places.popleft()
        if self._current not in (None, planned.id):
            self._engine.tell("release", self._holder, self._current)
        self._current = planned.id
        self._engine.tell("reach", self._holder, planned.id, index)
        return blocks

    def _explain_wait(self) -> str:
        free, total = ray.available_resources().get("CPU", 0), ray.cluster_resources().get("CPU", 0)
        return f"It is read and tokenized by up to {self._parallelism} Ray tasks; {free:g} of {total:g} CPUs are free."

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
        planned = _PlannedRange(digest(metadata_id, members[0].epoch, [window.id for window in members]), members)
        for index, window in enumerate(members):
            places.append((planned, index))
            yield window


def _pull(handle: weakref.ref[_Handle], answer: Future[Any]) -> None:
    """Bring a window's blocks to this node before they are needed. `_collect` reports whatever goes wrong."""
    with suppress(RayError):
        if (held := handle()) and ray.is_initialized():
            held.pulls = [reference.future() for _, reference in answer.result() or ()]
