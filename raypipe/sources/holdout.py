"""Which of a source's samples are held out. They lie in a few runs, so that reading them takes few requests.

The choice is part of the order: it rests on the files alone, and must never change.
"""

import copy
from dataclasses import dataclass, replace
from functools import partial
from math import isqrt

import numpy as np

from raypipe.config.blocklist import RECORD_BITS
from raypipe.errors import ConfigError, DataError, StorageError
from raypipe.formats.slices import Place
from raypipe.sources.shard import Shard
from raypipe.util import order_constants
from raypipe.util.arrays import Array, offsets_of, ranges, run_of
from raypipe.util.cache import cached, recall
from raypipe.util.digest import derive_key
from raypipe.util.threads import in_parallel

_LOOK_BYTES = 2**16


@dataclass(frozen=True)
class HeldOut:
    """Run i is `counts[i]` samples of the source's shard `shards[i]`, from its sample `starts[i]`. They are sorted."""

    shards: Array
    starts: Array
    counts: Array
    basis: str
    """What the samples were chosen from, in words."""
    sizes: dict[int, int]
    """For each uncounted shard, the size of a slice that has all of its run."""

    def __len__(self) -> int:
        return int(self.counts.sum())

    def holds(self, shards: Array, records: Array) -> Array:
        firsts = (self.shards << RECORD_BITS) + self.starts
        bounds = np.column_stack([firsts, firsts + self.counts]).ravel()
        return bounds.searchsorted((shards << RECORD_BITS) + records, "right") % 2 == 1

    def moved(self, shards: Array) -> "HeldOut":
        """Gives the same runs in another list of the files, from each run's shard there. A run at -1 is left out."""
        order = np.lexsort([self.starts, shards])
        order = order[shards[order] >= 0]
        return replace(self, shards=shards[order], starts=self.starts[order], counts=self.counts[order])

    def numbered(self, shard_offsets: Array) -> Array:
        """Gives the samples' numbers, counted through shards that start at these numbers."""
        return ranges(shard_offsets[self.shards] + self.starts, self.counts)


def hold_out_runs(name: str, amount: float, counted: list[Shard], drawn_on: list[int]) -> HeldOut:
    """Takes runs that are spread evenly over the shards with the numbers `drawn_on`."""
    numbers = np.array(drawn_on)
    offsets = offsets_of(np.array([counted[number].num_samples for number in drawn_on]))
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


def hold_out_firsts(name: str, count: int, listed: list[Shard], drawn_on: list[int]) -> HeldOut:
    """Takes the first records of some files, as no others are cheap to reach. No file loses much over half."""
    numbers, shards = np.array(drawn_on), [listed[number] for number in drawn_on]
    # Multiples of the golden ratio spread evenly, so however many of the files are needed, they do too.
    order = np.argsort(np.arange(len(shards), dtype=np.uint64) * np.uint64(order_constants.HASH_MULTIPLIERS[0]))
    runs = min(_count_runs(count), len(shards))
    most, found = 2 * -(-count // runs), dict[int, tuple[int, int]]()
    while True:
        for first in range(0, len(order), runs):
            files = order[first : first + runs].tolist()
            found.update(zip(files, in_parallel(partial(_look_ahead, most=most), [shards[n] for n in files])))
            if (total := sum(records for records, _ in found.values())) >= 2 * count:
                files = sorted(found)
                counts = np.diff(offsets_of(np.array([found[file][0] for file in files])) * count // total)
                sizes = {int(numbers[file]): found[file][1] for file in files}
                held = numbers[files][counts > 0]
                return HeldOut(held, held * 0, counts[counts > 0], f"{count} of {len(shards)} files", sizes)
        if all(records < most for records, _ in found.values()):
            _check_half(name, count, total)
        most *= 2


def _look_ahead(shard: Shard, most: int) -> tuple[int, int]:
    """Tells how many records a file has, up to so many, and the size of a slice that holds those.

    A blocked file counts as it did before, so that the holdout of the others stays. If neither the cache nor the file
    tells that, it is taken to have enough records, as most files do. A state refuses a holdout that has moved.
    """
    key = ["first records", shard.file.url, shard.file.size, most]
    if not shard.is_blocked:
        found = _read_ahead(shard, most)[:2]
        cached(key, lambda: found)
        return found
    if known := recall(key):
        return known[0], known[1]
    (readable := copy.copy(shard)).is_blocked = False
    try:
        records, size, is_sound = _read_ahead(readable, most)
    except StorageError:
        raise
    except DataError:
        is_sound = False
    return (records, size) if is_sound else (most, 1)


def _read_ahead(shard: Shard, most: int) -> tuple[int, int, bool]:
    slices, records, size = shard.open(Place()), 0, 0
    while records < most and (taken := shard.take(slices, _LOOK_BYTES)) and taken[0].count:
        records, size = records + taken[0].count, size + taken[0].size
    return min(records, most), size, not slices.damage


def _count_runs(count: int) -> int:
    return min(count, order_constants.HOLDOUT_RUNS + isqrt(count))


def _check_half(name: str, count: int, total: int) -> None:
    if 2 * count > total:
        raise ConfigError(
            f"sources.holdout sets {count} samples aside, but source {name!r} has {total}, and at most half of them "
            "may be held out. Lower it."
        )
