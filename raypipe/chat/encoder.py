"""The encoder that turns batches of chats into ids and labels."""

import json
import marshal
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from raypipe.chat.holes import hole, spells_hole
from raypipe.chat.messages import read_messages
from raypipe.chat.pairs import read_sides
from raypipe.chat.records import Chat, depends_on_contents, read_chat
from raypipe.chat.rendering import ChatRenderer, Rendering, reference_of
from raypipe.chat.stencils import Stencil, Stencils, fill
from raypipe.chat.template import ChatTemplate, control
from raypipe.chat.tools import SAMPLE_TOOL
from raypipe.chat.unusable import naming_sample, refuse_unless_ignored
from raypipe.chat.vocabulary import ChatVocabulary
from raypipe.config import SourceConfig
from raypipe.errors import ConfigError, SampleError
from raypipe.formats.records import pick
from raypipe.formats.tables.outlines import CONTENTS, OUTLINE, with_messages
from raypipe.tokenize.huggingface import HuggingFaceTokenizer
from raypipe.util.arrays import Array, objects, offsets_of, string_array, take_rows
from raypipe.util.digest import digest
from raypipe.util.documents import Documents

RECORD_INDEX = "record_index"
"""A segment column: the place in the batch of the record that each segment came from."""
REFERENCE = "reference"
"""A segment column: the reply that was taken off each prompt, or None."""
Form = Literal["replies", "pair", "whole", "prompt"]
"""What a chat is rendered for: to be trained on, alone or as a side of a pair, to be read whole, or as a prompt."""
_BYTES_AT_ONCE = 2**19
_WITHOUT_REFERENCES = 2
"""The version of `marshal`'s format that has no references, so that equal values give equal bytes."""
Encoded = tuple[Array, Documents]
"""The place in the batch of each document's chat, and the documents."""


@dataclass(frozen=True)
class _RenderJob:
    """All that a chat's rendering depends on, besides the chat and the template."""

    source: SourceConfig
    parsed: frozenset[str]
    form: Form

    @cached_property
    def key(self) -> str:
        its = self.source
        return repr([self.form, its.train_on, its.special_tokens, its.ignore, its.roles, its.empty_replies])

    def render(self, renderer: ChatRenderer, chat: Chat) -> list[Rendering]:
        if not chat.messages:
            return []
        if self.form in ("replies", "pair"):
            return renderer.render(chat, self.source, self.parsed)
        return renderer.render_input(chat, self.source, self.parsed, as_prompt=self.form == "prompt")


