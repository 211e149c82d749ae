"""Where the rows of a Parquet list column begin, at a cost for each row and none for each value.

Each item, and each empty or null row, has a slot with two levels. Repetition is 0 where a row begins and else 1.
Definition is at its highest where the slot has a value. Both are stored as runs, each with a varint header: an even
header is twice the length of a run of the next byte, and an odd one counts groups of eight levels packed in bits.
"""

import numpy as np

from raypipe.read.tables import thrift
from raypipe.read.tables.parquet_pages.pages import Page, require
from raypipe.util.arrays import Array, offsets_of, ramps, ranges

_HEADER_BYTES = 4
_MOST_BYTES_A_ROW = 64
"""Most writers need about 5, and DuckDB 35. This bounds the memory that odd levels can take."""


def find_rows(pages: list[Page], num_rows: int, empty: int, defined: int) -> tuple[Array, Array]:
    """The rows' offsets among the values, and the number of values in each page. No item may be null."""
    counts = np.array([page.count for page in pages])
    page_offsets = offsets_of(counts)
    starts = _find_low([page.repetitions for page in pages], counts, 0, 1, num_rows)
    require(len(starts) == num_rows > 0 and starts[0] == 0)
    offsets = np.append(starts, page_offsets[-1])
    if all(page.definitions == thrift.varint(2 * page.count) + bytes([defined]) for page in pages):  # One run each.
        return offsets, counts
    gaps = _find_low([page.definitions for page in pages], counts, empty, defined, num_rows)
    rows = np.searchsorted(starts, gaps, "right") - 1
    require((offsets[rows + 1] - offsets[rows] == 1).all())  # A slot without a value is a whole row.
    return offsets - np.searchsorted(gaps, offsets), counts - np.diff(np.searchsorted(gaps, page_offsets))


def _find_low(pages: list[memoryview], counts: Array, low: int, high: int, num_rows: int) -> Array:
    """The slots whose level is `low` or less, of which a row has at most one. All others must be at `high`."""
    require(sum(map(len, pages)) <= _MOST_BYTES_A_ROW * (num_rows + len(pages)))
    width = high.bit_length()
    data = np.frombuffer(b"".join([*pages, bytes(_HEADER_BYTES)]), np.uint8)
    headers, bodies, last_runs = _find_runs(data, offsets_of(np.array([len(page) for page in pages])), width)
    is_packed = (headers & 1).astype(bool)
    lengths = np.where(is_packed, 8, 1) * (headers >> 1)
    padding = np.diff(lengths.cumsum()[last_runs], prepend=0) - counts  # A page's last group is filled up to eight.
    lengths[last_runs] -= padding
    require(padding.min() >= 0 and lengths.min() > 0)
    offsets = offsets_of(lengths)

    repeated = np.flatnonzero(~is_packed & (data[bodies] != high))
    require(data[bodies[repeated]].max(initial=0) <= low and lengths[repeated].sum() <= num_rows)

    packed, each = np.flatnonzero(is_packed), 8 // width
    sizes = -(-lengths[packed] // each)
    runs, steps = np.repeat(packed, sizes), ramps(sizes)
    shifts = np.arange(0, 8, width, dtype=np.uint8)[:, None]
    levels = ((data[bodies[runs] + steps] >> shifts) & (2**width - 1)).T.ravel()
    found = np.flatnonzero(levels != high)
    slots = (offsets[runs] + each * steps)[found // each] + found % each
    is_real = slots < offsets[runs + 1][found // each]
    require(levels[found[is_real]].max(initial=0) <= low)
    return np.sort(np.concatenate([ranges(offsets[repeated], lengths[repeated]), slots[is_real]]))


def _find_runs(data: Array, page_offsets: Array, width: int) -> tuple[Array, Array, Array]:
    """Each run's header and the offset of its body, and the number of each page's last run.

    Only a run tells where the next begins. So every byte is read as if it began one, and the chain from the first byte
    is followed in jumps that double.
    """
    size = page_offsets[-1]
    headers, bodies = (data[:size] & 127).astype(np.int64), np.arange(1, size + 1)
    longer = np.flatnonzero(data > 127)
    for step in range(1, _HEADER_BYTES):
        next_bytes = data[longer + step]
        headers[longer] |= (next_bytes & 127).astype(np.int64) << (7 * step)
        bodies[longer] += 1
        longer = longer[next_bytes > 127]
    headers[longer] = 0  # No run may be empty, so this is refused if it is one.
    ends = bodies + np.where(headers & 1, (headers >> 1) * width, 1)
    jumps, starts = np.append(np.minimum(ends, size), size), np.zeros(1, np.int64)
    while starts[-1] < size:
        starts, jumps = np.append(starts, jumps.take(starts)), jumps.take(jumps)
    starts = starts[starts < size]
    last_runs = np.searchsorted(starts, page_offsets[1:]) - 1
    require(np.diff(page_offsets).all() and np.array_equal(ends[starts[last_runs]], page_offsets[1:]))
    return headers[starts], bodies[starts], last_runs
