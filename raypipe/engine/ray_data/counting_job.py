"""Counting files as a Ray Data job, for a manifest."""

from collections.abc import Callable, Generator
from functools import partial
from typing import Any

import pyarrow as pa
import ray

from raypipe.engine.ray_data.attempts import attempts_actor
from raypipe.engine.ray_data.counting import count_in_task
from raypipe.engine.ray_data.cpus import monitor
from raypipe.engine.ray_data.dataset import dataset_of, results_of
from raypipe.engine.ray_data.start import init_ray
from raypipe.engine.ray_data.task_result import TaskResult
from raypipe.errors import DataError
from raypipe.sources.counting import Batch, Counts

_TASKS_AT_ONCE = 1000
"""Ray Data plans all of an execution's tasks before it runs the first."""
_EXPECTED_CPUS = 16


class CountingJob:
    def __init__(self, parallelism: int | None) -> None:
        init_ray(include_dashboard=False)
        cpus = int(ray.cluster_resources().get("CPU", 0))
        # A cluster with no CPU at all is a head alone, which starts workers once a task asks for one.
        self._parallelism, self._num_cpus = parallelism, int(monitor.has_spare() or not cpus)
        self.size = parallelism or cpus or _EXPECTED_CPUS

    def map(self, count: Callable[[Batch], Counts], batches: list[Batch]) -> Generator[Counts, None, None]:
        for first in range(0, len(batches), _TASKS_AT_ONCE):
            own = batches[first : first + _TASKS_AT_ONCE]
            # Tasks that reserve a CPU are limited by that, and let a cluster grow.
            most = self._parallelism or (len(own) if self._num_cpus else self.size)
            reads = [partial(_run, count, batch, attempts_actor()) for batch in own]
            yield from results_of(dataset_of(reads, self._num_cpus, most))


def _run(count: Callable[[Batch], Counts], batch: Batch, attempts: Any) -> list[pa.Table]:
    counts = count_in_task(count, batch, attempts)
    return [(TaskResult(0, error=counts) if isinstance(counts, DataError) else TaskResult(0, counts)).to_table()]
