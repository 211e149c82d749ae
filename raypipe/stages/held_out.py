"""What the training samples are compared with, so that nothing that is held out is trained on by another way."""

import hashlib
import json
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from raypipe.formats.tables.values import look_up
from raypipe.sources.holdout import HeldOut
from raypipe.util.arrays import Array
from raypipe.util.digest import digest
from raypipe.util.documents import Documents

COPIES = "held_out_copy_records"
"""The reason under which copies are counted in `left_out`."""
_SKETCH_BITS = 22
_SKETCH_PLACES = 4, 6, 7
"""A sketch takes a document's tokens at so many eighths of its length. Chats often share their first half."""
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class Frame(NamedTuple):
    """The BOS and EOS that a tokenizer has. A stored copy may have them or not, so they are not compared."""

    bos_id: int | None = None
    eos_id: int | None = None

    def inside(self, documents: Documents) -> tuple[Array, Array]:
        """The start and the length of each document without them. No document may be empty."""
        starts, stops = documents.offsets[:-1], documents.offsets[1:]
        if self.eos_id is not None:
            stops = stops - ((documents.tokens[stops - 1] == self.eos_id) & (stops - starts > 1))
        if self.bos_id is not None:
            starts = starts + ((documents.tokens[starts] == self.bos_id) & (stops - starts > 1))
        return starts, stops - starts


@dataclass(frozen=True)
class HeldOutSamples:
    """The held-out samples of all of a pipeline's sources."""

    elsewhere: Mapping[int, list[HeldOut]] = field(default_factory=dict)
    """For a source's number, those of its records that other sources over the same files hold out."""
    compared: frozenset[int] = frozenset()
    """The numbers of the sources whose samples may be copies."""
    frame: Frame = field(default_factory=Frame)
    sketches: list[int] = field(default_factory=list)
    digests: frozenset[int] = frozenset()
    """The digests of the held-out samples' ids."""
    stored_digests: frozenset[int] = frozenset()
    """The digests of the held-out records as stored. A transform may turn equal records into different ids."""

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_is_sketched"}

    @cached_property
    def fingerprint(self) -> str:
        runs = [[its.starts.tolist(), its.counts.tolist()] for others in self.elsewhere.values() for its in others]
        return digest(sum(self.digests), sum(self.stored_digests), runs)[:4]

    def concerns(self, source: int) -> bool:
        return source in self.compared or source in self.elsewhere

    def only_for(self, sources: Set[int]) -> "HeldOutSamples":
        """Gives the same samples, which then concern none but the sources with these numbers."""
        elsewhere = {source: runs for source, runs in self.elsewhere.items() if source in sources}
        compared = self.compared.intersection(sources)
        return replace(self, elsewhere=elsewhere, compared=compared) if compared else HeldOutSamples(elsewhere)

    def without_copies(self, source: int, documents: Documents) -> Documents:
        """A sketch of a few tokens rules out nearly every document, so that only the rest are hashed whole."""
        if source not in self.compared or not len(documents):
            return documents
        starts, lengths = self.frame.inside(documents)
        suspects = np.flatnonzero(self._is_sketched[sketch(documents.tokens, starts, lengths)])
        is_copy = np.zeros(len(documents), bool)
        is_copy[suspects] = [
            its in self.digests for its in digest_ids(documents.tokens, starts[suspects], lengths[suspects])
        ]
        if not is_copy.any():
            return documents
        return documents.take(np.flatnonzero(~is_copy)).counting(**{COPIES: int(is_copy.sum())})

    @cached_property
    def _is_sketched(self) -> Array:
        table = np.zeros(2**_SKETCH_BITS, bool)
        table[self.sketches] = True
        return table


def sketch(tokens: Array, starts: Array, lengths: Array) -> Array:
    """A small number for each document, from its length and a few of its tokens."""
    mixed = lengths.astype(np.uint64)
    for eighths in _SKETCH_PLACES:
        mixed = (mixed * _MULTIPLIER) ^ tokens[starts + (lengths * eighths >> 3)].astype(np.uint64)
    return (mixed * _MULTIPLIER >> np.uint64(64 - _SKETCH_BITS)).astype(np.intp)


def digest_ids(tokens: Array, starts: Array, lengths: Array) -> list[int]:
    """The same ids have the same digest in whatever type they are stored."""
    places = zip(starts.tolist(), lengths.tolist())
    return [_digest(tokens[start : start + length].astype("<u4").tobytes()) for start, length in places]


def digest_stored(record: dict[str, Any], columns: Iterable[str]) -> int:
    """Digests a record's values in the columns that are trained on, or of all its values if it lacks one of those."""
    values = [look_up(record, name) for name in columns]
    if not values or any(value is None for value in values):
        values = [record[name] for name in sorted(record)]
    return _digest(b"\0".join(map(_as_bytes, values)))


def _as_bytes(value: Any) -> bytes:
    if isinstance(value, str):
        return value.encode(errors="replace")
    return json.dumps(value.tolist() if isinstance(value, np.ndarray) else value, sort_keys=True, default=str).encode()


def _digest(data: bytes) -> int:
    return int.from_bytes(hashlib.sha256(data).digest()[:8])
