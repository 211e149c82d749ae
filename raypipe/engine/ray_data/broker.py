"""What the hub and its relays have in common: they share work among clients, and exit when none is left.

A broker holds nothing that a client cannot ask for again, so losing it costs time and nothing else.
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
from raypipe.engine.ray_data.protocol import Answer, LostError
from raypipe.engine.ray_data.registry import Registry, Request, Wanted
from raypipe.sources.estimate import Status

logger = logging.getLogger(__name__)

_METADATA_SECONDS = 120.0
"""How long metadata is offered to ranks that have not seen it."""
_TICK_SECONDS = 0.5
_TURN_SECONDS = 0.005


class MetadataAnswer(NamedTuple):
    id: str
    """It tells which read the answer comes from."""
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
        """With a handle to itself it outlives the client that made it, though not that client's process."""
        self._handle = handle
        self._tick()

    async def join(self, client: str, sign_of_life: list[Any]) -> None:
        """`sign_of_life` holds an object that the client owns, and which is therefore lost if the client dies."""
        self._registry.join(client, sign_of_life[0])

    async def leave(self, client: str, linger: bool) -> None:
        self._registry.leave(client, linger)

    async def retire(self, client: str) -> None:
        self._registry.retire(client)

    async def windows(self, request: Request) -> list[Answer]:
        """Answer for each window that is wanted, once all of them are made."""

        def add(wanted: Wanted, before: Any) -> Any:
            added.append(self._add(wanted, before))
            return added[-1]

        while self._registry.is_early(request):
            await asyncio.sleep(_TURN_SECONDS)
        added: list[Any] = []
        if (works := self._registry.request(request, add)) is None:
            return [LostError("The client has left.")] * len(request.windows)
        self._start(added, request)
        return [await self._answer(work) for work in works]

    async def metadata(self, process: str, key: str, config: Config, seen: str | None) -> MetadataAnswer:
        """Read it once for all ranks. A process that names the answer it has `seen` gets a fresh look."""
        while True:
            if (read := self._reads.get(key)) is None or read.is_stale(seen):
                result = asyncio.ensure_future(self._read_metadata(process, key, config, seen))
                read = self._reads[key] = _MetadataRead(result, time.monotonic() + _METADATA_SECONDS, process)
            if (answer := await asyncio.shield(read.result)).id != seen:
                return answer

    async def counting(self, process: str, key: str) -> list[Status] | None:
        """Give the news of a read, for the one rank that shows it. None tells the others not to ask again."""
        if (read := self._reads.get(key)) is None:
            return []
        return await self._counting(process, key) if read.first_asker == process else None

    @abstractmethod
    def _add(self, wanted: Wanted, before: Any) -> Any:
        """Give the `Work` for a window that is new to this broker."""

    @abstractmethod
    def _start(self, added: list[Any], request: Request) -> None:
        """Start on all the windows that one request has added."""

    @abstractmethod
    async def _answer(self, work: Any) -> Answer: ...

    @abstractmethod
    def _read_metadata(self, process: str, key: str, config: Config, seen: str | None) -> Awaitable[MetadataAnswer]: ...

    @abstractmethod
    async def _counting(self, process: str, key: str) -> list[Status] | None: ...

    def _exit(self) -> None:
        ray.kill(ray.get_runtime_context().current_actor)  # A call may overtake `start`.

    def _tick(self) -> None:
        """This is a timer and not a task, which would be left pending when the job ends."""
        asyncio.get_running_loop().call_later(_TICK_SECONDS, self._tick)
        try:
            self._watch()
        except Exception:
            logger.exception("A raypipe actor could not check on its clients and tasks. It will try again.")

    def _watch(self) -> None:
        if self._registry.is_idle:
            self._exit()
        self._registry.sweep()
        if checked := self._registry.next_to_check():  # One client a tick, which keeps this cheap.
            client, sign_of_life = checked
            asyncio.wrap_future(sign_of_life.future()).add_done_callback(partial(self._leave_if_dead, client))

    def _leave_if_dead(self, client: str, sign_of_life: "asyncio.Future[Any]") -> None:
        if sign_of_life.exception():
            self._registry.leave(client, linger=False)


async def await_shared(result: Future[Any]) -> Any:
    """Other clients wait for it too, so a call that is cancelled must leave it be."""
    return result.result() if result.done() else await asyncio.shield(asyncio.wrap_future(result))
