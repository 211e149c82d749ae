"""Doubts about a whole source, which show in most of its first records and not in any single one."""

from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from raypipe.chat.messages import SPELLINGS, is_message, usual_role
from raypipe.chat.reasoning import THINK_TAGS
from raypipe.chat.stored import decoded, first_of, strings_in
from raypipe.chat.unusable import unclear
from raypipe.config import SourceConfig
from raypipe.errors import DoubtError
from raypipe.formats.records import Kind
from raypipe.formats.tables.outlines import CONTENTS, OUTLINE, with_messages
from raypipe.formats.tables.roles import ANSWER_COLUMNS, LOSS_MASKS, PAIR_COLUMNS, TURN_ROLES, Roles, text_roles
from raypipe.tokenize.base import Tokenizer
from raypipe.tokenize.huggingface import HuggingFaceTokenizer

_TEXT_ROLES = ("text", "messages", "instruction", "output", *TURN_ROLES)
_LIST = r"""(?s)^\[(["'].*["'])?\]$"""


def layout_doubt(records: list[dict[str, Any]], roles: Roles) -> DoubtError | None:
    """Gives a doubt if the columns that were guessed leave out what another layout's columns hold.

    `records` are the first ones, with all their columns. The doubt's message goes on from the source's name.
    """
    chat = roles.main.get("messages")
    answers = [name for name in ANSWER_COLUMNS if name in roles.rivals and chat]
    if answers and _most([awaits_reply(decoded(record.get(chat or ""))) for record in records]):
        if {*PAIR_COLUMNS} <= {*answers}:
            reason = "beside the columns 'chosen' and 'rejected'. They look like preference pairs."
            return unclear(f"has chats that end before their reply, {reason}", **PAIR_COLUMNS, prompt=chat)
        reason = f"has chats that end before their reply, beside the column {answers[0]!r}."
        return unclear(reason, prompt=chat, completion=answers[0])
    others = [name for name in roles.rivals if name not in answers]
    if not (lost := [name for name in others if _most([_is_lost(record, name, roles) for record in records])]):
        return None
    if roles.kind == "text":
        reason = "has a column 'text' that lacks the 'output' beside it. To train on that text alone, set `text: text`."
        return unclear(reason, output="output")
    return unclear(
        f"is read from the columns {list(roles.main.values())}, so what {lost} hold would be left out. Name the "
        "columns to read, or join them with a transform.",
        ignore=lost,
    )


def _is_lost(record: dict[str, Any], name: str, roles: Roles) -> bool:
    value = decoded(record.get(name))
    if name in LOSS_MASKS:
        return isinstance(value, list) and bool(value)
    read = list(strings_in([decoded(record.get(column)) for column in roles.columns.values()]))
    if name == "text" and isinstance(value, str) and any(text in value for text in read if not usual_role(text)):
        return False  # It is the same example, as a template has rendered it.
    return not all(usual_role(text) or any(text in other for other in read) for text in strings_in(value))


def source_doubt(table: pa.Table, kind: Kind, source: SourceConfig, tokenizer: Tokenizer | None) -> DoubtError | None:
    """Gives a doubt about special tokens or about `chat`. `table` holds the first records, by role."""
    if kind == "texts" and _most(pc.match_substring_regex(table[text_roles(source, False)[-1]], _LIST).to_pylist()):
        return unclear("has strings that spell lists in the last of its `texts`. Parse them with a transform.")
    table = table.select([name for name in table.column_names if name in (*_TEXT_ROLES, OUTLINE, CONTENTS)])
    records = [dict(with_messages(record)) for record in table.to_pylist()]
    if kind in ("messages", "chat_pairs"):
        records = [{role: decoded(value) for role, value in record.items()} for record in records]
    if not isinstance(tokenizer, HuggingFaceTokenizer):
        return None
    meant = {*tokenizer.parsed_tokens(None, in_examples=kind != "text"), *(THINK_TAGS if kind != "text" else ())}
    controls = tuple(token for token in tokenizer.control_tokens if token not in meant)
    texts = [its for record in records if (its := list(strings_in([record.get(role) for role in _TEXT_ROLES])))]
    tokens = [_framing_token(its, controls) for its in texts]
    if source.special_tokens is None and _most(tokens):
        return unclear(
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
        return unclear(
            "has prompts of plain text, and the tokenizer has a chat template. Say whether each prompt is a user's "
            "turn for that template (true), or is trained as it stands (`chat: false`).",
            chat=not is_rendered,
        )
    return None


def _most(values: list[Any]) -> bool:
    return 2 * sum(map(bool, values)) > len(values)


def awaits_reply(chat: Any) -> bool:
    last = decoded(chat[-1]) if isinstance(chat, list) and chat else {}
    return is_message(last) and usual_role(str(first_of(last, *SPELLINGS["speaker"]))) in ("user", "tool")


def _framing_token(texts: list[str], controls: tuple[str, ...]) -> str | None:
    """A template leaves a control token at one end of its text. Prose that mentions one has it in the middle."""
    for text in texts:
        if text.startswith(controls) or text.endswith(controls):
            return next(token for token in controls if text.startswith(token) or text.endswith(token))
    return None
