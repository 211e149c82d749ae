"""A loader's link to its broker. It is made when it is needed, and again after a pause or a loss."""

import math
import time
import weakref
from collections import deque
from contextlib import suppress
from typing import Protocol

import ray
from ray.exceptions import ActorUnavailableError, ObjectLostError, RayActorError

from raypipe.engine.ray_data.attempts import live_nodes
from raypipe.engine.ray_data.protocol import Connection
from raypipe.engine.ray_data.tree import find_broker

RETRY_SECONDS = (0, 0.2, 1, 2, 5, 10, 20, 30, 60)
"""The pauses between attempts. Ray hands out the name of a hub on a lost node until it has noticed the loss."""
BROKER_LOST = (RayActorError, ActorUnavailableError, ObjectLostError)
_MOST_LOSSES, _LOSS_SECONDS = 3, 300.0


class TicketHolder(Protocol):
    def forget_tickets(self) -> None: ...


class Link:
    def __init__(self, world_size: int) -> None:
        self.world_size, self.nodes = world_size, min(len(live_nodes()), world_size)
        self.holders: weakref.WeakSet[TicketHolder] = weakref.WeakSet()
        self._worker = ray.get_runtime_context().get_worker_id()
        self._lost_at = deque([-math.inf] * _MOST_LOSSES, _MOST_LOSSES)
        self._connection: Connection | None = None

    @property
    def connection(self) -> Connection:
        self._connection = self._connection or Connection(find_broker(self.world_size, self.nodes))
        return self._connection

    @property
    def is_open(self) -> bool:
        """Whether a message that needs no answer can be sent. A call into a Ray that has stopped would start one."""
        is_running = self._connection is not None and ray.is_initialized()
        return is_running and ray.get_runtime_context().get_worker_id() == self._worker

    @property
    def loses_often(self) -> bool:
        return time.monotonic() - self._lost_at[0] <= _LOSS_SECONDS

    def note_loss(self) -> None:
        self._lost_at.append(time.monotonic())
        self.retire()

    def retire(self) -> None:
        """Have the broker share this loader's windows no further. It is awaited, to come before a second try."""
        with suppress(*BROKER_LOST):
            ray.get(self.connection.broker.retire.remote(self.connection.client))

    def leave(self, linger: bool) -> None:
        if self.is_open:
            self.connection.broker.leave.remote(self.connection.client, linger)
        self._connection = None
        for holder in list(self.holders):
            holder.forget_tickets()
