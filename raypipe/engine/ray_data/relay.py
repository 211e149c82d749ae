"""The actor that speaks for the ranks of a node. It asks the hub once for them all.

It does not import Ray Data, so it starts quickly and is small.
"""

import asyncio
import time
from collections.abc import Awaitable
from concurrent.futures import Future
from typing import Any

from ray.exceptions import ActorUnavailableError, RayActorError

from raypipe.config import Config
from raypipe.engine.ray_data.broker import Broker, MetadataAnswer, await_shared
from raypipe.engine.ray_data.protocol import Answer, Connection
from raypipe.engine.ray_data.registry import Request, Wanted
from raypipe.sources.estimate import Status

_QUIET_SECONDS = 5.0
"""Tickets go back with the next request, or on their own after so long without one."""


class _Forwarded:
    """A window that the relay holds at the hub."""

    answers: Future[list[Answer]]
    place: int

    def __init__(self, hub: Connection, wanted: Wanted, before: "_Forwarded | None") -> None:
        self._hub = hub
        self.ticket: int = hub.want(wanted._replace(after=before.ticket if before else None))

    def close(self) -> None:
        self._hub.released.append(self.ticket)


class Relay(Broker):
    def __init__(self, hub: Any) -> None:
        super().__init__()
        self._hub, self._sent_at = Connection(hub), time.monotonic()

    async def retire(self, client: str) -> None:
        await super().retire(client)
        await self._await(self._hub.broker.retire.remote(self._hub.client).future())

    def _add(self, wanted: Wanted, before: _Forwarded | None) -> _Forwarded:
        return _Forwarded(self._hub, wanted, before)

    def _start(self, added: list[_Forwarded], request: Request) -> None:
        # A rank sends a request with no windows when it wants memory freed at once.
        if added or (self._hub.released and not request.windows):
            answers, self._sent_at = self._hub.send(request.parcel), time.monotonic()
            for place, forwarded in enumerate(added):
                forwarded.answers, forwarded.place = answers, place

    async def _answer(self, work: _Forwarded) -> Answer:
        return (await self._await(work.answers))[work.place]

    def _read_metadata(self, process: str, key: str, config: Config, seen: str | None) -> Awaitable[MetadataAnswer]:
        return self._await(self._hub.broker.metadata.remote(process, key, config, seen).future())

    async def _counting(self, process: str, key: str) -> list[Status] | None:
        return await self._await(self._hub.broker.counting.remote(process, key).future())

    async def _await(self, answer: Future[Any]) -> Any:
        try:
            return await await_shared(answer)
        except (RayActorError, ActorUnavailableError):
            super()._exit()  # Without the hub it is of no use. The ranks make both again.
            raise

    def _watch(self) -> None:
        super()._watch()
        if self._hub.released and time.monotonic() - self._sent_at > _QUIET_SECONDS:
            self._hub.send()

    def _exit(self) -> None:
        """The hub is told first, or it would keep the work until it next checks on this relay."""
        leaving, exit_now = self._hub.broker.leave.remote(self._hub.client, False), super()._exit
        asyncio.wrap_future(leaving.future()).add_done_callback(lambda _: exit_now())
