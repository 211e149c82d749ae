"""Running the hub's tasks on Ray Data. An execution holds only tasks that were asked for, so it needs no brake."""

import threading
import time
import uuid
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import pyarrow as pa
import ray

from raypipe.engine.ray_data.attempts import count_deaths, live_nodes
from raypipe.engine.ray_data.cpus import monitor
from raypipe.engine.ray_data.dataset import dataset_of, run_task
from raypipe.engine.ray_data.protocol import LostError
from raypipe.engine.ray_data.readers import fetch_slices
from raypipe.engine.ray_data.shared_metadata import SharedMetadata
from raypipe.engine.ray_data.slabs import store_in_slabs
from raypipe.engine.ray_data.task_result import TaskResult
from raypipe.pack.slabs import Cut
from raypipe.plan.tasks import Task

_MOST_JOBS = 128
"""Ray Data plans all of an execution's tasks before it runs the first."""

executions: dict[str, "Execution"] = {}
"""The executions whose results are still wanted, by their ids."""


@dataclass(frozen=True)
class TaskJob:
    """A task, with all that the hub needs to run it."""

    metadata: SharedMetadata
    task: Task
    cut: Cut | None
    closed: threading.Event
    """It is set once nobody holds the task's window."""
    result: Future[tuple[int, Any] | Exception] = field(default_factory=Future)
    """The number that its `TaskResult` should have and a reference to that, or else why the execution failed."""


class JobQueue:
    """The jobs of one stream. The next execution starts while the one before it is on its last tasks."""

    def __init__(self) -> None:
        self._waiting: deque[TaskJob] = deque()
        self._unfinished = 0
        self._lock = threading.Lock()

    def add(self, jobs: list[TaskJob], parallelism: int, hub: Any) -> None:
        with self._lock:
            self._waiting += jobs
        self._start_due(parallelism, hub, finished=0)

    def _start_due(self, parallelism: int, hub: Any, finished: int = 1) -> None:
        jobs = list[TaskJob]()
        with self._lock:
            self._unfinished -= finished
            while self._waiting and self._unfinished <= parallelism and len(jobs) < _MOST_JOBS:
                if (job := self._waiting.popleft()).closed.is_set():
                    job.result.set_result(LostError("The window was given up."))
                else:
                    jobs.append(job)
            self._unfinished += len(jobs)
        if jobs:
            Execution(jobs, parallelism, hub, partial(self._start_due, parallelism, hub))


class Execution:
    """Turns some jobs into block references, on a thread of its own."""

    def __init__(
        self, jobs: list[TaskJob], parallelism: int, hub: Any, on_result: Callable[[], object], may_reserve: bool = True
    ) -> None:
        self._id, self._parallelism, self._hub, self._on_result = uuid.uuid4().hex, parallelism, hub, on_result
        self._jobs = dict(enumerate(jobs))
        """The jobs that have no result yet, by their numbers."""
        self._summaries: dict[int, Any] = {}
        self._nodes: dict[int, str] = {}
        self._num_cpus, self._progress_at, self._lock = 0, time.monotonic(), threading.Lock()
        executions[self._id] = self
        threading.Thread(target=self._run, args=(may_reserve,), name="raypipe-execution", daemon=True).start()

    def note_start(self, number: int, node: str) -> bool:
        """Note that a task starts, and tell whether it is still wanted."""
        self._nodes[number], self._progress_at = node, time.monotonic()
        if self._num_cpus:
            monitor.note_use()
        return (job := self._jobs.get(number)) is not None and not job.closed.is_set()

    def note_slabs(self, number: int, summary: Any) -> None:
        self._summaries[number] = summary

    def check_starvation(self) -> None:
        """If the next task waits for a CPU that others now hold, run the rest again with no CPU reserved.

        Ray Data cannot be stopped from another thread. If this execution's tasks ever start, they end at once.
        """
        if not self._num_cpus or (number := min(list(self._jobs), default=None)) is None:
            return
        if monitor.is_starved(time.monotonic() - self._progress_at) and self._nodes.get(number) not in live_nodes():
            monitor.note_starvation()
            if jobs := self._take_jobs():
                Execution(jobs, self._parallelism, self._hub, self._on_result, may_reserve=False)
        elif number in self._nodes:
            monitor.note_use()

    def _run(self, may_reserve: bool) -> None:
        failure: Exception = RuntimeError("Ray Data gave fewer blocks than it had tasks.")
        try:
            self._execute(int(may_reserve and monitor.has_spare()))
        except Exception as error:
            failure = error
        for job in self._take_jobs():
            self._finish(job, failure)

    def _execute(self, num_cpus: int) -> None:
        reads = [
            partial(_run_job, self._hub, self._id, number, job.metadata, job.task, job.cut)
            for number, job in self._jobs.items()
        ]
        dataset = dataset_of(reads, num_cpus, self._parallelism)
        del reads
        context = dataset.context
        context.execution_no_progress_timeout_s = -1  # A task waits for as long as `storage.retry_seconds` says.
        context.op_resource_reservation_enabled = False  # The ranks bound the memory, by what they ask for.
        context.memory_usage_poll_interval_s = None  # Otherwise each task starts a thread to watch its memory.
        self._num_cpus, self._progress_at = num_cpus, time.monotonic()
        blocks = (block for bundle in dataset.iter_internal_ref_bundles() for block in bundle.block_refs)
        for number, block in enumerate(blocks):
            with self._lock:
                job, self._progress_at = self._jobs.pop(number, None), time.monotonic()
            if job:
                self._finish(job, (number, self._summaries.pop(number, block)))

    def _take_jobs(self) -> list[TaskJob]:
        with self._lock:
            executions.pop(self._id, None)
            jobs, self._jobs = list(self._jobs.values()), {}
        return jobs

    def _finish(self, job: TaskJob, result: tuple[int, Any] | Exception) -> None:
        job.result.set_result(result)
        self._on_result()


def _run_job(
    hub: Any, execution: str, number: int, metadata: SharedMetadata, task: Task, cut: Cut | None
) -> list[pa.Table]:
    def make_block(_: None) -> Any:
        if (deaths := count_deaths(hub, execution, number)) is None:
            raise LostError("The window was given up.")
        return run_task(metadata, task, deaths, fetch=fetch_slices)

    result = TaskResult(number).then(make_block)
    if not cut or result.error:
        return [result.to_table()]
    # A Ray Data block cannot hold a reference that Ray counts, so the task hands its summary to the hub itself.
    ray.get(hub.note_slabs.remote(execution, number, [store_in_slabs(result, cut)]))
    return [pa.table({"number": [number]})]
