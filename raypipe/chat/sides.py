"""Preference pairs to ids. Each side is encoded as a prompt with its completion, and the two become one document."""

import json
from itertools import takewhile
from typing import Any

import numpy as np
import pyarrow as pa

from raypipe.chat.encoder import RECORD_INDEX, ChatEncoder
from raypipe.chat.messages import Message
from raypipe.chat.parts import text_of
from raypipe.chat.records import Record, plain_prompts, read_turns, with_context
from raypipe.chat.unusable import naming_sample, refuse_unless_ignored
from raypipe.config import SourceConfig
from raypipe.errors import DoubtError
from raypipe.tokenize.base import to_strings
from raypipe.tokenize.texts import TextEncoder
from raypipe.util.arrays import ranges, string_bytes
from raypipe.util.documents import CHOSEN_LENGTH, NO_TARGET, Documents
from raypipe.util.pairs import common_lengths, sides_of

_SIDES = "chosen", "rejected"
_NO_PROMPT = (
    "is a pair with no prompt, and its sides do not open alike. If a column holds the prompt, name it, as in "
    "`prompt: question`."
)
_TELLING_LENGTH = 20
"""Replies may well start with a shorter prompt by chance."""


def encode_text_pairs(encoder: TextEncoder, batch: pa.RecordBatch, source: SourceConfig) -> Documents:
    """Text shows no turns, so where there is no prompt, the tokens that open both sides stand for it."""
    prompts = plain_prompts(batch, source)
    pairs = _joined(*(encoder.encode_completions(prompts, side) for side in _without_repeated_prompt(batch)))
    bare = np.flatnonzero(np.diff(string_bytes(prompts.fill_null(""))[1]) == 0)
    starts, lengths = (each[bare] for each in sides_of(pairs))
    common = common_lengths(pairs.tokens, starts, lengths)
    if source.train_on != "all":
        pairs.token_columns["labels"][ranges(starts.ravel(), common.repeat(2))] = NO_TARGET
    # Both sides may start with BOS, so one shared token is not a shared prompt.
    for index in bare[(common <= 1) & (lengths.min(axis=1) > 0)][:1].tolist():
        with naming_sample(index):
            refuse_unless_ignored(source, _NO_PROMPT, "prompt")
    return pairs


def _without_repeated_prompt(batch: pa.RecordBatch) -> list[pa.Array]:
    """The two sides. Where both start with the prompt, they are whole texts, and the prompt is needed only once."""
    prompts, *sides = (batch[name].fill_null("").to_pylist() for name in ("prompt", *_SIDES))
    skips = [
        len(prompt) * (len(prompt) >= _TELLING_LENGTH and chosen.startswith(prompt) and rejected.startswith(prompt))
        for prompt, chosen, rejected in zip(prompts, *sides)
    ]
    if not any(skips):
        return [batch[name] for name in _SIDES]
    return [to_strings([text[skip:] for text, skip in zip(side, skips)]) for side in sides]


def encode_chat_pairs(encoder: ChatEncoder, batch: pa.RecordBatch, source: SourceConfig) -> Documents:
    parts = []
    for index, record in enumerate(batch.to_pylist()):
        with naming_sample(index):
            parts.append([json.dumps(turns) for turns in _divide(record, source)])
    prompts, *texts = (to_strings([its[number] for its in parts]) for number in range(3))
    shared = batch.drop_columns(["prompt", *_SIDES]).append_column("prompt", prompts)
    sides = [encoder.encode(shared.append_column("completion", side), source) for side in texts]
    for records in (side.segment_columns[RECORD_INDEX] for side in sides):
        for index in records[1:][np.diff(records) == 0][:1]:
            reason = "is a pair with several replies in one side, and the chat template strips the earlier reasoning."
            raise DoubtError(index, reason, ignore=["reasoning"])
    return _joined(*sides)


def _joined(chosen: Documents, rejected: Documents) -> Documents:
    sides = Documents.join([chosen, rejected]).take(np.arange(2 * len(chosen)).reshape(2, -1).T.ravel())
    columns = sides.token_columns | {"labels": sides.token_columns["labels"].copy()}  # Arrow's memory is read-only.
    return Documents(chosen.lengths + rejected.lengths, columns, {CHOSEN_LENGTH: chosen.lengths})


def _divide(record: Record, source: SourceConfig) -> tuple[list[Message], list[Message], list[Message]]:
    """The turns that carry no loss, and those of each side that follow them."""
    chosen, rejected = (read_turns(record[side], "assistant", source) for side in _SIDES)
    prompt = with_context(read_turns(record["prompt"], "user", source), chosen, record)
    if prompt[-1:] in (chosen, rejected):  # The prompt is a whole chat that ends with one of the sides.
        prompt = prompt[:-1]
    if not chosen or not rejected:
        return prompt, chosen, rejected
    befores = [_lacking(prompt, side, source) for side in (chosen, rejected)]
    if prompt and befores == [prompt, prompt]:
        return prompt, chosen, rejected
    chosen, rejected = befores[0] + chosen, befores[1] + rejected
    if chosen[0]["role"] == "assistant" and chosen[0] != rejected[0]:
        refuse_unless_ignored(source, _NO_PROMPT, "prompt")
    # Equal sides keep their last turn, so that they are counted as equal and not as empty.
    common = len(list(takewhile(lambda both: both[0] == both[1], zip(chosen, rejected)))) - (chosen == rejected)
    return chosen[:common], chosen[common:], rejected[common:]


def _lacking(prompt: list[Message], side: list[Message], source: SourceConfig) -> list[Message]:
    """The turns of a prompt that go before a side. A side that is a whole chat has some or all of them itself."""
    asked, said = list(map(_gist, prompt)), list(map(_gist, side))
    if not prompt or (side[0]["role"] == "assistant" and asked != said[: len(asked)]):
        return prompt
    for start in range(len(asked)):
        if asked[start:] == said[: len(asked) - start]:
            return prompt[:start]
    if side[0]["role"] not in ("system", prompt[-1]["role"]):  # It goes on from where the prompt ends.
        return prompt
    if any(turn not in said for turn in asked):
        reason = (
            "is a pair of whole chats that do not hold its prompt. If the prompt belongs before them, join them with a "
            "transform."
        )
        refuse_unless_ignored(source, reason, "prompt")
    return []


def _gist(message: Message) -> tuple[Any, str]:
    return message["role"], str(text_of(message["content"])).strip()
