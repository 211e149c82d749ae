"""Token files with no document index, read as chunks of `seq_len` tokens."""

from collections.abc import Sequence
from typing import Self

import numpy as np

from raypipe.arrays import Array, edges_of, ranges
from raypipe.memory import pooled
from raypipe.read.flat import Flat, TokenShard, checked
from raypipe.read.scatter import read_scattered
from raypipe.read.shard import ReadSettings
from raypipe.segments import NO_TARGET, Segments


class ChunkShard(TokenShard):
    kind = "chunks"

    def __init__(self, format_name: str, tokens: Flat, mask: Flat | None, settings: ReadSettings) -> None:
        super().__init__(format_name, tokens, mask)
        self._seq_len = settings.seq_len
        full, tail = divmod(tokens.count, self._seq_len)
        self.tail_tokens = tail if settings.source.tail == "drop" else 0
        self.num_samples = full + (tail > self.tail_tokens)
        self.num_bytes = self.num_samples * self._seq_len * tokens.dtype.itemsize

    def lengths(self, chunks: Array) -> Array:
        return np.minimum(self._tokens.count - chunks * self._seq_len, self._seq_len)

    @classmethod
    def read_in_order(cls, shards: Sequence[Self], starts: Array, stops: Array, order: Array) -> Segments:
        """`read_pieces(…).take(order)` for local files with no mask, where `order` picks each chunk once.

        Chunks are rows already, so each is read straight to its shuffled place, and is never copied again.
        """
        seq_len, counts = shards[0]._seq_len, stops - starts
        lengths, lasts, followed = cls._measure(shards, starts, stops)
        edges, places = edges_of(lengths[order]), np.empty_like(order)
        places[order], size = edges[:-1], int(edges[-1])
        tokens, spares = pooled(size + len(followed), shards[0]._tokens.dtype), size + np.arange(len(followed))

        runs = [np.repeat(np.arange(len(shards)), counts), ranges(starts, counts) * seq_len, places, lengths]
        extras = [followed, stops[followed] * seq_len, spares, np.ones_like(spares)]
        owners, *in_tokens = (np.insert(run, lasts[followed] + 1, extra) for run, extra in zip(runs, extras))
        offsets, targets, sizes = (numbers * tokens.itemsize for numbers in in_tokens)
        offsets += np.array([shard._tokens.offset for shard in shards])[owners]
        with checked(shards, starts, stops):
            read_scattered([shard.file for shard in shards], tokens, owners, offsets, targets, sizes)
        following = _find_following(tokens, places, lasts, followed)
        return Segments(tokens[:size], lengths[order], None, following[order])

    @classmethod
    def _read_pieces(cls, shards: Sequence[Self], starts: Array, stops: Array) -> Segments:
        lengths, lasts, followed = cls._measure(shards, starts, stops)
        edges, firsts = edges_of(lengths), starts * shards[0]._seq_len
        size, ends = edges[-1], firsts + np.diff(edges[lasts + 1], prepend=0)
        tokens, labels = cls.read_tokens(
            [*shards, *(shards[piece] for piece in followed)],
            np.append(firsts, ends[followed]),
            np.append(ends, ends[followed] + 1),
        )
        following = _find_following(tokens if labels is None else labels, edges[:-1], lasts, followed)
        return Segments(tokens[:size], lengths, None if labels is None else labels[:size], following)

    @classmethod
    def _measure(cls, shards: Sequence[Self], starts: Array, stops: Array) -> tuple[Array, Array, Array]:
        """The chunks' lengths, each piece's last chunk, and the pieces that a token follows in their files."""
        seq_len, lasts = shards[0]._seq_len, edges_of(stops - starts)[1:] - 1
        beyond, lengths = cls.count_stored(shards) - stops * seq_len, np.full(lasts[-1] + 1, seq_len)
        lengths[lasts] += np.minimum(beyond, 0)
        return lengths, lasts, np.flatnonzero(beyond > 0)


def _find_following(targets: Array, places: Array, lasts: Array, followed: Array) -> Array:
    """Each chunk's last target. `targets` has the chunks at `places`, and ends with what follows the pieces."""
    following = np.empty(len(places), np.int64)
    following[:-1], following[lasts] = targets[places[1:]], NO_TARGET
    following[lasts[followed]] = targets[len(targets) - len(followed) :]
    return following
