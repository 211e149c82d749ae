"""Chats to ids, with labels on the assistant's replies through the tokens that stop them."""

import re
from bisect import bisect_left
from collections.abc import Mapping
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from raypipe.config import SourceConfig
from raypipe.config.tokenizer import RESERVED_TEMPLATE_VARIABLES
from raypipe.errors import ConfigError, SampleError
from raypipe.read.shard import pick
from raypipe.read.tables.outlines import CONTENTS, with_messages
from raypipe.tokenize.adapter import TemplateAdapter
from raypipe.tokenize.chat_vocabulary import ChatVocabulary, replaced
from raypipe.tokenize.huggingface import HuggingFaceTokenizer
from raypipe.tokenize.messages import Chat, Message, is_trained, read_chat
from raypipe.tokenize.notices import Notices, UnusableError
from raypipe.tokenize.replies import REMEDY, Reply, ReplyFinder
from raypipe.tokenize.stencils import Render, Rendering, Stencil, Stencils, fill
from raypipe.tokenize.template import ChatTemplate, Span, control, turn
from raypipe.util.digest import digest
from raypipe.util.documents import Documents

_CHATS_AT_ONCE = 256
_SAMPLE = [turn(role, f"Turn {number}.") for number, role in enumerate(["user", "assistant"] * 2)]


