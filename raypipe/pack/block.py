"""The block: rows in compact form, as they travel from a task to the ranks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from raypipe.config import Alignment
from raypipe.util.arrays import Array, gather, offsets_of, ranges, run_sums
from raypipe.util.documents import NO_TARGET, Columns, Documents, gather_columns, take_columns
from raypipe.util.report import Report

SOURCE_TOKENS = "source_tokens"
"""Where several sources share a stream, this row column has a line for each row with the tokens of each source."""


@dataclass(frozen=True)
class Block:
    """Rows of segments. The tokens still lie as they were read, so that a rank copies only its own, and only once."""

    token_columns: Columns
    starts: Array
    """Where each segment lies in the token columns. Segments are listed row after row."""
    lengths: Array
    segment_columns: Columns
    row_offsets: Array
    """Where each row's segments start, and where the last row's stop."""
    row_columns: Columns = field(default_factory=dict)
    """A task gives each row's `key`, by which a window's blocks are merged, and its count of `targets`."""
    report: Report = field(default_factory=Report)

    @staticmethod
    def of(documents: Documents, row_offsets: Array) -> "Block":
        """Makes a block of segments that are in their order already."""
        columns = documents.segment_columns | {"next_label": documents.segment_column("next_label")}
        return Block(documents.token_columns, documents.offsets[:-1], documents.lengths, columns, row_offsets)

    @staticmethod
    def join(parts: Sequence["Block"]) -> "Block":
        """Joins the rows of blocks, and copies their tokens."""
        copies = [
            Documents(part.lengths, gather_columns(part.token_columns, part.starts, part.lengths), part.segment_columns)
            for part in parts
        ]
        sizes = np.concatenate([np.diff(part.row_offsets) for part in parts])
        return Block.of(Documents.join(copies), offsets_of(sizes))

    def __len__(self) -> int:
        return len(self.row_offsets) - 1

    def take(self, rows: Array) -> "Block":
        """Gives some rows, and copies no token."""
        sizes = self.row_offsets[rows + 1] - self.row_offsets[rows]
        segments = ranges(self.row_offsets[rows], sizes)
        columns = take_columns(self.segment_columns, segments)
        return Block(self.token_columns, self.starts[segments], self.lengths[segments], columns, offsets_of(sizes))

    @property
    def trains_first(self) -> Array:
        """Which segments open with a BOS that is the target of the segment before them in their row."""
        return self.segment_columns.get("trains_first", np.zeros(len(self.lengths), bool)).astype(bool, copy=False)

    def count_tokens(self) -> Array:
        """Gives the number of tokens in each row."""
        return run_sums(self.lengths, self.row_offsets)

    def count_segments(self) -> Array:
        return np.diff(self.row_offsets)

    def count_costs(self) -> Array:
        """Attention's work on each row: the sum of its squared segment lengths."""
        return run_sums(self.lengths**2, self.row_offsets)

    def count_targets(self, alignment: Alignment) -> Array:
        """How many labels each row will have that are not `ignore_index`."""
        if alignment == "none":
            return np.zeros(len(self), np.int64)
        if "labels" in self.token_columns:
            trained = self.token_columns["labels"] != NO_TARGET
            targets = run_sums(gather(trained, self.starts, self.lengths), offsets_of(self.lengths))
            if alignment != "same_position":
                targets -= trained[self.starts]
        else:
            targets = self.lengths - (alignment != "same_position")
        if alignment == "next_token" and "trains_first" in self.segment_columns:
            targets = targets + self.trains_first
        if alignment == "shifted":
            targets = targets + (self.segment_columns["next_label"] != NO_TARGET)
        return run_sums(targets, self.row_offsets)


def interleave(takers: Sequence[Callable[[Array], Block]], owners: Array, rows: Array) -> Block:
    """Gathers rows from several places: row i is row `rows[i]` of what `takers[owners[i]]` takes from."""
    if len(takers) == 1 or not len(owners):
        return takers[0](rows)
    parts = [takers[owner](rows[owners == owner]) for owner in np.unique(owners).tolist()]
    return parts[0] if len(parts) == 1 else Block.join(parts).take(np.argsort(np.argsort(owners, kind="stable")))
