"""The causal objective: each token predicts the next one."""

from typing import Any

import numpy as np

from raypipe.config import Config, Overlong
from raypipe.errors import ConfigError
from raypipe.objectives.base import LaidOut, Objective
from raypipe.objectives.encoders import Chats, Chunks, Completions, RecordEncoder, StoredIds, Texts, is_chat
from raypipe.pack.fitting import split_packed, truncate
from raypipe.sources.source import Source
from raypipe.tokenize.base import Tokenizer
from raypipe.util.arrays import run_sums
from raypipe.util.documents import NO_TARGET, Documents

_ENCODERS: dict[str, type[RecordEncoder]] = {"chunks": Chunks, "tokens": StoredIds, "text": Texts}


class Causal(Objective):
    def choose_encoder(self, source: Source, tokenizer: Tokenizer | None) -> type[RecordEncoder]:
        return _ENCODERS.get(source.kind, Chats if is_chat(source, tokenizer) else Completions)

    def check(self, config: Config, encoder: RecordEncoder, overlong: Overlong) -> None:
        if encoder.has_examples and config.strategy == "concat" and overlong != "split":
            raise ConfigError(
                f"packing.strategy concat would cut the examples of source {encoder.source.name!r} between rows. "
                "Use best_fit, or allow it with `overlong: split` on the source."
            )

    def examples(self, documents: Documents, encoder: RecordEncoder) -> Documents:
        documents = split_packed(documents)
        if (bos := encoder.ending_bos) == NO_TARGET or "labels" in documents.token_columns:
            return documents
        is_opened = documents.tokens[documents.offsets[:-1]] == bos
        return documents.with_segment_columns(next_label=np.where(is_opened, bos, NO_TARGET))

    def truncate(self, examples: Documents, encoder: RecordEncoder, seq_len: int, is_padded: bool) -> Documents:
        return truncate(examples, seq_len, encoder.closing)

    def trainable(self, examples: Documents, encoder: RecordEncoder) -> Documents:
        """A chat or a completion may have no target, as when truncation took the whole reply."""
        if not encoder.has_examples:
            return examples
        targets = run_sums(examples.token_column("labels") != NO_TARGET, examples.offsets)
        return examples.without(targets == 0, "no_target")

    def arguments(self, batch: LaidOut) -> dict[str, Any]:
        arguments = {"input_ids": batch.inputs["input_ids"]}
        if batch.alignment != "none":
            arguments["labels"] = batch.labels
        if batch.alignment == "shifted":  # This key keeps transformers from shifting them again.
            arguments["shift_labels"] = batch.labels
        return arguments | batch.inputs
