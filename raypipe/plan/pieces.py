"""The numbered list of all pieces. It is stored as runs of like pieces, so its size follows files, not tokens."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from raypipe.arrays import Array, edges_of, run_of
from raypipe.read.shard import PIECE_BYTES, Shard

MIN_WINDOW_PIECES = 8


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

    def __getitem__(self, which: Array) -> "Pieces":
        return Pieces(self.shards[which], self.starts[which], self.counts[which], self.sizes[which])


class PieceTable:
    def __init__(self, shards: Sequence[Shard], chosen: range, window_bytes: int) -> None:
        piece_bytes = min(PIECE_BYTES, window_bytes // MIN_WINDOW_PIECES)
        runs = [(number, *run) for number in chosen for run in _runs(shards[number], piece_bytes) if run[0]]
        self._shards, self.repeats, self.counts, self._sizes = np.array(runs, np.int64).reshape(-1, 4).T
        self.piece_edges = edges_of(self.repeats)
        self._sample_edges = edges_of(self.repeats * self.counts)
        self._byte_edges = edges_of(self.repeats * self._sizes)
        self.shard_edges = edges_of(np.array([shard.num_samples * (n in chosen) for n, shard in enumerate(shards)]))
        self.num_samples = int(self._sample_edges[-1])
        self.num_bytes = int(self._byte_edges[-1])

    def __len__(self) -> int:
        return int(self.piece_edges[-1])

    def __getitem__(self, numbers: Array) -> Pieces:
        runs = run_of(self.piece_edges, numbers)
        shards, counts = self._shards[runs], self.counts[runs]
        firsts = self._sample_edges[runs] + (numbers - self.piece_edges[runs]) * counts
        return Pieces(shards, firsts - self.shard_edges[shards], counts, self._sizes[runs])

    def holding_samples(self, samples: Array) -> Array:
        return self._holding(samples, self._sample_edges, self.counts)

    def holding_bytes(self, offsets: Array) -> Array:
        return self._holding(offsets, self._byte_edges, self._sizes)

    def _holding(self, offsets: Array, edges: Array, each: Array) -> Array:
        runs = run_of(edges, offsets)
        return self.piece_edges[runs] + (offsets - edges[runs]) // each[runs]


def _runs(shard: Shard, piece_bytes: int) -> list[tuple[int, int, int]]:
    """A shard's pieces in order, as (how many alike, samples in each, bytes in each)."""
    if shard.groups is not None:
        return [(1, count, max(size, 1)) for count, size in shard.groups if count]
    if not shard.num_samples:
        return []
    # A power of four, so that most shards of a corpus have pieces of one count and a pass is planned quickly.
    count, sample_bytes = 1, max(shard.num_bytes // shard.num_samples, 1)
    while count * sample_bytes < piece_bytes:
        count *= 4
    full, rest = divmod(shard.num_samples, count)
    return [(full, count, count * sample_bytes), (int(rest > 0), rest, rest * sample_bytes)]
