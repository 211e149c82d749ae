"""Working on a source a piece at a time, outside any order."""

import numpy as np

from raypipe.arrays import Array
from raypipe.engine import reading, stages
from raypipe.engine.survey import Survey
from raypipe.plan.pieces import Pieces, PieceTable
from raypipe.plan.tasks import Picks, Task
from raypipe.read.source import Source

_SAMPLE_BYTES = 2**24
_SAMPLE_PIECES = 1000


def task_of(pieces: Pieces) -> Task:
    """All samples of these pieces, in stored order."""
    samples = np.arange(pieces.counts.sum())
    return Task(pieces, Picks(samples, samples), None)


def sample_pieces(source: Source) -> tuple[Pieces, float]:
    """Some pieces, spread evenly over a source, and the share of its bytes that they hold."""
    table = PieceTable(source.shards, range(len(source.shards)), _SAMPLE_BYTES)
    count = min(max(_SAMPLE_BYTES * len(table) // table.num_bytes, 1), _SAMPLE_PIECES, len(table))
    pieces = table[(2 * np.arange(count) + 1) * len(table) // (2 * count)]
    return pieces, int(pieces.sizes.sum()) / table.num_bytes


def sample_lengths(survey: Survey, source: int) -> tuple[Array, float]:
    """The tokens in each sample of some pieces, before any is cut or dropped, and the share that was read."""
    pieces, share = sample_pieces(survey.sources[source])
    in_survey = Pieces(pieces.shards + survey.shard_ranges[source].start, pieces.starts, pieces.counts, pieces.sizes)
    (records,) = reading.read(survey, task_of(in_survey))
    return stages.tokenize_records(survey, records).segments.lengths, share
