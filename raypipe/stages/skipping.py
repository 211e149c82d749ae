"""What a fault in the data leads to: an error, or with `on_error: skip` a count and a notice."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np

from raypipe.config import SourceConfig
from raypipe.errors import DataError, RecordError, UnavailableError, advise_skipping
from raypipe.plan.tasks import Task
from raypipe.util.arrays import Array
from raypipe.util.documents import MOST_LOGGED, SKIPPED, Documents, Skipped

Result = TypeVar("Result")

_MOST_DAMAGED = 4
"""Streamed files in one window. Each counts as only one record, so beyond this they are also weighed as files."""
_PARTS = 16
"""Records that fail together are tried again in this many parts, so even many faults cost only a few tries each."""


@dataclass
class Faults:
    """Those that one stage meets in one source."""

    settings: SourceConfig
    skipped: list[Skipped] = field(default_factory=list)

    @property
    def skips(self) -> bool:
        return self.settings.on_error == "skip"

    def meet(self, error: DataError, shard: int, count: int = 1) -> None:
        """Raise it, unless it is skipped. `count` records are lost to it."""
        if isinstance(error, UnavailableError):
            raise error
        if not self.skips:
            raise advise_skipping(error)
        record = error.record if isinstance(error, RecordError) else None
        self.skipped.append(Skipped(int(shard), record, count, str(error)))

    def around(self, work: Callable[[Array], Result], items: Array, shard_of: Callable[[int], int]) -> list[Result]:
        """What `work` gives for runs of the items that leave out the bad ones. With none, that is one run of all."""
        try:
            return [work(items)] if len(items) else []
        except DataError as error:
            if len(items) == 1 or not (self.skips and isinstance(error, RecordError)):
                self.meet(error, shard_of(int(items[0])), len(items))
                return []
        parts = np.array_split(items, min(_PARTS, len(items)))
        return [result for part in parts for result in self.around(work, part, shard_of)]

    def added_to(self, documents: Documents) -> Documents:
        if not self.skipped:
            return documents
        lost = Counter(bad_records=sum(one.lost for one in self.skipped))
        return replace(documents, left_out=documents.left_out + lost, skipped=(*documents.skipped, *self.skipped))


def limit_skipping(task: Task, documents: Documents) -> Documents:
    """Raise if most of a task's records were bad, which is no accident. Else tell of the first few."""
    if not (skipped := documents.skipped):
        return documents
    bad, damaged = documents.left_out["bad_records"], sum(not piece.count for piece in task.slices or ())
    total = len(task.wanted.resolve(task.pieces.counts).samples) + damaged
    # Among the few that a selection keeps, several bad ones may meet by chance.
    if bad > MOST_LOGGED:
        total -= sum(documents.left_out[f"{reason}_records"] for reason in ("held_out", "unsampled", "filtered"))
    unit = "records"
    if damaged > _MOST_DAMAGED and 2 * damaged > (files := len(set(task.pieces.shards.tolist()))):
        bad, total, unit = damaged, files, "files"
    if bad > 1 and 2 * bad > total:
        raise DataError(
            f"{bad} of a window's {total} {unit} are bad. That is more than half, so on_error does not skip them. "
            f"Mend the data, or the transform or setting that fails on it. The first: {skipped[0].message}"
        )
    told = {f"{SKIPPED} {one.shard} {one.record}": f"Left out: {one.message}" for one in skipped[: MOST_LOGGED + 1]}
    return replace(documents, skipped=()).with_notices(told)
