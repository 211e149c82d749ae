"""The numbered list of all pieces. It is stored as runs of like pieces, so its size follows files, not tokens."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import cast

import numpy as np
import pyarrow as pa

from raypipe.sources.shard import Shard
from raypipe.util import order_constants
from raypipe.util.arrays import Array, offsets_of, run_of
from raypipe.util.documents import Documents

_SHARDS_AT_ONCE = 256


@dataclass(frozen=True)
class Pieces:
    """Some pieces: number i is `counts[i]` samples of shard `shards[i]`, from its sample `starts[i]`."""

    shards: Array
    starts: Array
    counts: Array
    sizes: Array
    """Decoded bytes, as far as metadata tells."""

    def __len__(self) -> int:
        return len(self.shards)

    def __getitem__(self, which: Array | slice) -> "Pieces":
        return Pieces(self.shards[which], self.starts[which], self.counts[which], self.sizes[which])

    def read_each(self, shards: Sequence[Shard]) -> Iterator[pa.Table | Documents]:
        for shard, start, count in zip(self.shards.tolist(), self.starts.tolist(), self.counts.tolist()):
            yield shards[shard].read(start, start + count)


class PieceTable:
    def __init__(self, shards: Sequence[Shard], chosen: Sequence[int], window_bytes: int, fine_bytes: int = 0) -> None:
        """With `fine_bytes`, the pieces of token files are cut to about that size."""
        piece_bytes = min(order_constants.PIECE_BYTES, window_bytes // order_constants.MIN_WINDOW_PIECES)
        own, usual = [shards[number] for number in chosen], 1
        if fine_bytes and (flat := [shard for shard in own if shard.groups is None]):
            count, size = sum(shard.num_samples for shard in flat), sum(shard.num_bytes for shard in flat)
            usual, piece_bytes = max(fine_bytes * count // max(size, 1), 1), fine_bytes // 2
        # Running sums are all that is kept, and are made in place: there may be ten million row groups.
        most = sum(2 if shard.groups is None else len(shard.groups) for shard in own)
        offsets, filled = np.zeros((3, most + 1), np.int64), 1
        for runs in _runs(own, piece_bytes, usual):
            runs = runs[:, runs[1] > 0]
            offsets[:, filled : filled + runs.shape[1]], filled = runs, filled + runs.shape[1]
        self.piece_offsets, self._sample_offsets, self._byte_offsets = (
            np.cumsum(row, out=row) for row in offsets[:, :filled]
        )
        samples = np.zeros(len(shards), np.int64)
        samples[np.asarray(chosen, np.int64)] = [shard.num_samples for shard in own]
        self.shard_offsets = offsets_of(samples)
        self.num_samples = int(self._sample_offsets[-1])
        self.num_bytes = int(self._byte_offsets[-1])

    def __len__(self) -> int:
        return int(self.piece_offsets[-1])

    def __getitem__(self, numbers: Array) -> Pieces:
        runs = run_of(self.piece_offsets, numbers)
        counts = self.samples_in_each(runs)
        firsts = self._sample_offsets[runs] + (numbers - self.piece_offsets[runs]) * counts
        shards = run_of(self.shard_offsets, firsts)
        return Pieces(shards, firsts - self.shard_offsets[shards], counts, self._in_each(self._byte_offsets, runs))

    def repeats(self, runs: Array) -> Array:
        """How many pieces each of these runs has."""
        return self.piece_offsets[runs + 1] - self.piece_offsets[runs]

    def samples_in_each(self, runs: Array) -> Array:
        return self._in_each(self._sample_offsets, runs)

    def holding_samples(self, samples: Array) -> Array:
        return self._holding(samples, self._sample_offsets)

    def holding_bytes(self, byte_offsets: Array) -> Array:
        return self._holding(byte_offsets, self._byte_offsets)

    def _in_each(self, offsets: Array, runs: Array) -> Array:
        return (offsets[runs + 1] - offsets[runs]) // self.repeats(runs)

    def _holding(self, wanted: Array, offsets: Array) -> Array:
        runs = run_of(offsets, wanted)
        return self.piece_offsets[runs] + (wanted - offsets[runs]) // self._in_each(offsets, runs)


def _runs(shards: list[Shard], piece_bytes: int, usual: int) -> Iterator[Array]:
    """Their runs of like pieces, in order, for some shards at a time. The three rows are pieces, samples and bytes."""
    for first in range(0, len(shards), _SHARDS_AT_ONCE):
        for is_flat, alike in groupby(shards[first : first + _SHARDS_AT_ONCE], lambda shard: shard.groups is None):
            if is_flat:
                yield np.array([run for shard in alike for run in _flat_runs(shard, piece_bytes, usual)], np.int64).T
            else:
                samples, sizes = np.concatenate([cast(Array, shard.groups) for shard in alike]).T
                yield np.stack([np.ones_like(samples), samples, np.maximum(sizes, 1)])


def _flat_runs(shard: Shard, piece_bytes: int, usual: int) -> list[tuple[int, int, int]]:
    """A piece has the usual count of samples, unless that makes it too small or several times too large."""
    count, sample_bytes = usual, max(shard.num_bytes // max(shard.num_samples, 1), 1)
    while count > 1 and count * sample_bytes >= order_constants.PIECE_GROWTH * piece_bytes:
        count = -(-count // order_constants.PIECE_GROWTH)
    while count * sample_bytes < piece_bytes:
        count *= order_constants.PIECE_GROWTH
    full, rest = divmod(shard.num_samples, count)
    return [(full, full * count, full * count * sample_bytes), (1, rest, rest * sample_bytes)]
