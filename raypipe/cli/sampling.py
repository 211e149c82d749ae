"""Working on a part of a source, outside any order."""

from dataclasses import replace
from itertools import compress
from typing import NamedTuple

import numpy as np

from raypipe.config import Config, OrderConfig, SourceConfig
from raypipe.formats.registry import likely_reader
from raypipe.plan.pieces import Pieces
from raypipe.plan.sketch import spread_pieces
from raypipe.plan.tasks import SampleSelection, Task, seed_pass
from raypipe.sources.cataloguing import files_to_count
from raypipe.sources.estimate import counting_seconds
from raypipe.sources.source import HEAD_FILES, Source, head, source_name
from raypipe.stages import TO_DOCUMENTS, run_stages
from raypipe.stages.context import TaskContext
from raypipe.stages.metadata import Metadata
from raypipe.storage.files import File
from raypipe.util.arrays import Array

_SAMPLE_BYTES = 2**24
_SAMPLE_PIECES = 1000
_SAMPLE_HUB_FILES = 64
"""The hub limits requests, so a sample of small files stops at about so many."""

PATIENCE_SECONDS = 8
"""A command counts for at most so long. Beyond that, a sample serves."""


def task_of(pieces: Pieces, order: OrderConfig) -> Task:
    """Makes the task of all samples of these pieces, in stored order, as the first pass has them."""
    samples = np.arange(pieces.counts.sum())
    return Task(pieces, SampleSelection(samples, samples), None, seed_pass(order, 0))


class Sample(NamedTuple):
    task: Task
    """The task's shards are numbered within the source."""
    share: float
    """The share of the source's bytes that the task holds."""
    counts: Array
    """The samples in each file of the source. Where the files were not counted, this is estimated from their sizes."""


def take_sample(source: Source) -> Sample:
    """Takes pieces that are spread evenly over a source. Where no count tells of pieces, the source's head serves."""
    if not (spread := spread_pieces(source.catalog, _SAMPLE_BYTES, _SAMPLE_PIECES)):
        return _sample_head(source)
    pieces, share = spread
    return Sample(task_of(pieces, OrderConfig()), share, np.array([shard.num_samples for shard in source.shards]))


def _sample_head(source: Source) -> Sample:
    taken, size, most = [], 0, _SAMPLE_HUB_FILES if source.commits else len(source.shards)
    for number, slice_ in head(source, _SAMPLE_BYTES // min(len(source.shards), HEAD_FILES), most):
        if slice_.contents.kind == source.shards[number].kind:
            taken.append((number, slice_))
        if (size := size + slice_.size) >= _SAMPLE_BYTES:
            break
    taken.sort(key=lambda each: each[0])
    pieces = Pieces(*np.array([(number, 0, one.count, one.size) for number, one in taken]).T.copy())
    stored = sum(one.stored for _, one in taken) / max(sum(shard.file.size for shard in source.shards), 1)
    sizes, share = np.array([shard.file.size + 1 for shard in source.shards]), stored or 1
    counts = np.ceil(sizes / sizes.sum() * pieces.counts.sum() / share).astype(np.int64)
    return Sample(replace(task_of(pieces, OrderConfig()), slices=[one for _, one in taken]), share, counts)


def sample_lengths(metadata: Metadata, source: int, sample: Sample) -> Array:
    """Gives the tokens in each sample, before any is cut or dropped."""
    pieces = replace(sample.task.pieces, shards=sample.task.pieces.shards + metadata.shard_ranges[source].start)
    return run_stages(TaskContext(metadata, replace(sample.task, pieces=pieces)), TO_DOCUMENTS)[source].lengths


def seconds_to_count(files: list[File], source: SourceConfig) -> float:
    """Gives 0 for token files, which are never sampled in place of being counted."""
    if any(reader and reader.holds == "ids" for reader in (likely_reader(file, source) for file in files)):
        return 0
    return sum(counting_seconds(file, source) for file in files)


def streaming_the_slow(config: Config) -> tuple[Config, list[str]]:
    """Gives a config that streams the sources which would take too long to count, and the names of those."""
    seconds = [seconds_to_count(files_to_count(source, config.storage), source) for source in config.sources]
    if config.is_mixture:
        slow = [its > PATIENCE_SECONDS for its in seconds]
    else:  # All are streamed, or none.
        slow = [all(seconds) and sum(seconds) > PATIENCE_SECONDS] * len(seconds)
    sources = [_as_if_streamed(one) if is_slow else one for one, is_slow in zip(config.sources, slow)]
    return config.model_copy(update={"sources": tuple(sources)}), list(map(source_name, compress(sources, slow)))


def _as_if_streamed(source: SourceConfig) -> SourceConfig:
    """A share that is held out needs a count, so it is left out in the same way as a fraction."""
    share = source.holdout if source.holdout < 1 else 0
    settings = {"stream": True, "holdout": source.holdout - share, "fraction": source.fraction * (1 - share)}
    return source.model_copy(update=settings)
