"""`raypipe report`: the numbers behind the plots."""

from dataclasses import dataclass
from itertools import islice

import numpy as np

from raypipe.cli.decoding import Decoder
from raypipe.cli.dry_run import DryRun
from raypipe.cli.forecast import Forecast, forecast
from raypipe.cli.sampling import Sample, sample_lengths, take_sample
from raypipe.cli.steps import ShownStep, each_step, next_step, row_by_row, show_step
from raypipe.config import Config
from raypipe.plan.orders import Plan
from raypipe.plan.streamed import StreamedPlan
from raypipe.sources.source import Source
from raypipe.stages.metadata import Metadata
from raypipe.util.arrays import Array, offsets_of, run_of

_SHOWN_ROWS = 32
_DEALT_STEPS = 100
_DEALT_TOKENS = 2**25
_ORDER_WINDOWS = 100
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
    counts = np.concatenate(list(map(_count_samples, metadata.sources, samples)))
    steps_dealt, numbers, records, lengths = np.array(segments).T
    return Overview(
        config=config,
        forecast=planned,
        lengths=[sample_lengths(metadata, number, sample) for number, sample in enumerate(samples)],
        step=show_step(loader, shown, Decoder(None), _SHOWN_ROWS),
        sources_of_files={key: metadata.source_numbers[shard] for key, shard in shards.items()},
        dealt=np.column_stack([steps_dealt, *_locate(metadata, counts, numbers, records), lengths]),
        order=np.concatenate([_sample_order(metadata, counts, plan, len(dry_run.plans)) for plan in dry_run.plans]),
    )


def _count_samples(source: Source, sample: Sample) -> Array:
    """Gives the samples in each file. Where the files were not counted, that is estimated from their sizes."""
    if source.catalog.is_counted:
        return np.array([shard.num_samples for shard in source.shards])
    sizes = np.array([shard.file.size + 1 for shard in source.shards])
    return np.ceil(sizes / sizes.sum() * sample.task.pieces.counts.sum() / sample.share).astype(np.int64)


def _locate(metadata: Metadata, counts: Array, shards: Array, records: Array) -> tuple[Array, Array]:
    """Gives each sample's source, and its place: how far into that source it is stored, from 0 to 1."""
    offsets, records = offsets_of(counts), np.minimum(records, counts[shards] - 1)
    sources = np.array(metadata.source_numbers)[shards]
    starts, stops = offsets[np.array([[own.start, own.stop] for own in metadata.shard_ranges])[sources]].T
    return sources, (offsets[shards] + records + 0.5 - starts) / (stops - starts)


def _sample_order(metadata: Metadata, counts: Array, plan: Plan, streams: int) -> Array:
    """Samples the order from the plan alone, without reading any data."""
    if isinstance(plan, StreamedPlan):
        return _sample_lanes(metadata, counts, plan, _ORDER_SAMPLES // streams)
    parts = []
    for window in plan.sample(0, _ORDER_WINDOWS).windows():
        stride = 1 + window.size * min(window.epoch_windows or 0, _ORDER_WINDOWS) * streams // _ORDER_SAMPLES
        resolved = [(task, task.wanted.resolve(task.pieces.counts)) for task in window.tasks]
        # An epoch may begin in the middle of a window.
        first = min(selection.keys.min() for _, selection in resolved if len(selection.keys))
        for task, selection in resolved:
            pieces, records = task.locate(selection.samples[::stride])
            when = (window.size_before + selection.keys[::stride] - first + 0.5) / window.epoch_size
            parts.append(np.column_stack([when, *_locate(metadata, counts, task.pieces.shards[pieces], records)]))
    return np.concatenate(parts)


def _sample_lanes(metadata: Metadata, counts: Array, plan: StreamedPlan, most: int) -> Array:
    """All lanes advance alike, so a sample comes when each has given as many as lie before it in its own."""
    lanes = [np.array([number for number, _ in files]) for files in plan.deal(0)]
    loads = np.array([counts[lane].sum() for lane in lanes])
    epoch_samples, parts = loads.sum() / plan.order.splits, []
    for lane, load in zip(lanes, loads.tolist()):
        samples, offsets = np.arange(0, load, 1 + int(epoch_samples) // most), offsets_of(counts[lane])
        when = np.minimum(samples[:, None], loads).sum(axis=1) / epoch_samples
        files = run_of(offsets, samples := samples[when < 1])
        parts.append(
            np.column_stack([when[when < 1], *_locate(metadata, counts, lane[files], samples - offsets[files])])
        )
    return np.concatenate(parts)
