"""Token files whose ids lie end to end.

In a large corpus nearly every piece of a window has a file of its own. So pieces are read many at a time across files,
and a sequence of shards or flats has one entry for each piece.
"""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from raypipe.arrays import Array, edges_of, gather, ranges
from raypipe.errors import DataError, SampleError
from raypipe.read.files import File
from raypipe.read.scatter import open_each
from raypipe.read.shard import Shard
from raypipe.segments import Segments, masked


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
        return self.read_runs([self], np.array([start]), np.array([stop]))

    @staticmethod
    def read_runs(flats: Sequence["Flat"], starts: Array, stops: Array) -> Array:
        """A run from each, end to end. They must be of one type."""
        dtype = flats[0].dtype
        offsets = [flat.offset + start * dtype.itemsize for flat, start in zip(flats, starts.tolist())]
        with open_each([flat.file for flat in flats]) as read:
            return read(offsets, (stops - starts).tolist(), dtype)


class Bits(Flat):
    """One bit for each token, least significant first."""

    @staticmethod
    def read_runs(flats: Sequence[Flat], starts: Array, stops: Array) -> Array:
        firsts, lasts = starts // 8, -(-stops // 8)
        bits = np.unpackbits(Flat.read_runs(flats, firsts, lasts), bitorder="little")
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

    @property
    def storage(self) -> object:
        """Local shards can be read together if this is equal."""
        return type(self), self._tokens.dtype, self._mask and (type(self._mask), self._mask.dtype)

    @classmethod
    def read_pieces(cls, shards: Sequence[Self], starts: Array, stops: Array) -> Segments:
        """A run of samples from each shard, for little more than the cost of their bytes."""
        with checked(shards, starts, stops):
            return cls._read_pieces(shards, starts, stops)

    def _read(self, start: int, stop: int) -> Segments:
        return self._read_pieces([self], np.array([start]), np.array([stop]))

    @classmethod
    @abstractmethod
    def _read_pieces(cls, shards: Sequence[Self], starts: Array, stops: Array) -> Segments:
        """Its errors need be exact only for a single piece."""

    @staticmethod
    def count_stored(shards: Sequence["TokenShard"]) -> Array:
        return np.array([shard._tokens.count for shard in shards])

    @staticmethod
    def read_tokens(shards: Sequence["TokenShard"], starts: Array, stops: Array) -> tuple[Array, Array | None]:
        """Runs of ids, and their labels."""
        tokens = Flat.read_runs([shard._tokens for shard in shards], starts, stops)
        if not (masks := [shard._mask for shard in shards if shard._mask]):
            return tokens, None
        mask = masks[0].read_runs(masks, starts, stops)
        if len(wrong := np.flatnonzero((mask != 0) & (mask != 1))):
            entry = ranges(starts, stops - starts)[wrong[0]]
            raise masks[0].file.fault(f"is no mask: entry {entry} is {mask[wrong[0]]}, not 0 or 1.")
        return tokens, masked(tokens.astype(np.int64), mask)


@contextmanager
def checked(shards: Sequence[Shard], starts: Array, stops: Array) -> Iterator[None]:
    """Around a read of many pieces, so that it fails as `Shard.read` would."""
    try:
        yield
    except (DataError, SampleError):
        for shard, start, stop in zip(shards, starts.tolist(), stops.tolist()):
            shard.read(start, stop)  # Which says exactly where the fault is.
        raise
    for shard in dict.fromkeys(shards):
        shard.check_unchanged()


def split_edges(edges: Array, counts: Array) -> tuple[Array, Array, Array]:
    """From an index's `count + 1` edges for each piece: where each piece starts and stops, and its items' sizes."""
    bounds = edges_of(counts + 1)
    return edges[bounds[:-1]], edges[bounds[1:] - 1], np.delete(np.diff(edges), bounds[1:-1] - 1)
