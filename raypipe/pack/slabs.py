"""A block in parts: a summary that every rank reads, and slabs of rows that a node fetches only if it needs them.

A task cannot know where in a step its first row will fall. But a node takes the same places in every step, so rows that
lie whole steps apart go into one slab, and a node needs a few neighbouring slabs wherever the block starts.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import NamedTuple, Protocol

import numpy as np

from raypipe.pack.block import SOURCE_TOKENS, Block, interleave
from raypipe.pack.strategies import stable_order
from raypipe.util.arrays import Array, offsets_of
from raypipe.util.documents import Columns
from raypipe.util.report import Report

SLABS_A_NODE = 4
"""A node's rows cover so many slabs and reach into one more, so it fetches a quarter more than it uses."""
MOST_SLABS = 64
"""Every rank reads a reference to each."""


class SlabLostError(Exception):
    """A slab went with its node or worker. Its window must be made again."""


class Slabs(Protocol):
    """A block's slabs, wherever they lie."""

    def request(self, number: int) -> None:
        """Start to fetch it."""

    def get(self, number: int) -> Block: ...


class Cut(NamedTuple):
    """How to cut a block. It decides only how much a node fetches, and never what a rank gets."""

    step_rows: float
    """How many of the block's rows a step takes, on average."""
    nodes: int
    least_bytes: int
    """Of a slab."""
    is_merged: bool = False
    """Whether its window has other blocks, so that ranks need its rows' keys."""


@dataclass(frozen=True)
class SlabbedBlock:
    """Stands in for a `Block`."""

    slabs: Slabs
    num_slabs: int
    period: float
    """Rows that lie so far apart share a slab."""
    row_columns: Columns
    no_rows: Block
    """It has the columns that a batch of padding needs."""
    report: Report

    def __len__(self) -> int:
        return len(self.row_columns["tokens"])

    def count_tokens(self) -> Array:
        return self.row_columns["tokens"]

    def count_segments(self) -> Array:
        return self.row_columns["segments"]

    def count_costs(self) -> Array:
        return self.row_columns["costs"]

    def request(self, rows: Array) -> None:
        """Start to fetch the slabs of these rows."""
        self._request_slabs(np.unique(_slab_of(rows, self.period, self.num_slabs)))

    def take(self, rows: Array) -> Block:
        if not len(rows):
            return self.no_rows
        numbers = np.unique(slab_of_row := _slab_of(rows, self.period, self.num_slabs))
        self._request_slabs(numbers)
        takers = [partial(self._take_from, number) for number in numbers.tolist()]
        return interleave(takers, numbers.searchsorted(slab_of_row), rows)

    def _request_slabs(self, numbers: Array) -> None:
        for number in numbers.tolist():
            self.slabs.request(number)

    def _take_from(self, number: int, rows: Array) -> Block:
        slab = self.slabs.get(number)
        return slab.take(slab.row_columns["number"].searchsorted(rows))


def cut_block(block: Block, cut: Cut, store: Callable[[list[Block]], Slabs]) -> SlabbedBlock:
    period = max(min(cut.step_rows, len(block)), 1)
    size = sum(column.nbytes for column in block.token_columns.values())
    wanted = math.ceil(SLABS_A_NODE * cut.nodes * period / max(cut.step_rows, 1))
    count = max(min(wanted, int(period), size // cut.least_bytes, MOST_SLABS), 1)
    numbers = _slab_of(np.arange(len(block)), period, count)
    by_slab, offsets = stable_order(numbers), offsets_of(np.bincount(numbers, minlength=count)).tolist()
    slabs = [_copy_rows(block, by_slab[start:stop]) for start, stop in pairwise(offsets)]

    counts = {"tokens": block.count_tokens(), "segments": block.count_segments(), "costs": block.count_costs()}
    columns = {name: _narrow(values) for name, values in (counts | {"targets": block.row_columns["targets"]}).items()}
    columns |= {"key": block.row_columns["key"]} if cut.is_merged else {}
    if SOURCE_TOKENS in block.row_columns:
        columns[SOURCE_TOKENS] = _narrow(block.row_columns[SOURCE_TOKENS])
    no_rows = _copy_rows(block, by_slab[:0])
    return SlabbedBlock(store(slabs), count, period, columns, no_rows, block.report)


def _slab_of(rows: Array, period: float, count: int) -> Array:
    """In integers, so that every machine finds a row in the slab into which the task put it."""
    scale = 2**10
    return rows * (scale * count) // round(period * scale) % count


def _copy_rows(block: Block, rows: Array) -> Block:
    """Each with its number in the block."""
    copy = Block.join([block.take(rows)])
    copy.row_columns["number"] = rows
    return copy


def _narrow(counts: Array) -> Array:
    largest = int(counts.max(initial=0))
    return counts.astype(np.min_scalar_type(largest)) if largest < 2**32 else counts
