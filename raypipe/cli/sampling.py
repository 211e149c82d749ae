"""Working on a source a piece at a time, outside any order."""

from dataclasses import replace

import numpy as np

from raypipe.plan.pieces import Pieces, PieceTable
from raypipe.plan.tasks import SampleSelection, Task
from raypipe.read.source import Source
from raypipe.stages import TO_DOCUMENTS, run_stages
from raypipe.stages.context import TaskContext
from raypipe.stages.metadata import Metadata
from raypipe.util.arrays import Array

_SAMPLE_BYTES = 2**24
_SAMPLE_PIECES = 1000


def task_of(pieces: Pieces) -> Task:
    """All samples of these pieces, in stored order."""
    samples = np.arange(pieces.counts.sum())
    return Task(pieces, SampleSelection(samples, samples), None)


def sample_pieces(source: Source) -> tuple[Pieces, float]:
    """Some pieces, spread evenly over a source, and the share of its bytes that they hold."""
    table = PieceTable(source.shards, range(len(source.shards)), _SAMPLE_BYTES)
    count = min(max(_SAMPLE_BYTES * len(table) // table.num_bytes, 1), _SAMPLE_PIECES, len(table))
    pieces = table[(2 * np.arange(count) + 1) * len(table) // (2 * count)]
    return pieces, int(pieces.sizes.sum()) / table.num_bytes


def sample_lengths(metadata: Metadata, source: int) -> tuple[Array, float]:
    """The tokens in each sample of some pieces, before any is cut or dropped, and the share that was read."""
    pieces, share = sample_pieces(metadata.sources[source])
    task = task_of(replace(pieces, shards=pieces.shards + metadata.shard_ranges[source].start))
    return run_stages(TaskContext(metadata, task), TO_DOCUMENTS)[source].lengths, share
