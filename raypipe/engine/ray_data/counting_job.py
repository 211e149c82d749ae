"""Counting files as a Ray Data job, for a manifest."""

import pickle
from collections.abc import Callable, Generator
from contextlib import closing
from functools import partial
from typing import Any

import pyarrow as pa
import ray
from ray.data import Datasource, ReadTask, TaskPoolStrategy
from ray.data.block import BlockMetadata

from raypipe.engine.ray_data.counting import count_in_task
from raypipe.engine.ray_data.cpus import monitor, placement
from raypipe.engine.ray_data.start import init_ray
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
            dataset = ray.data.read_datasource(
                _Batches(count, own),
                override_num_blocks=len(own),
                compute=TaskPoolStrategy(size=most),
                **placement(self._num_cpus),
            )
            dataset.context.enable_progress_bars = dataset.context.print_on_execution_start = False
            tables: Any = iter(dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0))
            with closing(tables):  # Or the execution would run on after an error.
                for table in tables:
                    for counts in map(pickle.loads, table["counts"].to_pylist()):
                        if isinstance(counts, DataError):
                            raise counts
                        yield counts


class _Batches(Datasource):
    def __init__(self, count: Callable[[Batch], Counts], batches: list[Batch]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._count, self._batches = count, batches

    def estimate_inmemory_data_size(self) -> None:
        """Unknown on purpose: from a size, Ray would derive a number of blocks of its own."""

    def get_read_tasks(self, parallelism: int, *args: Any, **kwargs: Any) -> list[ReadTask]:
        one_row = BlockMetadata(num_rows=1, size_bytes=None, exec_stats=None, input_files=None)
        return [ReadTask(partial(_run, self._count, batch), one_row) for batch in self._batches]


def _run(count: Callable[[Batch], Counts], batch: Batch) -> list[pa.Table]:
    return [pa.table({"counts": pa.array([pickle.dumps(count_in_task(count, batch))], pa.large_binary())})]
