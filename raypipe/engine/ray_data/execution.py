"""One Ray Data execution, which runs as far as it is asked to and no further.

Every use of Ray Data's developer and internal interfaces is in this file.
"""

import threading
import time
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import ray
from ray.data._internal.execution import streaming_executor_state
from ray.data._internal.execution.backpressure_policy import (
    ENABLED_BACKPRESSURE_POLICIES_CONFIG_KEY,
    BackpressurePolicy,
    ConcurrencyCapBackpressurePolicy,
)

from raypipe.engine.ray_data.dataset import SharedSurvey, build_dataset, pack, tokenize
from raypipe.plan.tasks import Task

_ID_KEY = "raypipe.execution"
_STARVED_SECONDS = 5.0
executions: WeakValueDictionary[str, "Execution"] = WeakValueDictionary()


class _InterruptedError(Exception):
    """Ends an executor from inside its own loop, the one place where it can be reached."""


class Execution:
    """Turns tasks into block references on a thread of its own."""

    def __init__(
        self, survey: SharedSurvey, tasks: Sequence[Task], first: int, parallelism: int, announce: Callable[..., object]
    ) -> None:
        """`announce(id, number)` runs in each task as it starts, and must lead to `note_start` here."""
        self.id = uuid.uuid4().hex
        self.results: dict[int, Future[Any]] = {}
        self.kept_from = self.wanted = first
        """Tasks from `kept_from` up to `wanted` have a result, or will."""
        self.num_cpus = 0
        self._survey, self._tasks, self._parallelism, self._announce = survey, tasks, parallelism, announce
        self._first_of_run = self._done = first
        self._nodes: dict[int, str] = {}
        self._progress_at = time.monotonic()
        self._closed = self._starved = False
        self._changed = threading.Condition()
        executions[self.id] = self
        threading.Thread(target=self._run, name="raypipe-execution", daemon=True).start()

    def want(self, start: int, stop: int) -> list[Future[Any]]:
        with self._changed:
            if self._done == self.wanted:
                self._progress_at = time.monotonic()
            self.results |= {number: Future() for number in range(self.wanted, stop)}
            self.wanted = max(self.wanted, stop)
            self._changed.notify_all()
            return [self.results[number] for number in range(start, stop)]

    def forget_before(self, number: int) -> None:
        with self._changed:
            self.kept_from = max(self.kept_from, number)
            self.results = {n: result for n, result in self.results.items() if n >= min(self.kept_from, self._done)}

    def note_start(self, number: int, node: str) -> None:
        self._nodes[number] = node

    @property
    def is_busy(self) -> bool:
        return bool(self.num_cpus) and self._done < self.wanted and not self._closed

    def check_starvation(self) -> None:
        """If the next task is waiting for a CPU that others now hold, go on without asking for any."""
        if self.is_busy and time.monotonic() - self._progress_at > _STARVED_SECONDS:
            alive = {node["NodeID"] for node in ray.nodes() if node["Alive"]}
            self._starved = self._nodes.get(self._done) not in alive and ray.available_resources().get("CPU", 0) < 1

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def may_submit(self, submitted: int, is_idle: bool) -> bool:
        with self._changed:
            if is_idle:  # Ray's scheduling loop never sleeps while it has no task to wait for.
                self._changed.wait_for(lambda: self._first_of_run + submitted < self.wanted or self._closed, 0.1)
            if self._closed or (self._starved and self.num_cpus):
                raise _InterruptedError
            return self._first_of_run + submitted < self.wanted

    def _run(self) -> None:
        failure: Exception = _InterruptedError()
        try:
            others = [other for other in list(executions.values()) if other.is_busy]
            self.num_cpus = int(bool(others) or ray.available_resources().get("CPU", 0) >= 1)
            while self._done < len(self._tasks) and not self._closed:
                try:
                    self._execute()
                except _InterruptedError:
                    self.num_cpus = 0
        except Exception as error:
            failure = error
        while True:
            with self._changed:
                for result in self.results.values():
                    if not result.done():
                        result.set_exception(failure)
                if self._closed or self._done == len(self._tasks):
                    return
                self._changed.wait()

    def _execute(self) -> None:
        self._first_of_run = first = self._done
        announce = partial(_announce_from, self._announce, self.id, first)
        dataset = build_dataset(
            self._survey, self._tasks[first:], [tokenize, pack], self.num_cpus, self._parallelism, announce
        )
        context = dataset.context
        context.execution_no_progress_timeout_s = -1  # Readers may be busy with a window for hours.
        context.set_config(_ID_KEY, self.id)
        context.set_config(ENABLED_BACKPRESSURE_POLICIES_CONFIG_KEY, [OnDemand, ConcurrencyCapBackpressurePolicy])
        # The hub is our own process. A tenth of a second for each round would cap the rate of windows.
        streaming_executor_state.WAIT_FOR_TASK_COMPLETION_TIMEOUT_S = 0.02
        for bundle in dataset.iter_internal_ref_bundles():
            for block in bundle.blocks:
                with self._changed:
                    self._changed.wait_for(lambda: self._done < self.wanted or self._closed)
                    if self._closed:
                        return
                    self.results[self._done].set_result((self._done - first, block.ref))
                    self._done += 1
                    self._progress_at = time.monotonic()
                    # Ray runs one task unasked whenever its output queue is empty, so leave that one in the queue.
                    self._changed.wait_for(
                        lambda: self._done < self.wanted or self._closed or self._done == len(self._tasks)
                    )
        if self._done != len(self._tasks) and not self._closed:
            raise RuntimeError(f"Ray Data gave {self._done - first} blocks for {len(self._tasks) - first} tasks.")


def _announce_from(announce: Callable[..., object], execution: str, first: int, number: int) -> None:
    announce(execution, first + number, ray.get_runtime_context().get_node_id())


class OnDemand(BackpressurePolicy):
    """Holds back tasks that no reader has asked for. Ray's own memory limit is soft, and at least five blocks."""

    def can_add_input(self, op: Any) -> bool:
        if not op.input_dependencies:
            return True
        execution = executions.get(self._data_context.get_config(_ID_KEY))
        if execution is None:
            raise _InterruptedError
        return execution.may_submit(op.metrics.num_inputs_received, not op.num_active_tasks())
