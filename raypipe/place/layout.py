"""Rows to a model's arguments, as NumPy arrays. Everything here follows from lengths, never from token values."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from raypipe.arrays import Array, gather, id_dtype, ranges
from raypipe.config import Alignment, Layout, Side
from raypipe.pack.rows import Rows
from raypipe.segments import NO_TARGET, Segments

_NOTHING = np.zeros(0, np.int64)
FILLER = Rows(Segments.whole(np.zeros(0, np.uint16), _NOTHING), _NOTHING.reshape(0, 3), np.zeros(2, np.int64))
"""One row with no segments."""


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


def row_lengths(rows: Rows, style: Style) -> tuple[Array, int]:
    """The real tokens in each row of the batch, and the rows' width."""
    filled = rows.count_tokens()
    if style.width:
        return filled, style.width
    if style.layout == "packed":
        filled = filled.sum(keepdims=True)
    return filled, max(int(filled.max()), 1)


def real_tokens(filled: Array, width: int, side: Side) -> Array:
    columns = np.arange(width)
    return (columns if side == "right" else columns[::-1]) < filled[:, None]


def lay_out(rows: Rows, style: Style, dtype: Any = np.int64) -> dict[str, Any]:
    """The model's arguments, with ids, labels and positions of type `dtype`."""
    segments = rows.segments
    filled, width = row_lengths(rows, style)
    shape, on_left = (len(filled), width), style.padding_side == "left"
    # `starts` are the real segments' places in the flattened batch; `edges` also has the runs of padding.
    starts, edges, padding = segments.edges[:-1], segments.edges, _NOTHING
    if len(segments.tokens) < shape[0] * width:
        gaps, row_starts = width - filled, np.arange(shape[0]) * width
        shifts = np.cumsum(gaps) - (0 if on_left else gaps)
        starts = starts + np.repeat(
            shifts, rows.edges[1:] - rows.edges[:-1] if len(filled) == len(rows) else len(segments)
        )
        gap_starts = row_starts if on_left else row_starts + filled
        edges = np.concatenate([starts, gap_starts[gaps > 0], [shape[0] * width]])
        edges.sort()
        padding = ranges(gap_starts, gaps)

    def spread(values: Array) -> Array:
        """A whole row's width from where each row starts. What spills over is padding, and is overwritten."""
        if not len(padding):
            return values
        margin = np.zeros(width, values.dtype)
        return gather(np.concatenate([margin, values, margin]), row_starts - shifts + width, np.full(shape[0], width))

    narrow_ids = spread(segments.tokens)
    ids = narrow_ids.astype(dtype)
    ids[padding] = style.pad_id
    arguments: dict[str, Any] = {"input_ids": ids.reshape(shape)}
    if style.alignment != "none":
        labels = (narrow_ids if segments.labels is None else spread(segments.labels)).astype(dtype)
        labels[padding] = style.ignore_index
        if segments.labels is not None:
            labels[labels == NO_TARGET] = style.ignore_index
        arguments["labels"] = _align(labels, starts, segments, style).reshape(shape)
    if style.alignment == "shifted":
        arguments["shift_labels"] = arguments["labels"]

    spans = edges[1:] - edges[:-1]
    longest = int(spans.max())
    positions = gather(_ramp(1 << longest.bit_length()), np.zeros(len(spans), np.int64), spans).astype(dtype)
    if style.layout == "packed":
        offsets = edges.astype(np.int32)
        return arguments | {
            "position_ids": positions.reshape(shape),
            "cu_seq_lens_q": offsets,
            "cu_seq_lens_k": offsets,
            "max_length_q": longest,
            "max_length_k": longest,
            "use_cache": False,  # With a cache, transformers ignores the boundaries and documents see each other.
        }
    # Attention kernels fail on a batch with nothing to attend to, so filler shows the model one position.
    mask = real_tokens(np.maximum(filled, 1), width, style.padding_side)
    if style.is_bert and style.alignment == "none":
        return arguments | {"attention_mask": mask.astype(dtype), "token_type_ids": np.zeros(shape, dtype)}
    positions[padding] = 0
    return arguments | {"position_ids": positions.reshape(shape), "attention_mask": mask}


def _align(labels: Array, starts: Array, segments: Segments, style: Style) -> Array:
    if style.alignment != "same_position":
        labels[starts] = style.ignore_index
    if style.alignment == "shifted":
        labels[:-1], labels[-1] = labels[1:], style.ignore_index
        followed = segments.following != NO_TARGET
        labels[(starts + segments.lengths - 1)[followed]] = segments.following[followed]
    return labels


@lru_cache(64)
def _ramp(length: int) -> Array:
    return np.arange(length, dtype=id_dtype(length - 1))
