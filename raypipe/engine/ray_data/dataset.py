"""Stages as a Ray Data dataset: a datasource, and a `map_batches` for each later stage. Ray fuses them."""

import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pyarrow as pa
import ray
from ray.data import DataContext, Dataset, Datasource, ReadTask, TaskPoolStrategy
from ray.data.block import BlockMetadata

from raypipe.engine.ray_data.attempts import refuse_if_deadly
from raypipe.engine.ray_data.cpus import placement
from raypipe.engine.ray_data.task_result import TaskResult
from raypipe.plan.streamed import StreamedPlan
from raypipe.plan.tasks import Task
from raypipe.stages import Stage, run_stage, run_stages
from raypipe.stages.context import TaskContext
from raypipe.stages.metadata import Metadata

ONE_THREAD = {"RAYON_NUM_THREADS": "1", "FASTOKENS_BPE_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
"""A task has one CPU at most, and tokenizers would otherwise take all of the node's."""
_KEEP_MEMORY = {
    "MIMALLOC_PURGE_DELAY": "30000",
    "MALLOC_TRIM_THRESHOLD_": str(2**26),
    "MALLOC_MMAP_THRESHOLD_": str(2**24),
}
"""By default Arrow's pool and glibc's soon give memory back, so each task would pay for fresh pages."""
TASK_ENVIRONMENT = {"env_vars": ONE_THREAD | _KEEP_MEMORY}
_METADATA_KEPT = 4
_loaded: dict[str, Metadata] = {}


@dataclass(frozen=True)
class SharedMetadata:
    """Metadata in the object store. Each worker loads it once, and so keeps its tokenizer warm."""

    id: str
    pickled: "ray.ObjectRef[bytes]"

    @staticmethod
    def of(metadata: Metadata) -> "SharedMetadata":
        return SharedMetadata(metadata.id, ray.put(pickle.dumps(metadata)))

    def get(self) -> Metadata:
        if self.id not in _loaded:
            if len(_loaded) == _METADATA_KEPT:
                del _loaded[next(iter(_loaded))]
            _loaded[self.id] = pickle.loads(ray.get(self.pickled))
        return _loaded[self.id]

    def start(self, number: int, task: Task) -> TaskResult:
        """What the first stage goes on from, as a Ray task starts."""
        return TaskResult(number, task).then(lambda _: refuse_if_deadly(lambda: task.describe(self.get().shards)))

    def run(self, stage: Stage, before: TaskResult) -> pa.Table:
        assert before.task
        context = TaskContext(self.get(), before.task, seconds=before.seconds)
        return before.then(partial(run_stage, stage, context)).to_table()


class WindowDatasource(Datasource):
    def __init__(self, reads: Sequence[Callable[[], Iterable[pa.Table]]], rows_each: int | None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._reads, self._rows_each = reads, rows_each

    def estimate_inmemory_data_size(self) -> None:
        """Unknown on purpose: from a size, Ray would derive a number of blocks of its own."""

    def get_read_tasks(self, parallelism: int, *args: Any, **kwargs: Any) -> list[ReadTask]:
        known = BlockMetadata(num_rows=self._rows_each, size_bytes=None, exec_stats=None, input_files=None)
        return [ReadTask(read, known) for read in self._reads]


def build_dataset(
    metadata: SharedMetadata,
    tasks: Sequence[Task],
    stages: Sequence[Stage],
    num_cpus: int,
    parallelism: int,
    announce: Callable[[int], object] | None = None,
    finish: Callable[[pa.Table], Any] | None = None,
) -> Dataset:
    """A `TaskResult` for each task, or what `finish` makes of it. `announce` gets the number of a task that starts."""
    placed = placement(num_cpus)

    def options() -> dict[str, Any]:
        # Operators fuse only if all of these are equal, and batch_size is None.
        return {
            **placed,
            "compute": TaskPoolStrategy(size=min(parallelism, len(tasks))),
            "runtime_env": TASK_ENVIRONMENT,
        }

    reads = [partial(_read, metadata, stages[0], announce, *numbered) for numbered in enumerate(tasks)]
    source = WindowDatasource(reads, rows_each=1)
    dataset = ray.data.read_datasource(source, override_num_blocks=len(tasks), **options())
    for function in filter(None, [*(_on_tables(metadata, stage) for stage in stages[1:]), finish]):
        dataset = dataset.map_batches(function, batch_size=None, batch_format="pyarrow", **options())
    return _configured(dataset)


def build_streamed_dataset(
    metadata: SharedMetadata,
    plan: StreamedPlan,
    epochs: list[int],
    parallelism: int,
    finish: Callable[[pa.Table], Any],
) -> Dataset:
    """As `build_dataset`, with no CPU reserved. A task's number is its epoch's place in `epochs`."""
    shared = ray.put(plan)

    def read() -> Iterator[pa.Table]:
        refuse_if_deadly(lambda: [f"streamed files such as {ray.get(shared).example}"])
        for window in ray.get(shared).windows_of(epochs):
            for task in window.tasks:
                pickled = pickle.dumps((task, epochs.index(window.epoch)))
                yield pa.table({"task": pa.array([pickled], pa.large_binary())})

    def pack(table: pa.Table) -> Any:
        for pickled in table["task"]:
            yield from finish(pack_streamed(metadata, *pickle.loads(pickled.as_buffer())).to_table())

    # Unequal options keep Ray from fusing the two, which would pack every window in the one task that reads.
    one, many = TaskPoolStrategy(size=1), TaskPoolStrategy(size=parallelism)
    dataset = ray.data.read_datasource(
        WindowDatasource([read], rows_each=None), override_num_blocks=1, compute=one, **placement(0)
    )
    options: dict[str, Any] = {**placement(0), "compute": many, "runtime_env": TASK_ENVIRONMENT}
    return _configured(dataset.map_batches(pack, batch_size=None, batch_format="pyarrow", **options))


def pack_streamed(metadata: SharedMetadata, task: Task, number: int = 0) -> TaskResult:
    """All stages in one go, so that the task's records travel only once."""
    start = metadata.start(number, replace(task, slices=None))
    return start.then(lambda _: run_stages(TaskContext(metadata.get(), task)))


def _configured(dataset: Dataset) -> Dataset:
    context: DataContext = dataset.context
    context.execution_options.preserve_order = True
    context.raise_original_map_exception = True
    context.enable_progress_bars = context.print_on_execution_start = False
    return dataset


def _read(
    metadata: SharedMetadata, stage: Stage, announce: Callable[[int], object] | None, number: int, task: Task
) -> Iterable[pa.Table]:
    if announce:
        announce(number)
    return [metadata.run(stage, metadata.start(number, task))]


def _on_tables(metadata: SharedMetadata, stage: Stage) -> Callable[[pa.Table], pa.Table]:
    def run(table: pa.Table) -> pa.Table:
        return metadata.run(stage, TaskResult.from_table(table))

    run.__name__ = stage.__name__  # Ray's dashboard and statistics show it.
    return run
