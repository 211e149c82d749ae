"""Token files with no document index, read as chunks of `seq_len` tokens."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np

from raypipe.arrays import Array, edges_of, gather, ranges
from raypipe.errors import DataError, SampleError
from raypipe.read.files import File
from raypipe.read.scatter import read_scattered
from raypipe.read.shard import ReadSettings, Shard
from raypipe.segments import NO_TARGET, Segments, masked


@dataclass(frozen=True)
class Flat:
    """Numbers that lie end to end in a file."""

    file: File
    dtype: np.dtype[Any]
    offset: int
    count: int

    @staticmethod
    def filling(file: File, dtype: Any, offset: int = 0) -> "Flat":
        """All that the file holds from `offset` on."""
        count, spare = divmod(file.size - offset, np.dtype(dtype).itemsize)
        if spare:
            raise file.fault(
                f"has {file.size} bytes, which is no whole number of {np.dtype(dtype).name} values. "
                "It is truncated, or its dtype is another."
            )
        return Flat(file, np.dtype(dtype), offset, count)

    def read(self, start: int, stop: int) -> Array:
        return self.read_runs(np.array([start]), np.array([stop]))

    def read_runs(self, starts: Array, stops: Array) -> Array:
        offsets = [self.offset + start * self.dtype.itemsize for start in starts.tolist()]
        with self.file.open() as opened:
            return opened.runs(offsets, (stops - starts).tolist(), self.dtype)


class Bits(Flat):
    """One bit for each token, least significant first."""

    def read_runs(self, starts: Array, stops: Array) -> Array:
        firsts, lasts = starts // 8, -(-stops // 8)
        bits = np.unpackbits(super().read_runs(firsts, lasts), bitorder="little")
        return gather(bits, 8 * edges_of(lasts - firsts)[:-1] + starts % 8, stops - starts)


class TokenShard(Shard):
    """A shard whose ids lie end to end, with or without a mask that tells which of them are targets."""

    def __init__(self, format_name: str, tokens: Flat, mask: Flat | None) -> None:
        super().__init__(tokens.file, format_name)
        if mask and mask.count != tokens.count:
            raise mask.file.fault(f"has {mask.count} mask entries, but {tokens.file} has {tokens.count} tokens.")
        if mask and mask.file != tokens.file:
            self.sidecars.append(mask.file)
        self._tokens, self._mask = tokens, mask
        self.has_labels = mask is not None
        self.num_tokens = tokens.count
        self.num_bytes = tokens.count * tokens.dtype.itemsize

    def read_pieces(self, starts: Array, stops: Array) -> Segments:
        """Several runs of samples, in stored order, for little more than the cost of their bytes."""
        try:
            segments = self._read_pieces(starts, stops)
        except (DataError, SampleError):
            for start, stop in zip(starts.tolist(), stops.tolist()):
                self.read(start, stop)  # Which says exactly where the fault is.
            raise
        self.check_unchanged()
        return segments

    def _read(self, start: int, stop: int) -> Segments:
        return self._read_pieces(np.array([start]), np.array([stop]))

    @abstractmethod
    def _read_pieces(self, starts: Array, stops: Array) -> Segments: ...

    def read_tokens(self, starts: Array, stops: Array) -> tuple[Array, Array | None]:
        """Runs of ids, and their labels."""
        tokens = self._tokens.read_runs(starts, stops)
        if self._mask is None:
            return tokens, None
        mask = self._mask.read_runs(starts, stops)
        if len(wrong := np.flatnonzero((mask != 0) & (mask != 1))):
            entry = ranges(starts, stops - starts)[wrong[0]]
            raise self._mask.file.fault(f"is no mask: entry {entry} is {mask[wrong[0]]}, not 0 or 1.")
        return tokens, masked(tokens.astype(np.int64), mask)


class ChunkShard(TokenShard):
    kind = "chunks"

    def __init__(self, format_name: str, tokens: Flat, mask: Flat | None, settings: ReadSettings) -> None:
        super().__init__(format_name, tokens, mask)
        self._seq_len, self.dtype = settings.seq_len, tokens.dtype
        self.is_plain = mask is None and not tokens.file.scheme
        """Whether to `read_into`."""
        full, tail = divmod(tokens.count, self._seq_len)
        self.tail_tokens = tail if settings.source.tail == "drop" else 0
        self.num_samples = full + (tail > self.tail_tokens)
        self.num_bytes = self.num_samples * self._seq_len * tokens.dtype.itemsize

    def lengths(self, chunks: Array) -> Array:
        return np.minimum(self._tokens.count - chunks * self._seq_len, self._seq_len)

    def read_into(self, tokens: Array, chunks: Array, places: Array, spare: int) -> Array:
        """Read ascending chunks to their places in `tokens`, and give the token that follows each.

        A chunk before a gap is read with that token, which goes to a place of its own from `spare` on.
        """
        starts, lengths = chunks * self._seq_len, self.lengths(chunks)
        has_next = starts[-1] + lengths[-1] < self._tokens.count
        stops = np.flatnonzero(np.append(chunks[1:] - chunks[:-1] > 1, has_next)) + 1
        spares = spare + np.arange(len(stops))
        extra = [starts[stops - 1] + self._seq_len, spares, np.ones_like(stops)]
        runs = np.insert([starts, places, lengths], stops, extra, axis=1) * tokens.itemsize
        try:
            read_scattered(self.file, tokens, runs[0] + self._tokens.offset, *runs[1:])
        finally:
            self.check_unchanged()
        nexts = np.append(places[1:], 0)
        nexts[stops - 1] = spares
        following = tokens[nexts].astype(np.int64)
        if not has_next:
            following[-1] = NO_TARGET
        return following

    def _read_pieces(self, starts: Array, stops: Array) -> Segments:
        chunks, total = ranges(starts, stops - starts), self._tokens.count
        lengths = self.lengths(chunks)
        size, ends = int(lengths.sum()), np.minimum(stops * self._seq_len, total)
        # The token after each piece is its last target.
        followed = np.flatnonzero(ends < total)
        tokens, labels = self.read_tokens(
            np.append(starts * self._seq_len, ends[followed]), np.append(ends, ends[followed] + 1)
        )
        targets, following = tokens if labels is None else labels, np.full(len(chunks), NO_TARGET)
        following[:-1] = targets[self._seq_len : size : self._seq_len]
        following[edges_of(stops - starts)[1:][followed] - 1] = targets[size:]
        return Segments(tokens[:size], lengths, None if labels is None else labels[:size], following)


def split_edges(edges: Array, counts: Array) -> tuple[Array, Array, Array]:
    """From an index's `count + 1` edges for each piece: where each piece starts and stops, and its items' sizes."""
    bounds = edges_of(counts + 1)
    return edges[bounds[:-1]], edges[bounds[1:] - 1], np.delete(np.diff(edges), bounds[1:-1] - 1)
