"""Working on a part of a source, outside any order."""

import re
from dataclasses import replace
from itertools import compress
from typing import NamedTuple

import numpy as np

from raypipe.config import Config, OrderConfig, SourceConfig
from raypipe.config.source import TABLE_FORMATS
from raypipe.formats.detect import FINDERS, format_by_name
from raypipe.plan.pieces import Pieces, PieceTable
from raypipe.plan.streamed import StreamedPlan
from raypipe.plan.tasks import SampleSelection, Task, seed_pass
from raypipe.sources.discovery import find_data
from raypipe.sources.source import Source, source_name
from raypipe.stages import TO_DOCUMENTS, run_stages
from raypipe.stages.context import TaskContext
from raypipe.stages.metadata import Metadata
from raypipe.storage import compression
from raypipe.storage.files import File
from raypipe.util.arrays import Array

_SAMPLE_BYTES = 2**24
_SAMPLE_PIECES, _SAMPLE_FILES = 1000, 8

PATIENCE_SECONDS = 8
"""The longest that a command counts. Beyond it, a sample serves."""
_COUNTED_BYTES_A_SECOND, _COMPRESSION_RATIO = 250e6, 3.5
_OPENING_SECONDS = 0.001, 0.01
"""For a local file, and for one of many remote ones that are opened at once."""


def task_of(pieces: Pieces, order: OrderConfig) -> Task:
    """All samples of these pieces, in stored order, as the first pass has them."""
    samples = np.arange(pieces.counts.sum())
    return Task(pieces, SampleSelection(samples, samples), None, seed_pass(order, 0))


class Sample(NamedTuple):
    task: Task
    """Its shards are numbered within the source."""
    share: float
    """Of the source's bytes."""


def take_sample(source: Source) -> Sample:
    """Pieces that are spread evenly over a source, or the starts of some of its streamed files."""
    everything = range(len(source.shards))
    if source.config.stream:
        plan = StreamedPlan(source.shards, everything, OrderConfig(window_bytes=_SAMPLE_BYTES), _SAMPLE_FILES)
        window = next(plan.windows(0))
        return Sample(window.tasks[0], 1 if window.is_last else max(window.size, 1) / window.epoch_size)
    table = PieceTable(source.shards, everything, _SAMPLE_BYTES)
    count = min(max(_SAMPLE_BYTES * len(table) // table.num_bytes, 1), _SAMPLE_PIECES, len(table))
    pieces = table[(2 * np.arange(count) + 1) * len(table) // (2 * count)]
    return Sample(task_of(pieces, OrderConfig()), int(pieces.sizes.sum()) / table.num_bytes)


def sample_lengths(metadata: Metadata, source: int, sample: Sample) -> Array:
    """The tokens in each of its samples, before any is cut or dropped."""
    pieces = replace(sample.task.pieces, shards=sample.task.pieces.shards + metadata.shard_ranges[source].start)
    return run_stages(TaskContext(metadata, replace(sample.task, pieces=pieces)), TO_DOCUMENTS)[source].lengths


def counting_seconds(files: list[File], format_name: str) -> float:
    """Roughly, from the listing alone. 0 for token files, which are never sampled in place of being counted."""
    seconds = 0.0
    for file in files:
        found = format_by_name(file.name) if format_name == "auto" else format_name
        if found not in (None, *TABLE_FORMATS):
            return 0
        seconds += _OPENING_SECONDS[bool(file.scheme)]
        if found in FINDERS or (found == "arrow" and file.scheme):
            seconds += file.size * (_COMPRESSION_RATIO if is_compressed(file) else 1) / _COUNTED_BYTES_A_SECOND
    return seconds


def is_compressed(file: File) -> bool:
    return bool(re.search(f"{compression.SUFFIXES}$", file.name.lower()))


def streaming_the_slow(config: Config) -> tuple[Config, list[str]]:
    """With the sources that would take too long to count streamed instead, and their names."""
    seconds = [
        None
        if source.stream or source.manifest
        else counting_seconds(find_data(source, config.storage).files, source.format)
        for source in config.sources
    ]
    if config.is_mixture:
        slow = [(its or 0) > PATIENCE_SECONDS for its in seconds]
    else:  # All are streamed, or none.
        slow = [all(seconds) and sum(filter(None, seconds)) > PATIENCE_SECONDS] * len(seconds)
    sources = [_as_if_streamed(one) if is_slow else one for one, is_slow in zip(config.sources, slow)]
    return config.model_copy(update={"sources": tuple(sources)}), list(map(source_name, compress(sources, slow)))


def _as_if_streamed(source: SourceConfig) -> SourceConfig:
    """A share that is held out needs a count, so it is left out in the same way as a fraction."""
    share = source.holdout if source.holdout < 1 else 0
    settings = {"stream": True, "holdout": source.holdout - share, "fraction": source.fraction * (1 - share)}
    return source.model_copy(update=settings)
