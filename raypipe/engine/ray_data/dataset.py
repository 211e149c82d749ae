"""Work as a Ray Data dataset. Each of its read tasks runs all the stages of one of our tasks."""

import inspect
import logging
import pickle
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import groupby
from typing import Any

import pyarrow as pa
import ray
from ray.data import Dataset, Datasource, ReadTask, TaskPoolStrategy
from ray.data.block import BlockMetadata

from raypipe.engine.ray_data.attempts import attempts_actor, count_deaths, refuse_if_deadly
from raypipe.engine.ray_data.cpus import placement
from raypipe.engine.ray_data.shared_metadata import SharedMetadata
from raypipe.engine.ray_data.task_result import TaskResult
from raypipe.pack.block import Block
from raypipe.plan.base import Plan
from raypipe.plan.tasks import Task
from raypipe.stages import TO_BLOCK, Stage, run_stages
from raypipe.stages.context import TaskContext
from raypipe.stages.open_pieces import LocalReaders

ONE_THREAD = {"RAYON_NUM_THREADS": "1", "FASTOKENS_BPE_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
"""A task has one CPU at most, and tokenizers would otherwise take all of the node's."""
_KEEP_MEMORY = {
    "MIMALLOC_PURGE_DELAY": "30000",
    "MALLOC_TRIM_THRESHOLD_": str(2**26),
    "MALLOC_MMAP_THRESHOLD_": str(2**24),
}
"""By default Arrow's pool and glibc's soon give memory back, so each task would pay for fresh pages."""
_TASK_ENVIRONMENT = {"env_vars": ONE_THREAD | _KEEP_MEMORY}

Read = Callable[[], Iterable[pa.Table]]
Finish = Callable[[Block, int], Iterable[Any]]


class WindowDatasource(Datasource):
    def __init__(self, reads: Sequence[Read]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._reads = reads

    def estimate_inmemory_data_size(self) -> None:
        """The size is unknown on purpose, as Ray would derive a number of blocks of its own from it."""

    def get_read_tasks(self, parallelism: int, *args: Any, **kwargs: Any) -> list[ReadTask]:
        unknown = BlockMetadata(num_rows=None, size_bytes=None, exec_stats=None, input_files=None)
        return [ReadTask(read, unknown) for read in self._reads]


def dataset_of(reads: Sequence[Read], num_cpus: int, parallelism: int) -> Dataset:
    """Give the tables of these functions, in order. Each runs as one task."""
    options = _options(num_cpus, min(parallelism, len(reads)))
    # Older versions of Ray take some options only in `ray_remote_args`, and newer ones only by name.
    named = inspect.signature(ray.data.read_datasource).parameters
    if unnamed := {name: options.pop(name) for name in list(options) if name not in named}:
        options["ray_remote_args"] = unnamed
    dataset = ray.data.read_datasource(WindowDatasource(reads), override_num_blocks=len(reads), **options)
    context = dataset.context
    context.execution_options.preserve_order = True
    context.raise_original_map_exception = True
    context.enable_progress_bars = context.print_on_execution_start = False
    return dataset


def results_of(dataset: Dataset) -> Generator[Any, None, None]:
    """Give the value of each `TaskResult`, or raise its error."""
    tables: Any = iter(dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0))
    with closing(tables):  # Otherwise the execution would run on after an error.
        for table in tables:
            yield TaskResult.from_table(table).get()


def run_task(
    metadata: SharedMetadata,
    task: Task,
    deaths: int,
    stages: Sequence[Stage] = TO_BLOCK,
    fetch: Callable[[Task], Task] | None = None,
) -> Any:
    """Run the stages in a Ray task whose earlier attempts have killed so many workers. `fetch` gets its slices."""
    logging.getLogger("ray.data").setLevel(logging.WARNING)  # Otherwise every execution leaves a log file on the node.
    refuse_if_deadly(deaths, lambda: task.describe(metadata.get().shards))
    return run_stages(TaskContext(metadata.get(), fetch(task) if fetch else task), stages)


def task_as_read(metadata: SharedMetadata, task: Task, stages: Sequence[Stage], number: int = 0) -> Read:
    """Give a function for `dataset_of`, whose one table is the task's `TaskResult`."""
    return partial(_read, metadata, attempts_actor(), task, stages, number)


def blocks_of_epochs(
    metadata: SharedMetadata, plan: Plan, epochs: list[int], parallelism: int, finish: Finish
) -> Dataset | None:
    """Give what `finish` makes of each block and its epoch, or None if there is no block. No CPU is reserved."""
    attempts = attempts_actor()

    def finish_block(table: pa.Table) -> Iterator[Any]:
        result = TaskResult.from_table(table)
        yield from finish(result.get(), result.number)

    def pack_and_finish(table: pa.Table) -> Iterator[Any]:
        deaths = count_deaths(attempts)
        for pickled in table["task"]:
            task, epoch = pickle.loads(pickled.as_buffer())
            yield from finish(run_task(metadata, task, deaths), epoch)

    if plan.keeps_pieces_open and epochs:
        # One task holds the open pieces. Its pool has another size, so Ray does not fuse it with those that pack.
        reads: list[Read] = [partial(_take_slices, metadata, attempts, ray.put(plan), epochs)]
        function, options = pack_and_finish, _options(0, max(parallelism, 2))
    else:
        windows = (window for epoch in epochs for window in plan.windows(epoch))
        reads = [task_as_read(metadata, task, TO_BLOCK, window.epoch) for window in windows for task in window.tasks]
        if not reads:
            return None
        function, options = finish_block, _options(0, min(parallelism, len(reads)))
    return dataset_of(reads, 0, parallelism).map_batches(function, batch_size=None, batch_format="pyarrow", **options)


def _options(num_cpus: int, parallelism: int) -> dict[str, Any]:
    """Ray fuses two operators only if all of these are equal."""
    return placement(num_cpus) | {"compute": TaskPoolStrategy(size=parallelism), "runtime_env": _TASK_ENVIRONMENT}


def _read(metadata: SharedMetadata, attempts: Any, task: Task, stages: Sequence[Stage], number: int) -> list[pa.Table]:
    return [TaskResult(number).then(lambda _: run_task(metadata, task, count_deaths(attempts), stages)).to_table()]


def _take_slices(metadata: SharedMetadata, attempts: Any, shared_plan: Any, epochs: list[int]) -> Iterator[pa.Table]:
    """Give each task with its slices and its epoch. The pieces stay open from an epoch to the next."""
    plan: Plan = ray.get(shared_plan)
    refuse_if_deadly(count_deaths(attempts), lambda: [f"files such as {plan.open_shards[0].file}"])
    for _, neighbours in groupby(enumerate(epochs), lambda numbered: numbered[1] - numbered[0]):
        run = [epoch for _, epoch in neighbours]
        for window in plan.epochs(run[0], run[-1] + 1).windows(LocalReaders(metadata.get().shards)):
            for task in window.tasks:
                yield pa.table({"task": pa.array([pickle.dumps((task, window.epoch))], pa.large_binary())})
