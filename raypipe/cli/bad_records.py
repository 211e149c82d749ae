"""Finding every bad record of a piece, with stages that stop at the first."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from raypipe.cli.sampling import task_of
from raypipe.errors import DataError, RecordError, SampleError
from raypipe.pack.fitting import fit_overlong
from raypipe.plan.pieces import Pieces
from raypipe.read.shard import Shard
from raypipe.read.source import Source
from raypipe.read.tables.columnar import ColumnarShard
from raypipe.read.tables.sequential import SequentialShard
from raypipe.stages import TO_DOCUMENTS, run_stages
from raypipe.stages.context import TaskContext
from raypipe.stages.metadata import Metadata
from raypipe.util.documents import Documents

_PARTS = 16
"""A run with a fault is tried again in this many parts, so even a piece full of faults is worked only a few times."""


def find_bad_records(metadata: Metadata, piece: Pieces, error: DataError) -> list[DataError]:
    """All faults of a piece that failed with this one."""
    if not isinstance(error, RecordError):
        return [error]
    shard, start, count = metadata.shards[piece.shards[0]], int(piece.starts[0]), int(piece.counts[0])
    if isinstance(opened := shard.opened(), ColumnarShard | SequentialShard):
        try:
            metadata = _swapped(metadata, shard, _HeldPiece(opened, start, start + count))
        except DataError as other:
            return [error, other]

    def search(first: int, stop: int) -> list[DataError]:
        task = task_of(replace(piece, starts=np.array([first]), counts=np.array([stop - first])))
        try:
            ((source, documents),) = run_stages(TaskContext(metadata, task), TO_DOCUMENTS).items()
        except DataError as fault:
            if stop - first == 1 or not isinstance(fault, RecordError):
                return [fault]
            offsets = np.unique(np.linspace(first, stop, _PARTS + 1, dtype=np.int64)).tolist()
            # Records that are sound alone may still not go together, as values of two types in one column.
            return [found for part in pairwise(offsets) for found in search(*part)] or [fault]
        return list(_find_overlong(metadata, metadata.sources[source], documents))

    return search(start, start + count) or [error]


def _find_overlong(metadata: Metadata, source: Source, documents: Documents) -> Iterator[DataError]:
    """These often come by the thousand, and their lengths tell them without a search."""
    seq_len = metadata.config.packing.seq_len
    if metadata.overlong(source) == "error":
        for index in np.flatnonzero(documents.lengths > seq_len):
            try:
                fit_overlong(documents.take(np.array([index])), seq_len, "error", 0)
            except SampleError as error:
                shard, record = (int(documents.segment_columns[name][index]) for name in ("shard", "record"))
                yield metadata.shards[shard].fault(record, error.reason)


def _swapped(metadata: Metadata, old: Shard, new: Shard) -> Metadata:
    sources = [replace(s, shards=[new if shard is old else shard for shard in s.shards]) for s in metadata.sources]
    return replace(metadata, sources=sources)


class _HeldPiece(Shard):
    """One piece of a table, kept as it is stored. The file gives it only from its start, and this gives any part."""

    def __init__(self, shard: ColumnarShard | SequentialShard, start: int, stop: int) -> None:
        vars(self).update(vars(shard))
        self._shard, self._start = shard, start
        loaded = shard.load(start, stop)
        self._stored: Any = loaded if isinstance(loaded, pa.Table) else list(loaded)

    def _read(self, start: int, stop: int) -> pa.Table | Documents:
        with self.file.naming_errors():
            return self._shard.convert(self._stored[start - self._start : stop - self._start])

    def fault(self, record: int, reason: str) -> DataError:
        return self._shard.fault(record, reason)
