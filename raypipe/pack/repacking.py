"""After `seq_len` has changed: what is left of a block, and chunks that are cut anew. Both are part of the order."""

from dataclasses import replace

import numpy as np

from raypipe.config import Strategy
from raypipe.pack.block import Block
from raypipe.pack.strategies import assign_rows, stable_order
from raypipe.util.arrays import Array, run_of, run_sums
from raypipe.util.documents import Documents, gather_columns, take_columns


def unused(block: Block, rows: int, is_wanted: Array) -> Documents:
    """The wanted segments after a block's first rows, in stored order. A `sample` column gives each its key."""
    segments = np.flatnonzero(is_wanted)
    segments = segments[segments >= block.row_offsets[rows]]
    segments = segments[np.argsort(block.starts[segments])]
    starts, lengths = block.starts[segments], block.lengths[segments]
    columns = take_columns(block.segment_columns, segments)
    columns["key"] = columns["sample"]
    return Documents(lengths, gather_columns(block.token_columns, starts, lengths), columns)


def rejoin(parts: Documents) -> Documents:
    """Parts of one document that follow each other become one again."""
    samples, offsets = parts.segment_column("sample"), parts.segment_column("offset")
    return _join(parts, (samples[1:] == samples[:-1]) & (offsets[1:] == (offsets + parts.lengths)[:-1]))


def rechunk(chunks: Documents, chunk_len: int, seq_len: int, strategy: Strategy) -> Documents:
    """Chunks that are neighbours in their file are joined, and cut into rows. A `row` column numbers those, by key.

    What is too short for a row shares one, unless the strategy is none.
    """
    if not len(chunks):
        return chunks
    shards, places = chunks.segment_column("shard"), _places(chunks, chunk_len)
    runs = _join(chunks, (shards[1:] == shards[:-1]) & (places[1:] == (places + chunks.lengths)[:-1]))
    parts = assign_rows(runs.lengths, seq_len, "none" if strategy == "none" else "best_fit")
    starts, columns = runs.locate(parts.parents, parts.skips, parts.lengths)
    cut = replace(runs, lengths=parts.lengths, segment_columns=columns)
    columns["record"], columns["offset"] = np.divmod(_places(cut, chunk_len), chunk_len)
    # A row takes the place in the shuffle of the chunk in which it starts.
    _, firsts = np.unique(parts.rows, return_index=True)
    keys = chunks.segment_columns["key"][run_of(chunks.offsets, starts[firsts])]
    numbers = np.argsort(stable_order(keys))
    return cut.with_segment_columns(row=numbers[parts.rows], key=keys[parts.rows], sample=keys[parts.rows])


def _places(chunks: Documents, chunk_len: int) -> Array:
    """Where each starts, among its file's tokens."""
    return chunks.segment_column("record") * chunk_len + chunks.segment_column("offset")


def _join(parts: Documents, follows: Array) -> Documents:
    """`follows` tells for each part after the first whether it goes on from the one before. No token is copied."""
    if not len(parts):
        return parts
    offsets = np.flatnonzero(np.concatenate([[True], ~follows, [True]]))
    columns = take_columns(parts.segment_columns, offsets[:-1])
    columns["next_label"] = parts.segment_column("next_label")[offsets[1:] - 1]
    return replace(parts, lengths=run_sums(parts.lengths, offsets), segment_columns=columns)
