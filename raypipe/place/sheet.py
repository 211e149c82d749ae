"""Drafts of batches of any shape. This is where tokens are copied into their shuffled order."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, pairwise, repeat, starmap

import numpy as np

from raypipe.arrays import Array, Runs, as_type, edges_of, edges_of_equal, id_dtype, ranges, split
from raypipe.pack.rows import Rows
from raypipe.place.layout import Draft, Style, find_odd_labels, fits_int32
from raypipe.tuples import from_columns

_STRIP_TOKENS = 2**19
"""Few enough to be still in the CPU's cache when they are widened."""

_Spread = Callable[[slice], Array]
"""Gives a value for each place of some spans."""


class Sheet:
    """Many batches laid out end to end.

    A NumPy call costs more than a batch's bookkeeping does, so that is done for all of them at once. Their tokens are
    copied a strip of a few batches at a time.
    """

    def __init__(self, rows: Rows, batch_edges: Array, style: Style) -> None:
        """`batch_edges` divide the rows among the batches. A batch with none is filler."""
        self._rows, self._style, self._segment_edges = rows, style, rows.edges[batch_edges]
        self._grid = grid = _Grid(rows, batch_edges, style)
        self._ids = grid.spread(rows.tokens)
        self._labels = None if rows.labels is None else grid.spread(rows.labels)
        # Pooled, and so aligned: some AMD cores copy many times slower to 16 bytes past the source's place in a page.
        ramp = as_type(np.arange(longest := grid.spans.max()), id_dtype(longest - 1))
        self._positions = Runs(ramp, np.zeros_like(grid.spans), grid.spans).join

    def __iter__(self) -> Iterator[Draft]:
        grid = self._grid
        firsts = edges_of_equal(grid.batch_edges[:-1] // _STRIP_TOKENS)
        spans = starmap(slice, pairwise(grid.span_edges[firsts].tolist()))
        return chain.from_iterable(map(self._draft_strip, spans, split(grid.shapes, firsts), repeat(self._details())))

    def _draft_strip(self, spans: slice, shapes: Array, details: list[Iterator[object]]) -> Iterator[Draft]:
        """It takes from `details` as many as it has batches."""
        ids, labels = self._ids(spans), self._labels and self._labels(spans)
        if self._style.alignment == "shifted":
            labels = np.roll(ids if labels is None else labels, -1)
        shaped = partial(_shaped, shapes=shapes.tolist())
        positions = shaped(self._positions(spans))
        return from_columns(Draft, shaped(ids), repeat(None) if labels is None else shaped(labels), positions, *details)

    def _details(self) -> list[Iterator[object]]:
        """The drafts' other fields. What a batch keeps is copied, so that it holds on to nothing else."""
        rows, style, grid, segment_edges = self._rows, self._style, self._grid, self._segment_edges
        padding_edges = edges_of(grid.gaps)[grid.line_edges]
        odd_places = grid.within_batches(grid.starts, segment_edges)
        lines = odd_places // np.repeat(grid.shapes[:, 1], np.diff(segment_edges))
        if style.alignment == "shifted":
            odd_places += rows.lengths - 1
        counts = np.diff(grid.span_edges) + 1
        offsets = grid.within_batches(grid.places[ranges(grid.span_edges[:-1], counts)], edges_of(counts))
        return [
            repeat(rows.labels is not None),
            repeat(fits_int32(rows, style)),
            split(grid.within_batches(ranges(grid.gap_starts, grid.gaps), padding_edges), padding_edges),
            split(odd_places, segment_edges),
            split(find_odd_labels(rows, style), segment_edges),
            map(np.ndarray.copy, split(offsets.astype(np.int32), edges_of(counts))),
            iter(np.maximum.reduceat(grid.spans, grid.span_edges[:-1]).tolist()),
            map(np.ndarray.copy, split(np.column_stack([rows.lengths, lines, rows.origins]), segment_edges)),
            iter((np.diff(grid.batch_edges) - np.diff(padding_edges)).tolist()),
        ]


def _shaped(values: Array, shapes: list[list[int]]) -> Iterable[Array]:
    if shapes.count(shapes[0]) == len(shapes):
        return values.reshape(len(shapes), *shapes[0])
    return map(np.ndarray.reshape, split(values, edges_of(np.prod(shapes, axis=1))), shapes)


class _Grid:
    """Where tokens and padding go. A line is a row of a tensor, and places are counted through all lines."""

    def __init__(self, rows: Rows, batch_edges: Array, style: Style) -> None:
        heights = np.diff(batch_edges)
        if style.layout == "packed" and not style.width:
            heights, segment_edges = np.ones_like(heights), rows.edges[batch_edges]
        else:
            fillers = batch_edges[:-1][heights == 0]
            heights, segment_edges = np.maximum(heights, 1), np.insert(rows.edges, fillers, rows.edges[fillers])
        on_left, packed_edges = style.padding_side == "left", edges_of(rows.lengths)
        token_edges = packed_edges[segment_edges]
        self.line_edges = edges_of(heights)
        filled = np.diff(token_edges)
        widths = np.maximum.reduceat(filled, self.line_edges[:-1]).clip(min=style.width or 1)
        self.shapes = np.column_stack([heights, widths])
        places = edges_of(np.repeat(widths, heights))
        self.batch_edges = places[self.line_edges]
        self.gaps = np.diff(places) - filled
        self.gap_starts = places[:-1] if on_left else places[:-1] + filled
        shifts = (places[:-1] + self.gaps if on_left else places[:-1]) - token_edges[:-1]
        self.starts = packed_edges[:-1] + np.repeat(shifts, np.diff(segment_edges))
        """Of the segments."""
        before = (segment_edges[:-1] if on_left else segment_edges[1:])[self.gaps > 0]
        self.spans = np.insert(rows.lengths, before, self.gaps[self.gaps > 0])
        """The lengths of the segments and of the runs of padding, in the order of their places."""
        self.places = edges_of(self.spans)
        self.span_edges = np.searchsorted(self.places, self.batch_edges)
        self._sources = np.insert(rows.starts, before, 0)

    def spread(self, values: Array) -> _Spread:
        """The rows' tokens or labels. The gaps get whatever is at hand."""
        widest = self.gaps.max()
        return Runs(values if len(values) >= widest else np.resize(values, widest), self._sources, self.spans).join

    def within_batches(self, places: Array, edges: Array) -> Array:
        """Places as counted from their own batch's start. `edges` divide them among the batches."""
        return places - np.repeat(self.batch_edges[:-1], np.diff(edges))
