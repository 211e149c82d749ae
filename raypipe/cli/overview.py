"""`raypipe report`: the numbers behind the plots."""

from dataclasses import dataclass
from itertools import islice

import numpy as np

from raypipe.cli.decoding import Decoder
from raypipe.cli.dry_run import DryRun
from raypipe.cli.forecast import Forecast, forecast
from raypipe.cli.sampling import sample_lengths, take_sample
from raypipe.cli.steps import ShownStep, each_step, next_step, row_by_row, show_step
from raypipe.config import Config
from raypipe.plan.base import Plan
from raypipe.plan.sketch import sketch_order
from raypipe.stages.metadata import Metadata
from raypipe.util.arrays import Array, offsets_of

_SHOWN_ROWS = 32
_DEALT_STEPS = 100
_DEALT_TOKENS = 2**25
_ORDER_SAMPLES = 12_000

SourceFile = tuple[str | None, str | None]
"""A segment's source and file."""


@dataclass(frozen=True)
class Overview:
    config: Config
    forecast: Forecast
    lengths: list[Array]
    """For each source, the lengths of some samples."""
    step: ShownStep
    sources_of_files: dict[SourceFile, int]
    """The source's number. Its name alone would not tell, since names may repeat outside a mixture."""
    dealt: Array
    """For each segment of the first steps: its step, source, place and length."""
    step_pieces: Array
    """For each of those steps, how many pieces its segments come from."""
    order: Array
    """For some samples of the first epoch: how far into it each comes, its source and its place."""


def take_overview(config: Config, step: int, steps: int | None, run_tokens: int | None = None) -> Overview:
    with DryRun(config) as dry_run:
        metadata, planned = dry_run.metadata, forecast(dry_run, steps, tokens=run_tokens)
    shards: dict[SourceFile, int] = {
        (metadata.sources[n].name, metadata.shards[i].file.url): i for i, n in enumerate(metadata.source_numbers)
    }
    segments, tokens, shown = [], 0, None
    with row_by_row(config).loader(rank=0, world_size=1, device="cpu", engine="local") as loader:
        for number, batches in enumerate(
            islice(each_step(loader), int(min(planned.run_steps.value or 1, _DEALT_STEPS)))
        ):
            found = [segment for batch in batches for segment in batch.segments()]
            segments += [(number, shards[s.source, s.file], s.record, s.length) for s in found]
            shown = batches if number == step else shown
            if (tokens := tokens + sum(segment.length for segment in found)) >= _DEALT_TOKENS:
                break
        if not shown:
            loader.seek(step)
            shown = next_step(loader)
    samples = list(map(take_sample, metadata.sources))
    counts = np.concatenate([sample.counts for sample in samples])
    steps_dealt, numbers, records, lengths = np.array(segments).T
    return Overview(
        config=config,
        forecast=planned,
        lengths=[sample_lengths(metadata, number, sample) for number, sample in enumerate(samples)],
        step=show_step(loader, shown, Decoder(None), _SHOWN_ROWS),
        sources_of_files={key: metadata.source_numbers[shard] for key, shard in shards.items()},
        dealt=np.column_stack([steps_dealt, *_locate(metadata, counts, numbers, records), lengths]),
        step_pieces=_count_pieces(metadata, dry_run.plans, steps_dealt, numbers, records),
        order=np.concatenate([_sample_order(metadata, counts, plan, len(dry_run.plans)) for plan in dry_run.plans]),
    )


def _count_pieces(metadata: Metadata, plans: list[Plan], steps: Array, shards: Array, records: Array) -> Array:
    streams = np.array(metadata.source_numbers)[shards] * metadata.config.is_mixture
    pieces = np.zeros_like(shards)
    for stream, plan in enumerate(plans):
        pieces[streams == stream] = plan.pieces_holding(shards[streams == stream], records[streams == stream])
    return np.bincount(np.unique([steps, streams, pieces], axis=1)[0])


def _locate(metadata: Metadata, counts: Array, shards: Array, records: Array) -> tuple[Array, Array]:
    """Gives each sample's source, and its place: how far into that source it is stored, from 0 to 1."""
    offsets, records = offsets_of(counts), np.minimum(records, counts[shards] - 1)
    sources = np.array(metadata.source_numbers)[shards]
    starts, stops = offsets[np.array([[own.start, own.stop] for own in metadata.shard_ranges])[sources]].T
    return sources, (offsets[shards] + records + 0.5 - starts) / (stops - starts)


def _sample_order(metadata: Metadata, counts: Array, plan: Plan, streams: int) -> Array:
    when, shards, records = sketch_order(plan, counts, _ORDER_SAMPLES // streams)
    return np.column_stack([when, *_locate(metadata, counts, shards, records)])
