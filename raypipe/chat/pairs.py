"""Preference pairs of chats: which turns are the prompt, and which belong to each side."""

from itertools import takewhile
from typing import Any

from raypipe.chat.messages import Message
from raypipe.chat.parts import text_of
from raypipe.chat.records import Chat, Record, chat_of, read_turns, with_context
from raypipe.chat.unusable import refuse_unless_ignored
from raypipe.config import SourceConfig
from raypipe.formats.tables.roles import PAIR_COLUMNS

NO_PROMPT = (
    "is a pair with no prompt, and its sides do not open alike. If a column holds the prompt, name it, as in "
    "`prompt: question`."
)


def read_sides(record: Record, source: SourceConfig) -> list[Chat]:
    """Gives the chosen chat and the rejected one."""
    prompt, *sides = divide_pair(record, source)
    return [chat_of(with_context(prompt, side, record), side, record, source) for side in sides]


def divide_pair(record: Record, source: SourceConfig) -> tuple[list[Message], list[Message], list[Message]]:
    """Gives the turns that carry no loss, and the turns of each side that follow them."""
    chosen, rejected = (read_turns(record[side], "assistant", source) for side in PAIR_COLUMNS)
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
        refuse_unless_ignored(source, NO_PROMPT, "prompt")
    # Equal sides keep their last turn, so that they are counted as equal and not as empty.
    common = len(list(takewhile(lambda both: both[0] == both[1], zip(chosen, rejected)))) - (chosen == rejected)
    return chosen[:common], chosen[common:], rejected[common:]


def _lacking(prompt: list[Message], side: list[Message], source: SourceConfig) -> list[Message]:
    """Gives the turns of a prompt that go before a side. A side that is a whole chat has some or all of them itself."""
    if side[0]["role"] == "assistant" and prompt[:1] and prompt[0]["role"] != "assistant":
        return prompt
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
