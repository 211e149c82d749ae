"""Rows in compact form, and the blocks that carry them from a task to the ranks."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from raypipe.arrays import Array, edges_of, ranges, run_sums
from raypipe.config import Alignment
from raypipe.segments import NO_TARGET, Segments


@dataclass(frozen=True)
class Rows:
    segments: Segments
    """Row after row, with no padding."""
    origins: Array
    """For each segment: its shard, its record there, and how many tokens into that record it starts."""
    edges: Array
    """Where each row's segments start, and where the last row's stop."""

    @staticmethod
    def join(parts: Sequence["Rows"]) -> "Rows":
        if len(parts) == 1:
            return parts[0]
        return Rows(
            Segments.join([part.segments for part in parts]),
            np.concatenate([part.origins for part in parts]),
            edges_of(np.concatenate([part.edges[1:] - part.edges[:-1] for part in parts])),
        )

    def __len__(self) -> int:
        return len(self.edges) - 1

    def slice(self, start: int, stop: int) -> "Rows":
        """Some neighbouring rows, without a copy."""
        whole, first, last = self.segments, self.edges[start], self.edges[stop]
        tokens = slice(whole.edges[first], whole.edges[last])
        labels = None if whole.labels is None else whole.labels[tokens]
        segments = Segments(whole.tokens[tokens], whole.lengths[first:last], labels, whole.following[first:last])
        return Rows(segments, self.origins[first:last], self.edges[start : stop + 1] - first)

    def take(self, numbers: Array) -> "Rows":
        if len(numbers) and (np.diff(numbers) == 1).all():
            return self.slice(numbers[0], numbers[-1] + 1)
        sizes = self.edges[numbers + 1] - self.edges[numbers]
        segments = ranges(self.edges[numbers], sizes)
        return Rows(self.segments.take(segments), self.origins[segments], edges_of(sizes))

    def count_tokens(self) -> Array:
        edges = self.segments.edges[self.edges]
        return edges[1:] - edges[:-1]

    def count_targets(self, alignment: Alignment) -> Array:
        """How many labels each row will have that are not `ignore_index`."""
        segments = self.segments
        if alignment == "none":
            return np.zeros(len(self), np.int64)
        if segments.labels is None:
            targets = segments.lengths - (alignment != "same_position")
        else:
            trained = segments.labels != NO_TARGET
            targets = run_sums(trained, segments.edges)
            if alignment != "same_position":
                targets -= trained[segments.edges[:-1]]
        if alignment == "shifted":
            targets = targets + (segments.following != NO_TARGET)
        return run_sums(targets, self.edges)


def interleave(takers: Sequence[Callable[[Array], Rows]], owners: Array, numbers: Array) -> Rows:
    """Rows from several places: row i is row `numbers[i]` of what `takers[owners[i]]` takes from."""
    if len(takers) == 1 or not len(owners):
        return takers[0](numbers)
    grouped = Rows.join([takers[owner](numbers[owners == owner]) for owner in np.unique(owners).tolist()])
    return grouped.take(np.argsort(np.argsort(owners, kind="stable")))


@dataclass(frozen=True)
class Block:
    """One task's rows, sorted by key."""

    rows: Rows
    keys: Array
    """A window's rows are dealt in the order of these, across all its blocks."""
    targets: Array
    left_out: Counter[str]
