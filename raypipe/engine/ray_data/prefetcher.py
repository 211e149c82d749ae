"""A rank's requests for windows. It plans its own, and the hub recognises those that ranks share by their keys."""

import time
from collections import deque
from typing import Any

import ray
from ray.exceptions import ObjectLostError

from raypipe.engine.base import Engine, Packed, Prefetcher
from raypipe.engine.ray_data.link import BROKER_LOST, RETRY_SECONDS, Link
from raypipe.engine.ray_data.protocol import LostError, Parcel
from raypipe.engine.ray_data.registry import Wanted
from raypipe.engine.ray_data.remote_window import RemoteWindow, await_answers
from raypipe.engine.ray_data.shared_metadata import SharedMetadata
from raypipe.errors import DataError
from raypipe.pack.slabs import Cut
from raypipe.plan.base import Route
from raypipe.plan.tasks import PlannedWindow, Window
from raypipe.stages.metadata import Metadata
from raypipe.util.digest import digest

_LEAST_BATCH = 4
"""By default a request is for at least so many tasks, as it costs the hub a new execution."""
_AHEAD_A_WINDOW = 8
"""A request covers one window for so many that are under way before it."""
_NODES_A_WINDOW = 32
"""By default it also covers one for so many nodes, which bounds the calls that the hub takes for each window."""
_MOST_BEHIND = 8
_LEAST_SLAB_BYTES = 2**17
_LEAST_BALANCED_NODES = 128
"""`balance` scatters a node's rows over the step, so on fewer nodes each would fetch nearly every slab."""


class RayPrefetcher(Prefetcher[RemoteWindow]):
    def __init__(self, engine: Engine, link: Link, metadata: Metadata, route: Route) -> None:
        super().__init__(engine, metadata, route)
        self._link = link
        self._unsent: list[RemoteWindow] = []
        self._passed: deque[int] = deque()
        """The tickets of the latest windows that were handed over. They are kept for ranks that are slower."""
        self._shared: tuple[SharedMetadata, Any] | None = None
        """The metadata, and the plan if the hub needs it, in the object store."""
        link.holders.add(self)

    def submit(self, window: PlannedWindow) -> RemoteWindow:
        self._unsent.append(RemoteWindow(window))
        return self._unsent[-1]

    def close(self) -> None:
        if self._link.is_open and (tickets := self._tickets):
            self._link.connection.released += tickets
            self._link.connection.send()
        self.forget_tickets()
        self._given_up = 0

    def forget_tickets(self) -> None:
        self._give_up()
        self._unsent, self._passed, self._shared = [], deque(), None

    @property
    def _tickets(self) -> list[int]:
        sent = (request.future.ticket for request in self._requests)
        return [*self._passed, *(ticket for ticket in sent if ticket is not None)]

    @property
    def _tasks_ahead(self) -> int:
        batch = max(self._engine.parallelism // _AHEAD_A_WINDOW, self._link.nodes // _NODES_A_WINDOW, _LEAST_BATCH)
        return self._least_sent + batch - 1

    @property
    def _least_sent(self) -> int:
        """The windows that wait to be sent go once fewer tasks than this are under way beyond the first window."""
        return max(self._engine.parallelism, _LEAST_BATCH)

    def _send_due(self) -> None:
        requests, sent = self._requests, len(self._requests) - len(self._unsent)
        ahead = requests[sent - 1].tasks_so_far - requests[0].tasks_so_far if sent else 0
        may_wait = ahead >= self._least_sent if self.read_ahead is None else len(self._unsent) < sent // _AHEAD_A_WINDOW
        if may_wait:
            return
        # An answer waits for the last of its windows, so those that are needed soon go in small requests.
        while self._unsent:
            count = max(2 * (len(requests) - len(self._unsent)), 1)
            self._send(self._unsent[:count])
            del self._unsent[:count]

    def _send(self, futures: list[RemoteWindow]) -> None:
        connection, plan = self._link.connection, self._route.plan
        if self._shared is None:
            self._shared = (
                SharedMetadata.of(self._metadata),
                None if isinstance(futures[0].planned, Window) else ray.put(plan),
            )
        planned = [future.planned for future in futures]
        windows = [window.without_plan() if isinstance(window, Window) else window for window in planned]
        metadata, shared_plan = self._shared
        parcel = ray.put(Parcel(windows, metadata, shared_plan, self._engine.parallelism, self._choose_cut()))
        after = max(self._tickets, default=None)
        for place, (future, window) in enumerate(zip(futures, planned)):
            key = digest(self._metadata.id, window.id, window.epoch, window.index, window.lengths_only)
            after = future.ticket = connection.want(Wanted(key, place, after))
        await_answers(futures, connection.send(parcel))

    def _choose_cut(self) -> Cut | None:
        """Give None for whole blocks. Those need no worker to stay alive, so they are also taken after many losses."""
        nodes, is_balanced = self._link.nodes, self._metadata.config.batch.balance
        if (
            nodes == 1
            or not self.step_rows
            or self._link.loses_often
            or (is_balanced and nodes < _LEAST_BALANCED_NODES)
        ):
            return None
        return Cut(self.step_rows, nodes, _LEAST_SLAB_BYTES)

    def _withdraw(self, future: RemoteWindow) -> None:
        if future.ticket is None:
            self._unsent.pop()
        else:
            self._link.connection.released.append(future.ticket)

    def _pass(self, future: RemoteWindow) -> None:
        assert future.ticket is not None
        self._passed.append(future.ticket)
        # The latest window is always kept, as the next one takes its open pieces over.
        behind, connection = self._count_behind(sum(future.planned.task_bytes)), self._link.connection
        while len(self._passed) > 1 + behind:
            connection.released.append(self._passed.popleft())
        if connection.released and not behind:  # Where memory is not short, the tickets wait for the next request.
            connection.send()

    def _count_behind(self, window_bytes: int) -> int:
        """Count the used windows to keep for ranks that lag. A mixture's last long, and it has no memory to spare."""
        if self._link.world_size == 1 or self._metadata.config.is_mixture:
            return 0
        ahead = self._tasks_ahead if self.read_ahead is None else self.read_ahead
        return int(max(min((self._engine.room / max(window_bytes, 1) - ahead - 3) / 2, _MOST_BEHIND), 0))

    def _collect(self) -> Packed:
        """If something was lost on the way, ask again, and if need be ask a new hub."""
        pauses = iter(RETRY_SECONDS)
        while True:
            try:
                return super()._collect()
            except (LostError, *BROKER_LOST) as error:
                if (pause := next(pauses, None)) is None:
                    raise DataError(
                        f"The Ray actors or workers that make a window were lost {len(RETRY_SECONDS) + 1} times in a "
                        f"row, at {self._describe()}. Its files may crash them, or take too much memory."
                    ) from error
                if isinstance(error, LostError | ObjectLostError):
                    self._link.note_loss()
                self._link.leave(linger=False)
                time.sleep(pause)
                self.resume()
            except Exception:
                self._link.retire()
                raise
