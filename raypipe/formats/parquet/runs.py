"""Parquet's runs of small numbers, in which it stores both levels and indices into a dictionary.

A run starts with a varint. An even one is twice the length of a run of the one number after it. An odd one counts
groups of eight numbers packed in bits. The last run may hold more than are needed.
"""

import numpy as np

from raypipe.formats.parquet.pages import require
from raypipe.util.arrays import Array
from raypipe.util.compiled import compiled

_HEADER_BYTES = 4
_MOST_BITS = 24
"""So that four bytes hold a number, wherever in the first of them it starts."""
_SLACK = bytes(4)
"""It follows the data, so that loading four bytes at any place stays inside the array."""
_PACKED = -1
"""This stands in for the repeated number of a run that is packed."""


def look_up(runs: bytes | memoryview, width: int, table: Array, items: Array) -> None:
    """Fill `items` with the table's entry for each number. The runs must hold that many, and end with the last."""
    require(width <= _MOST_BITS and _look_up(_with_slack(runs), width, table, items))


def find_low(runs: bytes | memoryview, count: int, low: int, high: int, places: Array) -> Array:
    """Finds which of `count` numbers are `low` or less. Those must fit `places`, and all others must be `high`."""
    found = _find_low(_with_slack(runs), high.bit_length(), count, low, high, places)
    require(found >= 0)
    return places[:found]


def _with_slack(runs: bytes | memoryview) -> Array:
    return np.frombuffer(b"".join([runs, _SLACK]), np.uint8)


@compiled
def _look_up(data: Array, width: int, table: Array, items: Array) -> bool:
    at, done, entries = 0, 0, np.uint64(len(table))
    while done < len(items):
        length, number, start, at = _read_run(data, at, width)
        run = items[done : done + length]
        if not length or number >= len(table):
            return False
        if number != _PACKED:
            run[:] = table[number]
        else:
            whole = len(run) // 8
            for group in range(whole):  # The shifts are the same in every group, so they are worked out once.
                for place in range(8):
                    index = _unpack(data, start + group * width, place, width)
                    if index >= entries:
                        return False
                    run[np.uint64(8 * group + place)] = table[index]
            for place in range(8 * whole, len(run)):
                index = _unpack(data, start, place, width)
                if index >= entries:
                    return False
                run[place] = table[index]
        done += len(run)
    return at == len(data) - len(_SLACK)


@compiled
def _find_low(data: Array, width: int, count: int, low: int, high: int, places: Array) -> int:
    at, done, found = 0, 0, 0
    while done < count:
        length, number, start, at = _read_run(data, at, width)
        if not length:
            return -1
        for place in range(0 if number == high else min(length, count - done)):
            level = np.int64(_unpack(data, start, place, width)) if number == _PACKED else number
            if level != high:
                if level > low or found == len(places):
                    return -1
                places[found], found = done + place, found + 1
        done += length
    return found if at == len(data) - len(_SLACK) else -1


@compiled
def _read_run(data: Array, at: int, width: int) -> tuple[int, int | np.int64, int, int]:
    """Gives a run's length (0 if it is damaged), the number that it repeats, and where its numbers start and stop."""
    header, has_more, end = 0, True, len(data) - len(_SLACK)
    for shift in range(0, 7 * _HEADER_BYTES, 7):
        if has_more and at < end:
            header, has_more, at = header | (data[at] & 127) << shift, data[at] > 127, at + 1
    length, is_packed = header >> 1, header & 1
    stop = at + (length * width if is_packed else (width + 7) // 8)
    number = _PACKED if is_packed else np.int64(_unpack(data, at, 0, 8 * (stop - at)))
    if has_more or stop > end or number >= 1 << width:
        length = 0
    return 8 * length if is_packed else length, number, at, stop


@compiled
def _unpack(data: Array, start: int, place: int, width: int) -> np.uint64:
    """With nothing but unsigned numbers, loading the four bytes compiles to one instruction."""
    bit, loaded = np.uint64(place * width), np.uint64(0)
    for byte in range(np.uint64(4)):
        loaded |= np.uint64(data[np.uint64(start) + (bit >> np.uint64(3)) + byte]) << np.uint64(8) * byte
    return loaded >> (bit & np.uint64(7)) & np.uint64((1 << width) - 1)
