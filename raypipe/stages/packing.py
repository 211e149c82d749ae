"""The last stage: documents to a block."""

from collections import Counter
from dataclasses import replace

import numpy as np

from raypipe.errors import StateError
from raypipe.pack.block import Block
from raypipe.pack.fitting import fit_overlong, hide_ignored, split_at_delimiters, split_packed, train_on_bos
from raypipe.pack.packer import pack_rows
from raypipe.pack.pairs import part_sides, room_needed, truncate_pairs, without_equal, without_untrained_side
from raypipe.pack.repacking import rechunk, rejoin, unused
from raypipe.sources.source import Source
from raypipe.stages.context import TaskContext
from raypipe.stages.metadata import EXAMPLE_KINDS, Metadata
from raypipe.stages.skipping import Faults, limit_skipping
from raypipe.util.arrays import Array, run_sums
from raypipe.util.documents import NO_TARGET, Documents

BySource = dict[int, Documents]


def pack(context: TaskContext, by_source: BySource) -> Block:
    task = context.task
    block = _pack_rest(context, by_source) if task.used else _to_block(context, fit(context, by_source))
    if task.lengths_only:
        return replace(block, token_columns={}, segment_columns={}, seconds=context.seconds)
    block = part_sides(block) if context.metadata.has_pairs else block
    metadata = context.metadata
    block = train_on_bos(block, {ending_bos(metadata, source) for source in metadata.sources} - {NO_TARGET})
    block.row_columns["targets"] = block.count_targets(context.metadata.config.batch.labels)
    return replace(block, seconds=context.seconds)


def fit(context: TaskContext, by_source: BySource) -> Documents:
    """The segments that go into rows."""
    sources = context.metadata.sources
    return Documents.join([_fit(context, sources[number], documents) for number, documents in by_source.items()])


def _to_block(context: TaskContext, documents: Documents) -> Block:
    task, config = context.task, context.metadata.config
    documents = limit_skipping(task, documents)
    if is_chunks := _holds_chunks(context):
        if task.used or context.seq_len != config.packing.first_len:
            documents = rechunk(documents, config.packing.first_len, context.seq_len, config.strategy)
        documents = documents if task.lengths_only else _split_documents(context, documents)
    documents = hide_ignored(documents, config.batch.ignore_index)
    return pack_rows(
        documents, context.seq_len * context.metadata.lines_a_row, config.strategy, is_chunks, task.row_seed
    )


def _pack_rest(context: TaskContext, by_source: BySource) -> Block:
    """Pack for each earlier length in turn, to learn what its rows have used.

    Documents that no row has begun are fitted anew, so what was too long before may now be whole. The block's
    `left_out` corrects what was counted for them, and so may be negative.
    """
    task = context.task

    def at(length: int, stages: int) -> TaskContext:
        return replace(context, task=replace(task, seq_len=length, used=task.used[:stages]))

    whole = {
        number: replace(its, left_out=Counter(), skipped=()).with_segment_columns(sample=its.segment_column("key"))
        for number, its in by_source.items()
    }
    rests = Documents.join([])
    for stage, (length, rows) in enumerate(task.used):
        block = _to_block(at(length, stage), _with_rests(fit(at(length, stage), whole), rests))
        if rows > len(block):
            raise StateError(f"The state has used {rows} rows of a window that has {len(block)}. Has the data changed?")
        samples = block.segment_columns["sample"]
        begun = np.union1d(samples[: block.row_offsets[rows]], rests.segment_column("sample"))
        if _holds_chunks(context):  # They are never left out, and several may have become one.
            rests, whole = unused(block, rows, np.ones(len(samples), bool)), {}
        else:
            rests = split_packed(rejoin(unused(block, rows, np.isin(samples, begun))))
            whole = {
                n: its.take(np.flatnonzero(~np.isin(its.segment_column("sample"), begun))) for n, its in whole.items()
            }
    block = _to_block(context, _with_rests(fit(context, whole), rests))
    left_out = Counter(block.left_out)
    left_out.subtract(fit(at(length, stage), whole).left_out)
    return replace(block, left_out=Counter({reason: count for reason, count in left_out.items() if count}))


def _with_rests(fitted: Documents, rests: Documents) -> Documents:
    return (
        Documents.join([fitted, rests])
        if len(rests)
        else fitted.with_segment_columns(sample=fitted.segment_column("sample"))
    )


