"""Where the rows of a Parquet list column begin.

Each item, and each empty or null row, has a slot with two levels. Repetition is 0 where a row begins and else 1.
Definition is at its highest where the slot has a value.
"""

import numpy as np

from raypipe.formats.parquet.pages import Page, require
from raypipe.formats.parquet.runs import find_low
from raypipe.formats.tables import thrift
from raypipe.util.arrays import Array, offsets_of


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
    slots, done = np.empty(num_rows, np.int64), 0
    for runs, count, first in zip(pages, counts.tolist(), offsets_of(counts)):
        found = find_low(runs, count, low, high, slots[done:])
        found += first
        done += len(found)
    return slots[:done]
