"""The last stage: documents to a block."""

from collections import Counter
from dataclasses import replace

import numpy as np

from raypipe.errors import StateError
from raypipe.pack.block import SOURCE_TOKENS, Block
from raypipe.pack.fitting import hide_ignored, split_at_delimiters, split_packed, train_on_bos
from raypipe.pack.packer import pack_rows
from raypipe.pack.repacking import rechunk, rejoin, unused
from raypipe.pack.sides import part_sides
from raypipe.plan.permutation import scramble
from raypipe.plan.tasks import seed_pass
from raypipe.sources.source import Source
from raypipe.stages.context import TaskContext
from raypipe.stages.remainders import Remainder, RemainderCache
from raypipe.stages.skipping import Faults, limit_skipping
from raypipe.util.arrays import Array
from raypipe.util.digest import derive_key
from raypipe.util.documents import NO_TARGET, Columns, Documents
from raypipe.util.report import Report

BySource = dict[int, Documents]


def pack(context: TaskContext, by_source: BySource) -> Block:
    task, metadata = context.task, context.metadata
    block = _pack_rest(context, by_source) if task.used else _to_block(context, fit(context, by_source))
    block = replace(block, report=replace(block.report, seconds=context.seconds))
    shared = _count_by_source(context, block) if metadata.config.sources_a_stream > 1 else {}
    if task.lengths_only:
        return replace(block, token_columns={}, segment_columns={}, row_columns=block.row_columns | shared)
    bos_ids = {metadata.encoder(source).ending_bos for source in metadata.sources} - {NO_TARGET}
    block = train_on_bos(part_sides(block, metadata.objective.sides), bos_ids)
    block.row_columns["targets"] = block.count_targets(metadata.config.batch.labels)
    block.row_columns.update(shared)
    return block


def _count_by_source(context: TaskContext, block: Block) -> Columns:
    """Sources without weights share their rows, so a rank cannot tell each one's tokens from a row's length."""
    sources = np.searchsorted(
        [its.stop for its in context.metadata.shard_ranges], block.segment_columns.get("shard", []), "right"
    )
    counts = np.zeros((len(block), len(context.metadata.sources)), np.int32)
    np.add.at(counts, (np.arange(len(block)).repeat(block.count_segments()), sources), block.lengths.astype(np.int32))
    return {SOURCE_TOKENS: counts}


def fit(context: TaskContext, by_source: BySource) -> Documents:
    """Gives the segments that go into rows."""
    sources = context.metadata.sources
    return Documents.join([_fit(context, sources[number], documents) for number, documents in by_source.items()])


def _to_block(context: TaskContext, documents: Documents) -> Block:
    task, config = context.task, context.metadata.config
    documents = limit_skipping(task, documents)
    if is_chunks := _holds_chunks(context):
        if task.used or context.seq_len != config.packing.first_len:
            documents = rechunk(documents, config.packing.first_len, context.seq_len, config.strategy)
        documents = documents if task.lengths_only else _split_documents(context, documents)
    else:
        documents = context.metadata.objective.arrange(documents, context.seq_len)
    documents = hide_ignored(documents, config.batch.ignore_index)
    return pack_rows(
        documents, context.seq_len * context.metadata.lines_a_row, config.strategy, is_chunks, task.row_seed
    )


def _pack_rest(context: TaskContext, by_source: BySource) -> Block:
    """Pack for each earlier length in turn, to learn what its rows have used, unless this process has done so before.

    Documents that no row has begun are fitted anew, so what was too long before may now be whole. The block's
    `left_out` corrects what was counted for them, and so may be negative.
    """
    task, is_chunks = context.task, _holds_chunks(context)
    everything = {
        number: replace(its, report=Report()).with_segment_columns(sample=its.segment_column("key"))
        for number, its in by_source.items()
    }

    def at(stage: int) -> TaskContext:
        return replace(context, task=replace(task, seq_len=task.used[stage][0], used=task.used[:stage]))

    def not_begun(left: Remainder) -> BySource:
        if not left.used:
            return everything
        if is_chunks:  # All of them are among the rests, as they are never left out, and several may have become one.
            return {}
        return {
            number: its.take(np.flatnonzero(~np.isin(its.segment_column("sample"), left.begun)))
            for number, its in everything.items()
        }

    left = (cache := RemainderCache(context, by_source.values())).recall()
    for stage in range(len(left.used), len(task.used)):
        block, rows = (
            _to_block(at(stage), _with_rests(fit(at(stage), not_begun(left)), left.rests)),
            task.used[stage][1],
        )
        if rows > len(block):
            raise StateError(
                f"The state has used {rows} rows of a window that has {len(block)}. Have a file's contents, or the "
                "code of a transform, changed since?"
            )
        samples = block.segment_columns["sample"]
        begun = np.union1d(samples[: block.row_offsets[rows]], left.begun)
        rests = unused(block, rows, np.isin(samples, begun) | is_chunks)
        left = Remainder(task.used[: stage + 1], begun, rests if is_chunks else split_packed(rejoin(rests)))
    cache.remember(left)
    block = _to_block(context, _with_rests(fit(context, whole := not_begun(left)), left.rests))
    counted = fit(at(len(task.used) - 1), whole).report.left_out
    return replace(block, report=block.report + Report(Counter({reason: -count for reason, count in counted.items()})))


