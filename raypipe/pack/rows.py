"""Rows in compact form, and the blocks that carry them from a task to the ranks."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from raypipe.arrays import Array, edges_of, gather, ranges, run_sums
from raypipe.config import Alignment
from raypipe.segments import NO_TARGET, Segments


@dataclass(frozen=True)
class Rows:
    """Rows of segments whose tokens still lie as they were read, so that a rank copies only its own, and once."""

    tokens: Array
    labels: Array | None
    """As in `Segments`, and so are `lengths` and `following`."""
    starts: Array
    """Where each segment lies in `tokens`. Segments are listed row after row."""
    lengths: Array
    following: Array
    origins: Array
    """For each segment: its shard, its record there, and how many tokens into that record it starts."""
    edges: Array
    """Where each row's segments start, and where the last row's stop."""

    @staticmethod
    def of(segments: Segments, origins: Array, edges: Array) -> "Rows":
        """Of segments that are in their order already."""
        starts = segments.edges[:-1]
        return Rows(segments.tokens, segments.labels, starts, segments.lengths, segments.following, origins, edges)

    @staticmethod
    def join(parts: Sequence["Rows"]) -> "Rows":
        if len(parts) == 1:
            return parts[0]
        return Rows.of(
            Segments.join([part.gather() for part in parts]),
            np.concatenate([part.origins for part in parts]),
            edges_of(np.concatenate([np.diff(part.edges) for part in parts])),
        )

    def __len__(self) -> int:
        return len(self.edges) - 1

    def take(self, numbers: Array) -> "Rows":
        sizes = self.edges[numbers + 1] - self.edges[numbers]
        picked = ranges(self.edges[numbers], sizes)
        starts, lengths, following = self.starts[picked], self.lengths[picked], self.following[picked]
        origins = self.origins.take(picked, axis=0)
        return Rows(self.tokens, self.labels, starts, lengths, following, origins, edges_of(sizes))

    def count_tokens(self) -> Array:
        return run_sums(self.lengths, self.edges)

    def count_targets(self, alignment: Alignment) -> Array:
        """How many labels each row will have that are not `ignore_index`."""
        if alignment == "none":
            return np.zeros(len(self), np.int64)
        if self.labels is None:
            targets = self.lengths - (alignment != "same_position")
        else:
            trained = self.labels != NO_TARGET
            targets = run_sums(gather(trained, self.starts, self.lengths), edges_of(self.lengths))
            if alignment != "same_position":
                targets -= trained[self.starts]
        if alignment == "shifted":
            targets = targets + (self.following != NO_TARGET)
        return run_sums(targets, self.edges)

    def gather(self) -> Segments:
        """A copy of the segments, end to end."""
        labels = None if self.labels is None else gather(self.labels, self.starts, self.lengths)
        return Segments(gather(self.tokens, self.starts, self.lengths), self.lengths, labels, self.following)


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
