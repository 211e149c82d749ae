"""Tokenized documents, with named columns for each token and for each segment. docs/architecture.md lists them.

Cutting, joining, packing and dealing carry every column along, whatever its name.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from raypipe.util.arrays import Array, gather, join, offsets_of
from raypipe.util.report import Report

Columns = dict[str, Array]

NO_TARGET = -1
"""The label of a token that is not trained on. It becomes `ignore_index` only in a batch."""


class Kept(NamedTuple):
    """A column of the records that is carried to the batch."""

    name: str
    dtype: str
    """The type as NumPy names it. `object` serves all but numbers and bools."""
    shape: tuple[int, ...] | None = None
    """The shape of each token's value, or None where a record has one value."""

    @property
    def column(self) -> str:
        """Its name among the columns of documents, which cannot be one of raypipe's own."""
        return f"kept {self.name}"

    def blank(self, count: int) -> Array:
        """Gives the values for a source that does not keep this column."""
        return np.full(count, None) if self.dtype == "object" else np.zeros((count, *(self.shape or ())), self.dtype)


@dataclass(frozen=True)
class Documents:
    """Segments that lie end to end. Each is a whole document, a chunk, or a part of one."""

    lengths: Array
    token_columns: Columns
    segment_columns: Columns = field(default_factory=dict)
    report: Report = field(default_factory=Report)

    @staticmethod
    def of(tokens: Array, lengths: Array, **token_columns: Array) -> "Documents":
        return Documents(lengths, {"input_ids": tokens, **token_columns})

    @staticmethod
    def join(parts: Sequence["Documents"]) -> "Documents":
        if len(parts) <= 1:
            none = np.zeros(0, np.int64)
            return (
                parts[0]
                if parts
                else Documents(none, {"input_ids": none.astype("u2")}, {"shard": none, "record": none})
            )
        token_names = {name: None for part in parts for name in part.token_columns}
        segment_names = {name: None for part in parts for name in part.segment_columns}
        return Documents(
            np.concatenate([part.lengths for part in parts]),
            {name: join([part.token_column(name) for part in parts]) for name in token_names},
            {name: _join_segment_column(parts, name) for name in segment_names},
            sum((part.report for part in parts), Report()),
        )

    def __len__(self) -> int:
        return len(self.lengths)

    @cached_property
    def offsets(self) -> Array:
        return offsets_of(self.lengths)

    @property
    def tokens(self) -> Array:
        return self.token_columns["input_ids"]

    def token_column(self, name: str) -> Array:
        if name in self.token_columns:
            return self.token_columns[name]
        return self.tokens if name == "labels" else np.zeros(len(self.tokens), bool)

    def segment_column(self, name: str) -> Array:
        if name in self.segment_columns:
            return self.segment_columns[name]
        return np.full(len(self), NO_TARGET if name == "next_label" else 0)

    def with_token_columns(self, **columns: Array) -> "Documents":
        return replace(self, token_columns=self.token_columns | columns)

    def with_segment_columns(self, **columns: Array) -> "Documents":
        return replace(self, segment_columns=self.segment_columns | columns)

    def counting(self, **left_out: int) -> "Documents":
        """Gives the same documents, with these counts added to their report."""
        return replace(self, report=self.report + Report(Counter(left_out)))

    def take(self, indices: Array) -> "Documents":
        starts, lengths = self.offsets[indices], self.lengths[indices]
        return Documents(
            lengths,
            gather_columns(self.token_columns, starts, lengths),
            take_columns(self.segment_columns, indices),
            self.report,
        )

    def without(self, unwanted: Array, reason: str) -> "Documents":
        """Leave out documents, and count them and their tokens."""
        if not unwanted.any():
            return self
        lost = {f"{reason}_records": int(unwanted.sum()), f"{reason}_tokens": int(self.lengths[unwanted].sum())}
        return self.take(np.flatnonzero(~unwanted)).counting(**lost)

    def locate(self, parents: Array, skips: Array, lengths: Array) -> tuple[Array, Columns]:
        """The starts among these tokens, and the segment columns, of parts of these segments. No token is copied.

        Part i is `lengths[i]` tokens of segment `parents[i]`, after its first `skips[i]`.
        """
        starts, columns = self.offsets[parents] + skips, take_columns(self.segment_columns, parents)
        columns["offset"] = columns["offset"] + skips if "offset" in columns else skips
        next_label = columns.setdefault("next_label", np.full(len(parents), NO_TARGET))
        inside = skips + lengths < self.lengths[parents]
        next_label[inside] = self.token_column("labels")[(starts + lengths)[inside]]
        return starts, columns


def _join_segment_column(parts: Sequence[Documents], name: str) -> Array:
    """An empty part that lacks the column is passed over, because the column may have further dimensions."""
    return np.concatenate([part.segment_column(name) for part in parts if len(part) or name in part.segment_columns])


def take_columns(columns: Columns, indices: Array) -> Columns:
    return {name: column.take(indices, axis=0) for name, column in columns.items()}


def gather_columns(columns: Columns, starts: Array, lengths: Array) -> Columns:
    return {name: gather(column, starts, lengths) for name, column in columns.items()}


def masked(tokens: Array, mask: Array) -> Array:
    """Labels that train on a token where its mask entry is true."""
    labels = tokens.astype(np.promote_types(tokens.dtype, np.int32))
    labels[mask == 0] = NO_TARGET
    return labels
