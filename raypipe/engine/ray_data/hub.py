"""The actor that runs a job's executions and reads its metadata, once for all ranks."""

import asyncio
import logging
import os
import pickle
import uuid
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import ray

from raypipe.config import Config
from raypipe.engine.ray_data.broker import Broker, MetadataAnswer, await_shared
from raypipe.engine.ray_data.counting import RayTasks
from raypipe.engine.ray_data.dataset import SharedMetadata
from raypipe.engine.ray_data.execution import Execution, StoppedError, WindowRange, executions
from raypipe.engine.ray_data.registry import Holder, streamed_id
from raypipe.engine.ray_data.streamed import OpenFiles, StreamedExecution, StreamedJob
from raypipe.errors import RaypipeError, StorageError
from raypipe.pack.slabs import Cut
from raypipe.plan.tasks import Cursor, Window
from raypipe.sources.estimate import Status
from raypipe.stages.opening import read_metadata


class Hub(Broker):
    def __init__(self) -> None:
        super().__init__()
        os.environ["RAY_WARN_BLOCKING_GET_INSIDE_ASYNC"] = "0"  # Executions block on threads of their own.
        for handler in logging.getLogger("ray.data").handlers:
            handler.setLevel(logging.CRITICAL)  # Failures reach the readers, and the rest is noise in a training log.
        self._latest: dict[str, deque[Status]] = {}
        """For each read of metadata, the last news of its counting."""
        self._starting = asyncio.Lock()

    async def windows(
        self, holder: Holder, range_id: str, window_range: list[Any], first: int, wanted: range
    ) -> list[Any] | None:
        try:
            async with self._starting:  # Or ranks that arrive together would each fetch the range.
                is_known = self._registry.has_execution(range_id, first, wanted.start)
                loaded = None if is_known or self._registry.has_left(holder) else await self._load(window_range[0])
                results = self._registry.request(holder, range_id, first, wanted, partial(_start, loaded, first))
            return results and [[await await_shared(result) for result in window] for window in results]
        except StoppedError:
            return None

    async def read_streamed(self, holder: Holder, data_id: str, job: list[Any], cut: Any, before: Any) -> Any:
        if not isinstance(before, Cursor | Window):
            return before
        cursor = before if isinstance(before, Cursor) else before.next_cursor
        range_id = streamed_id(data_id, cursor)
        async with self._starting:
            files = None
            if not (self._registry.has_execution(range_id, 0, 0) or self._registry.has_left(holder)):
                earlier = isinstance(before, Window) and self._streamed(data_id, before)
                files = (earlier and earlier.hand_over()) or OpenFiles(await self._load(job[0]), cursor)
            results = self._registry.request(holder, range_id, 0, range(1), partial(_start_streamed, files, cut))
        answer = results and await await_shared(results[0])
        return None if isinstance(answer, StoppedError) else answer

    async def streamed_blocks(self, data_id: str, read: Any) -> list[Any] | None:
        with suppress(StoppedError):
            if execution := isinstance(read, Window) and self._streamed(data_id, read):
                return [await await_shared(execution.want(range(1))[1])]
        return None

    async def note_start(self, execution: str, number: int, node: str) -> None:
        if found := executions.get(execution):
            found.note_start(number, node)

    async def note_slabs(self, execution: str, number: int, summary: list[Any]) -> None:
        if isinstance(found := executions.get(execution), Execution):
            found.note_slabs(number, summary[0])

    def _read_metadata(self, process: str, key: str, config: Config, seen: str | None) -> Awaitable[MetadataAnswer]:
        latest = self._latest[key] = deque(maxlen=1)
        return asyncio.get_running_loop().run_in_executor(
            None, lambda: MetadataAnswer(uuid.uuid4().hex, _read_pickled(config, latest.append))
        )

    async def _counting(self, process: str, key: str) -> list[Status] | None:
        return list(self._latest[key])

    def _streamed(self, data_id: str, window: Window) -> StreamedExecution | None:
        return self._registry.execution_of(streamed_id(data_id, window))

    async def _load(self, reference: Any) -> Any:
        """With a copy of its metadata that the hub owns, because the reader that sent it may go away first."""
        sent: WindowRange | StreamedJob = await reference
        copies = {execution.metadata.id: execution.metadata for execution in self._registry.executions}
        copy = copies.get(sent.metadata.id) or SharedMetadata(sent.metadata.id, ray.put(await sent.metadata.pickled))
        return replace(sent, metadata=copy)

    def _watch(self) -> None:
        super()._watch()
        for execution in list(executions.values()):  # Closed ones too: they end only when their tasks have run.
            execution.check_starvation()


def _start(window_range: WindowRange | None, first: int) -> Execution:
    assert window_range
    return Execution(window_range, first, ray.get_runtime_context().current_actor)


def _start_streamed(files: OpenFiles | None, cut: Cut | None) -> StreamedExecution:
    assert files
    return StreamedExecution(files, cut, ray.get_runtime_context().current_actor)


def _read_pickled(config: Config, tell: Callable[[Status], object]) -> bytes | None:
    try:
        return pickle.dumps(read_metadata(config, RayTasks(), tell))
    except StorageError as error:
        return pickle.dumps(error)  # To meet it again, each rank would wait as long.
    except RaypipeError:
        return None  # The reader then looks for itself, and meets the error in its own process.
