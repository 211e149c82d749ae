"""The runs in which Parquet stores levels. A flat list's levels have one or two bits, so no level spans two bytes.

A run starts with a varint. An even one is twice the length of a run of the one level in the byte after it. An odd one
counts groups of eight levels packed in bits. The last run may hold more than are needed.
"""

import numpy as np

from raypipe.formats.parquet.pages import require
from raypipe.util.arrays import Array
from raypipe.util.compiled import compiled

_HEADER_BYTES = 4


def find_low(runs: bytes | memoryview, count: int, low: int, high: int, places: Array) -> Array:
    """Finds which of `count` levels are `low` or less. Those must fit `places`, and all others must be `high`."""
    found = _find_low(np.frombuffer(bytes(runs), np.uint8), high.bit_length(), count, low, high, places)
    require(found >= 0)
    return places[:found]


@compiled
def _find_low(data: Array, width: int, count: int, low: int, high: int, places: Array) -> int:
    at, done, found = 0, 0, 0
    while done < count:
        length, is_packed, start, at = _read_run(data, at, width)
        if not length:
            return -1
        if is_packed or data[start] != high:
            for place in range(min(length, count - done)):
                byte, bit = divmod(place * width, 8)
                level = data[start + byte] >> bit & (1 << width) - 1 if is_packed else np.int64(data[start])
                if level != high:
                    if level > low or found == len(places):
                        return -1
                    places[found], found = done + place, found + 1
        done += length
    return found if at == len(data) else -1


@compiled
def _read_run(data: Array, at: int, width: int) -> tuple[int, int, int, int]:
    """Gives a run's length (0 if it is damaged), whether it is packed, and where its levels start and stop."""
    header, has_more = 0, True
    for shift in range(0, 7 * _HEADER_BYTES, 7):
        if has_more and at < len(data):
            header, has_more, at = header | (data[at] & 127) << shift, data[at] > 127, at + 1
    size, is_packed = header >> 1, header & 1
    length, stop = (8 * size, at + size * width) if is_packed else (size, at + 1)
    return 0 if has_more or stop > len(data) else length, is_packed, at, stop
