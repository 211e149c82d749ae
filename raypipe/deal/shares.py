"""A step's rows to one rank's batches."""

import heapq
from itertools import pairwise
from typing import cast

import numpy as np

from raypipe.deal.windows import Span, WindowRows
from raypipe.pack.rows import Rows
from raypipe.plan.permutation import slice_start


def count_targets(spans: list[Span]) -> int:
    return sum(int(_filled(span).target_edges[span.stop] - _filled(span).target_edges[span.start]) for span in spans)


def count_batches(global_size: int, world_size: int, micro_size: int | None) -> int:
    """How many batches every rank gets in a step, however few rows it has."""
    return -(-global_size // (world_size * micro_size)) if micro_size else 1


def deal_share(spans: list[Span], rank: int, world_size: int, batches: int, balance: bool) -> list[list[Span]]:
    """The rows of each of a rank's batches, spread evenly. A batch may be left with none."""
    num_rows = sum(span.stop - span.start for span in spans)
    start, stop = slice_start(num_rows, world_size, rank), slice_start(num_rows, world_size, rank + 1)
    share = _balanced(spans, rank, world_size) if balance and world_size > 1 else _cut(spans, start, stop)
    edges = [slice_start(stop - start, batches, number) for number in range(batches + 1)]
    return [_cut(share, *edge) for edge in pairwise(edges)]


def join_rows(spans: list[Span]) -> Rows:
    return Rows.join([rows for span in spans for rows in _filled(span).rows(span.start, span.stop)])


def _cut(spans: list[Span], start: int, stop: int) -> list[Span]:
    """Rows `start` to `stop` of these spans laid end to end."""
    kept = []
    for window, first, last in spans:
        if max(start, 0) < min(stop, last - first):
            kept.append(Span(window, first + max(start, 0), min(first + stop, last)))
        start, stop = start - (last - first), stop - (last - first)
    return kept


def _balanced(spans: list[Span], rank: int, world_size: int) -> list[Span]:
    """Costliest row first, each to the rank with the least work among those that have room."""
    costs = np.concatenate([_filled(span).row_costs[span.start : span.stop] for span in spans])
    rooms = np.diff(slice_start(len(costs), world_size, np.arange(world_size + 1))).tolist()
    # Among idle ranks, those with fewer rows to take get the costliest.
    loads = sorted((0, room, number) for number, room in enumerate(rooms) if room)
    order = np.argsort(-costs, kind="stable")
    mine = []
    for row, cost in zip(order.tolist(), costs[order].tolist()):
        load, room, number = heapq.heappop(loads)
        if number == rank:
            mine.append(row)
        if room > 1:
            heapq.heappush(loads, (load + cost, room - 1, number))
    return [span for row in sorted(mine) for span in _cut(spans, row, row + 1)]


def _filled(span: Span) -> WindowRows:
    return cast(WindowRows, span.window)
