"""What every stage is given."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field

from raypipe.errors import DataError, SampleError
from raypipe.plan.tasks import Task
from raypipe.stages.metadata import Metadata
from raypipe.util.arrays import Array
from raypipe.util.documents import Columns

Seconds = defaultdict[str, float]


@dataclass(frozen=True)
class TaskContext:
    """A stage's result may depend on `metadata` and `task` alone. The rest is how an engine schedules it."""

    metadata: Metadata
    task: Task
    take_turn: Callable[[], AbstractContextManager[object]] = nullcontext
    """Entered around tokenizing, which can use several cores. An engine may let earlier tasks go first."""
    check_cancelled: Callable[[], object] = lambda: None
    """Called between parts of a long stage. It raises if the result is no longer wanted."""
    seconds: Seconds = field(default_factory=lambda: defaultdict(float))
    """What each stage has taken so far."""

    @property
    def seq_len(self) -> int:
        return self.task.seq_len or self.metadata.config.packing.first_len

    def fault(self, shard: int, record: int, reason: str) -> DataError:
        if self.task.slices:  # Only a slice knows the lines of a streamed file.
            begun = (self.task.pieces.shards == shard) & (self.task.pieces.starts <= record)
            return self.task.slices[begun.nonzero()[0][-1]].fault(record, reason)
        return self.metadata.shards[shard].fault(record, reason)

    @contextmanager
    def naming_records(self, columns: Columns, items: Array | None = None) -> Iterator[None]:
        """Give a `SampleError` its file and record. Its index is among these entries of the segment columns."""
        try:
            yield
        except SampleError as error:
            entry = error.index if items is None else items[error.index]
            shard, record = (int(columns[name][entry]) for name in ("shard", "record"))
            raise self.fault(shard, record, error.reason) from None
