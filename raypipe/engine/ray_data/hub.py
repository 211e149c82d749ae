"""The actor through which all ranks of a job share executions and surveys.

It holds nothing that a reader cannot ask for again, so losing it costs time and nothing else.
"""

import asyncio
import logging
import os
import pickle
import time
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, chain
from typing import Any

import ray

from raypipe.config import Config
from raypipe.engine.ray_data.dataset import SharedSurvey
from raypipe.engine.ray_data.execution import Execution, StoppedError, executions
from raypipe.engine.survey import take_survey
from raypipe.errors import RaypipeError
from raypipe.plan.tasks import Task

_LINGER_SECONDS = 2.0
"""How long work outlives its last reader, for a loop that is left and entered again."""
_SURVEY_SECONDS = 120.0
"""How long a survey is offered to ranks that have not seen it."""
_TICK_SECONDS = 0.5


@dataclass(frozen=True)
class Stretch:
    """The windows of one execution, as a reader describes them."""

    survey: SharedSurvey
    windows: list[list[Task]]
    parallelism: int


@dataclass
class _Shared:
    execution: Execution
    survey: SharedSurvey
    edges: list[int]
    """The number of each window's first task."""
    holders: set[tuple[str, int]] = field(default_factory=set)
    """The feeds that are using it, as (reader, feed)."""
    expires: float = 0.0


class Hub:
    def __init__(self) -> None:
        os.environ["RAY_WARN_BLOCKING_GET_INSIDE_ASYNC"] = "0"  # Executions block on threads of their own.
        for handler in logging.getLogger("ray.data").handlers:
            handler.setLevel(logging.CRITICAL)  # Failures reach the readers, and the rest is noise in a training log.
        self._stretches: dict[str, list[_Shared]] = {}
        self._surveys: dict[str, tuple[asyncio.Task[Any], set[str], float]] = {}
        self._readers: dict[str, Any] = {}
        """For each reader, an object that it owns, and which is therefore lost if it dies."""
        self._left: dict[str, float] = {}
        """When readers left. Ray may deliver a reader's calls in any order, so one may still be on its way."""
        self._lock = asyncio.Lock()
        self._used_at = time.monotonic()
        self._handle: Any = None

    async def join(self, reader: str, sign_of_life: list[Any], handle: Any) -> None:
        if reader not in self._left:
            self._readers[reader] = sign_of_life[0]
        if self._handle is None:
            # With a handle to itself it outlives the reader that made it, though not that reader's process.
            self._handle = handle
            self._watcher = asyncio.create_task(self._watch())

    async def leave(self, reader: str, linger: bool) -> None:
        self._readers.pop(reader, None)
        self._left[reader] = self._used_at = time.monotonic()
        for shared in chain.from_iterable(self._stretches.values()):
            if mine := {holder for holder in shared.holders if holder[0] == reader}:
                shared.holders -= mine
                shared.expires = time.monotonic() + linger * _LINGER_SECONDS
        self._sweep()

    async def survey(self, process: str, key: str, config: Config) -> bytes | None:
        """Read the metadata once for all ranks. A process that asks a second time gets a fresh look."""
        if key not in self._surveys or process in self._surveys[key][1] or self._surveys[key][2] < time.monotonic():
            self._surveys[key] = (
                asyncio.create_task(asyncio.to_thread(_survey, config)),
                set(),
                time.monotonic() + _SURVEY_SECONDS,
            )
        task, askers, _ = self._surveys[key]
        askers.add(process)
        return await asyncio.shield(task)

    async def window(self, reader: str, feed: int, stretch_id: str, stretch: list[Any], index: int) -> list[Any] | None:
        """A window's (label, block reference) pairs. None means that its execution was closed first: ask again."""
        async with self._lock:
            if reader in self._left:
                return None
            shared = self._find(stretch_id, index) or await self._start(stretch_id, await stretch[0], index)
        for other in self._stretches[stretch_id]:  # One that fell behind gives up the execution that it lost.
            other.holders.discard((reader, feed))
        if reader not in self._left:
            shared.holders.add((reader, feed))
        try:
            results = shared.execution.want(*shared.edges[index : index + 2])
            return [await asyncio.shield(asyncio.wrap_future(result)) for result in results]
        except StoppedError:
            return None

    async def reach(self, reader: str, feed: int, stretch_id: str, index: int) -> None:
        """A reader has come to a window, so those before it can go. A rank that is not far behind has them."""
        for shared in self._stretches.get(stretch_id, []):
            if (reader, feed) in shared.holders:
                shared.execution.forget_before(min(shared.edges[index], shared.execution.wanted))

    async def release(self, reader: str, feed: int, stretch_id: str) -> None:
        for shared in self._stretches.get(stretch_id, []):
            shared.holders.discard((reader, feed))
        self._sweep()

    async def note_start(self, execution: str, number: int, node: str) -> None:
        if found := executions.get(execution):
            found.note_start(number, node)

    def _find(self, stretch_id: str, index: int) -> _Shared | None:
        for shared in self._stretches.get(stretch_id, []):
            if shared.execution.kept_from <= shared.edges[index] <= shared.execution.wanted:
                return shared
        return None

    async def _start(self, stretch_id: str, stretch: Stretch, index: int) -> _Shared:
        # A copy that the hub owns, because the reader that sent this may go away first.
        copies = [shared.survey for group in self._stretches.values() for shared in group]
        survey = next((copy for copy in copies if copy.id == stretch.survey.id), None)
        survey = survey or SharedSurvey(stretch.survey.id, ray.put(await stretch.survey.pickled))
        edges = list(accumulate(map(len, stretch.windows), initial=0))
        tasks = [task for window in stretch.windows for task in window]
        announce = partial(_announce, ray.get_runtime_context().current_actor)
        shared = _Shared(Execution(survey, tasks, edges[index], stretch.parallelism, announce), survey, edges)
        self._stretches.setdefault(stretch_id, []).append(shared)
        return shared

    def _sweep(self) -> None:
        for stretch_id, group in list(self._stretches.items()):
            for shared in [shared for shared in group if not shared.holders and shared.expires <= time.monotonic()]:
                shared.execution.close()
                group.remove(shared)
            if not group:
                del self._stretches[stretch_id]

    def _check_starvation(self) -> None:
        for execution in list(executions.values()):
            execution.check_starvation()

    async def _watch(self) -> None:
        while self._readers or time.monotonic() - self._used_at < _LINGER_SECONDS:
            await asyncio.sleep(_TICK_SECONDS)
            self._sweep()
            self._check_starvation()
            self._left = {reader: at for reader, at in self._left.items() if at > time.monotonic() - _SURVEY_SECONDS}
            if self._readers:  # One reader a tick, in turn, as there may be thousands.
                reader = next(iter(self._readers))
                self._readers[reader] = sign_of_life = self._readers.pop(reader)
                try:
                    await sign_of_life
                except ray.exceptions.RayError:
                    await self.leave(reader, linger=False)
        ray.kill(self._handle)


def _survey(config: Config) -> bytes | None:
    try:
        return pickle.dumps(take_survey(config))
    except RaypipeError:
        return None  # The reader then looks for itself, and meets the error in its own process.


def _announce(hub: Any, *details: object) -> None:
    hub.note_start.remote(*details)
