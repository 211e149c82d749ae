"""Pieces to a block, in three pure stages. Both engines run exactly these."""

from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

import numpy as np
import pyarrow as pa

from raypipe.arrays import Array, ranges, run_sums
from raypipe.engine.reading import Records, naming_records, read
from raypipe.engine.survey import EXAMPLE_KINDS, Survey
from raypipe.pack.packer import Packer, Samples, fit_overlong, split_at_delimiters
from raypipe.pack.rows import Block
from raypipe.plan.tasks import Task
from raypipe.read.source import Source
from raypipe.segments import NO_TARGET, Segments

Check = Callable[[], None]
"""Called between parts of a long stage. It raises if the result is no longer wanted."""


def make_block(survey: Survey, task: Task, turn: AbstractContextManager[Check] | None = None) -> Block:
    """`turn` is held while tokenizing."""
    records = read(survey, task)
    with turn or nullcontext(lambda: None) as check:
        samples = tokenize(survey, records, check)
    del records
    return pack(survey, task, samples)


def tokenize(survey: Survey, read_records: list[Records], check: Check = lambda: None) -> list[Samples]:
    """Each source's samples as segments that are ready to pack."""
    result = []
    for records in read_records:
        source = survey.sources[records.source]
        samples = tokenize_records(survey, records, check)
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


def tokenize_records(survey: Survey, records: Records, check: Check = lambda: None) -> Samples:
    """Whole samples as ids, with the empty ones left out."""
    if isinstance(records.content, Segments):
        segments = records.content
    else:
        parts, first = [], 0
        for batch in records.content.to_batches():
            check()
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
