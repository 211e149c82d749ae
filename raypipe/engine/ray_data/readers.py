"""The actors that hold open pieces. Their slices go through the object store to the tasks, and never to the hub."""

import asyncio
import os
import pickle
import threading
import uuid
import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import Any, NamedTuple, cast

import ray
from ray.exceptions import RayError, RayTaskError

from raypipe.engine.ray_data.cpus import placement
from raypipe.engine.ray_data.protocol import LostError
from raypipe.engine.ray_data.shared_metadata import SharedMetadata
from raypipe.engine.ray_data.task_result import portable
from raypipe.formats.records import Slice
from raypipe.plan.lanes import Lane, OpenLanes, Taken
from raypipe.plan.tasks import Task
from raypipe.stages.open_pieces import LocalReaders
from raypipe.util.threads import Check, cancellable, check_unset, current_checks

_TASKS_A_READER, _MOST_READERS = 2, 16
_STREAMS_AT_ONCE = 64
"""A reader has a thread for each stream that is being read."""
_POLL_SECONDS = 0.25

_Opening = tuple[SharedMetadata, list[Lane]]


class _Pickled(NamedTuple):
    """The slices of each lane, pickled with their buffers apart, so that a task reads those in the object store.

    Ray's own serializer takes five times as long over many small tables. It trims each one to its own rows, which
    `formats/slices.py` has done already.
    """

    head: bytes
    buffers: list[pickle.PickleBuffer]

    @staticmethod
    def of(slices: list[list[Slice]]) -> "_Pickled":
        buffers: list[pickle.PickleBuffer] = []
        return _Pickled(pickle.dumps(slices, protocol=5, buffer_callback=buffers.append), buffers)

    def load(self) -> list[list[Slice]]:
        return pickle.loads(self.head, buffers=self.buffers)


class PieceReader:
    """The actor. It holds some of the lanes of each stream, under a name that the hub gives them."""

    def __init__(self) -> None:
        os.environ["RAY_WARN_BLOCKING_GET_INSIDE_ASYNC"] = "0"  # Reads block on threads of their own.
        self._lanes: dict[str, OpenLanes] = {}
        self._closed: dict[str, threading.Event] = {}
        self._threads = ThreadPoolExecutor(_STREAMS_AT_ONCE)
        """This pool reuses an idle thread. Ray's would use all in turn, and each would keep the memory of a window."""

    async def take(self, name: str, amounts: Sequence[int | range], opening: _Opening | None) -> tuple[Any, Any]:
        """Give what each lane gave, or else the error, and apart from that the slices of each lane."""
        check_open = partial(check_unset, self._closed.setdefault(name, threading.Event()))
        return await asyncio.wrap_future(self._threads.submit(self._take, name, amounts, opening, check_open))

    def _take(
        self, name: str, amounts: Sequence[int | range], opening: _Opening | None, check_open: Check
    ) -> tuple[Any, Any]:
        try:
            if opening:
                self._lanes[name] = LocalReaders(opening[0].get().shards, check_open).open(opening[1])
            taken = cancellable(self._lanes[name].take, check_open)(amounts)
        except Exception as error:
            self.close(name)
            return portable(error), None
        return [one._replace(slices=[]) for one in taken], _Pickled.of([one.slices for one in taken])

    def close(self, name: str) -> None:
        self._lanes.pop(name, None)
        self._closed.pop(name, threading.Event()).set()


class ReaderPool:
    """A hub's readers, which all of its streams share. Each is started when it is first needed."""

    def __init__(self) -> None:
        self._actors: dict[int, Any] = {}
        self._turns, self._lock = count(), threading.Lock()

    def choose(self, lanes: int, parallelism: int) -> list[Any]:
        """Give the readers for so many lanes. Streams with few lanes take the readers in turn."""
        size = min(-(-parallelism // _TASKS_A_READER), _MOST_READERS)
        with self._lock:
            numbers = [next(self._turns) % size for _ in range(min(lanes, size))]
            for number in set(numbers) - self._actors.keys():
                options = placement(0) | {"scheduling_strategy": "SPREAD"}
                self._actors[number] = ray.remote(PieceReader).options(**options).remote()
            return [self._actors[number] for number in numbers]

    def forget(self) -> None:
        """Use new readers from now on, as one was lost. The others end when their lanes are closed."""
        with self._lock:
            self._actors.clear()


@dataclass(frozen=True)
class RayReaders:
    pool: ReaderPool
    metadata: SharedMetadata
    parallelism: int

    def open(self, lanes: Sequence[Lane]) -> OpenLanes:
        return _SpreadLanes(self.pool, self.pool.choose(len(lanes), self.parallelism), self.metadata, lanes)


class _StoredSlice(NamedTuple):
    """Where a slice lies in the object store."""

    reference: Any
    lane: int
    number: int


class _SpreadLanes:
    """The lanes are dealt to the readers like cards."""

    def __init__(self, pool: ReaderPool, readers: list[Any], metadata: SharedMetadata, lanes: Sequence[Lane]) -> None:
        self._pool, self._readers, self._name, self._count = pool, readers, uuid.uuid4().hex, len(lanes)
        self._openings = {n: (metadata, list(lanes[n :: len(readers)])) for n in range(len(readers))}
        self._close = weakref.finalize(self, _close, readers, self._name)
        self._close.atexit = False

    def take(self, amounts: Sequence[int | range]) -> list[Taken]:
        try:
            return self._take(amounts)
        except BaseException:
            self._close()  # The readers must stop now, though the error's traceback may keep this object for long.
            raise

    def _take(self, amounts: Sequence[int | range]) -> list[Taken]:
        calls = [
            reader.take.options(num_returns=2).remote(
                self._name, amounts[number :: len(self._readers)], self._openings.pop(number, None)
            )
            for number, reader in enumerate(self._readers)
        ]
        answers, taken = self._await([answer for answer, _ in calls]), []
        for lane in range(self._count):
            place, reader = divmod(lane, len(calls))
            if isinstance(answer := answers[reader], Exception):
                raise answer
            slices = [_StoredSlice(calls[reader][1], place, number) for number in range(len(answer[place].pieces))]
            taken.append(answer[place]._replace(slices=slices))
        return taken

    def _await(self, answers: list[Any]) -> list[Any]:
        while ray.wait(answers, num_returns=len(answers), timeout=_POLL_SECONDS)[1]:
            for check in current_checks():
                check()
        try:
            return ray.get(answers)
        except RayTaskError:
            raise
        except RayError as error:
            self._pool.forget()
            raise LostError("A reader of open files was lost.") from error


def _close(readers: list[Any], name: str) -> None:
    for reader in readers:
        reader.close.remote(name)


def fetch_slices(task: Task) -> Task:
    """Give the task with its slices in place of what stands for them."""
    if not task.slices:
        return task
    stored = cast(list[_StoredSlice], task.slices)
    references = list({one.reference for one in stored})
    fetched = dict(zip(references, map(_Pickled.load, ray.get(references))))
    return replace(task, slices=[fetched[reference][lane][number] for reference, lane, number in stored])
