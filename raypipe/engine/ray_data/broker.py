"""What the hub and its relays have in common: they share work among readers, and exit when none is left.

A broker holds nothing that a reader cannot ask for again, so losing it costs time and nothing else.
"""

import asyncio
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple

import ray

from raypipe.config import Config
from raypipe.engine.ray_data.registry import Holder, Registry
from raypipe.sources.estimate import Status

logger = logging.getLogger(__name__)

_METADATA_SECONDS = 120.0
"""How long metadata is offered to ranks that have not seen it."""
_TICK_SECONDS = 0.5


class MetadataAnswer(NamedTuple):
    id: str
    """Of the read that it comes from."""
    pickled: bytes | None


class _MetadataRead(NamedTuple):
    result: "asyncio.Future[MetadataAnswer]"
    expires: float
    first_asker: str

    def is_stale(self, seen: str | None) -> bool:
        if not self.result.done():
            return False
        return bool(self.result.exception()) or self.result.result().id == seen or self.expires < time.monotonic()


class Broker(ABC):
    def __init__(self) -> None:
        self._registry = Registry()
        self._reads: dict[str, _MetadataRead] = {}
        self._handle: Any = None

    async def start(self, handle: Any) -> None:
        """With a handle to itself it outlives the reader that made it, though not that reader's process."""
        self._handle = handle
        self._tick()

    async def join(self, reader: str, sign_of_life: list[Any]) -> None:
        """`sign_of_life` holds an object that the reader owns, and which is therefore lost if the reader dies."""
        self._registry.join(reader, sign_of_life[0])

    async def leave(self, reader: str, linger: bool) -> None:
        self._registry.leave(reader, linger)

    async def retire(self, reader: str) -> None:
        self._registry.retire(reader)

    async def reach(self, holder: Holder, range_id: str, index: int) -> None:
        self._registry.reach(holder, range_id, index)

    async def release(self, holder: Holder, range_id: str) -> None:
        self._registry.release(holder, range_id)

    async def release_all(self, holder: Holder) -> None:
        self._registry.release_all(holder)

    async def metadata(self, process: str, key: str, config: Config, seen: str | None) -> MetadataAnswer:
        """Read it once for all ranks. A process that names the answer it has `seen` gets a fresh look."""
        while True:
            if (read := self._reads.get(key)) is None or read.is_stale(seen):
                result = asyncio.ensure_future(self._read_metadata(process, key, config, seen))
                read = self._reads[key] = _MetadataRead(result, time.monotonic() + _METADATA_SECONDS, process)
            if (answer := await asyncio.shield(read.result)).id != seen:
                return answer

    async def counting(self, process: str, key: str) -> list[Status] | None:
        """The news of a read, for the one rank that shows it. None tells the others not to ask again."""
        if (read := self._reads.get(key)) is None:
            return []
        return await self._counting(process, key) if read.first_asker == process else None

    async def reach_and_ask(self, holder: Holder, range_id: str, index: int, *asked: Any) -> list[Any] | None:
        """`reach` and `windows`, at the cost of one call."""
        self._registry.reach(holder, range_id, index)
        return await self.windows(holder, *asked)

    @abstractmethod
    async def windows(
        self, holder: Holder, range_id: str, window_range: list[Any], first: int, wanted: range
    ) -> list[Any] | None:
        """For each wanted window, the number and block reference of each of its tasks. None means: ask again."""

    @abstractmethod
    async def read_streamed(self, holder: Holder, data_id: str, job: list[Any], cut: Any, before: Any) -> Any:
        """A streamed window without its tasks, as soon as it is read, or the error that reading it gave.

        `before` is its cursor, or this call's answer for the window before. Ray holds a call back until that is there,
        so a reader can ask for several windows without knowing where they start. None means that it should ask again.
        """

    @abstractmethod
    async def streamed_blocks(self, data_id: str, read: Any) -> list[Any] | None:
        """As `windows`, for the one that `read_streamed` answered."""

    @abstractmethod
    def _read_metadata(self, process: str, key: str, config: Config, seen: str | None) -> Awaitable[MetadataAnswer]: ...

    @abstractmethod
    async def _counting(self, process: str, key: str) -> list[Status] | None: ...

    def _exit(self) -> None:
        ray.kill(ray.get_runtime_context().current_actor)  # A call may overtake `start`.

    def _tick(self) -> None:
        """A timer and not a task, which would be left pending when the job ends."""
        asyncio.get_running_loop().call_later(_TICK_SECONDS, self._tick)
        try:
            self._watch()
        except Exception:
            logger.exception("A raypipe actor could not check on its readers and tasks. It will try again.")

    def _watch(self) -> None:
        if self._registry.is_idle:
            self._exit()
        self._registry.sweep()
        if checked := self._registry.next_to_check():  # One reader a tick, which keeps this cheap.
            reader, sign_of_life = checked
            asyncio.wrap_future(sign_of_life.future()).add_done_callback(partial(self._leave_if_dead, reader))

    def _leave_if_dead(self, reader: str, sign_of_life: "asyncio.Future[Any]") -> None:
        if sign_of_life.exception():
            self._registry.leave(reader, linger=False)


async def await_shared(result: Future[Any]) -> Any:
    """Other readers wait for it too, so a call that is cancelled must leave it be."""
    return result.result() if result.done() else await asyncio.shield(asyncio.wrap_future(result))
