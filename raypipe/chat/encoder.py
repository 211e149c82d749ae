"""Batches of chats to ids and labels."""

from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from raypipe.chat.records import Record, read_chat
from raypipe.chat.rendering import ChatRenderer, Rendering
from raypipe.chat.stencils import Render, Stencil, Stencils, fill
from raypipe.chat.template import ChatTemplate, control
from raypipe.chat.unusable import naming_sample, refuse_unless_ignored
from raypipe.chat.vocabulary import ChatVocabulary, replaced
from raypipe.config import SourceConfig
from raypipe.errors import ConfigError
from raypipe.formats.records import pick
from raypipe.formats.tables.outlines import CONTENTS, with_messages
from raypipe.tokenize.huggingface import HuggingFaceTokenizer
from raypipe.util.arrays import Array, objects, take_rows, to_numpy
from raypipe.util.digest import digest
from raypipe.util.documents import Documents

RECORD_INDEX = "record_index"
"""A segment column: the place in the batch of the record that each segment came from."""
REFERENCE = "reference"
"""A segment column: the reply that was taken off each prompt, or None."""
Form = Literal["replies", "whole", "prompt"]
"""What a chat is rendered for: to train its replies, to be read whole, or to be gone on from."""
_CHATS_AT_ONCE = 256
_SAMPLE_TOOL = {
    "type": "function",
    "function": {"name": "sample", "description": "Tool.", "parameters": {"type": "object", "properties": {}}},
}


class ChatEncoder:
    def __init__(self, tokenizer: HuggingFaceTokenizer, variables: Mapping[str, Any]) -> None:
        if not tokenizer.chat_template:
            raise ConfigError(
                "A source holds chats, but the tokenizer has no chat template. "
                "Set tokenizer.chat_template or chat_template_file."
            )
        self._tokenizer, self._variables, self._vocabulary = tokenizer, variables, ChatVocabulary(tokenizer)
        self.fingerprint = digest(
            tokenizer.chat_template, *self._vocabulary.identity, *([variables] if variables else [])
        )
        sources = tokenizer.chat_template + (tokenizer.tool_template or "")
        self._unread_variables = [name for name in variables if name not in sources]
        self._renderer = self._make_renderer(tokenizer.chat_template)
        self._vocabulary.try_passages(*self._renderer.sample)
        self._stencils = Stencils()

    def _make_renderer(self, source: str, **defaults: Any) -> ChatRenderer:
        encoder, eos = self._vocabulary.encoder, self._tokenizer.eos_id
        template = ChatTemplate(
            source, encoder.specials, {**self._vocabulary.named_tokens, **defaults, **self._variables}
        )
        return ChatRenderer(template, encoder, None if eos is None else control(eos))

    @cached_property
    def _tool_renderer(self) -> ChatRenderer:
        """A template that is only used with tools may fail without any, so its samples have one."""
        source = self._tokenizer.tool_template
        return self._make_renderer(source, tools=[_SAMPLE_TOOL]) if source else self._renderer

    def encode(self, batch: pa.RecordBatch, source: SourceConfig, form: Form = "replies") -> Documents:
        """The batch has the columns that `read_chat` takes. Each chat gives one segment or more. It may be empty."""
        for name in self._unread_variables if len(batch) else ():
            with naming_sample(0):
                reason = f"is rendered by a chat template that never reads {name!r} of tokenizer.chat_template_kwargs."
                refuse_unless_ignored(source, f"{reason} Correct the name, or remove it.", name)
        parsed = self._tokenizer.parsed_tokens(source.special_tokens, in_examples=True)
        render = partial(self._render, source, parsed, form)
        settings = repr(
            [form, source.train_on, source.special_tokens, source.ignore, source.roles, source.empty_replies]
        )
        starts = range(0, max(len(batch), 1), _CHATS_AT_ONCE)
        return Documents.join(
            [self._encode(batch.slice(at, _CHATS_AT_ONCE), at, settings, render, form) for at in starts]
        )

    def _encode(self, batch: pa.RecordBatch, first: int, settings: str, render: Render, form: Form) -> Documents:
        stencils, filled = self._encode_plain(batch, settings, render)
        others = np.flatnonzero([stencil is None for stencil in stencils])
        rendered, counts = [], np.ones(len(batch), np.int64)
        references = _last_contents(batch, [bool(one and one.has_reference) for one in stencils])
        for index, record in zip(others.tolist(), pick(batch, others).to_pylist()):
            with naming_sample(first + index):
                renderings = render(with_messages(record))
            rendered += [rendering[:2] for rendering in renderings] or [("", [])]
            if renderings:
                counts[index], references[index] = len(renderings), renderings[0].reference
        records = np.arange(len(batch)).repeat(counts)
        if filled is None:
            documents = self._vocabulary.encode(rendered)
        elif rendered:
            places = np.flatnonzero(np.isin(records, others))
            documents = replaced(filled.take(records), places, self._vocabulary.encode(rendered))
        else:
            documents = filled
        if form == "replies":  # Only then may a chat give several segments.
            return documents.with_segment_columns(**{RECORD_INDEX: first + records})
        return documents.with_segment_columns(**{REFERENCE: references}) if form == "prompt" else documents

    def _encode_plain(
        self, batch: pa.RecordBatch, settings: str, render: Render
    ) -> tuple[list[Stencil | None], Documents | None]:
        """Each chat's stencil, and a document for each that is right if it has one."""
        if not (passages := self._vocabulary.passages):
            return [None] * len(batch), None
        stencils = self._stencils.find(batch, passages.controls, settings, render)
        if not any(stencils):
            return stencils, None
        documents, is_sure = passages.encode(fill(stencils, batch[CONTENTS]))
        return [stencil if sure else None for stencil, sure in zip(stencils, is_sure.tolist())], documents

    def _render(self, source: SourceConfig, parsed: frozenset[str], form: Form, record: Record) -> list[Rendering]:
        chat = read_chat(record, source)
        if not chat.messages:
            return []
        renderer = self._tool_renderer if chat.tools else self._renderer
        if form == "replies":
            return renderer.render(chat, source, parsed)
        return renderer.render_input(chat, source, parsed, as_prompt=form == "prompt")


def _last_contents(batch: pa.RecordBatch, is_wanted: list[bool]) -> Array:
    """Gives the last content of each plain chat that is wanted, and None for the others."""
    contents, wanted = np.full(len(batch), None), np.flatnonzero(is_wanted)
    if len(wanted):
        lasts = to_numpy(batch[CONTENTS].offsets)[wanted + 1] - 1
        contents[wanted] = objects(take_rows(batch[CONTENTS].values, lasts).to_pylist())
    return contents
