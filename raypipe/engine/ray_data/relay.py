"""The actor that speaks for many readers. It asks its parent, the hub or another relay, once for them all.

It does not import Ray Data, so it starts quickly and is small.
"""

import asyncio
import uuid
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from functools import partial
from itertools import count
from typing import Any

import ray
from ray.exceptions import ActorUnavailableError, RayActorError

from raypipe.config import Config
from raypipe.engine.ray_data.broker import Broker, MetadataAnswer, await_shared
from raypipe.engine.ray_data.registry import Holder, streamed_id
from raypipe.plan.tasks import Cursor, Window
from raypipe.sources.estimate import Status


class _Forwarded:
    """Stands in for the parent's execution, and keeps its answers for the relay's other readers."""

    def __init__(self, parent: Any, holder: Holder) -> None:
        self._parent, self._holder = parent, holder

    def close(self) -> None:
        self._parent.release_all.remote(self._holder)


class _ForwardedRange(_Forwarded):
    def __init__(self, parent: Any, holder: Holder, range_id: str, window_range: list[Any], first: int) -> None:
        super().__init__(parent, holder)
        self._range_id, self._window_range = range_id, window_range
        self._answers: dict[int, tuple[Future[Any], int]] = {}
        """For each window, the answer that has it, and its place there."""
        self._first_kept = self._first_awaited = self._wanted = first

    def want(self, windows: range) -> tuple[Any, list[tuple[Future[Any], int]]]:
        while self._first_awaited < self._wanted and self._is_answered(self._first_awaited):
            self._first_awaited += 1
        # The calls for earlier windows were overtaken. Those are needed soonest, so none of them waits for another.
        for stop in *range(self._wanted + 1, windows.start + 1), windows.stop:
            if new := range(self._wanted, stop):
                arguments = self._holder, self._range_id, self._window_range, self._first_awaited, new
                answer, self._wanted = self._parent.windows.remote(*arguments).future(), stop
                self._answers |= {index: (answer, place) for place, index in enumerate(new)}
        return self, [self._answers[index] for index in windows]

    def forget_before(self, window: int) -> None:
        if window > self._first_kept:
            for index in range(self._first_kept, window):
                del self._answers[index]
            self._first_kept = window
            self._parent.reach.remote(self._holder, self._range_id, window)

    def _is_answered(self, window: int) -> bool:
        return window < self._first_kept or self._answers[window][0].done()


class _ForwardedWindow(_Forwarded):
    """A streamed one."""

    def __init__(self, parent: Any, holder: Holder, data_id: str, *details: object) -> None:
        super().__init__(parent, holder)
        read = parent.read_streamed.remote(holder, data_id, *details)
        self._read, self.blocks = read.future(), parent.streamed_blocks.remote(data_id, read).future()

    def want(self, windows: range) -> tuple[Any, Future[Any]]:
        return self, self._read

    def forget_before(self, window: int) -> None:
        """There is none before it."""


class Relay(Broker):
    def __init__(self, parent: Any) -> None:
        super().__init__()
        self._parent, self._reader, self._holders = parent, uuid.uuid4().hex, count()
        parent.join.remote(self._reader, [ray.put(None)])

    async def retire(self, reader: str) -> None:
        await super().retire(reader)
        await self._await(self._parent.retire.remote(self._reader).future())

    async def windows(
        self, holder: Holder, range_id: str, window_range: list[Any], first: int, wanted: range
    ) -> list[Any] | None:
        start = self._starting(_ForwardedRange, range_id, window_range, first)
        if (requested := self._registry.request(holder, range_id, first, wanted, start)) is None:
            return None
        (forwarded, answers), found = requested, []
        for answer, place in answers:
            if (windows := await self._share(forwarded, answer)) is None:
                return None
            found.append(windows[place])
        return found

    async def read_streamed(self, holder: Holder, data_id: str, job: list[Any], cut: Any, before: Any) -> Any:
        if not isinstance(before, Cursor | Window):
            return before
        start = self._starting(_ForwardedWindow, data_id, job, cut, before)
        cursor = before if isinstance(before, Cursor) else before.next_cursor
        wanted = self._registry.request(holder, streamed_id(data_id, cursor), 0, range(1), start)
        return wanted and await self._share(*wanted)

    async def streamed_blocks(self, data_id: str, read: Any) -> list[Any] | None:
        if forwarded := isinstance(read, Window) and self._registry.execution_of(streamed_id(data_id, read)):
            return await self._share(forwarded, forwarded.blocks)
        return None

    def _read_metadata(self, process: str, key: str, config: Config, seen: str | None) -> Awaitable[MetadataAnswer]:
        return self._await(self._parent.metadata.remote(process, key, config, seen).future())

    async def _counting(self, process: str, key: str) -> list[Status] | None:
        return await self._await(self._parent.counting.remote(process, key).future())

    def _starting(self, kind: Callable[..., Any], *details: object) -> Callable[[], Any]:
        return partial(kind, self._parent, Holder(self._reader, next(self._holders)), *details)

    async def _share(self, forwarded: _Forwarded, answer: Future[Any]) -> Any:
        """A reader that is told to ask again must not be given the same answer."""
        result = None
        try:
            return (result := await self._await(answer))
        finally:
            if result is None:
                self._registry.retire_execution(forwarded)

    async def _await(self, answer: Future[Any]) -> Any:
        try:
            return await await_shared(answer)
        except (RayActorError, ActorUnavailableError):
            super()._exit()  # Without its parent it is of no use. The ranks make both again.
            raise

    def _exit(self) -> None:
        """The parent is told first, or it would keep the work until it next checks on this reader."""
        leaving, exit_now = self._parent.leave.remote(self._reader, False), super()._exit
        asyncio.wrap_future(leaving.future()).add_done_callback(lambda _: exit_now())
