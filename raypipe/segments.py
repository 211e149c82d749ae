"""Runs of tokens with their labels: the one form that documents, chunks and parts of rows all take."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from raypipe.arrays import Array, edges_of, gather, join

NO_TARGET = -1
"""The label of a token that is not trained on. It becomes `ignore_index` only in a batch."""


@dataclass(frozen=True)
class Segments:
    tokens: Array
    """All segments end to end."""
    lengths: Array
    labels: Array | None
    """Unshifted, one for each token. None where every token is its own label."""
    following: Array
    """For each segment, the label of the token after its last: NO_TARGET where its document ends."""

    @staticmethod
    def whole(tokens: Array, lengths: Array, labels: Array | None = None) -> "Segments":
        """Documents, which nothing follows."""
        return Segments(tokens, lengths, labels, np.full(len(lengths), NO_TARGET))

    @staticmethod
    def join(parts: Sequence["Segments"]) -> "Segments":
        if len(parts) == 1:
            return parts[0]
        labelled = any(part.labels is not None for part in parts)
        return Segments(
            join([part.tokens for part in parts]),
            np.concatenate([part.lengths for part in parts]),
            join([part.labels_or_tokens for part in parts]) if labelled else None,
            np.concatenate([part.following for part in parts]),
        )

    def __len__(self) -> int:
        return len(self.lengths)

    @cached_property
    def edges(self) -> Array:
        return edges_of(self.lengths)

    @property
    def labels_or_tokens(self) -> Array:
        return self.tokens if self.labels is None else self.labels

    def take(self, indices: Array) -> "Segments":
        return self.cut(indices, np.zeros_like(indices), self.lengths[indices])

    def cut(self, parents: Array, skips: Array, lengths: Array) -> "Segments":
        """New segments: number i is `lengths[i]` tokens of segment `parents[i]`, after its first `skips[i]`."""
        starts, following = self.locate(parents, skips, lengths)
        labels = None if self.labels is None else gather(self.labels, starts, lengths)
        return Segments(gather(self.tokens, starts, lengths), lengths, labels, following)

    def locate(self, parents: Array, skips: Array, lengths: Array) -> tuple[Array, Array]:
        """Where the segments that `cut` would give start among these tokens, and what follows each."""
        starts = self.edges[parents] + skips
        following = self.following[parents]
        inside = skips + lengths < self.lengths[parents]
        following[inside] = self.labels_or_tokens[(starts + lengths)[inside]]
        return starts, following


def masked(tokens: Array, mask: Array) -> Array:
    """Labels that train on a token where its mask entry is true."""
    labels = tokens.astype(np.promote_types(tokens.dtype, np.int32))
    labels[mask == 0] = NO_TARGET
    return labels
