"""The first stage: a task's samples from their files, with stored ids checked and made narrow."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby
from typing import TypeGuard, cast

import numpy as np
import pyarrow as pa

from raypipe.arrays import Array, as_type, edges_of, id_dtype, ranges, run_of, to_arrow
from raypipe.engine.survey import Survey
from raypipe.errors import SampleError
from raypipe.pack.strategies import stable_order
from raypipe.plan.tasks import Slice, Task
from raypipe.read.chunks import ChunkShard
from raypipe.read.flat import TokenShard
from raypipe.read.shard import Shard
from raypipe.read.source import READ_THREADS
from raypipe.segments import NO_TARGET, Segments


@dataclass(frozen=True)
class Records:
    """What a task read from one source."""

    source: int
    content: pa.Table | Segments
    origins: Array
    positions: Array


def read(survey: Survey, task: Task) -> list[Records]:
    pieces, picks = task.pieces, task.wanted.resolve(task.pieces.counts)
    piece_numbers, records = task.locate(picks.samples)
    origins = np.column_stack([pieces.shards[piece_numbers], records, np.zeros_like(records)])
    bounds = np.searchsorted(piece_numbers, np.arange(len(pieces) + 1))
    reads = _group_reads(survey, task, np.flatnonzero(np.diff(bounds)))
    shards, stops = [survey.shards[number] for number in pieces.shards.tolist()], pieces.starts + pieces.counts
    if len(reads) == 1 and len(records) == pieces.counts.sum() and _is_plain(shards[0], task):
        order = stable_order(picks.positions)
        origins = origins.take(order, axis=0)
        chunks = ChunkShard.read_in_order(cast(list[ChunkShard], shards), pieces.starts, stops, order)
        source = survey.source_numbers[pieces.shards[0]]
        return [Records(source, _narrow(chunks, survey, origins), origins, picks.positions[order])]

    firsts = edges_of(pieces.counts)

    def read_together(numbers: Array) -> pa.Table | Segments:
        mine = slice(bounds[numbers[0]], bounds[numbers[-1] + 1])
        shard, starts, counts = shards[numbers[0]], pieces.starts[numbers], pieces.counts[numbers]
        if isinstance(shard, TokenShard):
            content = shard.read_pieces(cast(list[TokenShard], [shards[n] for n in numbers]), starts, stops[numbers])
        else:
            content = shard.read(int(starts[0]), int(starts[0] + counts[0]))
        if not np.array_equal(picks.samples[mine], stored := ranges(firsts[numbers], counts)):
            kept = np.searchsorted(stored, picks.samples[mine])
            content = content.take(kept if isinstance(content, Segments) else to_arrow(kept))
        return _narrow(content, survey, origins[mine]) if isinstance(content, Segments) else content

    if any(shard.file.scheme for shard in shards):
        with ThreadPoolExecutor(READ_THREADS, "raypipe-read") as pool:
            contents = list(pool.map(read_together, reads))
    else:
        contents = list(map(read_together, reads))

    by_source: dict[int, list[tuple[Array, pa.Table | Segments]]] = {}
    for numbers, content in zip(reads, contents):
        by_source.setdefault(survey.source_numbers[pieces.shards[numbers[0]]], []).append((numbers, content))
    result = []
    for source, group in by_source.items():
        mine, parts = slice(bounds[group[0][0][0]], bounds[group[-1][0][-1] + 1]), [content for _, content in group]
        joined = Segments.join(parts) if isinstance(parts[0], Segments) else pa.concat_tables(parts)
        result.append(Records(source, joined, origins[mine], picks.positions[mine]))
    return result


def _group_reads(survey: Survey, task: Task, needed: Array) -> list[Array]:
    """The pieces of each read: all those of a source's token files that are stored alike, and else one."""
    numbers = task.pieces.shards.tolist()
    kinds = {
        number: (survey.source_numbers[number], shard.storage)
        for number in set(numbers)
        if _reads_in_bulk(shard := survey.shards[number], task)
    }
    groups = groupby(needed.tolist(), lambda piece: kinds.get(numbers[piece], piece))
    return [np.array(list(pieces)) for _, pieces in groups]


def _reads_in_bulk(shard: Shard, task: Task) -> TypeGuard[TokenShard]:
    """Remote reads overlap, and a user's sampler may keep so little of each piece that they would not fit together."""
    return isinstance(shard, TokenShard) and not shard.file.scheme and isinstance(task.wanted, Slice)


def _is_plain(shard: Shard, task: Task) -> bool:
    """Whether chunks can be read straight to their shuffled places."""
    return isinstance(shard, ChunkShard) and not shard.has_labels and _reads_in_bulk(shard, task)


def _narrow(segments: Segments, survey: Survey, origins: Array) -> Segments:
    """Check stored ids, and give them the narrowest type that holds them."""
    limit = len(survey.tokenizer) if survey.tokenizer else 2**63

    def largest_of(values: Array, least: int, lengths: Array, what: str, later: int = 0) -> int:
        low, high = int(values.min(initial=0)) if values.dtype.kind == "i" else 0, int(values.max(initial=0))
        if low < least or high >= limit:
            index = run_of(edges_of(lengths), values.argmin() if low < least else values.argmax())
            cause = (
                f"the negative {what} {low}" if low < least else f"the {what} {high}, beyond the vocabulary of {limit}"
            )
            number, record, _ = origins[index].tolist()
            shard, advice = survey.shards[number], "Check the source's dtype, and the tokenizer that made it."
            if record + later == shard.num_samples:  # A dropped tail is no record.
                raise shard.fault(record, f"is followed by {cause}. {advice}")
            raise shard.fault(record + later, f"holds {cause}. {advice}")
        return high

    tokens, labels = segments.tokens, segments.labels
    if tokens.dtype != np.uint16 or limit < 2**16:
        tokens = as_type(tokens, id_dtype(largest_of(tokens, 0, segments.lengths, "token id")))
    # What follows a chunk is the first token of the next.
    largest_of(segments.following, NO_TARGET, np.ones(len(segments), np.int64), "token id", later=1)
    if labels is not None:
        largest = largest_of(labels, NO_TARGET, segments.lengths, "label")
        labels = as_type(labels, np.promote_types(id_dtype(largest), np.int32))
    return Segments(tokens, segments.lengths, labels, segments.following)


@contextmanager
def naming_records(survey: Survey, origins: Array) -> Iterator[None]:
    """Give a fault in one of these samples its file and record."""
    try:
        yield
    except SampleError as error:
        shard, record, _ = origins[error.index].tolist()
        raise survey.shards[shard].fault(record, error.reason) from None
