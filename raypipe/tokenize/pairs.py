"""Preference pairs to ids. Each side is encoded as a prompt with its completion, and the two become one document."""

import json
from collections.abc import Mapping
from itertools import takewhile
from typing import Any

import numpy as np
import pyarrow as pa

from raypipe.config import SourceConfig
from raypipe.errors import SampleError
from raypipe.tokenize.base import to_strings
from raypipe.tokenize.chat import ChatEncoder
from raypipe.tokenize.messages import Message, decoded, read_message, read_turns, text_of
from raypipe.tokenize.notices import Notices, UnusableError
from raypipe.tokenize.texts import TextEncoder
from raypipe.util.arrays import ranges, string_bytes
from raypipe.util.documents import CHOSEN_LENGTH, NO_TARGET, Documents
from raypipe.util.pairs import common_lengths, sides_of

_SIDES = "chosen", "rejected"
_NO_PROMPT = (
    "no prompt",
    "is a pair with no prompt, and its sides do not open alike. If a column holds the prompt, name it, as in "
    "`prompt: question`.",
)
_TELLING_LENGTH = 20
"""Replies may well start with a shorter prompt by chance."""


def encode_text_pairs(encoder: TextEncoder, batch: pa.RecordBatch, source: SourceConfig, notices: Notices) -> Documents:
    """Text shows no turns, so where there is no prompt, the tokens that open both sides stand for it."""
    pairs = _joined(*(encoder.encode_completions(batch["prompt"], batch[side]) for side in _SIDES))
    bare = np.flatnonzero(np.diff(string_bytes(batch["prompt"].fill_null(""))[1]) == 0)
    starts, lengths = (each[bare] for each in sides_of(pairs))
    common = common_lengths(pairs.tokens, starts, lengths)
    if source.train_on != "all":
        pairs.token_columns["labels"][ranges(starts.ravel(), common.repeat(2))] = NO_TARGET
    for index in bare[(common <= 1) & (lengths.min(axis=1) > 0)][:1].tolist():  # The one may be BOS.
        notices.add(*_NO_PROMPT, index)
    for first in batch[:1].to_pylist():
        prompt = first["prompt"] or ""
        if len(prompt) >= _TELLING_LENGTH and all((first[side] or "").startswith(prompt) for side in _SIDES):
            message = "is a pair whose sides repeat its prompt, which is then there twice. Drop it with a transform."
            notices.add("repeated prompt", message, 0)
    return pairs


def encode_chat_pairs(encoder: ChatEncoder, batch: pa.RecordBatch, source: SourceConfig, notices: Notices) -> Documents:
    parts = []
    for notices.index, record in enumerate(batch.to_pylist()):
        try:
            parts.append([json.dumps(turns) for turns in _divide(record, notices)])
        except UnusableError as error:
            raise SampleError(notices.index, str(error)) from None
    prompts, *sides = (to_strings([its[number] for its in parts]) for number in range(3))
    shared = batch.drop_columns(["prompt", *_SIDES]).append_column("prompt", prompts)
    return _joined(*(encoder.encode(shared.append_column("completion", side), source, notices) for side in sides))


def _joined(chosen: Documents, rejected: Documents) -> Documents:
    sides = Documents.join([chosen, rejected]).take(np.arange(2 * len(chosen)).reshape(2, -1).T.ravel())
    columns = sides.token_columns | {"labels": sides.token_columns["labels"].copy()}  # Arrow's memory is read-only.
    return Documents(chosen.lengths + rejected.lengths, columns, {CHOSEN_LENGTH: chosen.lengths})


def _divide(record: Mapping[str, str | None], notices: Notices) -> tuple[list[Message], list[Message], list[Message]]:
    """The turns that carry no loss, and those of each side that follow them."""
    prompt, chosen, rejected = (
        [read_message(decoded(turn), number, notices) for number, turn in enumerate(read_turns(record[role], speaker))]
        for role, speaker in [("prompt", "user"), ("chosen", "assistant"), ("rejected", "assistant")]
    )
    if not chosen or not rejected:
        return prompt, chosen, rejected
    befores = [_lacking(prompt, side, notices) for side in (chosen, rejected)]
    if prompt and befores == [prompt, prompt]:
        return prompt, chosen, rejected
    chosen, rejected = befores[0] + chosen, befores[1] + rejected
    if chosen[0]["role"] == "assistant" and chosen[0] != rejected[0]:
        notices.add(*_NO_PROMPT)
    # Equal sides keep their last turn, so that they are counted as equal and not as empty.
    common = len(list(takewhile(lambda both: both[0] == both[1], zip(chosen, rejected)))) - (chosen == rejected)
    return chosen[:common], chosen[common:], rejected[common:]


def _lacking(prompt: list[Message], side: list[Message], notices: Notices) -> list[Message]:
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
        message = (
            "is a pair of whole chats that do not hold its prompt, and the prompt is left out. If it belongs before "
            "them, join them with a transform."
        )
        notices.add("other prompt", message)
    return []


def _gist(message: Message) -> tuple[Any, str]:
    return message["role"], str(text_of(message["content"])).strip()
