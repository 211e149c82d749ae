"""The last stage: documents to a block."""

import numpy as np

from raypipe.pack.block import Block
from raypipe.pack.fitting import fit_overlong, hide_ignored, split_at_delimiters
from raypipe.pack.packer import pack_rows
from raypipe.read.source import Source
from raypipe.stages.context import TaskContext
from raypipe.stages.metadata import EXAMPLE_KINDS
from raypipe.stages.skipping import Faults, limit_skipping
from raypipe.util.arrays import run_sums
from raypipe.util.documents import NO_TARGET, Documents


def pack(context: TaskContext, by_source: dict[int, Documents]) -> Block:
    metadata, task, config = context.metadata, context.task, context.metadata.config
    documents = hide_ignored(limit_skipping(task, fit(context, by_source)), config.batch.ignore_index)
    is_chunks = metadata.shards[task.pieces.shards[0]].kind == "chunks"
    block = pack_rows(documents, config.packing.seq_len, config.strategy, is_chunks, task.row_seed)
    block.row_columns["targets"] = block.count_targets(config.batch.labels)
    return block


def fit(context: TaskContext, by_source: dict[int, Documents]) -> Documents:
    """The segments that go into rows."""
    sources = context.metadata.sources
    return Documents.join([_fit(context, sources[number], documents) for number, documents in by_source.items()])


def _fit(context: TaskContext, source: Source, documents: Documents) -> Documents:
    metadata = context.metadata
    if source.kind == "chunks":
        return split_at_delimiters(documents, source.config.eos_id, source.config.bos_id)
    closing = len(metadata.tokenizer.closing) if metadata.tokenizer and source.kind == "text" else 0
    seq_len, policy = metadata.config.packing.seq_len, metadata.overlong(source)
    if policy == "error":
        documents = _refuse_overlong(context, source, documents, seq_len)
    return without_untrained(fit_overlong(documents, seq_len, policy, closing), source)


def _refuse_overlong(context: TaskContext, source: Source, documents: Documents, seq_len: int) -> Documents:
    faults, overlong = Faults(source.config), documents.lengths > seq_len
    for index in np.flatnonzero(overlong):
        shard, record = (int(documents.segment_columns[name][index]) for name in ("shard", "record"))
        reason = (
            f"has {documents.lengths[index]} tokens, more than packing.seq_len ({seq_len}). "
            "Raise seq_len, or set overlong to split, truncate or drop."
        )
        faults.meet(context.fault(shard, record, reason), shard)
    return faults.added_to(documents.take(np.flatnonzero(~overlong))) if faults.skipped else documents


def without_untrained(documents: Documents, source: Source) -> Documents:
    """Leave out chats and completions that have no target, as when truncation took the whole reply."""
    if source.kind not in EXAMPLE_KINDS:
        return documents
    targets = run_sums(documents.token_column("labels") != NO_TARGET, documents.offsets)
    return documents.without(targets == 0, "no_target")
