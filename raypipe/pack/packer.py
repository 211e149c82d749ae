"""Documents to a block: its rows and their order, decided from lengths alone."""

from dataclasses import replace

import numpy as np

from raypipe.config import Strategy
from raypipe.pack.block import Block
from raypipe.pack.strategies import RowAssignment, assign_rows, stable_order
from raypipe.plan.permutation import scramble
from raypipe.util.arrays import offsets_of, offsets_of_equal, ranges
from raypipe.util.documents import Documents


def pack_rows(documents: Documents, seq_len: int, strategy: Strategy, is_chunks: bool, row_seed: int | None) -> Block:
    """The block's rows are sorted by key. That is a hash from `row_seed`, or with None their first sample's key."""
    keys = documents.segment_column("key")
    rows = documents.segment_columns.get("row", keys)
    order = stable_order(rows)
    if is_chunks:  # Each chunk is a row, and its segments share its key. Chunks that were cut anew name their row.
        sizes = np.diff(offsets_of_equal(rows[order]))
        parts = RowAssignment(
            np.arange(len(order)), np.zeros_like(order), documents.lengths[order], np.arange(len(sizes)).repeat(sizes)
        )
    else:
        parts = assign_rows(documents.lengths[order], seq_len, strategy)

    by_row, sizes = stable_order(parts.rows), np.bincount(parts.rows)
    firsts = offsets_of(sizes)[:-1]
    if row_seed is None or strategy == "none":
        row_order = np.argsort(by_row[firsts], kind="stable")
        row_keys = keys[order[parts.parents[by_row[firsts]]]].astype(np.uint64)
    else:  # Best-fit gives rows by length, and the rows of a long document as neighbours.
        row_keys = scramble(np.arange(len(sizes)), row_seed)
        row_order = np.argsort(row_keys)  # Hashes never tie, so any sort gives the same order.

    picked = by_row[ranges(firsts[row_order], sizes[row_order])]
    others = {name: column for name, column in documents.segment_columns.items() if name not in ("key", "row")}
    lengths, row_offsets = parts.lengths[picked], offsets_of(sizes[row_order])
    starts, columns = replace(documents, segment_columns=others).locate(
        order[parts.parents[picked]], parts.skips[picked], lengths
    )
    row_columns = {"key": row_keys[row_order]}
    return Block(documents.token_columns, starts, lengths, columns, row_offsets, row_columns, documents.report)