def _with_rests(fitted: Documents, rests: Documents) -> Documents:
    return (
        Documents.join([fitted, rests])
        if len(rests)
        else fitted.with_segment_columns(sample=fitted.segment_column("sample"))
    )


def _holds_chunks(context: TaskContext) -> bool:
    metadata = context.metadata
    return metadata.encoder(metadata.sources[metadata.source_numbers[context.task.pieces.shards[0]]]).is_chunks


def _split_documents(context: TaskContext, chunks: Documents) -> Documents:
    """Divides each chunk at the delimiters of its source."""
    metadata = context.metadata
    if not len(chunks) or all(one.config.eos_id is None and one.config.bos_id is None for one in metadata.sources):
        return chunks
    owners, parts = np.array(metadata.source_numbers)[chunks.segment_column("shard")], []
    for number in np.unique(owners).tolist():
        config, is_own = metadata.sources[number].config, owners == number
        own = chunks if is_own.all() else chunks.take(np.flatnonzero(is_own))
        parts.append(split_at_delimiters(own, config.eos_id, config.bos_id))
    return replace(Documents.join(parts), report=chunks.report)


def _fit(context: TaskContext, source: Source, documents: Documents) -> Documents:
    """Makes one source's documents examples, and applies its `overlong` policy. Rows split what is still too long."""
    metadata = context.metadata
    objective, encoder, is_padded = metadata.objective, metadata.encoder(source), metadata.lines_a_row > 1
    if objective.is_seeded:
        documents = objective.perturb(documents, _seed_records(context, source, documents))
    if encoder.is_chunks:
        return documents
    examples = objective.examples(documents, encoder)
    needed = objective.widths(examples, is_padded)
    if (overlong := needed > context.seq_len).any():
        match metadata.overlong(source):
            case "truncate":
                examples = objective.truncate(examples, encoder, context.seq_len, is_padded)
            case "drop":
                examples = examples.without(overlong, "overlong")
            case "error":
                examples = _refuse_overlong(context, source, examples, needed)
    return objective.trainable(examples, encoder)


def _seed_records(context: TaskContext, source: Source, documents: Documents) -> Array:
    """Gives each document a seed from the pass, its file and its record. Validation always has the first pass's."""
    metadata = context.metadata
    seed = seed_pass(metadata.config.order, 0) if source.config.is_validation else context.task.pass_seed
    shards, owners = np.unique(documents.segment_column("shard"), return_inverse=True)
    keys = [derive_key(seed, "objective", metadata.shards[shard].file.name) for shard in shards.tolist()]
    return scramble(documents.segment_column("record").astype(np.uint64) + np.array(keys, np.uint64)[owners], 0)


def _refuse_overlong(context: TaskContext, source: Source, examples: Documents, lengths: Array) -> Documents:
    """Raises an error for the first example that is too long, unless the source skips bad records."""
    faults, overlong = Faults(source.config), lengths > context.seq_len
    where, policies = "", "truncate or drop" if context.metadata.objective.holds else "split, truncate or drop"
    if context.metadata.objective.sides > 1:
        where = " in one side" if context.metadata.lines_a_row > 1 else " in its two sides"
    for index in np.flatnonzero(overlong):
        shard, record = (int(examples.segment_columns[name][index]) for name in ("shard", "record"))
        reason = (
            f"has {lengths[index]} tokens{where}, more than packing.seq_len ({context.seq_len}). "
            f"Raise seq_len, or set overlong to {policies}."
        )
        if len(examples) > 1 and overlong.all() and not faults.skips:
            raise context.fault(shard, record, reason)  # Skipping would leave nothing, so it is not advised.
        faults.meet(context.fault(shard, record, reason), shard)
    return faults.added_to(examples.take(np.flatnonzero(~overlong)))
