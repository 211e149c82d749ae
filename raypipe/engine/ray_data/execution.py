"""One Ray Data execution, which runs as far as it is asked to and no further.

Every use of Ray Data's developer and internal interfaces is in this file.
"""

import threading
import time
import uuid
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any, cast
from weakref import WeakValueDictionary

import pyarrow as pa
import ray
from ray.data._internal.execution import metadata_fetcher, streaming_executor_state
from ray.data._internal.execution.backpressure_policy import (
    ENABLED_BACKPRESSURE_POLICIES_CONFIG_KEY,
    BackpressurePolicy,
    ConcurrencyCapBackpressurePolicy,
)

from raypipe.engine.ray_data.cpus import monitor
from raypipe.engine.ray_data.dataset import SharedMetadata, build_dataset
from raypipe.engine.ray_data.slabs import cut_for, store_in_slabs
from raypipe.engine.ray_data.task_result import TaskResult
from raypipe.pack.slabs import Cut
from raypipe.plan.tasks import Task
from raypipe.stages import TO_BLOCK

if TYPE_CHECKING:
    from raypipe.engine.ray_data.streamed import StreamedExecution

_ID_KEY = "raypipe.execution"
_ROUND_SECONDS, _POLL_SECONDS = 0.25, 0.004
"""The longest that Ray's loop is held while tasks run, and how soon it learns that more are wanted."""
executions: WeakValueDictionary[str, "Execution | StreamedExecution"] = WeakValueDictionary()


class StoppedError(Exception):
    """Ends an executor from inside its own loop, the one place where it can be reached."""


@dataclass(frozen=True)
class WindowRange:
    """The windows of one execution, as a reader describes them."""

    metadata: SharedMetadata
    windows: list[list[Task]]
    parallelism: int
    cut: Cut | None


