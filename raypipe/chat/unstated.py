"""Doubts about a whole source, which show in most of its first records and not in any single one."""

from typing import Any

import pyarrow as pa

from raypipe.chat.messages import SPELLINGS, is_message, usual_role
from raypipe.chat.reasoning import THINK_TAGS
from raypipe.chat.stored import decoded, first_of, strings_in
from raypipe.chat.unusable import UnclearError
from raypipe.config import SourceConfig
from raypipe.formats.records import Contents, Kind
from raypipe.formats.tables.columns import Table
from raypipe.formats.tables.outlines import CONTENTS, OUTLINE, with_messages
from raypipe.formats.tables.roles import PAIR_COLUMNS, TURN_ROLES
from raypipe.tokenize.base import Tokenizer
from raypipe.tokenize.huggingface import HuggingFaceTokenizer

_TEXT_ROLES = ("text", "messages", "instruction", "output", *TURN_ROLES)


def source_doubt(
    table: pa.Table, kind: Kind, source: SourceConfig, tokenizer: Tokenizer | None, contents: Contents
) -> UnclearError | None:
    """`table` holds the first records. The doubt's message goes on from the source's name."""
    table = table.select([name for name in table.column_names if name in (*_TEXT_ROLES, OUTLINE, CONTENTS)])
    records = [dict(with_messages(record)) for record in table.to_pylist()]
    if kind in ("messages", "chat_pairs"):
        records = [{role: decoded(value) for role, value in record.items()} for record in records]
    if isinstance(contents, Table) and contents.roles.has_unread_sides and _most([*map(_awaits_reply, records)]):
        return UnclearError(
            "has chats that end before their reply, beside the columns 'chosen' and 'rejected'. They look like "
            "preference pairs.",
            **PAIR_COLUMNS,
            prompt=contents.columns["messages"],
        )
    if not isinstance(tokenizer, HuggingFaceTokenizer):
        return None
    meant = {*tokenizer.parsed_tokens(None, in_examples=kind != "text"), *(THINK_TAGS if kind != "text" else ())}
    controls = tuple(token for token in tokenizer.control_tokens if token not in meant)
    texts = [its for record in records if (its := list(strings_in([record.get(role) for role in _TEXT_ROLES])))]
    tokens = [_framing_token(its, controls) for its in texts]
    if source.special_tokens is None and _most(tokens):
        return UnclearError(
            f"has records that open or close with a special token, such as {next(filter(None, tokens))}, as text does "
            "that a chat template has already rendered. Say whether they become that token (parse), or stay ordinary "
            "text (`special_tokens: text`).",
            special_tokens="parse",
        )
    prompts = [
        prompt.strip() for record in records if kind in ("completions", "pairs") and (prompt := record["prompt"])
    ]
    is_rendered = _most([any(token in prompt for token in controls) for prompt in prompts])
    if source.chat is None and tokenizer.chat_template and prompts and not (is_rendered and source.special_tokens):
        return UnclearError(
            "has prompts of plain text, and the tokenizer has a chat template. Say whether each prompt is a user's "
            "turn for that template (true), or is trained as it stands (`chat: false`).",
            chat=not is_rendered,
        )
    return None


def _most(values: list[Any]) -> bool:
    return 2 * sum(map(bool, values)) > len(values)


def _awaits_reply(record: dict[str, Any]) -> bool:
    last = chat[-1] if isinstance(chat := record["messages"], list) and chat else {}
    return is_message(last) and usual_role(str(first_of(last, *SPELLINGS["speaker"]))) in ("user", "tool")


def _framing_token(texts: list[str], controls: tuple[str, ...]) -> str | None:
    """A template leaves a control token at one end of its text. Prose that mentions one has it in the middle."""
    for text in texts:
        if text.startswith(controls) or text.endswith(controls):
            return next(token for token in controls if text.startswith(token) or text.endswith(token))
    return None
