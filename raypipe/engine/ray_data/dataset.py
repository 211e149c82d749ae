"""The three stages as a Ray Data dataset: a datasource and two `map_batches`, which Ray fuses into one task a block."""

import pickle
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import ray
from ray.data import DataContext, Dataset, Datasource, ReadTask, TaskPoolStrategy
from ray.data.block import BlockMetadata

from raypipe.arrays import single_chunk, string_bytes
from raypipe.engine import reading, stages
from raypipe.engine.survey import Survey
from raypipe.errors import RaypipeError
from raypipe.plan.tasks import Task

ONE_THREAD = {"RAYON_NUM_THREADS": "1", "FASTOKENS_BPE_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
"""A task has one CPU at most, and tokenizers would otherwise take all of the node's."""
_LEAST_COLUMN_BYTES = 2**20
"""Ray takes longer over a column than a smaller array takes to copy."""
_SURVEYS_KEPT = 4
_surveys: dict[str, Survey] = {}


@dataclass(frozen=True)
class SharedSurvey:
    """A survey in the object store. Each worker loads it once, and so keeps its tokenizer warm."""

    id: str
    pickled: "ray.ObjectRef[bytes]"

    @staticmethod
    def of(survey: Survey) -> "SharedSurvey":
        return SharedSurvey(survey.id, ray.put(pickle.dumps(survey)))

    def get(self) -> Survey:
        if self.id not in _surveys:
            if len(_surveys) == _SURVEYS_KEPT:
                del _surveys[next(iter(_surveys))]
            _surveys[self.id] = pickle.loads(ray.get(self.pickled))
        return _surveys[self.id]


@dataclass(frozen=True)
class Parcel:
    """What one task hands from stage to stage. It travels as a table of one row, which Ray cannot split."""

    number: int
    task: Task
    content: Any
    """The last stage's result, or its error: that way an error arrives as itself, and in its turn."""

    @staticmethod
    def unwrap(table: pa.Table) -> "Parcel":
        if len(table) != 1:
            raise RuntimeError(f"Ray Data merged or dropped the results of tasks: a block has {len(table)} rows.")
        # Not through a scalar, which would be a copy.
        head, *buffers = (string_bytes(single_chunk(column))[0].data for column in table.columns)
        return pickle.loads(head, buffers=buffers)

    def wrap(self) -> pa.Table:
        """Each large array becomes a column, without a copy."""
        large: list[memoryview] = []

        def is_small(buffer: pickle.PickleBuffer) -> bool:
            if buffer.raw().nbytes < _LEAST_COLUMN_BYTES:
                return True
            large.append(buffer.raw())
            return False

        head, columns = pickle.dumps(self, protocol=5, buffer_callback=is_small), {}
        for number, buffer in enumerate(map(pa.py_buffer, [head, *large])):
            edges = pa.py_buffer(np.array([0, len(buffer)], np.int64))
            columns[str(number)] = pa.Array.from_buffers(pa.large_binary(), 1, [None, edges, buffer])
        return pa.table(columns)

    def then(self, stage: Callable[[Task, Any], Any]) -> "Parcel":
        try:
            return Parcel(self.number, self.task, stage(self.task, self.result()))
        except RaypipeError as error:
            return Parcel(self.number, self.task, error)

    def result(self) -> Any:
        if isinstance(self.content, RaypipeError):
            raise self.content
        return self.content


class WindowDatasource(Datasource):
    def __init__(self, survey: SharedSurvey, tasks: Sequence[Task], announce: Callable[[int], object] | None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._survey, self._tasks, self._announce = survey, tasks, announce

    def estimate_inmemory_data_size(self) -> None:
        """Unknown on purpose: from a size, Ray would derive a number of blocks of its own."""

    def get_read_tasks(self, parallelism: int, *args: Any, **kwargs: Any) -> list[ReadTask]:
        metadata = BlockMetadata(num_rows=1, size_bytes=None, exec_stats=None, input_files=None)
        return [
            ReadTask(partial(_read, self._survey, Parcel(number, task, None), self._announce), metadata)
            for number, task in enumerate(self._tasks)
        ]


def _read(survey: SharedSurvey, parcel: Parcel, announce: Callable[[int], object] | None) -> Iterable[pa.Table]:
    if announce:
        announce(parcel.number)
    return [parcel.then(lambda task, _: reading.read(survey.get(), task)).wrap()]


def tokenize(table: pa.Table, survey: SharedSurvey) -> pa.Table:
    return Parcel.unwrap(table).then(lambda _, records: stages.tokenize(survey.get(), records)).wrap()


def pack(table: pa.Table, survey: SharedSurvey) -> pa.Table:
    return Parcel.unwrap(table).then(partial(stages.pack, survey.get())).wrap()


def build_dataset(
    survey: SharedSurvey,
    tasks: Sequence[Task],
    steps: Sequence[Callable[..., Any]],
    num_cpus: int,
    parallelism: int,
    announce: Callable[[int], object] | None = None,
) -> Dataset:
    """Read the tasks, then apply each `step(table, survey)`. `announce` is told the number of a task that starts."""

    def options() -> dict[str, Any]:
        # Operators fuse only if all of these are equal, and batch_size is None.
        return {
            "num_cpus": num_cpus,
            "compute": TaskPoolStrategy(size=min(parallelism, len(tasks))),
            "runtime_env": {"env_vars": ONE_THREAD},
        }

    dataset = ray.data.read_datasource(
        WindowDatasource(survey, tasks, announce), override_num_blocks=len(tasks), **options()
    )
    for step in steps:
        dataset = dataset.map_batches(step, batch_size=None, batch_format="pyarrow", fn_args=[survey], **options())
    context: DataContext = dataset.context
    context.execution_options.preserve_order = True
    context.raise_original_map_exception = True
    context.enable_progress_bars = context.print_on_execution_start = False
    return dataset
