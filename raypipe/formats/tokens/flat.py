"""Token files whose ids lie end to end.

In a large corpus nearly every piece of a window has a file of its own. So pieces are read many at a time across files,
and a sequence of readers or arrays has one entry for each piece.
"""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from raypipe.errors import DataError, SampleError
from raypipe.formats.reader import Reader, Totals
from raypipe.formats.records import ReadSettings
from raypipe.formats.scans import Scanner
from raypipe.storage.files import File
from raypipe.storage.gathering import open_each
from raypipe.util.arrays import Array, gather, offsets_of, ranges
from raypipe.util.documents import Columns, Documents, masked


@dataclass(frozen=True)
class FlatArray:
    """Numbers that lie end to end in a file."""

    file: File
    dtype: np.dtype[Any]
    offset: int
    count: int

    @staticmethod
    def filling(file: File, dtype: Any, offset: int = 0) -> "FlatArray":
        """Gives the array of all that the file holds from `offset` on."""
        count, spare = divmod(file.size - offset, np.dtype(dtype).itemsize)
        if spare:
            raise file.fault(
                f"has {file.size} bytes, which is no whole number of {np.dtype(dtype).name} values. "
                "It is truncated, or its dtype is another."
            )
        return FlatArray(file, np.dtype(dtype), offset, count)

    def read(self, start: int, stop: int) -> Array:
        return self.read_runs([self], np.array([start]), np.array([stop]))

    @staticmethod
    def read_runs(arrays: Sequence["FlatArray"], starts: Array, stops: Array) -> Array:
        """Reads a run from each array, end to end. The arrays must be of one type."""
        dtype = arrays[0].dtype
        byte_offsets = np.array([flat.offset for flat in arrays]) + starts * dtype.itemsize
        with open_each([flat.file for flat in arrays]) as read:
            return read(byte_offsets, stops - starts, dtype)


class BitArray(FlatArray):
    """One bit for each token, least significant first."""

    @staticmethod
    def read_runs(arrays: Sequence[FlatArray], starts: Array, stops: Array) -> Array:
        firsts, lasts = starts // 8, -(-stops // 8)
        bits = np.unpackbits(FlatArray.read_runs(arrays, firsts, lasts), bitorder="little")
        return gather(bits, 8 * offsets_of(lasts - firsts)[:-1] + starts % 8, stops - starts)


class TokenReader(Reader):
    """A file whose ids lie end to end, with or without a mask that tells which of them are targets."""

    holds = "ids"
    num_documents: int | None = None
    """This is None for a file with no document index."""

    def __init__(self, tokens: FlatArray, mask: FlatArray | None, settings: ReadSettings) -> None:
        super().__init__(tokens.file, settings)
        if mask and mask.count != tokens.count:
            raise mask.file.fault(f"has {mask.count} mask entries, but {tokens.file} has {tokens.count} tokens.")
        if mask and mask.file != tokens.file:
            self.sidecars.append(mask.file)
        self._tokens, self._mask = tokens, mask
        self.has_labels = mask is not None

    def count(self, scanner: Scanner) -> Totals:
        return Totals(self.num_documents, self._tokens.count * self._tokens.dtype.itemsize, self._tokens.count)

    @property
    def storage(self) -> object:
        """Files can be read together if this value is equal."""
        return type(self), self._tokens.dtype, self._mask and (type(self._mask), self._mask.dtype)

    @classmethod
    def read_pieces(cls, readers: Sequence[Self], starts: Array, stops: Array) -> Documents:
        """Reads a run of samples from each file, for little more than the cost of their bytes.

        An error may name the wrong file. Reading each piece alone tells the right one. The caller checks that the
        files are unchanged.
        """
        try:
            return cls._read_pieces(readers, starts, stops)
        except SampleError as error:
            raise DataError(str(error)) from None

    def read(self, start: int, stop: int) -> Documents:
        return self._read_pieces([self], np.array([start]), np.array([stop]))

    @classmethod
    @abstractmethod
    def _read_pieces(cls, readers: Sequence[Self], starts: Array, stops: Array) -> Documents:
        """Its errors have to name the right file and record only when it is given a single piece."""

    @staticmethod
    def count_stored(readers: Sequence["TokenReader"]) -> Array:
        return np.array([reader._tokens.count for reader in readers])

    @staticmethod
    def read_tokens(readers: Sequence["TokenReader"], starts: Array, stops: Array) -> Columns:
        """Reads the token columns of some runs."""
        tokens = FlatArray.read_runs([reader._tokens for reader in readers], starts, stops)
        if not (masks := [reader._mask for reader in readers if reader._mask]):
            return {"input_ids": tokens}
        mask = masks[0].read_runs(masks, starts, stops)
        if len(wrong := np.flatnonzero((mask != 0) & (mask != 1))):
            entry = ranges(starts, stops - starts)[wrong[0]]
            raise masks[0].file.fault(f"is no mask: entry {entry} is {mask[wrong[0]]}, not 0 or 1.")
        return {"input_ids": tokens, "labels": masked(tokens.astype(np.int64), mask)}


def split_offsets(offsets: Array, counts: Array) -> tuple[Array, Array, Array]:
    """Takes an index's `count + 1` offsets for each piece. Gives the pieces' starts and stops, and the items' sizes."""
    bounds = offsets_of(counts + 1)
    return offsets[bounds[:-1]], offsets[bounds[1:] - 1], np.delete(np.diff(offsets), bounds[1:-1] - 1)
