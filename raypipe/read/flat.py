"""Token files with no document index, read as chunks of `seq_len` tokens."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from raypipe.arrays import Array
from raypipe.read.files import File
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
        with self.file.open() as opened:
            return opened.array(self.offset + int(start) * self.dtype.itemsize, stop - start, self.dtype)


class Bits(Flat):
    """One bit for each token, least significant first."""

    def read(self, start: int, stop: int) -> Array:
        bits = np.unpackbits(super().read(start // 8, -(-stop // 8)), bitorder="little")
        return bits[start % 8 :][: stop - start]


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

    def read_tokens(self, start: int, stop: int) -> tuple[Array, Array | None]:
        """Ids and their labels."""
        tokens = self._tokens.read(start, stop)
        if self._mask is None:
            return tokens, None
        mask = self._mask.read(start, stop)
        if len(wrong := np.flatnonzero((mask != 0) & (mask != 1))):
            raise self._mask.file.fault(f"is no mask: entry {start + wrong[0]} is {mask[wrong[0]]}, not 0 or 1.")
        return tokens, masked(tokens.astype(np.int64), mask)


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

    def _read(self, start: int, stop: int) -> Segments:
        size = (stop - start) * self._seq_len
        first = start * self._seq_len
        # One token more, which is the last chunk's last target.
        tokens, labels = self.read_tokens(first, min(first + size + 1, self._tokens.count))
        following = np.full(stop - start, NO_TARGET)
        firsts = (tokens if labels is None else labels)[self._seq_len :: self._seq_len]
        following[: len(firsts)] = firsts
        lengths = self.lengths(np.arange(start, stop))
        return Segments(tokens[:size], lengths, None if labels is None else labels[:size], following)
