"""A rank's side of the `ray` engine: its settings, its metadata and the prefetchers that share its link to the hub."""

import math
import pickle
import time
from functools import cached_property

import ray

from raypipe.config import Config
from raypipe.engine.base import Engine
from raypipe.engine.ray_data.counting import RayTasks
from raypipe.engine.ray_data.holder import share_objects
from raypipe.engine.ray_data.link import BROKER_LOST, RETRY_SECONDS, Link
from raypipe.engine.ray_data.prefetcher import RayPrefetcher
from raypipe.engine.ray_data.start import init_ray
from raypipe.errors import StorageError
from raypipe.plan.base import Route
from raypipe.sources.counting import TICK_SECONDS
from raypipe.sources.estimate import show_counting
from raypipe.stages.metadata import Metadata
from raypipe.stages.opening import read_metadata, without_order
from raypipe.util.digest import digest

_MOST_DEFAULT_TASKS = 64
_STORE_SHARE = 0.7
"""Ray starts to spill when an object store is 0.8 full."""
_seen_metadata: dict[str, str] = {}


class RayEngine(Engine):
    shares_memory = True

    def __init__(self, parallelism: int | None, read_ahead: int | None, world_size: int) -> None:
        init_ray(include_dashboard=False)
        self.claim()
        cpus = int(ray.cluster_resources().get("CPU", 1))
        self.parallelism = parallelism or max(min(cpus, max(4, world_size // 4), _MOST_DEFAULT_TASKS), 1)
        self.read_ahead = read_ahead
        self._link = Link(world_size)
        self.cuts_slabs = self._link.nodes > 1

    def read_metadata(self, config: Config) -> Metadata:
        for pause in RETRY_SECONDS if self._link.world_size > 1 else ():
            try:
                if answer := self._ask_for_metadata(without_order(config)):
                    if isinstance(found := pickle.loads(answer), StorageError):
                        raise found
                    return found
                break
            except BROKER_LOST:
                self.close()
                time.sleep(pause)
        return read_metadata(config, RayTasks())

    def _ask_for_metadata(self, config: Config) -> bytes | None:
        """The hub's own output may never reach the user, so a rank shows how its counting goes."""
        share_objects(config)
        commits = sorted(config.storage.commits.items())
        key = digest(config.model_dump_json(), [source.identity for source in config.sources], commits)
        broker, worker = self._link.connection.broker, ray.get_runtime_context().get_worker_id()
        answer = broker.metadata.remote(worker, key, config, _seen_metadata.get(key))
        with show_counting() as show:
            while not ray.wait([answer], timeout=TICK_SECONDS)[0]:
                if (news := ray.get(broker.counting.remote(worker, key))) is None:
                    break
                for status in news:
                    show(status)
        _seen_metadata[key], pickled = ray.get(answer)
        return pickled

    def prefetch(self, metadata: Metadata, route: Route) -> RayPrefetcher:
        return RayPrefetcher(self, self._link, metadata, route)

    def explain_wait(self) -> str:
        free, total = ray.available_resources().get("CPU", 0), ray.cluster_resources().get("CPU", 0)
        return f"It is read and tokenized by up to {self.parallelism} Ray tasks; {free:g} of {total:g} CPUs are free."

    @cached_property
    def room(self) -> float:
        stores = [node["Resources"].get("object_store_memory", math.inf) for node in ray.nodes() if node["Alive"]]
        return _STORE_SHARE * min(stores)

    def note_loss(self) -> None:
        self._link.note_loss()

    def pause(self) -> None:
        self._link.leave(linger=True)

    def close(self) -> None:
        self._link.leave(linger=False)
