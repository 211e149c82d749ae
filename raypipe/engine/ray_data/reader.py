"""A rank's side of the `ray` engine: its connection to the hub, by way of its broker."""

import math
import pickle
import time
import uuid
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any

import ray
from ray.exceptions import ActorUnavailableError, GetTimeoutError, ObjectLostError, RayActorError

from raypipe.config import Config
from raypipe.engine.base import Engine, Prefetcher, Result
from raypipe.engine.ray_data.counting import RayTasks
from raypipe.engine.ray_data.prefetchers import RayPrefetcher, RayStreamedPrefetcher
from raypipe.engine.ray_data.start import init_ray
from raypipe.engine.ray_data.tree import find_broker
from raypipe.errors import DataError, StorageError
from raypipe.pack.slabs import Cut
from raypipe.plan.orders import Plan
from raypipe.plan.streamed import StreamedPlan
from raypipe.plan.tasks import Cursor, Window
from raypipe.sources.counting import TICK_SECONDS
from raypipe.sources.estimate import show_counting
from raypipe.stages.metadata import Metadata
from raypipe.stages.opening import read_metadata, without_order
from raypipe.util.collector import collector_paused
from raypipe.util.digest import digest

_MOST_DEFAULT_TASKS = 64
_STORE_SHARE = 0.7
"""Ray starts to spill when an object store is 0.8 full."""
_RETRY_SECONDS = (0, 0.2, 1, 2, 5, 10, 20, 30, 60)
"""Between attempts to reach a hub. Ray hands out the name of one on a lost node until it has noticed the loss."""
_HUB_LOST = (RayActorError, ActorUnavailableError, ObjectLostError)
_MOST_BEHIND = 8
_LEAST_SLAB_BYTES = 2**17
_LEAST_BALANCED_NODES = 128
"""`balance` scatters a node's rows over the step, so on fewer nodes each would fetch nearly every slab."""
_MOST_LOSSES, _LOSS_SECONDS = 3, 300.0
"""After so many losses in so short a time, blocks come whole. Ray itself makes those again."""
_seen_metadata: dict[str, str] = {}


def count_nodes() -> int:
    return sum(node["Alive"] for node in ray.nodes())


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
        self.nodes = count_nodes()
        self.cuts_slabs = min(self.nodes, world_size) > 1
        self._lost_at = deque([-math.inf] * _MOST_LOSSES, _MOST_LOSSES)
        self._broker: Any = None
        self._prefetchers: weakref.WeakSet[RayPrefetcher | RayStreamedPrefetcher] = weakref.WeakSet()

    @property
    def broker(self) -> Any:
        if self._broker is None:
            self._broker, self.reader = find_broker(self._world_size, self.nodes), uuid.uuid4().hex
            self._broker.join.remote(self.reader, [ray.put(None)])
        return self._broker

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
        answer = self.broker.metadata.remote(self._worker, key, config, _seen_metadata.get(key))
        with show_counting() as show:
            while not ray.wait([answer], timeout=TICK_SECONDS)[0]:
                if (news := ray.get(self.broker.counting.remote(self._worker, key))) is None:
                    break
                for status in news:
                    show(status)
        _seen_metadata[key], pickled = ray.get(answer)
        return pickled

    def follow(self, metadata: Metadata, plan: Plan, cursor: Cursor) -> Prefetcher:
        if isinstance(plan, StreamedPlan):
            return super().follow(metadata, plan, cursor)
        self._prefetchers.add(prefetcher := RayPrefetcher(self, metadata, plan.onwards(cursor), plan))
        return prefetcher

    def prefetch(self, metadata: Metadata, windows: Iterator[Window]) -> Prefetcher:
        self._prefetchers.add(prefetcher := RayPrefetcher(self, metadata, windows, None))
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

    def count_behind(self, metadata: Metadata, window_bytes: int) -> int:
        """How many used windows are kept for ranks that lag. A mixture's last long, and it has no memory to spare."""
        if self._world_size == 1 or metadata.config.is_mixture:
            return 0
        ahead = self.parallelism if self.read_ahead is None else self.read_ahead
        return int(max(min((self.room / window_bytes - ahead - 3) / 2, _MOST_BEHIND), 0))

    def choose_cut(self, metadata: Metadata, step_rows: float | None) -> Cut | None:
        """None for whole blocks."""
        nodes = min(self.nodes, self._world_size)
        if not (self.cuts_slabs and step_rows) or (metadata.config.batch.balance and nodes < _LEAST_BALANCED_NODES):
            return None
        return Cut(step_rows, nodes, _LEAST_SLAB_BYTES) if time.monotonic() - self._lost_at[0] > _LOSS_SECONDS else None

    def note_loss(self) -> None:
        self._lost_at.append(time.monotonic())
        self._retire()

    def _retire(self) -> None:
        with suppress(*_HUB_LOST):
            ray.get(self.broker.retire.remote(self.reader))  # Awaited, so that it comes before a second try.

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
                self._retire()
                raise
            except _HUB_LOST as error:
                if (pause := next(pauses, None)) is None:
                    raise DataError(
                        f"The Ray actor that hands out blocks was lost {len(_RETRY_SECONDS) + 1} times in a row, at "
                        f"{describe()}. If it reads streamed files, those crash it or take too much memory."
                    ) from error
                if isinstance(error, ObjectLostError):  # A summary, say, that went with its worker.
                    self.note_loss()
                self.close()
                time.sleep(pause)
            ask_again()

    def tell(self, method: str, *arguments: object) -> None:
        """A message that needs no answer, and no hub if there is none. Calling into a stopped Ray would start one."""
        if self._broker and ray.is_initialized() and ray.get_runtime_context().get_worker_id() == self._worker:
            getattr(self._broker, method).remote(*arguments)

    def pause(self) -> None:
        self._leave(linger=True)

    def close(self) -> None:
        self._leave(linger=False)

    def _leave(self, linger: bool) -> None:
        self.tell("leave", self.reader, linger)
        self._broker = None
        for prefetcher in list(self._prefetchers):
            prefetcher.drop_handles()
