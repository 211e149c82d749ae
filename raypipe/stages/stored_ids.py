"""Checking the token ids that files hold."""

import numpy as np

from raypipe.stages.context import TaskContext
from raypipe.stages.metadata import Metadata
from raypipe.util.arrays import Array, as_type, id_dtype, offsets_of, run_of
from raypipe.util.documents import NO_TARGET, Documents

_LARGEST_VOCABULARY = 2**21


def check_ids(documents: Documents, context: TaskContext, shards: Array, records: Array) -> Documents:
    """Gives them in the narrowest type that holds them."""
    metadata = context.metadata
    limit = len(metadata.tokenizer) if metadata.tokenizer else 2**63

    def largest_of(values: Array, least: int, lengths: Array, what: str, later: int = 0) -> int:
        low, high = int(values.min(initial=0)) if values.dtype.kind == "i" else 0, int(values.max(initial=0))
        if low < least or high >= limit:
            index = run_of(offsets_of(lengths), values.argmin() if low < least else values.argmax())
            cause = (
                f"the negative {what} {low}" if low < least else f"the {what} {high}, beyond the vocabulary of {limit}"
            )
            shard, record = int(shards[index]), int(records[index])
            is_table = bool(metadata.shards[shard].columns)
            advice = "Check " + "the source's dtype, and " * (not is_table) + "the tokenizer that made it."
            if record + later == metadata.shards[shard].num_samples:  # A dropped tail is no record.
                raise context.fault(shard, record, f"is followed by {cause}. {advice}")
            raise context.fault(shard, record + later, f"holds {cause}. {advice}")
        return high

    narrow, tokens = {}, documents.tokens
    if tokens.dtype != np.uint16 or limit < 2**16:
        largest = largest_of(tokens, 0, documents.lengths, "token id")
        if largest >= _LARGEST_VOCABULARY and not metadata.tokenizer:
            _refuse_misread(documents, metadata, shards)
        narrow["input_ids"] = as_type(tokens, id_dtype(largest))
    if (next_label := documents.segment_columns.get("next_label")) is not None:
        # What follows a chunk is the first token of the next one.
        later = int(len(shards) > 0 and metadata.shards[shards[0]].kind == "chunks")
        largest_of(next_label, NO_TARGET, np.ones(len(documents), np.int64), "token id", later)
    if (labels := documents.token_columns.get("labels")) is not None:
        largest = largest_of(labels, NO_TARGET, documents.lengths, "label")
        narrow["labels"] = as_type(labels, np.promote_types(id_dtype(largest), np.int32))
    return documents.with_token_columns(**narrow)


def _refuse_misread(documents: Documents, metadata: Metadata, shards: Array) -> None:
    """Two or four ids that are read as one number are nearly always huge. A few huge ids may be meant."""
    huge = np.diff(offsets_of(documents.tokens >= _LARGEST_VOCABULARY)[documents.offsets])
    for shard in np.flatnonzero(2 * np.bincount(shards, huge) > np.bincount(shards, documents.lengths)):
        raise metadata.shards[shard].file.fault(
            f"holds ids that no vocabulary has: most are over {_LARGEST_VOCABULARY:,}. Check the source's dtype, or "
            "the one that they were converted with. If they are right, set a pretokenized tokenizer and its vocab_size."
        )
