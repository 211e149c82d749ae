"""Pieces to a block, in three pure stages. Both engines run exactly these."""

from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from raypipe.arrays import Array, as_type, edges_of, id_dtype, ranges, run_of, run_sums, to_arrow
from raypipe.engine.survey import EXAMPLE_KINDS, Survey
from raypipe.errors import SampleError
from raypipe.pack.packer import Packer, Samples, fit_overlong, split_at_delimiters
from raypipe.pack.rows import Block
from raypipe.plan.tasks import Slice, Task
from raypipe.read.flat import TokenShard
from raypipe.read.source import READ_THREADS, Source
from raypipe.segments import NO_TARGET, Segments


@dataclass(frozen=True)
class Records:
    """What a task read from one source."""

    source: int
    content: pa.Table | Segments
    origins: Array
    positions: Array


def make_block(survey: Survey, task: Task, turn: AbstractContextManager[None] | None = None) -> Block:
    """`turn` is held while tokenizing."""
    records = read(survey, task)
    with turn or nullcontext():
        samples = tokenize(survey, records)
    del records
    return pack(survey, task, samples)


def read(survey: Survey, task: Task) -> list[Records]:
    pieces, picks = task.pieces, task.wanted.resolve(task.pieces.counts)
    piece_numbers, records = task.locate(picks.samples)
    origins = np.column_stack([pieces.shards[piece_numbers], records, np.zeros_like(records)])
    bounds = np.searchsorted(piece_numbers, np.arange(len(pieces) + 1))
    reads = _group_reads(survey, task, np.flatnonzero(np.diff(bounds)))

    def read_together(numbers: Array) -> pa.Table | Segments:
        mine = slice(bounds[numbers[0]], bounds[numbers[-1] + 1])
        shard, starts, counts = survey.shards[pieces.shards[numbers[0]]], pieces.starts[numbers], pieces.counts[numbers]
        if isinstance(shard, TokenShard):
            content = shard.read_pieces(starts, starts + counts)
        else:
            content = shard.read(int(starts[0]), int(starts[0] + counts[0]))
        if not np.array_equal(records[mine], stored := ranges(starts, counts)):
            kept = np.searchsorted(stored, records[mine])
            content = content.take(kept if isinstance(content, Segments) else to_arrow(kept))
        with naming_records(survey, origins[mine]):
            return _narrow(content, survey) if isinstance(content, Segments) else content

    if any(survey.shards[shard].file.scheme for shard in set(pieces.shards.tolist())):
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
    """The pieces of each read: all those of a local token file, and else one.

    Remote reads overlap, and a user's sampler may keep so little of each piece that they would not fit together.
    """
    reads = []
    for numbers in np.split(needed, np.flatnonzero(np.diff(task.pieces.shards[needed])) + 1) if len(needed) else []:
        shard = survey.shards[task.pieces.shards[numbers[0]]]
        together = isinstance(shard, TokenShard) and not shard.file.scheme and isinstance(task.wanted, Slice)
        reads += [numbers] if together else list(numbers[:, None])
    return reads


def tokenize(survey: Survey, read_records: list[Records]) -> list[Samples]:
    """Each source's samples as segments that are ready to pack."""
    result = []
    for records in read_records:
        source = survey.sources[records.source]
        samples = tokenize_records(survey, records)
        if source.kind == "chunks":
            samples = split_at_delimiters(samples, source.config.eos_id, source.config.bos_id)
        else:
            closing = len(survey.tokenizer.closing) if survey.tokenizer and source.kind == "text" else 0
            with naming_records(survey, samples.origins):
                samples = fit_overlong(samples, survey.config.packing.seq_len, survey.overlong(source), closing)
        result.append(without_untrained(samples, source))
    return result


def pack(survey: Survey, task: Task, samples: list[Samples]) -> Block:
    config = survey.config
    packer = Packer(config.packing.seq_len, config.strategy, config.batch.labels, config.batch.ignore_index)
    return packer.pack(Samples.join(samples), survey.shards[task.pieces.shards[0]].kind == "chunks", task.row_key)


def tokenize_records(survey: Survey, records: Records) -> Samples:
    """Whole samples as ids, with the empty ones left out."""
    if isinstance(records.content, Segments):
        segments = records.content
    else:
        parts, first = [], 0
        for batch in records.content.to_batches():
            with naming_records(survey, records.origins[first:]):
                parts.append(_encode(survey, batch))
            first += len(batch)
        segments = Segments.join(parts)
    return Samples(segments, records.origins, records.positions, Counter()).without(segments.lengths == 0, "empty")


def _encode(survey: Survey, batch: pa.RecordBatch) -> Segments:
    tokenizer, config = survey.tokenizer, survey.config.tokenizer
    assert tokenizer
    assert config
    if survey.chat and "messages" in batch.column_names:
        return survey.chat.encode(batch["messages"], batch["tools"])
    if "text" in batch.column_names:
        texts = tokenizer.encode_plain(batch["text"])
        return _emptied(tokenizer.frame(texts, config.add_bos, config.add_eos), texts.lengths == 0)

    # Encoded apart, as at inference, so that no token is part prompt and part completion.
    prompts, completions = tokenizer.encode_plain(batch["prompt"]), tokenizer.encode_plain(batch["completion"])
    pairs = Segments.join([prompts, completions]).take(np.arange(2 * len(batch)).reshape(2, -1).T.ravel())
    plain = Segments.whole(pairs.tokens, prompts.lengths + completions.lengths)
    opened = tokenizer.frame(plain, config.add_bos, add_eos=False).lengths - len(tokenizer.closing)
    examples = tokenizer.frame(plain, config.add_bos, config.add_eos)
    labels = examples.tokens.astype(np.promote_types(examples.tokens.dtype, np.int32))
    labels[ranges(examples.edges[:-1], opened - completions.lengths)] = NO_TARGET
    return _emptied(replace(examples, labels=labels), completions.lengths == 0)


def _emptied(segments: Segments, empty: Array) -> Segments:
    """A record with no text of its own is empty, whatever was put around it."""
    if not empty.any():
        return segments
    everything = np.arange(len(segments))
    return segments.cut(everything, np.zeros_like(everything), np.where(empty, 0, segments.lengths))


def without_untrained(samples: Samples, source: Source) -> Samples:
    """Leave out chats and completions that have no target, as when truncation took the whole reply."""
    segments = samples.segments
    if source.kind not in EXAMPLE_KINDS or segments.labels is None:
        return samples
    return samples.without(run_sums(segments.labels != NO_TARGET, segments.edges) == 0, "no_target")


def _narrow(segments: Segments, survey: Survey) -> Segments:
    """Check stored ids, and give them the narrowest type that holds them."""
    limit = len(survey.tokenizer) if survey.tokenizer else 2**63

    def largest_of(values: Array, least: int, lengths: Array, what: str) -> int:
        low, high = int(values.min(initial=0)) if values.dtype.kind == "i" else 0, int(values.max(initial=0))
        if low < least or high >= limit:
            index = run_of(edges_of(lengths), values.argmin() if low < least else values.argmax())
            cause = (
                f"the negative {what} {low}" if low < least else f"the {what} {high}, beyond the vocabulary of {limit}"
            )
            raise SampleError(index, f"holds {cause}. Check the source's dtype, and the tokenizer that made it.")
        return high

    tokens, labels = segments.tokens, segments.labels
    if tokens.dtype != np.uint16 or limit < 2**16:
        tokens = as_type(tokens, id_dtype(largest_of(tokens, 0, segments.lengths, "token id")))
    largest_of(segments.following, NO_TARGET, np.ones(len(segments), np.int64), "following token id")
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
