"""Preference pairs. Until its row is settled, a pair is one segment: the chosen side, and then the rejected one.

So nothing that shuffles, drops or packs segments can part them.
"""

from collections import Counter
from dataclasses import replace

import numpy as np

from raypipe.pack.block import Block
from raypipe.util.arrays import Array, run_of
from raypipe.util.documents import CHOSEN_LENGTH, NO_TARGET, Documents, gather_columns, take_columns
from raypipe.util.pairs import common_lengths, sides_of


def room_needed(pairs: Documents, is_padded: bool) -> Array:
    """The `seq_len` that each needs. Padded, each side has a row of the batch to itself."""
    return sides_of(pairs)[1].max(axis=1) if is_padded else pairs.lengths


def truncate_pairs(pairs: Documents, seq_len: int, is_padded: bool) -> Documents:
    """Sides that share a row may each take half of it, and what the other leaves."""
    starts, lengths = sides_of(pairs)
    kept = np.minimum(lengths, seq_len if is_padded else np.maximum(seq_len // 2, seq_len - lengths[:, ::-1]))
    if not (lost := int((lengths - kept).sum())):
        return pairs
    columns = gather_columns(pairs.token_columns, starts.ravel(), kept.ravel())
    left_out = pairs.left_out + Counter(truncated_tokens=lost)
    cut = replace(pairs, lengths=kept.sum(axis=1), token_columns=columns, left_out=left_out)
    return cut.with_segment_columns(**{CHOSEN_LENGTH: kept[:, 0]})


def without_equal(pairs: Documents) -> Documents:
    starts, lengths = sides_of(pairs)
    is_equal = lengths[:, 0] == lengths[:, 1]
    is_equal[is_equal] = common_lengths(pairs.tokens, starts[is_equal], lengths[is_equal]) == lengths[is_equal, 0]
    return pairs.without(is_equal, "equal_pair")


def without_untrained_side(pairs: Documents) -> Documents:
    """A side's first token is no target, as nothing comes before it."""
    starts, lengths = sides_of(pairs)
    trained = np.flatnonzero(pairs.token_column("labels") != NO_TARGET)
    has_target = trained.searchsorted(starts + lengths) > trained.searchsorted(starts + 1)
    return pairs.without(~(has_target[:, 0] & has_target[:, 1]), "no_target")


def part_sides(block: Block) -> Block:
    """With each side a segment of its own."""
    columns = take_columns(block.segment_columns, np.arange(len(block.lengths)).repeat(2))
    chosen = columns.pop(CHOSEN_LENGTH, block.lengths)[::2]  # A block of no pairs may lack the column.
    return replace(
        block,
        starts=np.column_stack([block.starts, block.starts + chosen]).ravel(),
        lengths=np.column_stack([chosen, block.lengths - chosen]).ravel(),
        segment_columns=columns,
        row_offsets=2 * block.row_offsets,
    )


def sides_as_rows(block: Block, batch_offsets: Array) -> Block:
    """From rows of one pair each. In each batch the chosen sides come first, and then the rejected ones."""
    sides = np.arange(len(block.lengths))
    order = np.argsort(2 * run_of(batch_offsets, sides // 2) + sides % 2, kind="stable")
    return replace(block, row_offsets=np.arange(len(sides) + 1)).take(order)
