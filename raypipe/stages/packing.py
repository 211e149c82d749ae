"""The last stage: documents to a block."""

from raypipe.pack.block import Block
from raypipe.pack.fitting import fit_overlong, hide_ignored, split_at_delimiters
from raypipe.pack.packer import pack_rows
from raypipe.read.source import Source
from raypipe.stages.context import TaskContext
from raypipe.stages.metadata import EXAMPLE_KINDS
from raypipe.util.arrays import run_sums
from raypipe.util.documents import NO_TARGET, Documents


def pack(context: TaskContext, by_source: dict[int, Documents]) -> Block:
    metadata, task, config = context.metadata, context.task, context.metadata.config
    fitted = [_fit(context, metadata.sources[number], documents) for number, documents in by_source.items()]
    documents = hide_ignored(Documents.join(fitted), config.batch.ignore_index)
    is_chunks = metadata.shards[task.pieces.shards[0]].kind == "chunks"
    block = pack_rows(documents, config.packing.seq_len, config.strategy, is_chunks, task.row_seed)
    block.row_columns["targets"] = block.count_targets(config.batch.labels)
    return block


def _fit(context: TaskContext, source: Source, documents: Documents) -> Documents:
    metadata = context.metadata
    if source.kind == "chunks":
        return split_at_delimiters(documents, source.config.eos_id, source.config.bos_id)
    closing = len(metadata.tokenizer.closing) if metadata.tokenizer and source.kind == "text" else 0
    with context.naming_records(documents.segment_columns):
        documents = fit_overlong(documents, metadata.config.packing.seq_len, metadata.overlong(source), closing)
    return without_untrained(documents, source)


def without_untrained(documents: Documents, source: Source) -> Documents:
    """Leave out chats and completions that have no target, as when truncation took the whole reply."""
    if source.kind not in EXAMPLE_KINDS:
        return documents
    targets = run_sums(documents.token_column("labels") != NO_TARGET, documents.offsets)
    return documents.without(targets == 0, "no_target")