class ChatEncoder:
    """Renders chats with a tokenizer's template, and tokenizes them. It uses stencils wherever those hold."""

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
        self._stencils = Stencils(self._vocabulary.passages.controls if self._vocabulary.passages else {})

    def _make_renderer(self, source: str, **defaults: Any) -> ChatRenderer:
        encoder, eos = self._vocabulary.encoder, self._tokenizer.eos_id
        template = ChatTemplate(
            source, encoder.specials, {**self._vocabulary.named_tokens, **defaults, **self._variables}
        )
        return ChatRenderer(template, encoder, None if eos is None else control(eos))

    @cached_property
    def _tool_renderer(self) -> ChatRenderer:
        """The renderer for chats with tools. Its samples have a tool, as a template for tools may fail without one."""
        source = self._tokenizer.tool_template
        return self._make_renderer(source, tools=[SAMPLE_TOOL]) if source else self._renderer

    def encode(self, batch: pa.RecordBatch, source: SourceConfig, form: Form = "replies") -> Documents:
        """Encodes a batch of records, which has the columns that `read_chat` takes.

        Each chat gives one or more segments, which may be empty. The segments of a pair's chosen side come before those
        of its rejected side.
        """
        for name in self._unread_variables if len(batch) else ():
            with naming_sample(0):
                reason = f"is rendered by a chat template that never reads {name!r} of tokenizer.chat_template_kwargs."
                refuse_unless_ignored(source, f"{reason} Correct the name, or remove it.", name)
        job = _RenderJob(source, self._tokenizer.parsed_tokens(source.special_tokens, in_examples=True), form)
        size = max(len(batch) * _BYTES_AT_ONCE // max(batch.nbytes, 1), 1)
        return Documents.join([self._encode(batch.slice(at, size), at, job) for at in range(0, len(batch) or 1, size)])

    def _encode(self, batch: pa.RecordBatch, first: int, job: _RenderJob) -> Documents:
        """Encodes each chat in the quickest of three ways that is right for it.

        Those are the stencil of its outline, the stencil of its shape, and rendering it alone. `places` count chats and
        not records, so a pair has two.
        """
        sides = 2 if job.form == "pair" else 1
        parts, references, is_left = list[Encoded](), np.full(len(batch), None), np.ones(sides * len(batch), bool)

        def keep(places: Array, found: Encoded | None) -> None:
            if found:
                parts.append((places[found[0]], found[1]))
                is_left[parts[-1][0]] = False

        if self._vocabulary.passages and OUTLINE in batch.column_names:
            keep(np.arange(len(batch)), self._fill(self._outline_stencils(batch, job), batch[CONTENTS]))
            if job.form == "prompt":
                references = _last_replies(batch, np.flatnonzero(~is_left), job.source)
        places = np.flatnonzero(is_left)
        chats, failure = _read_chats(pick(batch, places[::sides] // sides), job)
        if self._vocabulary.passages and chats:
            keep(places, self._fill(*self._shape_stencils(chats, job)))
        rendered, records = [], []
        for number in np.flatnonzero(is_left[places[: len(chats)]]).tolist():
            with naming_sample(first + int(places[number]) // sides):
                renderings = job.render(self._renderer_of(chats[number]), chats[number])
            rendered += [rendering[:2] for rendering in renderings] or [("", [])]
            records += [number] * (len(renderings) or 1)
        if failure:
            failure.index = first + int(places[len(chats)]) // sides
            raise failure
        if rendered or not parts:
            keep(places, (np.array(records, np.int64), self._vocabulary.encode(rendered)))

        indices, documents = np.concatenate([its for its, _ in parts]), Documents.join([its for _, its in parts])
        if len(parts) > 1:
            documents, indices = documents.take(indices.argsort(kind="stable")), np.sort(indices)
        if job.form in ("replies", "pair"):  # Only then may a chat give several segments.
            return documents.with_segment_columns(**{RECORD_INDEX: first + indices // sides})
        if job.form == "prompt":
            references[places] = objects(list(map(reference_of, chats)))
            return documents.with_segment_columns(**{REFERENCE: references})
        return documents

    def _renderer_of(self, chat: Chat) -> ChatRenderer:
        return self._tool_renderer if chat.tools else self._renderer

    def _outline_stencils(self, batch: pa.RecordBatch, job: _RenderJob) -> list[Stencil | None]:
        """Gives each plain chat the stencil of its outline, which is its messages without their contents.

        Records that agree in their outline and their other columns are read only once, with holes as contents.
        """
        names = [name for name in batch.column_names if name != CONTENTS and batch[name].null_count < len(batch)]
        rows = list(zip(*(batch[name].to_pylist() for name in names))) if OUTLINE in names else [()] * len(batch)
        by_row = {}
        for row, uses in Counter(rows).items():
            record = dict(zip(names, row))
            if record.get(OUTLINE) and self._stencils.is_wanted(key := (job.key, *record.items()), uses):
                self._stencils.known[key] = self._outline_stencil(record, job)
            by_row[row] = record.get(OUTLINE) and self._stencils.known.get(key)
        return [by_row[row] for row in rows]

    def _outline_stencil(self, record: dict[str, Any], job: _RenderJob) -> Stencil | None:
        turns = json.loads(record[OUTLINE])
        with suppress(SampleError):
            if not depends_on_contents(turns, record) and not spells_hole(record):
                chat = read_chat(with_messages({**record, CONTENTS: list(map(hole, range(len(turns))))}), job.source)
                return self._stencils.make(self._renderer_of(chat), chat, job.render)
        return None

    def _shape_stencils(self, chats: list[Chat], job: _RenderJob) -> tuple[list[Stencil | None], pa.Array]:
        shapes = [self._stencils.shape(self._renderer_of(chat), chat) for chat in chats]
        keys = [(job.key, marshal.dumps(tuple(shape.chat), _WITHOUT_REFERENCES)) for shape in shapes]
        places, by_key = dict(zip(keys, range(len(keys)))), {}
        for key, uses in Counter(keys).items():
            chat, shape = chats[places[key]], shapes[places[key]]
            if self._stencils.is_wanted(key, uses) and not spells_hole(chat):
                self._stencils.known[key] = self._stencils.make(self._renderer_of(chat), shape.chat, job.render)
            by_key[key] = self._stencils.known.get(key)
        offsets = offsets_of(np.array([len(shape.values) for shape in shapes]))
        try:
            values = string_array(list(chain.from_iterable(shape.values for shape in shapes)))
        except UnicodeEncodeError:  # Rendering tells which chat has a lone surrogate.
            return [], pa.nulls(0)
        return [by_key[key] for key in keys], pa.LargeListArray.from_arrays(offsets, values)

    def _fill(self, stencils: list[Stencil | None], values: pa.Array) -> Encoded | None:
        """Encodes those chats that have a stencil which holds for their values."""
        if not (self._vocabulary.passages and (filled := fill(stencils, values))):
            return None
        records, fragments = filled
        documents, is_sure = self._vocabulary.passages.encode(fragments)
        if is_sure.all():
            return records, documents
        kept = np.flatnonzero(~np.isin(records, records[~is_sure]))
        return records[kept], documents.take(kept)


def _read_chats(batch: pa.RecordBatch, job: _RenderJob) -> tuple[list[Chat], SampleError | None]:
    """Reads chats up to the first record that fails, and gives that record's error too.

    The error is not raised yet, because rendering may still refuse an earlier record.
    """
    chats, names = list[Chat](), batch.column_names
    try:
        for row in zip(*(column.to_pylist() for column in batch.columns)):
            record = with_messages(dict(zip(names, row)))
            chats += read_sides(record, job.source) if job.form == "pair" else [read_chat(record, job.source)]
    except SampleError as error:
        return chats, error
    return chats, None


def _last_replies(batch: pa.RecordBatch, places: Array, source: SourceConfig) -> Array:
    """Gives the last content of each of these plain chats that ends in a reply, and None for all other records."""
    contents, outlines = np.full(len(batch), None), take_rows(batch[OUTLINE], places).to_pylist()
    last_roles = {text: read_messages(json.loads(text), source)[-1]["role"] for text in set(outlines)}
    wanted = places[np.array([last_roles[text] == "assistant" for text in outlines], bool)]
    if len(wanted):
        lasts = batch[CONTENTS].offsets.to_numpy()[wanted + 1] - 1
        contents[wanted] = objects(take_rows(batch[CONTENTS].values, lasts).to_pylist())
    return contents
