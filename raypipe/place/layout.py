"""One batch's tokens to a model's arguments. Everything here follows from lengths, never from token values."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from raypipe.arrays import Array
from raypipe.config import Alignment, Layout, Side
from raypipe.pack.rows import Rows
from raypipe.segments import NO_TARGET


@dataclass(frozen=True)
class Style:
    layout: Layout
    width: int | None
    """None for tight batches."""
    alignment: Alignment
    ignore_index: int
    pad_id: int
    padding_side: Side = "right"
    is_bert: bool = False


class Draft(NamedTuple):
    """A batch in its final shape, but not yet widened, and with anything at its padding. Places are flat indices."""

    ids: Array
    labels: Array | None
    """None where they are the ids."""
    positions: Array
    has_untrained: bool
    """Whether `labels` may hold NO_TARGET."""
    fits_int32: bool
    padding: Array
    odd_places: Array
    """Each segment has one label that its own tokens do not give."""
    odd_labels: Array
    offsets: Array
    longest: int
    segments: Array
    """For each real segment: its length, its line, which is a row of the tensors, and its origin."""
    num_tokens: int


def fits_int32(rows: Rows, style: Style) -> bool:
    extremes = [style.pad_id, abs(style.ignore_index), rows.following.max(initial=0)]
    widest = max(values.itemsize for values in (rows.tokens, rows.labels) if values is not None)
    return bool(max(extremes) < 2**31 and widest < 8)


def find_odd_labels(rows: Rows, style: Style) -> Array:
    """For each segment, the label of its last token if labels are shifted, and else of its first."""
    labels = np.full(len(rows.lengths), style.ignore_index)
    if style.alignment == "shifted":
        np.copyto(labels, rows.following, where=rows.following != NO_TARGET)
    return labels


def count_filled(segments: Array, num_lines: int) -> Array:
    """The real tokens in each line of a batch."""
    return np.bincount(segments[:, 1], segments[:, 0], num_lines).astype(np.int64)


def real_tokens(filled: Array, width: int, side: Side) -> Array:
    columns = np.arange(width)
    return (columns if side == "right" else columns[::-1]) < filled[:, None]


def widen(draft: Draft, style: Style, dtype: Any, wrap: Callable[[Array], Any]) -> dict[str, Any]:
    """The arguments: ids, labels and positions of type `dtype`, with `wrap` applied to each array."""
    narrow, labels, positions, has_untrained, _, padding, odd_places, odd_labels, offsets, longest, segments, _ = draft
    has_labels = style.alignment != "none"
    ids = narrow.astype(dtype)
    # Not a copy of `ids`: it would lie 16 bytes further into a page, which some AMD cores copy to many times slower.
    labels = (narrow if labels is None else labels).astype(dtype) if has_labels else ids
    positions = positions.astype(dtype, "C")
    if has_labels and has_untrained:
        labels[labels == NO_TARGET] = style.ignore_index
    if len(padding):
        labels.put(padding, style.ignore_index)
        ids.put(padding, style.pad_id)
        if style.layout == "padded":
            positions.put(padding, 0)
    arguments = {"input_ids": wrap(ids)}
    if has_labels:
        if style.alignment != "same_position":
            labels.put(odd_places, odd_labels)
        arguments["labels"] = wrap(labels)
        if style.alignment == "shifted":
            arguments["shift_labels"] = arguments["labels"]

    if style.layout == "packed":
        arguments["position_ids"] = wrap(positions)
        arguments["cu_seq_lens_q"] = arguments["cu_seq_lens_k"] = wrap(offsets)
        arguments["max_length_q"] = arguments["max_length_k"] = longest
        arguments["use_cache"] = False  # With a cache, transformers lets documents see each other.
        return arguments
    # Attention kernels fail on a batch with nothing to attend to, so filler shows the model one position.
    mask = real_tokens(np.maximum(count_filled(segments, len(ids)), 1), ids.shape[1], style.padding_side)
    if style.is_bert and not has_labels:
        return arguments | {"attention_mask": wrap(mask.astype(dtype)), "token_type_ids": wrap(np.zeros_like(ids))}
    return arguments | {"position_ids": wrap(positions), "attention_mask": wrap(mask)}
