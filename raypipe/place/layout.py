"""Rows to a model's arguments, as NumPy arrays. Everything here follows from lengths, never from token values."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from raypipe.arrays import Array, edges_of, gather, id_dtype, ranges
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


Contents = tuple[Array, Array, Array, int, int]
"""Of a batch: its segments' lengths and origins, the real tokens in each line and in all, and its padding."""


def real_tokens(filled: Array, width: int, side: Side) -> Array:
    columns = np.arange(width)
    return (columns if side == "right" else columns[::-1]) < filled[:, None]


class Sheet:
    """Many batches laid out end to end, still narrow.

    A NumPy call costs more than a batch's bookkeeping does, so that is done for all of them at once. Each is widened
    alone, because memory that stays in the CPU's cache is written several times as fast.
    """

    def __init__(self, rows: Rows, batch_edges: Array, style: Style) -> None:
        """`batch_edges` divide the rows among the batches. A batch with none is filler."""
        self._style = style
        segments, grid = rows.segments, _Grid(rows, batch_edges, style)
        segment_edges, padding_edges = rows.edges[batch_edges], edges_of(grid.gaps)[grid.line_edges]
        self._lengths, self._origins, self._filled = segments.lengths, rows.origins, grid.filled
        self._has_labels = segments.labels is not None
        self._ids = grid.spread(segments.tokens)
        self._labels = self._ids if segments.labels is None else grid.spread(segments.labels)
        self._padding = grid.within_batches(ranges(grid.gap_starts, grid.gaps), padding_edges)
        # Each segment has one label that its own tokens do not give.
        self._odd = grid.within_batches(grid.starts, segment_edges)
        self._odd_labels = np.full(len(segments), style.ignore_index)
        if style.alignment == "shifted":
            self._labels, self._odd = np.roll(self._labels, -1), self._odd + segments.lengths - 1
            np.copyto(self._odd_labels, segments.following, where=segments.following != NO_TARGET)
        extremes = [style.pad_id, abs(style.ignore_index), segments.following.max(initial=0)]
        self.fits_int32 = max(extremes) < 2**31 and max(self._ids.itemsize, self._labels.itemsize) < 8

        # A span is a segment or a run of padding.
        edges = np.concatenate([grid.starts, grid.gap_starts[grid.gaps > 0], grid.batch_edges[-1:]])
        edges.sort(kind="stable")  # Which merges its sorted runs.
        spans, span_edges = np.diff(edges), np.searchsorted(edges, grid.batch_edges)
        longest, counts = np.maximum.reduceat(spans, span_edges[:-1]), np.diff(span_edges) + 1
        self._offsets = grid.within_batches(edges[ranges(span_edges[:-1], counts)], edges_of(counts)).astype(np.int32)
        ramp = np.arange(longest.max(), dtype=id_dtype(longest.max() - 1))
        self._is_periodic = int(spans.min()) == len(ramp)
        """As with chunks. Then the positions of the largest batch serve all."""
        self._positions = (
            np.tile(ramp, counts.max() - 1) if self._is_periodic else gather(ramp, np.zeros_like(spans), spans)
        )

        columns = np.column_stack([grid.batch_edges, segment_edges, padding_edges, grid.line_edges, edges_of(counts)])
        self._parts = np.column_stack([columns[:-1], columns[1:], grid.widths, longest]).tolist()

    def __len__(self) -> int:
        return len(self._parts)

    def widen(self, number: int, dtype: Any, wrap: Callable[[Array], Any]) -> tuple[dict[str, Any], Contents]:
        """One batch's arguments: ids, labels and positions of type `dtype`, with `wrap` applied to each array."""
        start, segment, pad, line, offset, stop, end_segment, end_pad, end_line, end_offset, width, longest = (
            self._parts[number]
        )
        style, places, segments = self._style, slice(start, stop), slice(segment, end_segment)
        filled, padded, has_labels = self._filled[line:end_line], end_pad - pad, style.alignment != "none"
        # Copies, so that a kept batch does not hold on to its window.
        lengths, origins = self._lengths[segments].copy(), self._origins[segments].copy()
        contents = lengths, origins, filled.copy(), stop - start - padded, padded

        positions = self._positions[: stop - start] if self._is_periodic else self._positions[places]
        # One after another, because each pushes the interpreter out of the cache.
        ids, positions = self._ids[places].astype(dtype), positions.astype(dtype)
        labels = self._labels[places].astype(dtype) if has_labels else ids
        if has_labels and self._has_labels:
            labels[labels == NO_TARGET] = style.ignore_index
        if padded:
            padding = self._padding[pad:end_pad]
            labels[padding], ids[padding] = style.ignore_index, style.pad_id
            if style.layout == "padded":
                positions[padding] = 0
        arguments = {"input_ids": wrap(ids.reshape(-1, width))}
        if has_labels:
            if style.alignment != "same_position":
                labels[self._odd[segments]] = self._odd_labels[segments]
            arguments["labels"] = wrap(labels.reshape(-1, width))
            if style.alignment == "shifted":
                arguments["shift_labels"] = arguments["labels"]

        if style.layout == "packed":
            arguments["position_ids"] = wrap(positions.reshape(-1, width))
            arguments["cu_seq_lens_q"] = arguments["cu_seq_lens_k"] = wrap(self._offsets[offset:end_offset].copy())
            arguments["max_length_q"] = arguments["max_length_k"] = longest
            arguments["use_cache"] = False  # With a cache, transformers lets documents see each other.
            return arguments, contents
        # Attention kernels fail on a batch with nothing to attend to, so filler shows the model one position.
        mask = real_tokens(np.maximum(filled, 1), width, style.padding_side)
        if style.is_bert and not has_labels:
            arguments |= {
                "attention_mask": wrap(mask.astype(dtype)),
                "token_type_ids": wrap(np.zeros_like(mask, dtype)),
            }
        else:
            arguments |= {"position_ids": wrap(positions.reshape(-1, width)), "attention_mask": wrap(mask)}
        return arguments, contents


