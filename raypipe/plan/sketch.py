"""Small samples of a catalog and of an order, for the commands that describe them. No data is read."""

from collections.abc import Iterator
from typing import cast

import numpy as np

from raypipe.plan.base import Plan
from raypipe.plan.counted import CountedPlan
from raypipe.plan.pieces import Pieces, PieceTable
from raypipe.plan.streamed import StreamedPlan
from raypipe.sources.catalog import Catalog, CountedCatalog
from raypipe.util.arrays import Array, offsets_of, run_of

_WINDOWS = 100

Sketch = tuple[Array, Array, Array]
"""For some samples of the first epoch: how far into it each comes, from 0 to 1, and its shard and its record."""


def spread_pieces(catalog: Catalog, size: int, most: int) -> tuple[Pieces, float] | None:
    """Gives pieces of about `size` bytes in all that are spread evenly over a catalog, and their share of its bytes.

    It gives None if the files were not counted, as their pieces are then unknown.
    """
    if not isinstance(catalog, CountedCatalog):
        return None
    table = PieceTable(catalog.shards, range(len(catalog.shards)), size)
    count = min(max(size * len(table) // table.num_bytes, 1), most, len(table))
    pieces = table[(2 * np.arange(count) + 1) * len(table) // (2 * count)]
    return pieces, int(pieces.sizes.sum()) / table.num_bytes


def sketch_order(plan: Plan, counts: Array, most: int) -> Sketch:
    """Follows about `most` samples through a plan. `counts` has the samples in each shard, or an estimate."""
    parts = (
        _of_lanes(plan, counts, most) if isinstance(plan, StreamedPlan) else _of_windows(cast(CountedPlan, plan), most)
    )
    when, shards, records = map(np.concatenate, zip(*parts))
    return when, shards, records


def _of_windows(plan: CountedPlan, most: int) -> Iterator[Sketch]:
    for window in plan.spread(0, _WINDOWS).windows():
        stride = 1 + window.size * min(window.epoch_windows or 0, _WINDOWS) // most
        resolved = [(task, task.wanted.resolve(task.pieces.counts)) for task in window.tasks]
        # An epoch may begin in the middle of a window.
        first = min(selection.keys.min() for _, selection in resolved if len(selection.keys))
        for task, selection in resolved:
            pieces, records = task.locate(selection.samples[::stride])
            when = (window.size_before + selection.keys[::stride] - first + 0.5) / window.epoch_size
            yield when, task.pieces.shards[pieces], records


def _of_lanes(plan: StreamedPlan, counts: Array, most: int) -> Iterator[Sketch]:
    """All lanes advance alike, so a sample comes when each has given as many as lie before it in its own."""
    lanes = [np.array([number for number, _ in files]) for files in plan.deal(0)]
    loads = np.array([counts[lane].sum() for lane in lanes])
    epoch_samples = loads.sum() / plan.order.splits
    for lane, load in zip(lanes, loads.tolist()):
        samples, offsets = np.arange(0, load, 1 + int(epoch_samples) // most), offsets_of(counts[lane])
        when = np.minimum(samples[:, None], loads).sum(axis=1) / epoch_samples
        files = run_of(offsets, samples := samples[when < 1])
        yield when[when < 1], lane[files], samples - offsets[files]
