"""Rows to drafts, by the quickest way that suits them."""

from collections.abc import Iterator
from itertools import chain, pairwise

import numpy as np

from raypipe.arrays import Array, run_of
from raypipe.pack.rows import Rows
from raypipe.place.layout import Draft, Style
from raypipe.place.sheet import Sheet
from raypipe.place.stack import can_stack, stack

_LEAST_BATCHES_A_TAIL = 128
"""Each sheet and each stack has a fixed cost, which only many stacked batches repay."""


def draft_batches(rows: Rows, batch_edges: Array, style: Style) -> Iterator[Draft]:
    """A batch with a file's short last chunk is drafted apart, so that those around it can be stacked."""
    tails, count = np.flatnonzero(rows.lengths != style.width), len(batch_edges) - 1
    if not 0 < len(tails) * _LEAST_BATCHES_A_TAIL <= count:
        return _draft_together(rows, batch_edges, style)
    apart = run_of(rows.edges[batch_edges], tails)
    parts = (batch_edges[start : stop + 1] for start, stop in pairwise(sorted({0, *apart, *(apart + 1), count})))
    return chain.from_iterable(
        _draft_together(rows.take(np.arange(edges[0], edges[-1])), edges - edges[0], style) for edges in parts
    )


def draft_alone(rows: Rows, style: Style) -> Draft:
    """All these rows as one batch."""
    (draft,) = Sheet(rows, np.array([0, len(rows)]), style)
    return draft


def _draft_together(rows: Rows, batch_edges: Array, style: Style) -> Iterator[Draft]:
    if can_stack(rows, batch_edges, style):
        return stack(rows, len(batch_edges) - 1, style)
    return iter(Sheet(rows, batch_edges, style))
