"""Which of a source's samples are held out. They lie in a few runs, so that reading them takes few requests.

The choice is part of the order: it rests on the files alone, and must never change.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import isqrt
from typing import cast

import numpy as np

from raypipe.errors import ConfigError
from raypipe.sources.shard import Shard
from raypipe.sources.streamed import StreamedShard
from raypipe.util import order_constants
from raypipe.util.arrays import Array, offsets_of, ranges, run_of
from raypipe.util.digest import derive_key
from raypipe.util.threads import in_parallel

_RECORD_BITS = 40


@dataclass(frozen=True)
class HeldOut:
    """Run i is `counts[i]` samples of the source's shard `shards[i]`, from its sample `starts[i]`. They are sorted."""

    shards: Array
    starts: Array
    counts: Array
    basis: str
    """What they were chosen from, in words."""
    sizes: dict[int, int]
    """For streamed shards, a size whose slice has all of the run."""

    def __len__(self) -> int:
        return int(self.counts.sum())

    def holds(self, shards: Array, records: Array) -> Array:
        firsts = (self.shards << _RECORD_BITS) + self.starts
        bounds = np.column_stack([firsts, firsts + self.counts]).ravel()
        return bounds.searchsorted((shards << _RECORD_BITS) + records, "right") % 2 == 1

    def moved(self, shards: Array) -> "HeldOut":
        """The same runs in another list of the files, from each run's shard there. A run at -1 is left out."""
        order = np.lexsort([self.starts, shards])
        order = order[shards[order] >= 0]
        return replace(self, shards=shards[order], starts=self.starts[order], counts=self.counts[order])

    def numbered(self, shard_offsets: Array) -> Array:
        """The samples, counted through shards that start at these numbers."""
        return ranges(shard_offsets[self.shards] + self.starts, self.counts)


def hold_out(name: str, amount: float, shards: Sequence[Shard], among: Sequence[int]) -> HeldOut:
    """`amount` is a count, or below 1 a share. Only the shards that `among` numbers are drawn on."""
    numbers, chosen = np.array(among), [shards[number] for number in among]
    if isinstance(chosen[0], StreamedShard):
        return _of_streamed(name, int(amount), numbers, cast(list[StreamedShard], chosen))
    offsets = offsets_of(np.array([shard.num_samples for shard in chosen]))
    total = int(offsets[-1])
    count = int(amount) if amount >= 1 else max(min(round(amount * total), total // 2), 1)
    _check_half(name, count, total)
    runs, edges = _count_runs(count), []
    for run in range(runs):  # One somewhere in each of so many equal stretches.
        low, high, length = total * run // runs, total * (run + 1) // runs, (count + run) // runs
        start = low + derive_key("holdout", run) % (high - low - length + 1)
        edges += [start, start + length]
    cuts = np.union1d(edges, offsets)  # A run that reaches into the next file becomes two.
    is_inside = np.searchsorted(edges, cuts[:-1], "right") % 2 == 1
    firsts, counts = cuts[:-1][is_inside], np.diff(cuts)[is_inside]
    files = run_of(offsets, firsts)
    return HeldOut(numbers[files], firsts - offsets[files], counts, f"{count} of {total}", {})


def _of_streamed(name: str, count: int, numbers: Array, shards: list[StreamedShard]) -> HeldOut:
    """The first records of some files, since no others can be reached cheaply. No file gives much over half of its."""
    # Multiples of the golden ratio spread evenly, so however many of the files are needed, they do too.
    order = np.argsort(np.arange(len(shards), dtype=np.uint64) * np.uint64(order_constants.HASH_MULTIPLIERS[0]))
    runs = min(_count_runs(count), len(shards))
    most, found = 2 * -(-count // runs), dict[int, tuple[int, int]]()
    while True:
        for first in range(0, len(order), runs):
            files = order[first : first + runs].tolist()
            found.update(
                zip(files, in_parallel(partial(StreamedShard.look_ahead, most=most), [shards[n] for n in files]))
            )
            if (total := sum(records for records, _ in found.values())) >= 2 * count:
                files = sorted(found)
                counts = np.diff(offsets_of(np.array([found[file][0] for file in files])) * count // total)
                sizes = {int(numbers[file]): found[file][1] for file in files}
                held = numbers[files][counts > 0]
                return HeldOut(held, held * 0, counts[counts > 0], f"{count} of {len(shards)} files", sizes)
        if all(records < most for records, _ in found.values()):
            _check_half(name, count, total)
        most *= 2


def _count_runs(count: int) -> int:
    return min(count, order_constants.HOLDOUT_RUNS + isqrt(count))


def _check_half(name: str, count: int, total: int) -> None:
    if 2 * count > total:
        raise ConfigError(
            f"sources.holdout sets {count} samples aside, but source {name!r} has {total}, and at most half of them "
            "may be held out. Lower it."
        )
