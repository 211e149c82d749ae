"""Finding every bad record of a piece, with stages that stop at the first."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from raypipe.engine.reading import read
from raypipe.engine.stages import tokenize_records
from raypipe.engine.survey import Survey
from raypipe.errors import DataError, RecordError, SampleError
from raypipe.examine.pieces import task_of
from raypipe.pack.packer import Samples, fit_overlong
from raypipe.plan.pieces import Pieces
from raypipe.read.columnar import ColumnarShard
from raypipe.read.formats.jsonl import JsonlShard
from raypipe.read.shard import Shard
from raypipe.read.source import Source
from raypipe.segments import Segments

_PARTS = 16
"""A run with a fault is tried again in this many parts, so even a piece full of faults is worked only a few times."""


def narrow_down(survey: Survey, piece: Pieces, error: DataError) -> list[DataError]:
    """All faults of a piece that failed with this one."""
    if not isinstance(error, RecordError):
        return [error]
    shard, start, count = survey.shards[piece.shards[0]], int(piece.starts[0]), int(piece.counts[0])
    if isinstance(shard, ColumnarShard | JsonlShard):
        try:
            survey = _swapped(survey, shard, _HeldPiece(shard, start, start + count))
        except DataError as other:
            return [error, other]

    def search(first: int, stop: int) -> list[DataError]:
        task = task_of(replace(piece, starts=np.array([first]), counts=np.array([stop - first])))
        try:
            (records,) = read(survey, task)
            samples = tokenize_records(survey, records)
        except DataError as fault:
            if stop - first == 1 or not isinstance(fault, RecordError):
                return [fault]
            edges = np.unique(np.linspace(first, stop, _PARTS + 1, dtype=np.int64)).tolist()
            # Records that are sound alone may still not go together, as values of two types in one column.
            return [found for part in pairwise(edges) for found in search(*part)] or [fault]
        return list(_find_overlong(survey, survey.sources[records.source], samples))

    return search(start, start + count) or [error]


def _find_overlong(survey: Survey, source: Source, samples: Samples) -> Iterator[DataError]:
    """These often come by the thousand, and their lengths tell them without a search."""
    seq_len = survey.config.packing.seq_len
    if survey.overlong(source) == "error":
        for index in np.flatnonzero(samples.segments.lengths > seq_len):
            try:
                fit_overlong(replace(samples, segments=samples.segments.take(np.array([index]))), seq_len, "error", 0)
            except SampleError as error:
                shard, record, _ = samples.origins[index].tolist()
                yield survey.shards[shard].fault(record, error.reason)


def _swapped(survey: Survey, old: Shard, new: Shard) -> Survey:
    sources = [replace(s, shards=[new if shard is old else shard for shard in s.shards]) for s in survey.sources]
    return replace(survey, sources=sources)


class _HeldPiece(Shard):
    """One piece of a table, kept as it is stored. The file gives it only from its start, and this gives any part."""

    def __init__(self, shard: ColumnarShard | JsonlShard, start: int, stop: int) -> None:
        vars(self).update(vars(shard))
        self._shard, self._start = shard, start
        self._stored: Any = (
            list(shard.read_lines(start, stop)) if isinstance(shard, JsonlShard) else shard.load(start, stop)
        )

    def _read(self, start: int, stop: int) -> pa.Table | Segments:
        shard, part = self._shard, self._stored[start - self._start : stop - self._start]
        with self.file.blamed():
            return shard.from_lines(part) if isinstance(shard, JsonlShard) else shard.from_table(part)

    def fault(self, record: int, reason: str) -> DataError:
        return self._shard.fault(record, reason)
