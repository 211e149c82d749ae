"""A window's rows in the order in which they are dealt."""

import copy
from collections import Counter
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from raypipe.pack.block import Block, interleave
from raypipe.plan.tasks import Window
from raypipe.util.arrays import Array, offsets_of, run_of, run_sums


class WindowSummary:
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
        """The fraction of the epoch that is done before a row, or before each of an array of rows."""
        window = self.window
        return (window.size_before + window.size * row / self.num_rows) / window.epoch_size

    def detach(self) -> None:
        """Stop using memory that belongs to an engine."""


class WindowRows(WindowSummary):
    """A summary with the rows themselves, merged from the window's blocks by key."""

    def __init__(self, window: Window, blocks: list[Block]) -> None:
        self.blocks, self._is_detached = blocks, False
        self._block_offsets = offsets_of(np.array([len(block) for block in blocks], np.int64))
        self._order = (
            np.argsort(np.concatenate([block.row_columns["key"] for block in blocks]), kind="stable")
            if len(blocks) > 1
            else None
        )
        row_tokens = self._in_order(lambda block: block.count_tokens())
        super().__init__(window, len(row_tokens), lambda: row_tokens)
        self.left_out = sum((block.left_out for block in blocks), Counter())
        self.notices = {topic: notice for block in reversed(blocks) for topic, notice in block.notices.items()}
        self.row_targets = self._in_order(lambda block: block.row_columns["targets"])

    @cached_property
    def row_costs(self) -> Array:
        """Attention's work on each row: the sum of its squared segment lengths."""
        return self._in_order(lambda block: run_sums(block.lengths**2, block.row_offsets))

    def take(self, numbers: Array) -> Block:
        picked = numbers if self._order is None else self._order[numbers]
        owners = run_of(self._block_offsets, picked)
        return interleave([block.take for block in self.blocks], owners, picked - self._block_offsets[owners])

    def detach(self) -> None:
        if not self._is_detached:
            self.blocks, self._is_detached = copy.deepcopy(self.blocks), True

    def _in_order(self, measure: Callable[[Block], Array]) -> Array:
        values = np.concatenate([np.zeros(0, np.int64), *map(measure, self.blocks)])
        return values if self._order is None else values[self._order]


class RowRange(NamedTuple):
    """Neighbouring rows of one window."""

    summary: WindowSummary
    start: int
    stop: int

    def count_tokens(self) -> int:
        return int(self.summary.row_tokens[self.start : self.stop].sum())
