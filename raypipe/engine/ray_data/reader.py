"""A rank's side of the `ray` engine: its connection to the hub."""

import math
import pickle
import time
import uuid
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any

import ray
from ray.exceptions import ActorUnavailableError, GetTimeoutError, ObjectLostError, RayActorError

from raypipe.config import Config
from raypipe.engine.base import Engine, Prefetcher, Result
from raypipe.engine.ray_data.counting import RayTasks
from raypipe.engine.ray_data.hub import Hub
from raypipe.engine.ray_data.prefetchers import RayPrefetcher, RayStreamedPrefetcher
from raypipe.engine.ray_data.start import init_ray
from raypipe.errors import DataError, StorageError
from raypipe.plan.streamed import StreamedPlan
from raypipe.plan.tasks import Cursor, Window
from raypipe.read.counting import TICK_SECONDS
from raypipe.read.estimate import show_counting
from raypipe.stages.metadata import Metadata, read_metadata, without_order
from raypipe.util.collector import collector_paused
from raypipe.util.digest import digest

NAMESPACE = "raypipe"
_MOST_DEFAULT_TASKS = 64
_STORE_SHARE = 0.7
"""Ray starts to spill when an object store is 0.8 full."""
_RETRY_SECONDS = (0, 0.2, 1, 2, 5, 10, 20, 30, 60)
"""Between attempts to reach a hub. Ray hands out the name of one on a lost node until it has noticed the loss."""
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
        self._prefetchers: weakref.WeakSet[RayPrefetcher | RayStreamedPrefetcher] = weakref.WeakSet()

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
        for pause in _RETRY_SECONDS if self._world_size > 1 else ():
            try:
                if answer := self._ask_for_metadata(without_order(config)):
                    with collector_paused():
                        if isinstance(found := pickle.loads(answer), StorageError):
                            raise found
                        return found
                break
            except _HUB_LOST:
                self.close()
                time.sleep(pause)
        return read_metadata(config, RayTasks())

    def _ask_for_metadata(self, config: Config) -> bytes | None:
        """The hub's own output may never reach the user, so a rank shows how its counting goes."""
        key = digest(config.model_dump_json(), [source.identity for source in config.sources])
        answer = self.hub.metadata.remote(self._worker, key, config)
        with show_counting() as show:
            while not ray.wait([answer], timeout=TICK_SECONDS)[0]:
                if (news := ray.get(self.hub.counting.remote(self._worker, key))) is None:
                    break
                for status in news:
                    show(status)
        return ray.get(answer)

    def prefetch(self, metadata: Metadata, windows: Iterator[Window]) -> Prefetcher:
        self._prefetchers.add(prefetcher := RayPrefetcher(self, metadata, windows))
        return prefetcher

    def prefetch_streamed(self, metadata: Metadata, plan: StreamedPlan, cursor: Cursor) -> Prefetcher:
        self._prefetchers.add(prefetcher := RayStreamedPrefetcher(self, metadata, plan, cursor))
        return prefetcher

    def explain_wait(self) -> str:
        free, total = ray.available_resources().get("CPU", 0), ray.cluster_resources().get("CPU", 0)
        return f"It is read and tokenized by up to {self.parallelism} Ray tasks; {free:g} of {total:g} CPUs are free."

    @cached_property
    def room(self) -> float:
        stores = [node["Resources"].get("object_store_memory", math.inf) for node in ray.nodes() if node["Alive"]]
        return _STORE_SHARE * min(stores)

    def fetch(
        self, attempt: Callable[[], Result | None], ask_again: Callable[[], None], describe: Callable[[], str]
    ) -> Result | None:
        """What `attempt` gets from the hub, or from a new one if that is lost. None if it timed out."""
        pauses = iter(_RETRY_SECONDS)
        while True:
            try:
                if (result := attempt()) is not None:
                    return result
                self.pause()
            except GetTimeoutError:
                return None
            except DataError:
                with suppress(*_HUB_LOST):
                    ray.get(self.hub.retire.remote(self.reader))  # Awaited, so that it comes before a second try.
                raise
            except _HUB_LOST as error:
                if (pause := next(pauses, None)) is None:
                    raise DataError(
                        f"The Ray actor that hands out blocks was lost {len(_RETRY_SECONDS) + 1} times in a row, at "
                        f"{describe()}. If it reads streamed files, those crash it or take too much memory."
                    ) from error
                self.close()
                time.sleep(pause)
            ask_again()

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
