"""The actor through which all ranks of a job share executions and metadata. The decisions are `Registry`'s.

It holds nothing that a reader cannot ask for again, so losing it costs time and nothing else.
"""

import asyncio
import logging
import os
import pickle
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import ray

from raypipe.config import Config
from raypipe.engine.ray_data.counting import RayTasks
from raypipe.engine.ray_data.dataset import SharedMetadata
from raypipe.engine.ray_data.execution import Execution, StoppedError, WindowRange, executions
from raypipe.engine.ray_data.registry import Holder, Registry
from raypipe.engine.ray_data.streamed import OpenFiles, StreamedExecution, StreamedJob, streamed_id
from raypipe.errors import RaypipeError, StorageError
from raypipe.plan.tasks import Cursor, Window
from raypipe.read.estimate import Status
from raypipe.stages.metadata import read_metadata

logger = logging.getLogger(__name__)

_METADATA_SECONDS = 120.0
"""How long metadata is offered to ranks that have not seen it."""
_TICK_SECONDS = 0.5


class _MetadataRead(NamedTuple):
    result: "asyncio.Future[bytes | None]"
    askers: set[str]
    expires: float
    first_asker: str
    latest: deque[Status]
    """Of its counting. It holds one at most."""


class Hub:
    def __init__(self) -> None:
        os.environ["RAY_WARN_BLOCKING_GET_INSIDE_ASYNC"] = "0"  # Executions block on threads of their own.
        for handler in logging.getLogger("ray.data").handlers:
            handler.setLevel(logging.CRITICAL)  # Failures reach the readers, and the rest is noise in a training log.
        self._registry = Registry()
        self._reads: dict[str, _MetadataRead] = {}
        self._starting = asyncio.Lock()
        self._handle: Any = None

    async def join(self, reader: str, sign_of_life: list[Any], handle: Any) -> None:
        """`sign_of_life` holds an object that the reader owns, and which is therefore lost if the reader dies."""
        self._registry.join(reader, sign_of_life[0])
        if self._handle is None:
            # With a handle to itself it outlives the reader that made it, though not that reader's process.
            self._handle = handle
            self._tick()

    async def leave(self, reader: str, linger: bool) -> None:
        self._registry.leave(reader, linger)

    async def retire(self, reader: str) -> None:
        self._registry.retire(reader)

    async def metadata(self, process: str, key: str, config: Config) -> bytes | None:
        """Read it once for all ranks. A process that asks a second time gets a fresh look."""
        read = self._reads.get(key)
        if read is None or process in read.askers or (read.result.done() and read.expires < time.monotonic()):
            latest = deque[Status](maxlen=1)
            result = asyncio.get_running_loop().run_in_executor(None, _read_pickled, config, latest.append)
            read = self._reads[key] = _MetadataRead(
                result, set(), time.monotonic() + _METADATA_SECONDS, process, latest
            )
        read.askers.add(process)
        return await asyncio.shield(read.result)

    async def counting(self, process: str, key: str) -> list[Status] | None:
        """The news of a read, for the one rank that shows it. None tells the others not to ask again."""
        if (read := self._reads.get(key)) is None:
            return []
        return list(read.latest) if read.first_asker == process else None

    async def window(
        self, holder: Holder, range_id: str, window_range: list[Any], first: int, index: int
    ) -> list[Any] | None:
        """The number and block reference of each task of a window. None means that the reader should ask again."""
        try:
            async with self._starting:  # Or ranks that arrive together would each fetch the range.
                is_new = not (self._registry.has_execution(range_id, first, index) or self._registry.has_left(holder))
                loaded = await self._load(window_range[0]) if is_new else None
                results = self._registry.request(holder, range_id, first, index, partial(_start, loaded, first))
            if results is None:
                return None
            return [await asyncio.shield(asyncio.wrap_future(result)) for result in results]
        except StoppedError:
            return None

    async def read_streamed(self, holder: Holder, data_id: str, job: list[Any], before: Any) -> Any:
        """A streamed window without its tasks, as soon as it is read, or the error that reading it gave.

        `before` is its cursor, or this call's answer for the window before. Ray holds a call back until that is there,
        so a reader can ask for several windows without knowing where they start. None means that it should ask again.
        """
        if not isinstance(before, Cursor | Window):
            return before
        cursor = before if isinstance(before, Cursor) else before.next_cursor
        range_id = streamed_id(data_id, cursor.epoch, cursor.window, cursor.repacking)
        async with self._starting:
            files = None
            if not (self._registry.has_execution(range_id, 0, 0) or self._registry.has_left(holder)):
                earlier = isinstance(before, Window) and self._streamed(data_id, before)
                files = (earlier and earlier.hand_over()) or OpenFiles(await self._load(job[0]), cursor)
            results = self._registry.request(holder, range_id, 0, 0, partial(_start_streamed, files))
        answer = results and await asyncio.shield(asyncio.wrap_future(results[0]))
        return None if isinstance(answer, StoppedError) else answer

    async def streamed_blocks(self, data_id: str, read: Any) -> list[Any] | None:
        """As `window`, for what `read_streamed` answered."""
        with suppress(StoppedError):
            if execution := isinstance(read, Window) and self._streamed(data_id, read):
                return await asyncio.shield(asyncio.wrap_future(execution.want(0)[1]))
        return None

    async def reach(self, holder: Holder, range_id: str, index: int) -> None:
        self._registry.reach(holder, range_id, index)

    async def release(self, holder: Holder, range_id: str) -> None:
        self._registry.release(holder, range_id)

    async def release_all(self, holder: Holder) -> None:
        self._registry.release_all(holder)

    async def note_start(self, execution: str, number: int, node: str) -> None:
        if found := executions.get(execution):
            found.note_start(number, node)

    def _streamed(self, data_id: str, window: Window) -> StreamedExecution | None:
        return self._registry.execution_of(streamed_id(data_id, window.epoch, window.index, window.repacking))

    async def _load(self, reference: Any) -> Any:
        """With a copy of its metadata that the hub owns, because the reader that sent it may go away first."""
        sent: WindowRange | StreamedJob = await reference
        copies = {execution.metadata.id: execution.metadata for execution in self._registry.executions}
        copy = copies.get(sent.metadata.id) or SharedMetadata(sent.metadata.id, ray.put(await sent.metadata.pickled))
        return replace(sent, metadata=copy)

    def _tick(self) -> None:
        """A timer and not a task, which would be left pending when the job ends."""
        asyncio.get_running_loop().call_later(_TICK_SECONDS, self._tick)
        try:
            self._watch()
        except Exception:
            logger.exception("The hub could not check on its readers and tasks. It will try again.")

    def _watch(self) -> None:
        if self._registry.is_idle:
            ray.kill(self._handle)
        self._registry.sweep()
        if checked := self._registry.next_to_check():  # One reader a tick, as there may be thousands.
            reader, sign_of_life = checked
            asyncio.wrap_future(sign_of_life.future()).add_done_callback(partial(self._leave_if_dead, reader))
        for execution in list(executions.values()):  # Closed ones too: they end only when their tasks have run.
            execution.check_starvation()

    def _leave_if_dead(self, reader: str, sign_of_life: "asyncio.Future[Any]") -> None:
        if sign_of_life.exception():
            self._registry.leave(reader, linger=False)


def _start(window_range: WindowRange | None, first: int) -> Execution:
    assert window_range
    return Execution(window_range, first, partial(_announce, ray.get_runtime_context().current_actor))


def _start_streamed(files: OpenFiles | None) -> StreamedExecution:
    assert files
    return StreamedExecution(files, partial(_announce, ray.get_runtime_context().current_actor))


def _read_pickled(config: Config, tell: Callable[[Status], object]) -> bytes | None:
    try:
        return pickle.dumps(read_metadata(config, RayTasks(), tell))
    except StorageError as error:
        return pickle.dumps(error)  # To meet it again, each rank would wait as long.
    except RaypipeError:
        return None  # The reader then looks for itself, and meets the error in its own process.


def _announce(hub: Any, *details: object) -> None:
    hub.note_start.remote(*details)
