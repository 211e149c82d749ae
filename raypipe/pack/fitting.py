"""What happens to documents before they are packed: overlong ones are truncated, and chunks are divided."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from raypipe.formats.tables.id_lists import OPENS
from raypipe.pack.block import Block
from raypipe.util.arrays import Array, run_of
from raypipe.util.documents import NO_TARGET, Documents, gather_columns, masked


def truncate(documents: Documents, seq_len: int, closing: int) -> Documents:
    """Cuts documents down to a row. Each keeps its last `closing` tokens, such as [SEP]."""
    overlong = documents.lengths > seq_len
    if "next_label" in documents.segment_columns:
        documents = documents.with_segment_columns(next_label=masked(documents.segment_column("next_label"), ~overlong))
    skips = overlong[:, None] * max(seq_len - closing, 0)
    return without_spans(documents, skips, (documents.lengths[:, None] - seq_len).clip(0))


def without_spans(documents: Documents, skips: Array, counts: Array) -> Documents:
    """Truncates by taking spans out. Each document has a line of spans, which are `counts` tokens after `skips`."""
    cuts = documents.offsets[:-1, None] + skips
    starts = np.column_stack([documents.offsets[:-1], cuts + counts])
    lengths = np.column_stack([cuts, documents.offsets[1:]]) - starts
    kept = gather_columns(documents.token_columns, starts.ravel(), lengths.ravel())
    cut = replace(documents, lengths=lengths.sum(axis=1), token_columns=kept)
    return cut.counting(truncated_tokens=int(counts.sum()))


def split_at_delimiters(chunks: Documents, eos_id: int | None, bos_id: int | None) -> Documents:
    """Divide chunks where their documents end. Nothing is predicted after an EOS, but a BOS stays a target."""
    if bos_id is not None:
        return _split(chunks, np.flatnonzero(chunks.tokens == bos_id))
    if eos_id is None:
        return chunks
    parts = _split(chunks, np.flatnonzero(chunks.tokens == eos_id) + 1)
    parts.segment_columns["next_label"][parts.tokens[parts.offsets[1:] - 1] == eos_id] = NO_TARGET
    return parts


def split_packed(documents: Documents) -> Documents:
    """Divide records that were stored packed into their documents. No target crosses from one to the next."""
    if (opens := documents.token_columns.get(OPENS)) is None:
        return documents
    parts = _split(documents, starts := np.flatnonzero(opens))
    is_inner = np.isin(parts.offsets[1:], starts) & ~np.isin(parts.offsets[1:], documents.offsets)
    parts.segment_columns["next_label"][is_inner] = NO_TARGET
    return parts


def _split(documents: Documents, places: Array) -> Documents:
    """Cut before each of these places among the tokens."""
    offsets = np.union1d(documents.offsets, places)
    parents, lengths = run_of(documents.offsets, offsets[:-1]), np.diff(offsets)
    _, columns = documents.locate(parents, offsets[:-1] - documents.offsets[parents], lengths)
    return replace(documents, lengths=lengths, segment_columns=columns)


def train_on_bos(block: Block, bos_ids: Collection[int]) -> Block:
    """Mark each BOS that the segment before it in its row is to predict, so that unshifted labels can keep it."""
    if not bos_ids or not len(block):
        return block
    firsts = block.token_columns["input_ids"][block.starts]
    is_target = np.isin(firsts, list(bos_ids)) & (np.roll(block.segment_columns["next_label"], 1) == firsts)
    if "labels" in block.token_columns:
        is_target &= block.token_columns["labels"][block.starts] == firsts
    is_target[block.row_offsets[:-1]] = False
    return replace(block, segment_columns=block.segment_columns | {"trains_first": is_target})


def hide_ignored(documents: Documents, ignore_index: int) -> Documents:
    """With an `ignore_index` that is also an id, the loss skips that id, so it must not count as a target."""
    if ignore_index < 0:
        return documents
    labels, next_label = documents.token_column("labels"), documents.segment_column("next_label")
    documents = documents.with_token_columns(labels=masked(labels, labels != ignore_index))
    return documents.with_segment_columns(next_label=masked(next_label, next_label != ignore_index))
