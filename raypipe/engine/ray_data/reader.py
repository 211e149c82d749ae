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
from raypipe.digest import digest
from raypipe.engine.base import Engine, Feed, Request
from raypipe.engine.ray_data.dataset import Parcel, SharedSurvey
from raypipe.engine.ray_data.hub import Hub, Stretch
from raypipe.engine.ray_data.start import init_ray
from raypipe.engine.survey import Survey, without_order
from raypipe.pack.rows import Block
from raypipe.plan.tasks import Window

NAMESPACE = "raypipe"
_STRETCH_WINDOWS = 128
"""Ray Data plans all of an execution's tasks before it runs the first, so a long run is many executions."""
_MOST_DEFAULT_TASKS = 64
_STORE_SHARE = 0.7
"""Ray starts to spill when an object store is 0.8 full."""
_PAUSES = (0, 0.2, 1, 2, 5, 10, 20, 30, 60)
"""Between attempts to reach a hub. Ray hands out the name of one on a lost node until it has noticed the loss."""
_feed_ids = count()
_HUB_LOST = (RayActorError, ActorUnavailableError, ObjectLostError)


class RayEngine(Engine):
    lends_memory = True

    def __init__(self, parallelism: int | None, read_ahead: int | None, world_size: int) -> None:
        init_ray(include_dashboard=False)
        cpus = int(ray.cluster_resources().get("CPU", 1))
        self.parallelism = parallelism or max(min(cpus, max(4, world_size // 4), _MOST_DEFAULT_TASKS), 1)
        self.read_ahead = read_ahead
        self.reader = ""
        self._world_size = world_size
        self._worker = ray.get_runtime_context().get_worker_id()
        self._hub: Any = None
        self._feeds: weakref.WeakSet[RayFeed] = weakref.WeakSet()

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

    def survey(self, config: Config) -> Survey:
        if self._world_size == 1:
            return super().survey(config)
        shared = without_order(config)
        for pause in _PAUSES:
            try:
                answer = ray.get(self.hub.survey.remote(self._worker, digest(shared.model_dump_json()), shared))
                return pickle.loads(answer) if answer else super().survey(config)
            except _HUB_LOST:
                self.close()
                time.sleep(pause)
        return super().survey(config)

    def feed(self, survey: Survey, windows: Iterator[Window]) -> Feed:
        self._feeds.add(feed := RayFeed(self, survey, windows))
        return feed

    def tell(self, method: str, *arguments: object) -> None:
        """A message that needs no answer, and no hub if there is none. Calling into a stopped Ray would start one."""
        if self._hub is not None and ray.is_initialized() and ray.get_runtime_context().get_worker_id() == self._worker:
            getattr(self._hub, method).remote(self.reader, *arguments)

    def pause(self) -> None:
        self._leave(linger=True)

    def close(self) -> None:
        self._leave(linger=False)

    def _leave(self, linger: bool) -> None:
        self.tell("leave", linger)
        self._hub = None
        for feed in list(self._feeds):
            feed.drop_tickets()


@dataclass
class _Stretch:
    id: str
    windows: list[Window]
    shared: Any = None
    """The reference through which the hub reads it, if it needs to."""


@dataclass
class _Ticket:
    answer: Any
    pulls: list[Future[Any]] = field(default_factory=list)


class RayFeed(Feed):
    def __init__(self, engine: RayEngine, survey: Survey, windows: Iterator[Window]) -> None:
        self._engine, self._id = engine, next(_feed_ids)
        self._places: deque[tuple[_Stretch, int]] = deque()
        """Where each requested window lies in its stretch."""
        stores = [node["Resources"].get("object_store_memory", math.inf) for node in ray.nodes() if node["Alive"]]
        self._room = _STORE_SHARE * min(stores) / (len(survey.sources) if survey.config.is_mixture else 1)
        self._shared: SharedSurvey | None = None
        self._current: str | None = None
        super().__init__(survey, _in_stretches(windows, survey.id, self._places), engine.parallelism, engine.read_ahead)

    def _start(self, request: Request) -> None:
        stretch, index = self._places[next(n for n, other in enumerate(self._requests) if other is request)]
        self._shared = self._shared or SharedSurvey.of(self._survey)
        if stretch.shared is None:
            stretch.shared = ray.put(
                Stretch(self._shared, [window.tasks for window in stretch.windows], self._parallelism)
            )
        hub = self._engine.hub
        answer = hub.window.remote(self._engine.reader, self._id, stretch.id, [stretch.shared], index)
        request.ticket = _Ticket(answer)
        answer.future().add_done_callback(partial(_pull, weakref.ref(request.ticket)))

    def _collect(self, request: Request, timeout: float) -> list[Block] | None:
        for pause in *_PAUSES, None:
            try:
                while (labelled := ray.get(request.ticket.answer, timeout=timeout)) is None:
                    self._engine.pause()
                    self.resume()
                tables = ray.get([reference for _, reference in labelled], timeout=timeout)
                break
            except GetTimeoutError:
                return None
            except _HUB_LOST:
                if pause is None:
                    raise
                self._engine.close()
                time.sleep(pause)
                self.resume()
        parcels = list(map(Parcel.unwrap, tables))
        if [parcel.number for parcel in parcels] != [label for label, _ in labelled]:
            raise RuntimeError(f"Ray Data delivered the blocks of {request.window} out of order.")
        blocks = [parcel.result() for parcel in parcels]
        stretch, index = self._places.popleft()
        if self._current not in (None, stretch.id):
            self._engine.tell("release", self._id, self._current)
        self._current = stretch.id
        self._engine.tell("reach", self._id, stretch.id, index)
        return blocks

    def _explain_wait(self) -> str:
        free, total = ray.available_resources().get("CPU", 0), ray.cluster_resources().get("CPU", 0)
        return f"It is read and tokenized by up to {self._parallelism} Ray tasks; {free:g} of {total:g} CPUs are free."

    def drop_tickets(self) -> None:
        self._shared = None
        for request in self._requests:
            request.ticket = None
        for stretch, _ in self._places:
            stretch.shared = None

    def close(self) -> None:
        for stretch_id in {self._current, *(stretch.id for stretch, _ in self._places)} - {None}:
            self._engine.tell("release", self._id, stretch_id)
        self._requests.clear()
        self._places.clear()


def _in_stretches(windows: Iterator[Window], survey_id: str, places: deque[tuple[_Stretch, int]]) -> Iterator[Window]:
    """The same windows, noting for each its place in a stretch. Ranks that start apart meet at a stretch's end."""
    while True:
        members = []
        for window in windows:
            members.append(window)
            if window.is_last or (window.index + 1) % _STRETCH_WINDOWS == 0:
                break
        if not members:
            return
        stretch = _Stretch(digest(survey_id, members[0].epoch, [window.id for window in members]), members)
        for index, window in enumerate(members):
            places.append((stretch, index))
            yield window


def _pull(ticket: weakref.ref[_Ticket], answer: Future[Any]) -> None:
    """Bring a window's blocks to this node before they are needed. `_collect` reports whatever goes wrong."""
    with suppress(RayError):
        if (held := ticket()) and ray.is_initialized():
            held.pulls = [reference.future() for _, reference in answer.result() or ()]
