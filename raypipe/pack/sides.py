"""Examples that have several sides, as a preference pair has two.

Until its row is settled, such an example is one segment that holds its sides end to end. So nothing that shuffles,
drops or packs segments can part them.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from raypipe.pack.block import Block
from raypipe.util.arrays import Array, run_of
from raypipe.util.documents import Columns, Documents, take_columns

SIDE_LENGTHS = "side_lengths"
"""The segment column that has the length of each of an example's sides."""


def join_sides(sides: Sequence[Documents]) -> Documents:
    """Makes one example of the documents that have the same place in each of these."""
    lengths = np.column_stack([side.lengths for side in sides])
    ordered = Documents.join(sides).take(np.arange(lengths.size).reshape(len(sides), -1).T.ravel())
    return Documents(lengths.sum(axis=1), ordered.token_columns, {SIDE_LENGTHS: lengths})


def locate_sides(examples: Documents, sides: int) -> tuple[Array, Array]:
    """Gives the starts and the lengths of the sides, with a line for each example and a column for each side."""
    return _locate(examples.offsets[:-1], examples.segment_columns, sides)


def part_sides(block: Block, sides: int) -> Block:
    """Gives the block with each side as a segment of its own."""
    if sides == 1:
        return block
    starts, lengths = _locate(block.starts, block.segment_columns, sides)
    others = {name: column for name, column in block.segment_columns.items() if name != SIDE_LENGTHS}
    return replace(
        block,
        starts=starts.ravel(),
        lengths=lengths.ravel(),
        segment_columns=take_columns(others, np.arange(len(block.lengths)).repeat(sides)),
        row_offsets=sides * block.row_offsets,
    )


def sides_as_rows(block: Block, batch_offsets: Array, sides: int) -> Block:
    """Gives each side of a parted block a row. In each batch, all first sides come first, and then all second ones."""
    segments = np.arange(len(block.lengths))
    order = np.argsort(sides * run_of(batch_offsets, segments // sides) + segments % sides, kind="stable")
    return replace(block, row_offsets=np.arange(len(segments) + 1)).take(order)


def _locate(starts: Array, columns: Columns, sides: int) -> tuple[Array, Array]:
    lengths = columns[SIDE_LENGTHS] if len(starts) else np.zeros((0, sides), np.int64)  # No example, so no column.
    return starts[:, None] + lengths.cumsum(axis=1) - lengths, lengths
