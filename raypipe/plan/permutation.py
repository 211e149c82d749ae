"""Seeded permutations and balanced slices.

The order is a stored format, so it rests on integer arithmetic alone: NumPy does not promise that its generators
give the same numbers in later versions.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from raypipe.util import order_constants
from raypipe.util.arrays import Array
from raypipe.util.digest import derive_key


def scramble(numbers: Array, key: int) -> Array:
    """A keyed 64-bit hash of each number (SplitMix64's output function). Distinct numbers never collide."""
    multipliers, shifts = map(np.uint64, order_constants.HASH_MULTIPLIERS), map(np.uint64, order_constants.HASH_SHIFTS)
    bits = numbers.astype(np.uint64) * next(multipliers) + np.uint64(key)
    for multiplier in multipliers:
        bits = (bits ^ (bits >> next(shifts))) * multiplier
    return bits ^ (bits >> next(shifts))


def slice_start(total: int, slices: int, number: Any) -> Any:
    """Where a slice starts, when the first `total % slices` slices hold one more item than the others."""
    size, extra = divmod(total, slices)
    return number * size + extra + (number < extra) * (number - extra)


def epoch_slice(total: int, splits: int, epoch: int) -> tuple[int, int, int]:
    """The pass that an epoch belongs to, and its start and stop among that pass's samples."""
    pass_number, split = divmod(epoch, splits)
    return pass_number, slice_start(total, splits, split), slice_start(total, splits, split + 1)


@dataclass(frozen=True)
class Permutation:
    """A shuffle of `range(size)` that is looked up in both directions without ever being written out."""

    size: int
    key: int

    def items_at(self, indices: Array) -> Array:
        if self.size <= order_constants.SORTED_UP_TO:
            return self._sorted[indices]
        return self._walk(indices, range(order_constants.FEISTEL_ROUNDS))

    def indices_of(self, items: Array) -> Array:
        if self.size <= order_constants.SORTED_UP_TO:
            return np.argsort(self._sorted)[items]
        return self._walk(items, range(order_constants.FEISTEL_ROUNDS)[::-1])

    @cached_property
    def _sorted(self) -> Array:
        return np.argsort(scramble(np.arange(self.size), self.key))

    @cached_property
    def _widths(self) -> tuple[int, int]:
        """Bits in the high half of a number, and in the low half."""
        bits = (self.size - 1).bit_length()
        return bits - bits // 2, bits // 2

    @cached_property
    def _round_tables(self) -> list[Array]:
        """Each round's hash of one half, cut to the width of the other. A table has about sqrt(size) entries."""
        tables = []
        for number in range(order_constants.FEISTEL_ROUNDS):
            hashes = scramble(np.arange(1 << self._widths[1 - number % 2]), derive_key(self.key, number))
            tables.append((hashes >> np.uint64(64 - self._widths[number % 2])).astype(np.int64))
        return tables

    def _walk(self, numbers: Array, rounds: range) -> Array:
        """Apply the network, which permutes up to the next power of two, until each number is in range again."""
        apply: Callable[[Array], Array] = partial(self._feistel, rounds=rounds)
        if 2 * len(numbers) > self.size:  # Then the walks visit so many numbers that a table of all is cheaper.
            apply = apply(np.arange(1 << sum(self._widths))).take
        result = apply(numbers.astype(np.int64))
        outside = np.flatnonzero(result >= self.size)
        while len(outside):
            result[outside] = apply(result[outside])
            outside = outside[result[outside] >= self.size]
        return result

    def _feistel(self, numbers: Array, rounds: range) -> Array:
        low_bits = self._widths[1]
        halves = [numbers >> low_bits, numbers & ((1 << low_bits) - 1)]
        for number in rounds:
            halves[number % 2] ^= self._round_tables[number][halves[1 - number % 2]]
        return (halves[0] << low_bits) | halves[1]
