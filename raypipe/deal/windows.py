"""A window's rows in the order in which they are dealt."""

import copy
from collections import Counter
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from raypipe.arrays import Array, edges_of, run_of, run_sums
from raypipe.pack.rows import Block, Rows, interleave
from raypipe.plan.tasks import Window


class Outline:
    """How many rows a window has, and how full each is. That is enough to find any step without its tokens."""

    def __init__(self, window: Window, num_rows: int, count_tokens: Callable[[], Array]) -> None:
        self.window = window
        self.num_rows = num_rows
        self.left_out: Counter[str] = Counter()
        self._count_tokens = count_tokens

    @cached_property
    def row_tokens(self) -> Array:
        return self._count_tokens()

    def progress_at(self, row: Any) -> Any:
        """The fraction of the epoch's samples that are done before a row, or before each of an array of rows."""
        window = self.window
        return (window.samples_before + window.num_samples * row / self.num_rows) / window.epoch_samples

    def detach(self) -> None:
        """Stop using memory that belongs to an engine."""


class WindowRows(Outline):
    """An outline with the rows themselves, merged from the window's blocks by key."""

    def __init__(self, window: Window, blocks: list[Block]) -> None:
        self.blocks, self._is_detached = blocks, False
        self._block_edges = edges_of(np.array([len(block.rows) for block in blocks], np.int64))
        self._order = (
            np.argsort(np.concatenate([block.keys for block in blocks]), kind="stable") if len(blocks) > 1 else None
        )
        row_tokens = self._in_order(lambda block: block.rows.count_tokens())
        super().__init__(window, len(row_tokens), lambda: row_tokens)
        self.left_out = sum((block.left_out for block in blocks), Counter())
        self.row_targets = self._in_order(lambda block: block.targets)

    @cached_property
    def row_costs(self) -> Array:
        """Attention's work on each row: the sum of its squared segment lengths."""
        return self._in_order(lambda block: run_sums(block.rows.lengths**2, block.rows.edges))

    def take(self, numbers: Array) -> Rows:
        picked = numbers if self._order is None else self._order[numbers]
        owners = run_of(self._block_edges, picked)
        return interleave([block.rows.take for block in self.blocks], owners, picked - self._block_edges[owners])

    def detach(self) -> None:
        if not self._is_detached:
            self.blocks, self._is_detached = copy.deepcopy(self.blocks), True

    def _in_order(self, measure: Callable[[Block], Array]) -> Array:
        values = np.concatenate([np.zeros(0, np.int64), *map(measure, self.blocks)])
        return values if self._order is None else values[self._order]


class Span(NamedTuple):
    """Neighbouring rows of one window."""

    window: Outline
    start: int
    stop: int

    def count_tokens(self) -> int:
        return int(self.window.row_tokens[self.start : self.stop].sum())