def _holds_chunks(context: TaskContext) -> bool:
    return context.metadata.shards[context.task.pieces.shards[0]].kind == "chunks"


def _split_documents(context: TaskContext, chunks: Documents) -> Documents:
    """At the delimiters of each one's source."""
    metadata = context.metadata
    if not len(chunks) or all(one.config.eos_id is None and one.config.bos_id is None for one in metadata.sources):
        return chunks
    owners, parts = np.array(metadata.source_numbers)[chunks.segment_column("shard")], []
    for number in np.unique(owners).tolist():
        config, is_own = metadata.sources[number].config, owners == number
        own = chunks if is_own.all() else chunks.take(np.flatnonzero(is_own))
        parts.append(split_at_delimiters(own, config.eos_id, config.bos_id))
    return replace(Documents.join(parts), left_out=chunks.left_out, notices=chunks.notices)


def _fit(context: TaskContext, source: Source, documents: Documents) -> Documents:
    metadata, seq_len = context.metadata, context.seq_len
    if source.kind == "chunks":
        return documents
    if metadata.has_pairs:
        return _fit_pairs(context, source, documents)
    documents = split_packed(documents)
    if (bos := ending_bos(metadata, source)) != NO_TARGET and "labels" not in documents.token_columns:
        is_opened = documents.tokens[documents.offsets[:-1]] == bos
        documents = documents.with_segment_columns(next_label=np.where(is_opened, bos, NO_TARGET))
    closing = len(metadata.tokenizer.closing) if metadata.tokenizer and source.kind == "text" else 0
    if (policy := metadata.overlong(source)) == "error":
        documents = _refuse_overlong(context, source, documents, documents.lengths)
    return without_untrained(fit_overlong(documents, seq_len, policy, closing), source)


def ending_bos(metadata: Metadata, source: Source) -> int:
    """The BOS that ends a source's documents, if they open with one and have no EOS. Otherwise `NO_TARGET`."""
    if source.config.bos_id is not None:
        return source.config.bos_id
    tokenizer, config = metadata.tokenizer, metadata.config.tokenizer
    if source.kind not in ("text", "tokens") or not (tokenizer and config):
        return NO_TARGET
    before, after = tokenizer.affixes(tokenizer.adds_bos(config.add_bos), config.add_eos)
    return before[0] if before[:1] == [tokenizer.bos_id] and not after else NO_TARGET


def _fit_pairs(context: TaskContext, source: Source, pairs: Documents) -> Documents:
    pairs, policy, is_padded = without_equal(pairs), context.metadata.overlong(source), context.metadata.lines_a_row > 1
    if policy == "truncate":  # That may take all in which two sides differ.
        return without_equal(without_untrained_side(truncate_pairs(pairs, context.seq_len, is_padded)))
    needed = room_needed(pairs, is_padded)
    if policy == "drop":
        return without_untrained_side(pairs.without(needed > context.seq_len, "overlong"))
    return without_untrained_side(_refuse_overlong(context, source, pairs, needed))


def _refuse_overlong(context: TaskContext, source: Source, documents: Documents, lengths: Array) -> Documents:
    faults, overlong = Faults(source.config), lengths > context.seq_len
    where, policies = "", "split, truncate or drop"
    if context.metadata.has_pairs:
        where, policies = (
            " in one side" if context.metadata.lines_a_row > 1 else " in its two sides",
            "truncate or drop",
        )
    for index in np.flatnonzero(overlong):
        shard, record = (int(documents.segment_columns[name][index]) for name in ("shard", "record"))
        reason = (
            f"has {lengths[index]} tokens{where}, more than packing.seq_len ({context.seq_len}). "
            f"Raise seq_len, or set overlong to {policies}."
        )
        if len(documents) > 1 and overlong.all() and not faults.skips:
            raise context.fault(shard, record, reason)  # Skipping would leave nothing, so it is not advised.
        faults.meet(context.fault(shard, record, reason), shard)
    return faults.added_to(documents.take(np.flatnonzero(~overlong))) if faults.skipped else documents


def without_untrained(documents: Documents, source: Source) -> Documents:
    """Leave out chats and completions that have no target, as when truncation took the whole reply."""
    if source.kind not in EXAMPLE_KINDS:
        return documents
    targets = run_sums(documents.token_column("labels") != NO_TARGET, documents.offsets)
    return documents.without(targets == 0, "no_target")