class ChatEncoder:
    def __init__(self, tokenizer: HuggingFaceTokenizer, variables: Mapping[str, Any]) -> None:
        if not tokenizer.chat_template:
            raise ConfigError(
                "A source holds chats, but the tokenizer has no chat template. "
                "Set tokenizer.chat_template or chat_template_file."
            )
        self._vocabulary = ChatVocabulary(tokenizer)
        encoder, names = self._vocabulary.encoder, self._vocabulary.named_tokens
        self.fingerprint = digest(
            tokenizer.chat_template, encoder.fingerprint, names, *([variables] if variables else [])
        )
        self._unread_variables = [name for name in variables if name not in tokenizer.chat_template]
        self._control_tokens = tokenizer.control_tokens
        self._template = ChatTemplate(tokenizer.chat_template, encoder.specials, {**names, **variables})
        self._adapter = TemplateAdapter(self._template)
        self._finder: ReplyFinder | None = None
        """None only for a template that marks its replies, and whose replies cannot be found in any other way."""
        self._marks_lack_closing = False
        try:
            self._examine_template(None if tokenizer.eos_id is None else control(tokenizer.eos_id))
        except UnusableError as error:
            raise ConfigError(f"The chat template cannot be used: a plain conversation {error}") from None
        self._stencils = Stencils(self._template, self._finder)

    def _examine_template(self, eos: str | None) -> None:
        text, marks = self._template.render_marked(_SAMPLE, {})
        try:
            finder = ReplyFinder(self._template, eos, self._adapter.sample_with_call())
            replies = finder.find(_SAMPLE, {}, text)
            self._finder = finder
        except UnusableError:
            if not self._template.is_marked:
                raise
            replies = []
        spans = marks if self._template.is_marked else [(reply.start, reply.stop) for reply in replies]
        shown = [re.findall(r"Turn \d", text[start:stop]) for start, stop in spans]
        # A template may mark only some replies, or one reply in several parts.
        if spans and list(filter(None, shown)) not in ([["Turn 1"], ["Turn 3"]], [["Turn 1"]], [["Turn 3"]]):
            raise UnusableError(f"does not show each reply once and apart from the other turns. {REMEDY}")
        self._vocabulary.try_pieces(text, spans)
        for start, end, stop, *_ in replies[:1] if ["Turn 1"] in shown else replies[1:]:
            overlapping = [last for first, last in marks if first < stop and last > start]
            self._marks_lack_closing = bool(overlapping) and (
                max(overlapping) < stop or end == stop == max(overlapping)
            )

    def encode(self, batch: pa.RecordBatch, source: SourceConfig, notices: Notices) -> Documents:
        """The batch has the columns that `read_chat` takes. An empty chat gives an empty segment."""
        if self._unread_variables and len(batch):
            notices.add(
                "unread template variable",
                f"is rendered by a chat template that never reads {self._unread_variables[0]!r}. "
                "Correct the name in tokenizer.chat_template_kwargs, or remove it.",
            )
        starts = range(0, max(len(batch), 1), _CHATS_AT_ONCE)
        parts = (self._encode(batch.slice(start, _CHATS_AT_ONCE), start, source, notices) for start in starts)
        return Documents.join(list(parts))

    def _encode(self, batch: pa.RecordBatch, first: int, source: SourceConfig, notices: Notices) -> Documents:
        render = partial(self._render, source)
        stencils, filled = self._encode_plain(batch, (source.train_on, source.special_tokens), render)
        others = np.flatnonzero([stencil is None for stencil in stencils])
        records, rendered = iter(pick(batch, others).to_pylist()), []
        for notices.index, stencil in enumerate(stencils, first):
            if stencil:
                for topic, message in stencil.notices.items():
                    notices.add(topic, message)
                continue
            try:
                rendered.append(render(with_messages(next(records)), notices)[:2])
            except UnusableError as error:
                raise SampleError(notices.index, str(error)) from None
        if filled is None:
            return self._vocabulary.encode(rendered)
        return replaced(filled, others, self._vocabulary.encode(rendered)) if rendered else filled

    def _encode_plain(
        self, batch: pa.RecordBatch, settings: object, render: Render
    ) -> tuple[list[Stencil | None], Documents | None]:
        """Each chat's stencil, and a document for each that is right if it has one."""
        if not (pieces := self._vocabulary.pieces):
            return [None] * len(batch), None
        stencils = self._stencils.find(batch, pieces.controls, settings, render)
        if not any(stencils):
            return stencils, None
        documents, is_sure = pieces.encode(fill(stencils, batch[CONTENTS]))
        return [stencil if sure else None for stencil, sure in zip(stencils, is_sure.tolist())], documents

    def _render(self, source: SourceConfig, record: Mapping[str, str | None], notices: Notices) -> Rendering:
        chat = read_chat(record, notices)
        if not chat.messages:
            return Rendering("", [], [], {})
        if reserved := RESERVED_TEMPLATE_VARIABLES & chat.variables.keys():
            raise UnusableError(f"has chat_template_kwargs that set {min(reserved)}, which raypipe sets. Remove it.")
        variables = {name: value for name, value in chat.variables.items() if value is not None}
        if chat.tools:
            variables["tools"] = self._adapter.adapt_tools(chat.tools, notices)
        unguarded = self._adapter.adapt(chat.messages, notices), variables
        messages, variables = (self._template.guard(part, source.special_tokens == "parse") for part in unguarded)
        text, marks = self._template.render_marked(messages, variables)
        spans = self._trained_spans(chat, messages, variables, text, marks, source, notices)
        return Rendering(text, spans, messages, variables)

    def _trained_spans(
        self,
        chat: Chat,
        messages: list[Message],
        variables: Mapping[str, Any],
        text: str,
        marks: list[Span],
        source: SourceConfig,
        notices: Notices,
    ) -> list[Span]:
        numbers = [number for number, message in enumerate(messages) if message["role"] == "assistant"]
        allowed = [is_trained(messages[number]) for number in numbers]
        if source.train_on == "all":
            replies = [] if all(allowed) else self._find(messages, variables, text)
            cuts = [span for reply, is_allowed in zip(replies, allowed) if not is_allowed for span in reply.spans]
            edges = [0, *chain.from_iterable(cuts), len(text)]
            return list(zip(edges[::2], edges[1::2]))
        first = max([chat.prompt_length, *(numbers[-1:] if source.train_on == "last" else [])])
        wanted = [is_allowed and number >= first for number, is_allowed in zip(numbers, allowed)]
        if self._template.is_marked:
            if self._marks_lack_closing:
                notices.add(
                    "no stop token",
                    "has a reply whose stop token is outside the chat template's {% generation %} block, so it does "
                    "not teach the model to stop. Move {% endgeneration %} behind that token.",
                )
            if all(wanted):
                return marks
            # A block belongs to the last reply that starts before its end.
            starts = [reply.start for reply in self._find(messages, variables, text)]
            return [mark for mark in marks if wanted[max(bisect_left(starts, mark[1]) - 1, 0)]]
        assert self._finder
        replies = [reply for reply, is_wanted in zip(self._find(messages, variables, text), wanted) if is_wanted]
        if replies and replies[-1].end == replies[-1].stop:
            notices.add(
                "no stop token",
                "ends in a reply after which the chat template prints no token, so that reply does not teach the model "
                "to stop. Give a tokenizer.chat_template that ends the chat with the model's stop token.",
            )
        return [span for reply in replies for span in reply.spans]

    def _find(self, messages: list[Message], variables: Mapping[str, Any], text: str) -> list[Reply]:
        if not self._finder:
            raise UnusableError(
                "is to be trained on some replies only, but which of the chat template's {% generation %} blocks are "
                "theirs is unclear. Make that choice in the template."
            )
        return self._finder.find(messages, variables, text)
