"""The actor that has a job's windows made and reads its metadata, once for all ranks."""

import asyncio
import logging
import os
import pickle
import threading
import uuid
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any

import ray

from raypipe.config import Config
from raypipe.engine.ray_data.attempts import Attempts
from raypipe.engine.ray_data.broker import Broker, MetadataAnswer, await_shared
from raypipe.engine.ray_data.counting import RayTasks
from raypipe.engine.ray_data.execution import executions
from raypipe.engine.ray_data.production import Production, produce
from raypipe.engine.ray_data.protocol import Answer, Made
from raypipe.engine.ray_data.readers import ReaderPool
from raypipe.engine.ray_data.registry import Request, Wanted
from raypipe.engine.ray_data.task_result import portable
from raypipe.errors import RaypipeError, StorageError
from raypipe.sources.estimate import Status
from raypipe.stages.opening import read_metadata


class Hub(Broker):
    def __init__(self) -> None:
        super().__init__()
        os.environ["RAY_WARN_BLOCKING_GET_INSIDE_ASYNC"] = "0"  # Executions block on threads of their own.
        # Failures reach the ranks. The rest would be noise in a training log, and a log file for every execution.
        logging.getLogger("ray.data").setLevel(logging.CRITICAL)
        self._attempts, self._readers = Attempts(), ReaderPool()
        self._latest: dict[str, deque[Status]] = {}
        """For each read of metadata, the last news of its counting."""

    async def note(self, task_id: str, node: str, execution: str, number: int) -> int | None:
        """A task tells that it starts. The answer is that of `Attempts`, or None if the task is no longer wanted."""
        is_wanted = (found := executions.get(execution)) and found.note_start(number, node)
        return self._attempts.note(task_id, node) if is_wanted else None

    async def note_slabs(self, execution: str, number: int, summary: list[Any]) -> None:
        if found := executions.get(execution):
            found.note_slabs(number, summary[0])

    def _add(self, wanted: Wanted, before: Production | None) -> Production:
        return Production(wanted.place, before)

    def _start(self, added: list[Production], request: Request) -> None:
        if added:
            arguments = added, request.parcel, self._readers, ray.get_runtime_context().current_actor
            threading.Thread(target=produce, args=arguments, name="raypipe-production", daemon=True).start()

    async def _answer(self, work: Production) -> Answer:
        if isinstance(started := await await_shared(work.started), Exception):
            return started
        results = [await await_shared(result) for result in started[1]]
        failures = [result for result in results if isinstance(result, Exception)]
        return portable(failures[0]) if failures else Made(started[0], results)

    def _read_metadata(self, process: str, key: str, config: Config, seen: str | None) -> Awaitable[MetadataAnswer]:
        latest = self._latest[key] = deque(maxlen=1)
        return asyncio.get_running_loop().run_in_executor(
            None, lambda: MetadataAnswer(uuid.uuid4().hex, _read_pickled(config, latest.append))
        )

    async def _counting(self, process: str, key: str) -> list[Status] | None:
        return list(self._latest[key])

    def _watch(self) -> None:
        super()._watch()
        for execution in list(executions.values()):
            execution.check_starvation()


def _read_pickled(config: Config, tell: Callable[[Status], object]) -> bytes | None:
    try:
        return pickle.dumps(read_metadata(config, RayTasks(), tell))
    except StorageError as error:
        return pickle.dumps(error)  # To meet it again, each rank would wait as long.
    except RaypipeError:
        return None  # The rank then looks for itself, and meets the error in its own process.
