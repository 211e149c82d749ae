"""Notices for a run that resumes from a version 1 state, where a record is now read differently than it was then."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from raypipe.tokenize.messages import Message, parse_json
from raypipe.tokenize.notices import Notices, UnusableError
from raypipe.tokenize.template import ChatTemplate, turn
from raypipe.util.documents import CORRECTED_IDS, CORRECTED_LABELS

SPELT_SPECIALS = "special tokens that a text spells stay text"
_OLD_ROLES = {"human": "user", "gpt": "assistant", "function_call": "assistant", "observation": "tool"}


def note_chat_ids(
    record: Mapping[str, str | None],
    now: tuple[list[Message], dict[str, Any]],
    text: str,
    template: ChatTemplate,
    special_pieces: Sequence[str],
    notices: Notices,
) -> None:
    """`now` is the messages and variables from which `text` was rendered."""
    if CORRECTED_IDS in notices.found or not record.get("messages"):
        return
    if any(piece in text for piece in special_pieces):
        notices.add(CORRECTED_IDS, SPELT_SPECIALS)
    with suppress(UnusableError):  # What was refused then is in no saved run.
        tools = parse_json(record.get("tools"))
        then = list(map(_as_it_was_read, parse_json(record["messages"]))), {"tools": tools} if tools else {}
        if then != now and template.render(*template.guard(list(then), parse=False)) != text:
            notices.add(CORRECTED_IDS, "more spellings of speakers, content, system prompts and tool calls are read")


def note_chat_labels(allowed: list[bool], closes_differently: bool, notices: Notices) -> None:
    """`allowed` tells, for each reply, whether its own flags let it be trained."""
    if not all(allowed):
        # A chat that is left with no target is no longer delivered.
        notices.add(CORRECTED_LABELS if any(allowed) else CORRECTED_IDS, "replies marked as untrained carry no loss")
    if closes_differently:
        notices.add(CORRECTED_LABELS, "replies are trained through the token that stops generation")


def _as_it_was_read(message: object) -> Message:
    if not isinstance(message, dict):
        raise UnusableError
    if "role" not in message:
        message = turn(_OLD_ROLES.get(message["from"]) or message["from"], message.get("value"))
    return message if message.get("content") is not None else message | {"content": ""}
