"""The numbered list of all pieces. It is stored as runs of like pieces, so its size follows files, not tokens."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from raypipe.arrays import Array, edges_of, run_of
from raypipe.read.shard import PIECE_BYTES, Shard
from raypipe.segments import Segments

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

    def read_each(self, shards: Sequence[Shard]) -> Iterator[pa.Table | Segments]:
        for shard, start, count in zip(self.shards.tolist(), self.starts.tolist(), self.counts.tolist()):
            yield shards[shard].read(start, start + count)


class PieceTable:
    def __init__(self, shards: Sequence[Shard], chosen: range, window_bytes: int) -> None:
        piece_bytes = min(PIECE_BYTES, window_bytes // MIN_WINDOW_PIECES)
        # Running sums are all that is kept, and are made in place: there may be ten million row groups.
        most = sum(2 if (groups := shards[number].groups) is None else len(groups) for number in chosen)
        edges, filled = np.zeros((3, most + 1), np.int64), 1
        for number in chosen:
            runs = _runs(shards[number], piece_bytes)
            edges[:, filled : filled + runs.shape[1]], filled = runs, filled + runs.shape[1]
        self.piece_edges, self._sample_edges, self._byte_edges = (np.cumsum(row, out=row) for row in edges[:, :filled])
        self.shard_edges = edges_of(np.array([shard.num_samples * (n in chosen) for n, shard in enumerate(shards)]))
        self.num_samples = int(self._sample_edges[-1])
        self.num_bytes = int(self._byte_edges[-1])

    def __len__(self) -> int:
        return int(self.piece_edges[-1])

    def __getitem__(self, numbers: Array) -> Pieces:
        runs = run_of(self.piece_edges, numbers)
        counts = self.samples_in_each(runs)
        firsts = self._sample_edges[runs] + (numbers - self.piece_edges[runs]) * counts
        shards = run_of(self.shard_edges, firsts)
        return Pieces(shards, firsts - self.shard_edges[shards], counts, self._in_each(self._byte_edges, runs))

    def repeats(self, runs: Array) -> Array:
        """How many pieces each of these runs has."""
        return self.piece_edges[runs + 1] - self.piece_edges[runs]

    def samples_in_each(self, runs: Array) -> Array:
        return self._in_each(self._sample_edges, runs)

    def holding_samples(self, samples: Array) -> Array:
        return self._holding(samples, self._sample_edges)

    def holding_bytes(self, offsets: Array) -> Array:
        return self._holding(offsets, self._byte_edges)

    def _in_each(self, edges: Array, runs: Array) -> Array:
        return (edges[runs + 1] - edges[runs]) // self.repeats(runs)

    def _holding(self, offsets: Array, edges: Array) -> Array:
        runs = run_of(edges, offsets)
        return self.piece_edges[runs] + (offsets - edges[runs]) // self._in_each(edges, runs)


def _runs(shard: Shard, piece_bytes: int) -> Array:
    """A shard's runs of like pieces, in order. The three rows are their pieces, samples and bytes."""
    if shard.groups is not None:
        runs = np.ones((3, len(shard.groups)), np.int64)
        runs[1], runs[2] = shard.groups[:, 0], np.maximum(shard.groups[:, 1], 1)
    else:
        # A power of four, so that most shards of a corpus have pieces of one count and a pass is planned quickly.
        count, sample_bytes = 1, max(shard.num_bytes // max(shard.num_samples, 1), 1)
        while count * sample_bytes < piece_bytes:
            count *= 4
        full, rest = divmod(shard.num_samples, count)
        runs = np.array([[full, 1], [full * count, rest], [full * count * sample_bytes, rest * sample_bytes]])
    return runs if runs[1].all() else runs[:, runs[1] > 0]
