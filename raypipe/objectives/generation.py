"""The objective of generation: prompts that a model is to go on from, for evaluation or reinforcement learning."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import pyarrow as pa
import pyarrow.compute as pc

from raypipe.chat.encoder import REFERENCE
from raypipe.chat.records import plain_prompts
from raypipe.config import Config, Overlong
from raypipe.formats.tables.roles import LABEL_COLUMNS, REASONING_COLUMNS
from raypipe.objectives.base import LaidOut, Objective, check_whole_examples, unsuited
from raypipe.objectives.encoders import Chats, Completions, RecordEncoder, is_chat
from raypipe.pack.fitting import without_spans
from raypipe.sources.source import Source
from raypipe.tokenize.base import Tokenizer
from raypipe.util.arrays import objects
from raypipe.util.documents import Documents

_STAND_IN = "\ufdd8"
"""A noncharacter. It is the reply of a record that has none, so that the record is read just as for training."""
_IN_JSON = f'"{_STAND_IN}"', r'^(|""|\[\])$'
"""The stand-in, and the pattern of a blank reply, where turns are JSON."""


@dataclass(frozen=True)
class Generating(Objective):
    pad_id: int | None = None

    holds = "prompts with their references"

    @classmethod
    def of(cls, config: Config, sources: Sequence[Source], tokenizer: Tokenizer | None) -> Self:
        return cls(tokenizer.eos_id if tokenizer else None)

    def choose_encoder(self, source: Source, tokenizer: Tokenizer | None) -> type[RecordEncoder]:
        if source.kind not in ("messages", "completions", "alpaca"):
            raise unsuited(source, "generation", "prompts or chats. Name their column, as in `prompt: question`")
        return ChatPrompts if is_chat(source, tokenizer) else PlainPrompts

    def check(self, config: Config, encoder: RecordEncoder, overlong: Overlong) -> None:
        check_whole_examples(self, config, encoder, overlong)

    def truncate(self, examples: Documents, encoder: RecordEncoder, seq_len: int, is_padded: bool) -> Documents:
        """A prompt keeps its end, which the model goes on from, and its BOS."""
        assert encoder.tokenizer
        has_bos = (examples.tokens[examples.offsets[:-1], None] == encoder.tokenizer.bos_id) & (seq_len > 1)
        return without_spans(examples, has_bos.astype(int), (examples.lengths[:, None] - seq_len).clip(0))

    def arguments(self, batch: LaidOut) -> dict[str, Any]:
        return {"input_ids": batch.inputs["input_ids"], "attention_mask": batch.inputs["attention_mask"].long()}


class Prompts(RecordEncoder):
    def _columns(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Labels and reasoning belong to the reply, so they are no concern of a prompt."""
        batch = batch.drop_columns(
            [name for name in (*LABEL_COLUMNS, *REASONING_COLUMNS) if name in batch.column_names]
        )
        for prompt, reply in ("prompt", "completion"), ("instruction", "output"):
            if reply in batch.column_names:
                stand_in, blank = _IN_JSON if self.source.kind == "messages" else (_STAND_IN, "^$")
                lacks = pc.and_(pc.match_substring_regex(batch[reply].fill_null(""), blank), batch[prompt].is_valid())
                filled = pc.if_else(lacks, pa.scalar(stand_in, pa.large_string()), batch[reply])
                batch = batch.set_column(batch.column_names.index(reply), reply, filled)
        return super()._columns(batch)

    def _with_references(self, prompts: Documents, replies: Sequence[Any]) -> Documents:
        references = objects([None if reply == _STAND_IN else reply for reply in replies])
        return replace(prompts, token_columns={"input_ids": prompts.tokens}, segment_columns={REFERENCE: references})


class PlainPrompts(Prompts, Completions):
    def encode(self, batch: pa.RecordBatch) -> Documents:
        batch = self._columns(batch)
        replies = batch["output" if "output" in batch.column_names else "completion"].to_pylist()
        return self._with_references(self._texts.encode_prompts(plain_prompts(batch, self.source.config)), replies)


class ChatPrompts(Prompts, Chats):
    form = "prompt"

    def encode(self, batch: pa.RecordBatch) -> Documents:
        prompts = super().encode(batch)
        return self._with_references(prompts, prompts.segment_columns[REFERENCE].tolist())
