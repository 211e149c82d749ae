"""A window's rows in the order in which they are dealt."""

import copy
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from raypipe.pack.block import SOURCE_TOKENS, Block, interleave
from raypipe.pack.slabs import SlabbedBlock
from raypipe.plan.tasks import Window
from raypipe.util.arrays import Array, offsets_of, run_of

_NO_COUNTS = np.zeros(0, np.int64)


class WindowSummary:
    """How many rows a window has, and how full each is. That is enough to find any step without its tokens."""

    def __init__(self, window: Window, source_tokens: Array, pack: "Callable[[], WindowSummary] | None" = None) -> None:
        """`source_tokens` has a line for each source of the stream, with that source's tokens in each row.

        `pack` gives its rows, and is needed only if `seq_len` changes within a window of several tasks.
        """
        self.source_tokens = source_tokens
        row_tokens = source_tokens[0] if len(source_tokens) == 1 else source_tokens.sum(axis=0)
        self.window, self.row_tokens, self.num_rows, self._pack = window, row_tokens, len(row_tokens), pack
        self.left_out: Counter[str] = Counter()

    @cached_property
    def num_tokens(self) -> int:
        return int(self.row_tokens.sum())

    @property
    def progress_at_end(self) -> float:
        return (self.window.size_before + self.window.size) / max(self.window.epoch_size, 1)

    def count_by_task(self, rows: int) -> list[int]:
        """How many of its first rows each task made."""
        return self._pack().count_by_task(rows) if self._pack and len(self.window.tasks) > 1 else [rows]

    def progress_at(self, row: Any) -> Any:
        """The fraction of the epoch that is done before a row, or before each of an array of rows."""
        window = self.window
        return (window.size_before + window.size * row / self.num_rows) / window.epoch_size

    def detach(self) -> None:
        """Stop using memory that belongs to an engine."""

    def keep_from(self, row: int) -> None:
        """The rows before this one will not be taken again."""


class WindowRows(WindowSummary):
    """A summary with the rows themselves, merged from the window's blocks by key."""

    def __init__(self, window: Window, blocks: Sequence[Block | SlabbedBlock]) -> None:
        self.blocks, self._is_detached = blocks, False
        self._whole = [block for block in blocks if isinstance(block, Block)]
        """Empty if they come in slabs, of which a rank holds only its own."""
        self._kept: tuple[int, Block] | None = None
        """A copy of the rows from some row on, which then stands for the blocks' tokens."""
        self._block_offsets = offsets_of(np.array([len(block) for block in blocks], np.int64))
        self._order = (
            np.argsort(np.concatenate([block.row_columns["key"] for block in blocks]), kind="stable")
            if len(blocks) > 1
            else None
        )
        if blocks and SOURCE_TOKENS in blocks[0].row_columns:
            empty = np.zeros((blocks[0].row_columns[SOURCE_TOKENS].shape[1], 0), np.int64)
            super().__init__(window, self._in_order(lambda block: block.row_columns[SOURCE_TOKENS].T, empty))
        else:
            super().__init__(window, self._in_order(lambda block: block.count_tokens())[None])
        for block in blocks:
            self.left_out.update(block.report.left_out)
        self.faults = [fault for block in blocks for fault in block.report.faults]

    @property
    def is_one_block(self) -> bool:
        """Then taking rows copies no token."""
        return len(self._whole) == 1

    @cached_property
    def row_counts(self) -> Array:
        """Three lines: each row's tokens, targets and segments."""
        # As narrow as a summary has them, since a rank sums them over all rows of a step.
        return self._in_order(
            lambda block: np.array([block.count_tokens(), block.row_columns["targets"], block.count_segments()]),
            np.zeros((3, 0), np.uint8),
        )

    @cached_property
    def row_costs(self) -> Array:
        return self._in_order(lambda block: block.count_costs())

    def count_by_task(self, rows: int) -> list[int]:
        if self._order is None:
            return [rows]
        return np.bincount(run_of(self._block_offsets, self._order[:rows]), minlength=len(self.blocks)).tolist()

    def keep_from(self, row: int) -> None:
        if self._whole and 4 * (self.num_rows - row) <= self.num_rows:  # Copying more would cost more than it frees.
            self._kept = row, Block.join([self.take(np.arange(row, self.num_rows))])
            self.blocks = self._whole = [replace(block, token_columns={}, segment_columns={}) for block in self._whole]

    def take(self, numbers: Array) -> Block:
        if self._kept:
            return self._kept[1].take(numbers - self._kept[0])
        return interleave([block.take for block in self.blocks], *self._locate(numbers))

    def request(self, numbers: Array) -> None:
        """Start to fetch the slabs of rows that will be taken."""
        owners, rows = self._locate(numbers)
        for owner, block in enumerate(self.blocks):
            if isinstance(block, SlabbedBlock):
                block.request(rows[owners == owner])

    def detach(self) -> None:
        if self._whole and not self._is_detached:
            self.blocks = self._whole = copy.deepcopy(self._whole)
            self._is_detached = True

    def _locate(self, numbers: Array) -> tuple[Array, Array]:
        """Each row's block, and its number there."""
        picked = numbers if self._order is None else self._order[numbers]
        owners = run_of(self._block_offsets, picked)
        return owners, picked - self._block_offsets[owners]

    def _in_order(self, measure: Callable[[Block | SlabbedBlock], Array], empty: Array = _NO_COUNTS) -> Array:
        """Numbers for each row, along the last axis. They are at least as wide as those of `empty`."""
        values = np.concatenate([empty, *map(measure, self.blocks)], axis=-1)
        return values if self._order is None else values.take(self._order, axis=-1)


class RowRange(NamedTuple):
    """Neighbouring rows of one window."""

    summary: WindowSummary
    start: int
    stop: int

    def count_tokens(self) -> int:
        return int(self.summary.row_tokens[self.start : self.stop].sum())