class Execution:
    """Turns tasks into block references on a thread of its own."""

    def __init__(self, window_range: WindowRange, first_window: int, hub: Any) -> None:
        """Tasks call `note_start` and `note_slabs` by way of the hub."""
        self.id, self.metadata = uuid.uuid4().hex, window_range.metadata
        self._parallelism, self._hub = window_range.parallelism, hub
        self._tasks = [task for window in window_range.windows for task in window]
        cut, windows = window_range.cut, window_range.windows
        self._cuts = [cut_for(cut, task, window) for window in windows for task in window] if cut else []
        self._summaries: dict[int, Any] = {}
        self._window_offsets = list(accumulate(map(len, window_range.windows), initial=0))
        self._wanted = first = self._window_offsets[first_window]
        """Tasks up to this one have been asked for."""
        self._results: dict[int, Future[Any]] = {}
        self._first_of_run = self._done = self._wanted_last_round = first
        self._num_cpus = 0
        self._nodes: dict[int, str] = {}
        self._progress_at = time.monotonic()
        self._closed = self._starved = False
        self._failure: Exception | None = None
        self._changed = threading.Condition()
        executions[self.id] = self
        threading.Thread(target=self._run, name="raypipe-execution", daemon=True).start()

    def want(self, windows: range) -> list[list[Future[Any]]]:
        """For each task of each, the number that its `TaskResult` should have, and its block reference."""
        offsets = self._window_offsets[windows.start : windows.stop + 1]
        with self._changed:
            if self._failure:
                raise self._failure
            if self._done >= self._wanted:
                self._progress_at = time.monotonic()
            self._wanted = max(self._wanted, offsets[-1])
            self._changed.notify_all()
            return [[self._results.setdefault(n, Future()) for n in range(*tasks)] for tasks in pairwise(offsets)]

    def forget_before(self, window: int) -> None:
        with self._changed:
            first_kept = min(self._window_offsets[window], self._done)  # A reader may be waiting for a later one.
            self._results = {number: result for number, result in self._results.items() if number >= first_kept}

    def note_start(self, number: int, node: str) -> None:
        self._nodes[number], self._progress_at = node, time.monotonic()
        monitor.note_use()

    def note_slabs(self, number: int, summary: Any) -> None:
        self._summaries[number] = summary

    def check_starvation(self) -> None:
        """Notice if the next task is waiting for a CPU that others now hold."""
        if self._num_cpus and self._done < self._wanted and not self._failure:
            monitor.note_use()
            if monitor.is_starved(time.monotonic() - self._progress_at):
                self._starved = self._nodes.get(self._done) not in {n["NodeID"] for n in ray.nodes() if n["Alive"]}

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def wait_for_work(self, running: list[Any]) -> None:
        """Hold Ray's loop until a task has a result or another can start. A round costs milliseconds of CPU."""
        has_room, deadline = len(running) < self._parallelism, time.monotonic() + _ROUND_SECONDS
        while running and time.monotonic() < deadline and not (has_room and self._wanted > self._wanted_last_round):
            if ray.wait(running, fetch_local=False, timeout=_POLL_SECONDS if has_room else _ROUND_SECONDS)[0]:
                break
        self._wanted_last_round = self._wanted

    def may_submit(self, submitted: int, is_idle: bool) -> bool:
        def is_wanted() -> bool:
            return self._first_of_run + submitted < self._wanted

        with self._changed:
            # With no task running, Ray's loop would spin, and start one whatever the answer. So it is held here.
            while is_idle and not (is_wanted() or self._closed or self._first_of_run + submitted == len(self._tasks)):
                self._changed.wait(0.1)
                if self._done < self._first_of_run + submitted:
                    break  # It may need another round to deliver the last result.
            # Running tasks are left to finish. Ray would cancel them with a KeyboardInterrupt, which can leave a lock
            # held in the worker, and then a later task there hangs.
            if (self._closed and is_idle) or (self._starved and self._num_cpus):
                raise StoppedError
            return is_wanted() and not self._closed

    def _run(self) -> None:
        try:
            self._num_cpus = int(monitor.has_spare())
            while self._done < len(self._tasks):
                try:
                    self._execute()
                except StoppedError:
                    if self._closed:
                        raise
                    self._num_cpus = 0
        except Exception as error:
            with self._changed:
                self._failure = error.with_traceback(None)
                for result in self._results.values():
                    if not result.done():
                        result.set_exception(error)

    def _execute(self) -> None:
        self._first_of_run = first = self._done
        # Only a task that reserves a CPU can starve, and a call to the hub costs milliseconds.
        announce = partial(_announce, self._hub, self.id, first) if self._num_cpus else None
        finish = _cutting(self._hub, self.id, first, self._cuts[first:]) if self._cuts else None
        dataset = build_dataset(
            self.metadata, self._tasks[first:], TO_BLOCK, self._num_cpus, self._parallelism, announce, finish
        )
        context = dataset.context
        context.execution_no_progress_timeout_s = -1  # Readers may be busy with a window for hours.
        context.op_resource_reservation_enabled = False  # Its budgets serve policies that are not in use, and are slow.
        context.memory_usage_poll_interval_s = None  # Or each task starts a thread to watch its memory.
        context._max_num_blocks_in_streaming_gen_buffer = cast(int, None)  # A task has one block, so needs no credit.
        context.set_config(_ID_KEY, self.id)
        context.set_config(ENABLED_BACKPRESSURE_POLICIES_CONFIG_KEY, [OnDemand, ConcurrencyCapBackpressurePolicy])
        # The hub is our own process. `wait_for_work` does the waiting, and a result is handed on in the same round.
        streaming_executor_state.WAIT_FOR_TASK_COMPLETION_TIMEOUT_S = 0.001
        metadata_fetcher._PREFETCH_ON_THREAD = False
        for bundle in dataset.iter_internal_ref_bundles():
            with self._changed:
                for block in bundle.blocks:
                    result = self._summaries.pop(self._done) if finish else block.ref
                    self._results.setdefault(self._done, Future()).set_result((self._done - first, result))
                    self._done, self._progress_at = self._done + 1, time.monotonic()
        if self._done != len(self._tasks):
            raise RuntimeError(f"Ray Data gave {self._done - first} blocks for {len(self._tasks) - first} tasks.")


def _announce(hub: Any, execution: str, first: int, number: int) -> None:
    hub.note_start.remote(execution, first + number, ray.get_runtime_context().get_node_id())


def _cutting(hub: Any, execution: str, first: int, cuts: list[Cut]) -> Any:
    """A Ray Data block cannot hold a reference that Ray counts, so the task hands its summary to the hub itself."""

    def cut_slabs(table: pa.Table) -> pa.Table:
        number = (result := TaskResult.from_table(table)).number
        ray.get(hub.note_slabs.remote(execution, first + number, [store_in_slabs(result, cuts[number])]))
        return pa.table({"number": [number]})

    return cut_slabs


class OnDemand(BackpressurePolicy):
    """Holds back tasks that no reader has asked for. Ray's own memory limit is soft, and at least five blocks."""

    def can_add_input(self, op: Any) -> bool:
        if not op.input_dependencies:
            return True
        op.data_context.dataset_logger_id = None  # Or each task sets up logging anew, which takes a millisecond.
        return self._execution.may_submit(op.metrics.num_inputs_received, not op.num_active_tasks())

    def max_task_output_bytes_to_read(self, op: Any) -> None:
        """No limit. Ray asks once a round, just before it looks for results."""
        if op.input_dependencies:
            self._execution.wait_for_work([task.get_waitable() for task in op.get_active_tasks()])

    @property
    def _execution(self) -> Execution:
        return cast(Execution, executions[self._data_context.get_config(_ID_KEY)])