class _Grid:
    """Where tokens and padding go. A line is a row of a tensor, and places are counted through all lines."""

    def __init__(self, rows: Rows, batch_edges: Array, style: Style) -> None:
        heights = np.diff(batch_edges)
        if style.layout == "packed" and not style.width:
            heights, segment_edges = np.ones_like(heights), rows.edges[batch_edges]
        else:
            fillers = batch_edges[:-1][heights == 0]
            heights, segment_edges = np.maximum(heights, 1), np.insert(rows.edges, fillers, rows.edges[fillers])
        self._token_edges = rows.segments.edges[segment_edges]
        self._on_left = style.padding_side == "left"
        self.line_edges = edges_of(heights)
        self.filled = np.diff(self._token_edges)
        self.widths = np.maximum.reduceat(self.filled, self.line_edges[:-1]).clip(min=style.width or 1)
        places = edges_of(np.repeat(self.widths, heights))
        self.batch_edges = places[self.line_edges]
        self.gaps = np.diff(places) - self.filled
        self.gap_starts = places[:-1] if self._on_left else places[:-1] + self.filled
        shifts = (places[:-1] + self.gaps if self._on_left else places[:-1]) - self._token_edges[:-1]
        self.starts = rows.segments.edges[:-1] + np.repeat(shifts, np.diff(segment_edges))
        """Of the segments."""

    def spread(self, values: Array) -> Array:
        """One value for each token, moved to its place. The gaps hold whatever is at hand."""
        if not (widest := self.gaps.max()):
            return values
        order = slice(None, None, -1 if self._on_left else 1)
        starts = np.column_stack([self._token_edges[:-1], np.zeros_like(self.gaps)][order])
        lengths = np.column_stack([self.filled, self.gaps][order])
        return gather(values if len(values) >= widest else np.resize(values, widest), starts.ravel(), lengths.ravel())

    def within_batches(self, places: Array, edges: Array) -> Array:
        """Places as counted from their own batch's start. `edges` divide them among the batches."""
        return places - np.repeat(self.batch_edges[:-1], np.diff(edges))
