"""The second stage: records to whole documents of ids, with the empty ones left out."""

import numpy as np
import pyarrow as pa

from raypipe.stages.context import TaskContext
from raypipe.stages.metadata import Metadata
from raypipe.stages.reading import Records
from raypipe.util.arrays import Array, ranges
from raypipe.util.documents import NO_TARGET, Documents, gather_columns


def tokenize(context: TaskContext, by_source: dict[int, Records]) -> dict[int, Documents]:
    with context.all_cores():
        return {source: _to_documents(context, records) for source, records in by_source.items()}


def _to_documents(context: TaskContext, records: Records) -> Documents:
    if isinstance(records.content, Documents):
        documents = records.content
    else:
        parts, first = [], 0
        for batch in records.content.to_batches():
            context.check_cancelled()
            with context.naming_records(records.columns, first):
                parts.append(_encode(context.metadata, batch))
            first += len(batch)
        documents = Documents.join(parts)
    return documents.with_segment_columns(**records.columns).without(documents.lengths == 0, "empty")


def _encode(metadata: Metadata, batch: pa.RecordBatch) -> Documents:
    tokenizer, config = metadata.tokenizer, metadata.config.tokenizer
    assert tokenizer
    assert config
    if metadata.chat and "messages" in batch.column_names:
        return metadata.chat.encode(batch["messages"], batch["tools"])
    if "text" in batch.column_names:
        texts = tokenizer.encode_plain(batch["text"])
        return _emptied(tokenizer.frame(texts, config.add_bos, config.add_eos), texts.lengths == 0)

    # Encoded apart, as at inference, so that no token is part prompt and part completion.
    prompts, completions = tokenizer.encode_plain(batch["prompt"]), tokenizer.encode_plain(batch["completion"])
    pairs = Documents.join([prompts, completions]).take(np.arange(2 * len(batch)).reshape(2, -1).T.ravel())
    plain = Documents.of(pairs.tokens, prompts.lengths + completions.lengths)
    opened = tokenizer.frame(plain, config.add_bos, add_eos=False).lengths - len(tokenizer.closing)
    examples = tokenizer.frame(plain, config.add_bos, config.add_eos)
    labels = examples.tokens.astype(np.promote_types(examples.tokens.dtype, np.int32))
    labels[ranges(examples.offsets[:-1], opened - completions.lengths)] = NO_TARGET
    return _emptied(examples.with_token_columns(labels=labels), completions.lengths == 0)


def _emptied(documents: Documents, is_empty: Array) -> Documents:
    """A record with no text of its own is empty, whatever special tokens were put around it."""
    if not is_empty.any():
        return documents
    lengths = np.where(is_empty, 0, documents.lengths)
    return Documents(lengths, gather_columns(documents.token_columns, documents.offsets[:-1], lengths))
