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

Columns = dict[str, Array]

NO_TARGET = -1
"""The label of a token that is not trained on. It becomes `ignore_index` only in a batch."""
CHOSEN_LENGTH = "chosen_length"
"""The segment column of documents that are preference pairs: how many of the first tokens are the chosen side."""
SKIPPED, MOST_LOGGED = "skipped", 20
"""How the topics of notices about bad records begin, and how many of those a run logs."""


class Skipped(NamedTuple):
    """A fault that `on_error: skip` passed, or a doubt about a record's meaning."""

    shard: int
    record: int | None
    """None for one of a piece or of a file."""
    lost: int
    """The records that were left out for it. The rest of a file, which nobody can count, is 1."""
    message: str
    remedy: dict[str, object] | None = None
    """For a doubt, the source settings that answer it. None for a fault."""


class Kept(NamedTuple):
    """A column of the records that is carried to the batch."""

    name: str
    dtype: str
    """As NumPy names it. `object` is for all but numbers and bools."""
    shape: tuple[int, ...] | None = None
    """Of what each token has. None where there is one value for a record."""

    @property
    def column(self) -> str:
        """Its name among the columns of documents, which cannot be one of raypipe's own."""
        return f"kept {self.name}"

    def blank(self, count: int) -> Array:
        """What a source gives that does not keep it."""
        return np.full(count, None) if self.dtype == "object" else np.zeros((count, *(self.shape or ())), self.dtype)


@dataclass(frozen=True)
class Documents:
    """Segments that lie end to end. Each is a whole document, a chunk, or a part of one."""

    lengths: Array
    token_columns: Columns
    segment_columns: Columns = field(default_factory=dict)
    left_out: Counter[str] = field(default_factory=Counter)
    """What was removed on the way here, by reason."""
    notices: dict[str, str] = field(default_factory=dict)
    """What the user should be told about them, by topic. Each topic is logged once in a run."""
    skipped: tuple[Skipped, ...] = ()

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
            {name: np.concatenate([part.segment_column(name) for part in parts]) for name in segment_names},
            sum((part.left_out for part in parts if part.left_out), Counter()),
            {topic: notice for part in reversed(parts) for topic, notice in part.notices.items()},
            tuple(one for part in parts for one in part.skipped),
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

    def with_notices(self, notices: dict[str, str]) -> "Documents":
        return replace(self, notices=notices | self.notices)

    def take(self, indices: Array) -> "Documents":
        starts, lengths = self.offsets[indices], self.lengths[indices]
        return Documents(
            lengths,
            gather_columns(self.token_columns, starts, lengths),
            take_columns(self.segment_columns, indices),
            self.left_out,
            self.notices,
            self.skipped,
        )

    def without(self, unwanted: Array, reason: str) -> "Documents":
        """Leave out documents, and count them and their tokens."""
        if not unwanted.any():
            return self
        lost = {f"{reason}_records": int(unwanted.sum()), f"{reason}_tokens": int(self.lengths[unwanted].sum())}
        return replace(self.take(np.flatnonzero(~unwanted)), left_out=self.left_out + Counter(lost))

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


def take_columns(columns: Columns, indices: Array) -> Columns:
    return {name: column.take(indices, axis=0) for name, column in columns.items()}


def gather_columns(columns: Columns, starts: Array, lengths: Array) -> Columns:
    return {name: gather(column, starts, lengths) for name, column in columns.items()}


def masked(tokens: Array, mask: Array) -> Array:
    """Labels that train on a token where its mask entry is true."""
    labels = tokens.astype(np.promote_types(tokens.dtype, np.int32))
    labels[mask == 0] = NO_TARGET
    return labels
