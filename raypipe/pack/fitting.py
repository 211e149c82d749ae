"""What happens to documents before they are packed: overlong ones are dealt with, and chunks are divided."""

from collections import Counter
from dataclasses import replace

import numpy as np

from raypipe.config import Overlong
from raypipe.util.arrays import run_of
from raypipe.util.documents import NO_TARGET, Documents, gather_columns, masked


def fit_overlong(documents: Documents, seq_len: int, policy: Overlong, closing: int) -> Documents:
    """Apply a policy to documents longer than a row. A truncated one keeps its last `closing` tokens, such as [SEP]."""
    overlong = documents.lengths > seq_len
    if policy == "split" or not overlong.any():
        return documents
    if policy == "drop":
        return documents.without(overlong, "overlong")
    lengths, closings = np.minimum(documents.lengths, seq_len), overlong * min(closing, seq_len)
    starts = np.column_stack([documents.offsets[:-1], documents.offsets[1:] - closings]).ravel()
    kept = gather_columns(documents.token_columns, starts, np.column_stack([lengths - closings, closings]).ravel())
    lost = Counter(truncated_tokens=int((documents.lengths - lengths).sum()))
    return replace(documents, lengths=lengths, token_columns=kept, left_out=documents.left_out + lost)


def split_at_delimiters(chunks: Documents, eos_id: int | None, bos_id: int | None) -> Documents:
    """Divide chunks where their documents end. No target crosses such an end."""
    if eos_id is not None:
        ends = np.flatnonzero(chunks.tokens == eos_id) + 1
        is_closed = chunks.tokens[chunks.offsets[1:] - 1] == eos_id
    elif bos_id is not None:
        ends = np.flatnonzero(chunks.tokens == bos_id)
        is_closed = chunks.segment_column("next_label") == bos_id
    else:
        return chunks
    offsets = np.union1d(chunks.offsets, ends)
    parents, lengths = run_of(chunks.offsets, offsets[:-1]), np.diff(offsets)
    _, columns = chunks.locate(parents, offsets[:-1] - chunks.offsets[parents], lengths)
    columns["next_label"][(offsets[1:] < chunks.offsets[parents + 1]) | is_closed[parents]] = NO_TARGET
    return replace(chunks, lengths=lengths, segment_columns=columns)


def hide_ignored(documents: Documents, ignore_index: int) -> Documents:
    """With an `ignore_index` that is also an id, the loss skips that id, so it must not count as a target."""
    if ignore_index < 0:
        return documents
    labels, next_label = documents.token_column("labels"), documents.segment_column("next_label")
    documents = documents.with_token_columns(labels=masked(labels, labels != ignore_index))
    return documents.with_segment_columns(next_label=masked(next_label, next_label != ignore_index))
