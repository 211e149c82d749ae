"""Parquet's runs of small numbers, in which it stores both levels and indices into a dictionary.

A run starts with a varint. An even one is twice the length of a run of the one number after it. An odd one counts
groups of eight numbers packed in bits. The last run may hold more than are needed.
"""

import numpy as np

from raypipe.read.tables.parquet_pages.pages import require
from raypipe.util.arrays import Array
from raypipe.util.compiled import compiled

_HEADER_BYTES = 4
_MOST_BITS = 24
"""So that four bytes hold a number, wherever in the first of them it starts."""
_SLACK = bytes(4)
"""It follows the data, so that loading four bytes at any place stays inside the array."""


def look_up(runs: bytes | memoryview, width: int, table: Array, items: Array) -> None:
    """Fill `items` with the table's entry for each number. The runs must hold that many, and end with the last."""
    require(width <= _MOST_BITS and _look_up(np.frombuffer(b"".join([runs, _SLACK]), np.uint8), width, table, items))


@compiled
def _look_up(data: Array, width: int, table: Array, items: Array) -> bool:
    at, done, end = 0, 0, len(data) - len(_SLACK)
    while done < len(items):
        header, has_more = 0, True
        for shift in range(0, 7 * _HEADER_BYTES, 7):
            if has_more and at < end:
                header, has_more, at = header | (data[at] & 127) << shift, data[at] > 127, at + 1
        length, is_packed = header >> 1, header & 1
        size = length * width if is_packed else (width + 7) // 8
        run = items[done : done + (8 * length if is_packed else length)]
        if has_more or not length or size > end - at:
            return False
        if is_packed:
            bit, mask = np.uint64(8 * at), np.uint64((1 << width) - 1)
            for place in range(len(run)):
                number = _load(data, bit >> np.uint64(3)) >> (bit & np.uint64(7)) & mask
                if number >= np.uint64(len(table)):
                    return False
                run[place], bit = table[number], bit + np.uint64(width)
        else:
            number = _load(data, np.uint64(at)) & np.uint64((1 << 8 * size) - 1)
            if number >= np.uint64(min(len(table), 1 << width)):
                return False
            run[:] = table[number]
        at, done = at + size, done + len(run)
    return at == end


@compiled
def _load(data: Array, at: np.uint64) -> np.uint64:
    """Four bytes, least significant first. With nothing but unsigned numbers, this compiles to one instruction."""
    loaded = np.uint64(0)
    for byte in range(np.uint64(4)):
        loaded |= np.uint64(data[at + byte]) << np.uint64(8) * byte
    return loaded
