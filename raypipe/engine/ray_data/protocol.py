"""The one request for windows, which ranks send to a broker and relays to the hub, and its answer."""

import uuid
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, NamedTuple

import ray

from raypipe.engine.ray_data.registry import Request, Wanted
from raypipe.engine.ray_data.shared_metadata import SharedMetadata
from raypipe.pack.slabs import Cut
from raypipe.plan.tasks import PlannedWindow, Window


class LostError(Exception):
    """Something that a window needed went with its node, worker or actor. The rank must ask for the window again."""


@dataclass(frozen=True)
class Parcel:
    """What the hub needs to make a request's windows. It fetches this only if one of them is new to it."""

    windows: list[PlannedWindow]
    metadata: SharedMetadata
    plan: Any
    """A reference to the plan, if the windows are unread."""
    parallelism: int
    cut: Cut | None


class Made(NamedTuple):
    """The answer for one window."""

    read: Window | None
    """What reading has told of an unread window. None for any other, and for one beyond the end of its epoch."""
    results: list[tuple[int, Any]]
    """For each task, the number that its `TaskResult` should have, and a reference to that."""


Answer = Made | Exception


class Connection:
    """One client's side of its dealings with a broker. Each window that it asks for gets the next ticket."""

    def __init__(self, broker: Any) -> None:
        self.broker, self.client = broker, uuid.uuid4().hex
        self.released: list[int] = []
        """The tickets that the next request gives back."""
        self._wanted: list[Wanted] = []
        self._tickets = 0
        broker.join.remote(self.client, [ray.put(None)])

    def want(self, wanted: Wanted) -> int:
        """Add a window to the next request, and give its ticket."""
        self._wanted.append(wanted)
        return self._tickets + len(self._wanted) - 1

    def send(self, parcel: Any = None) -> Future[list[Answer]]:
        request = Request(self.client, self._tickets, self._wanted, parcel, self.released)
        self._tickets, self._wanted, self.released = self._tickets + len(self._wanted), [], []
        return self.broker.windows.remote(request).future()
