"""Samples to a block: what to do with overlong ones, then rows and their order."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from raypipe.arrays import Array, edges_of, edges_of_equal, ranges, run_of
from raypipe.config import Alignment, Overlong, Strategy
from raypipe.errors import SampleError
from raypipe.pack.rows import Block, Rows
from raypipe.pack.strategies import assign_rows, stable_order
from raypipe.plan.permutation import scramble
from raypipe.segments import NO_TARGET, Segments, masked


@dataclass(frozen=True)
class Samples:
    """Tokenized samples on their way into rows."""

    segments: Segments
    origins: Array
    positions: Array
    """Where each stands in the window's order. The segments of one chunk share a position."""
    left_out: Counter[str]

    @staticmethod
    def join(parts: Sequence["Samples"]) -> "Samples":
        if not parts:
            nothing = np.zeros(0, np.int64)
            return Samples(
                Segments.whole(nothing.astype(np.uint16), nothing), nothing.reshape(0, 3), nothing, Counter()
            )
        return Samples(
            Segments.join([part.segments for part in parts]),
            np.concatenate([part.origins for part in parts]),
            np.concatenate([part.positions for part in parts]),
            sum((part.left_out for part in parts), Counter()),
        )

    def take(self, indices: Array) -> "Samples":
        origins = self.origins.take(indices, axis=0)
        return Samples(self.segments.take(indices), origins, self.positions[indices], self.left_out)

    def without(self, unwanted: Array, reason: str) -> "Samples":
        """Leave out samples, and count them and their tokens."""
        if not unwanted.any():
            return self
        lost = {
            f"{reason}_records": int(unwanted.sum()),
            f"{reason}_tokens": int(self.segments.lengths[unwanted].sum()),
        }
        return replace(self.take(np.flatnonzero(~unwanted)), left_out=self.left_out + Counter(lost))


def fit_overlong(samples: Samples, seq_len: int, policy: Overlong, closing: int) -> Samples:
    """Apply a policy to documents longer than a row. A truncated one keeps its last `closing` tokens, as [SEP]."""
    documents = samples.segments
    overlong = documents.lengths > seq_len
    if policy == "split" or not overlong.any():
        return samples
    if policy == "error":
        first = int(overlong.argmax())
        raise SampleError(
            first,
            f"has {documents.lengths[first]} tokens, more than packing.seq_len ({seq_len}). "
            "Raise seq_len, or set overlong to split, truncate or drop.",
        )
    if policy == "drop":
        return samples.without(overlong, "overlong")
    closings = overlong * min(closing, seq_len)
    lengths = np.minimum(documents.lengths, seq_len)
    skips = np.column_stack([np.zeros_like(lengths), documents.lengths - closings])
    heads_and_ends = np.column_stack([lengths - closings, closings])
    kept = documents.cut(np.arange(len(documents)).repeat(2), skips.ravel(), heads_and_ends.ravel())
    lost = Counter(truncated_tokens=len(documents.tokens) - len(kept.tokens))
    return replace(
        samples, segments=Segments.whole(kept.tokens, lengths, kept.labels), left_out=samples.left_out + lost
    )


def split_at_delimiters(samples: Samples, eos_id: int | None, bos_id: int | None) -> Samples:
    """Divide chunks where their documents end. No target crosses such an end."""
    chunks = samples.segments
    if eos_id is not None:
        ends = np.flatnonzero(chunks.tokens == eos_id) + 1
        closed = chunks.tokens[chunks.edges[1:] - 1] == eos_id
    elif bos_id is not None:
        ends = np.flatnonzero(chunks.tokens == bos_id)
        closed = chunks.following == bos_id
    else:
        return samples
    edges = np.union1d(chunks.edges, ends)
    parents = run_of(chunks.edges, edges[:-1])
    following = np.where(
        (edges[1:] == chunks.edges[parents + 1]) & ~closed[parents], chunks.following[parents], NO_TARGET
    )
    origins = samples.origins[parents]
    origins[:, 2] += edges[:-1] - chunks.edges[parents]
    segments = Segments(chunks.tokens, np.diff(edges), chunks.labels, following)
    return Samples(segments, origins, samples.positions[parents], samples.left_out)


def hide_ignored(segments: Segments, ignore_index: int) -> Segments:
    """With an `ignore_index` that is also an id, the loss skips that id, so it must not count as a target."""
    if ignore_index < 0:
        return segments
    labels = segments.labels_or_tokens
    following = np.where(segments.following == ignore_index, NO_TARGET, segments.following)
    return Segments(segments.tokens, segments.lengths, masked(labels, labels != ignore_index), following)


@dataclass(frozen=True)
class Packer:
    seq_len: int
    strategy: Strategy
    alignment: Alignment
    ignore_index: int

    def pack(self, samples: Samples, chunked: bool, row_key: int | None) -> Block:
        """Rows are cut and ordered from lengths alone."""
        samples = replace(samples, segments=hide_ignored(samples.segments, self.ignore_index))
        row_key = None if self.strategy == "none" else row_key
        rows, keys = _order_chunks(samples, row_key) if chunked else self._pack_documents(samples, row_key)
        return Block(rows, keys, rows.count_targets(self.alignment), samples.left_out)

    def _pack_documents(self, samples: Samples, row_key: int | None) -> tuple[Rows, Array]:
        whole, order = samples.segments, stable_order(samples.positions)
        cuts = assign_rows(whole.lengths[order], self.seq_len, self.strategy)
        by_row, sizes = stable_order(cuts.rows), np.bincount(cuts.rows)
        firsts = edges_of(sizes)[:-1]
        if row_key is None:
            row_order = np.argsort(by_row[firsts])
            keys = samples.positions[order[cuts.parents[by_row[firsts]]]].astype(np.uint64)[row_order]
        else:  # Best-fit emits rows by length, and the rows of a long document are neighbours.
            row_order, keys = _shuffle_rows(len(sizes), row_key)

        picked = by_row[ranges(firsts[row_order], sizes[row_order])]
        parents, skips, lengths = order[cuts.parents[picked]], cuts.skips[picked], cuts.lengths[picked]
        starts, following = whole.locate(parents, skips, lengths)
        origins = samples.origins.take(parents, axis=0)
        origins[:, 2] += skips
        return Rows(whole.tokens, whole.labels, starts, lengths, following, origins, edges_of(sizes[row_order])), keys


def _order_chunks(samples: Samples, row_key: int | None) -> tuple[Rows, Array]:
    """They are rows already and need no padding, so once they are in order a rank uses them where they lie."""
    if (samples.positions[1:] < samples.positions[:-1]).any():
        samples = samples.take(stable_order(samples.positions))
    edges = edges_of_equal(samples.positions)
    if row_key is None:
        return Rows.of(samples.segments, samples.origins, edges), samples.positions[edges[:-1]].astype(np.uint64)
    order, keys = _shuffle_rows(len(edges) - 1, row_key)
    sizes = np.diff(edges)[order]
    samples = samples.take(ranges(edges[order], sizes))
    return Rows.of(samples.segments, samples.origins, edges_of(sizes)), keys


def _shuffle_rows(count: int, row_key: int) -> tuple[Array, Array]:
    """The rows in their new order, and their keys in that order."""
    keys = scramble(np.arange(count), row_key)
    order = np.argsort(keys)
    return order, keys[order]
