"""The hub's side of a streamed plan: it keeps the files open, and hands each window's records to a Ray task.

Ray Data has no place for the open files. Its read task would hold a worker for each source for a whole pass, and after
a lost node would decode that pass again from its start.
"""

import threading
import time
import uuid
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any

import ray

from raypipe.engine.ray_data.cpus import monitor, placement
from raypipe.engine.ray_data.dataset import TASK_ENVIRONMENT, SharedMetadata, pack_streamed
from raypipe.engine.ray_data.execution import StoppedError, executions
from raypipe.engine.ray_data.slabs import store_in_slabs
from raypipe.engine.ray_data.task_result import portable
from raypipe.pack.slabs import Cut
from raypipe.plan.streamed import StreamedPlan
from raypipe.plan.tasks import Cursor, Task, Window
from raypipe.util.threads import cancellable

_POLL_SECONDS = 0.25


@dataclass(frozen=True)
class StreamedJob:
    """A plan, as a reader describes it."""

    metadata: SharedMetadata
    plan: StreamedPlan
    parallelism: int


class OpenFiles:
    """Each window's execution takes these over from the one before."""

    def __init__(self, job: StreamedJob, cursor: Cursor) -> None:
        self.metadata, self.closed = job.metadata, threading.Event()
        check_open = partial(_check_open, self.closed)
        self.read_next = cancellable(job.plan.onwards(cursor, check_open).__next__, check_open)
        self.tasks = threading.Semaphore(job.parallelism)


class StreamedExecution:
    """One window, on a thread of its own. To the hub it is an `Execution` of a range of one."""

    def __init__(self, files: OpenFiles, cut: Cut | None, hub: Any) -> None:
        self.id, self.metadata, self._cut, self._hub = uuid.uuid4().hex, files.metadata, cut, hub
        self._files: OpenFiles | None = files
        self.window: Future[Window | Exception] = Future()
        """Without its tasks. An error of reading is a result, as one of a task is."""
        self._blocks: Future[list[Any]] = Future()
        self._task: Any = None
        """Kept, so that Ray can run it again if its block is lost with a node."""
        self._waiting_since: float | None = None
        """Set while its task needs a CPU."""
        self._node: str | None = None
        self._closed = self._starved = False
        executions[self.id] = self
        threading.Thread(target=self._run, args=(files,), name="raypipe-streamed", daemon=True).start()

    def want(self, windows: range) -> list[Future[Any]]:
        """The window, and the number and block reference of each of its tasks."""
        return [self.window, self._blocks]

    def forget_before(self, window: int) -> None:
        """There is none before it."""

    def hand_over(self) -> OpenFiles | None:
        """Once the window is read. Only the first to ask gets them."""
        if not (self.window.done() and isinstance(self.window.result(), Window)):
            return None
        files, self._files = self._files, None
        return files

    def note_start(self, number: int, node: str) -> None:
        self._node = node
        monitor.note_use()

    def check_starvation(self) -> None:
        if (since := self._waiting_since) is not None:
            monitor.note_use()
            if self._closed or monitor.is_starved(time.monotonic() - since):
                self._starved = self._node not in {node["NodeID"] for node in ray.nodes() if node["Alive"]}

    def close(self) -> None:
        if self._files:
            self._files.closed.set()
        self._closed, self._files = True, None

    def _run(self, files: OpenFiles) -> None:
        try:
            with files.tasks:
                window = files.read_next()
                self.window.set_result(window.without_tasks())
                self._task = ray.put(*window.tasks) if window.tasks else None
                del window
                self._blocks.set_result([(0, self._pack())] if self._task else [])
        except Exception as error:
            if not self.window.done():
                self.window.set_result(portable(error))
            self._blocks.set_exception(error.with_traceback(None))

    def _pack(self) -> Any:
        """The reference of the block or of its summary, once it is ready. A task that cannot get a CPU goes without."""
        for num_cpus in [1, 0] if monitor.has_spare() else [0]:
            if self._closed:
                break
            self._waiting_since = time.monotonic() if num_cpus else None
            announce = partial(_announce, self._hub, self.id) if num_cpus else None
            block = _to_block.options(**placement(num_cpus)).remote(self.metadata, self._task, self._cut, announce)
            while not (num_cpus and self._starved):
                if ray.wait([block], timeout=_POLL_SECONDS, fetch_local=False)[0]:
                    self._waiting_since = None
                    return ray.get(block)[0] if self._cut else block
            ray.cancel(block)
        self._waiting_since = None
        raise StoppedError


def _announce(hub: Any, execution: str) -> None:
    hub.note_start.remote(execution, 0, ray.get_runtime_context().get_node_id())


def _check_open(closed: threading.Event) -> None:
    if closed.is_set():
        raise StoppedError


@ray.remote(max_retries=-1, scheduling_strategy="SPREAD", runtime_env=TASK_ENVIRONMENT)
def _to_block(metadata: SharedMetadata, task: Task, cut: Cut | None, announce: Callable[[], object] | None) -> Any:
    if announce:
        announce()
    result = pack_streamed(metadata, task)
    return [store_in_slabs(result, cut)] if cut else result.to_table()
