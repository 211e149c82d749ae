"""Checks that a template prints all that a chat holds, and divides a chat whose earlier reasoning it strips."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

from raypipe.chat.inventory import NO_MESSAGE, Item
from raypipe.chat.messages import REASONING, Message
from raypipe.chat.unusable import unclear
from raypipe.config import SourceConfig

Shown = Callable[[int, bool], frozenset[int] | None]
"""The items that the template shows of a chat's first messages, with or without the header of the next reply.

None if it refuses those messages.
"""


@dataclass
class ChatSegment:
    stop: int
    """How many of the chat's first messages it has."""
    replies: set[int]
    """The numbers of those that it trains."""
    needs_prompt: bool = False
    """Whether the template shows its last reply in another context than the one that the model has at inference."""


def plan_segments(
    messages: list[Message], items: list[Item], wanted: set[int], shown: Shown, source: SourceConfig
) -> tuple[list[ChatSegment], list[Item]]:
    """The segments that train each wanted reply once, and the items that are to be found in their text.

    A reply of which nothing is printed would be a lone stop token, so it is not trained.
    """
    whole = shown(len(messages), False)
    if whole is None or (len(whole) == len(items)):
        return [ChatSegment(len(messages), wanted)], items
    printed, must_divide = [], False
    for index, item in enumerate(items):
        is_reply = item.number != NO_MESSAGE and messages[item.number]["role"] == "assistant"
        if index in whole or not item.is_marked:
            printed.append(item)
        elif is_ignored(item, source) or (is_reply and REASONING in item.names and item.number not in wanted):
            continue
        elif not (is_reply and index in (shown(item.number + 1, False) or ())):
            refuse_lost(item)
        elif item.number in wanted and REASONING not in source.ignore:
            printed.append(item)
            must_divide = True
    wanted = wanted - ({item.number for item in items} - {item.number for item in printed})
    return _divide(messages, items, wanted, shown) if must_divide else [ChatSegment(len(messages), wanted)], printed


def _divide(messages: list[Message], items: list[Item], wanted: set[int], shown: Shown) -> list[ChatSegment]:
    """Goes from the last reply to the first. Each joins a later segment if that shows it as inference does."""
    numbers = {index: item.number for index, item in enumerate(items) if item.number != NO_MESSAGE}
    of_replies = {index for index, number in numbers.items() if messages[number]["role"] == "assistant"}

    def before(stop: int, found: frozenset[int] | None) -> set[int]:
        return {index for index in of_replies.intersection(found or ()) if numbers[index] < stop}

    segments: list[ChatSegment] = []
    for number in sorted(wanted, reverse=True):
        alone, prompt = shown(number + 1, False), shown(number, True)
        context = before(number, alone if prompt is None else prompt)
        needed = context | (before(number + 1, alone) - before(number, alone))
        last = segments[-1] if segments and not segments[-1].needs_prompt else None
        if last and before(number + 1, shown(last.stop, False)) == needed:
            last.replies.add(number)
        else:
            segments.append(ChatSegment(number + 1, {number}, before(number, alone) != context))
    return segments[::-1]


def is_ignored(item: Item, source: SourceConfig) -> bool:
    return any(name in source.ignore for name in item.names)


def refuse_lost(item: Item) -> NoReturn:
    place = "" if item.number == NO_MESSAGE else f" (message {item.number})"
    raise unclear(
        f"has {item.what}{place}, which the chat template leaves out in whole or in part. To train on it, give a "
        "template that prints it, as tokenizer.chat_template or chat_template_file.",
        ignore=[item.names[0]],
    )
