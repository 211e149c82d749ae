"""What the columns of a fine-tuning record mean. Each one joins the example, or the source's `ignore` names it."""

import json
import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from itertools import chain
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from raypipe.chat.messages import SPELLINGS, Message, means_no, read_messages, usual_role
from raypipe.chat.parts import text_of
from raypipe.chat.stored import decoded, parse_json, strings_in
from raypipe.chat.tools import read_tools, without_added_nulls
from raypipe.chat.unusable import naming_sample, refuse_unless_ignored, unusable
from raypipe.config import SourceConfig
from raypipe.errors import DoubtError
from raypipe.formats.tables.outlines import CONTENTS, OUTLINE
from raypipe.formats.tables.roles import (
    CONTEXT_COLUMNS,
    INSTRUCTED,
    LABEL_COLUMNS,
    MEDIA_COLUMNS,
    SYSTEM_COLUMNS,
    TOOL_COLUMNS,
    TURN_ROLES,
    UNREAD_COLUMNS,
)
from raypipe.tokenize.base import to_strings
from raypipe.util.arrays import string_array

Record = Mapping[str, str | None]
"""Each column's text, by role. A column that is missing is null."""

_BESIDE = {*SYSTEM_COLUMNS, *CONTEXT_COLUMNS, *TOOL_COLUMNS, *UNREAD_COLUMNS}
_UNREAD_BY_ALPACA = [name for name in UNREAD_COLUMNS if name not in ("instruction", "history")]
TELLING_LENGTH = 20
"""A text that is shorter than this may well stand in another by chance."""
SPELLS_MESSAGES = r"""(?s)^\[?\s*\{.*["'](role|from)["']:\s*["'](assistant|gpt|user|human)["'].*\}\s*\]?\s*$"""


class Chat(NamedTuple):
    messages: list[Message]
    tools: Any
    variables: dict[str, Any]
    """The record's own `chat_template_kwargs`."""
    prompt_length: int
    """How many of the first messages are a prompt, whose replies carry no loss."""


def columns_to_encode(batch: pa.RecordBatch, main: Iterable[str], source: SourceConfig) -> pa.RecordBatch:
    """Checks the labels. Then it leaves out those, and the optional columns that are ignored or hold only nulls."""
    ignored = set(source.ignore) - {*TURN_ROLES, OUTLINE, CONTENTS}
    filled = [name for name in batch.column_names if name not in ignored and batch[name].null_count < len(batch)]
    for name in filter(filled.__contains__, LABEL_COLUMNS):
        _refuse_bad_label(batch[name], name, source)
    return batch.select([name for name in dict.fromkeys([*main, *filled]) if name not in LABEL_COLUMNS])


def _refuse_bad_label(labels: pa.Array, name: str, source: SourceConfig) -> None:
    for label in labels.unique().to_pylist():
        if means_no(value := decoded(label)):
            reason = (
                f"has the {name} {value!r}, which marks its completion as bad. Leave such records out with `where`, or "
                "name the column in `ignore` if it means something else."
            )
            wanted = _is_not_bad(name, value)
            where = f"({source.where}) and {wanted}" if source.where else wanted
            raise DoubtError(labels.to_pylist().index(label), reason, where=where)


def _is_not_bad(name: str, example: object) -> str:
    """Gives a condition that leaves out every bad label of the example's type, and keeps records with no label."""
    if isinstance(example, bool):
        return f"{name} is not false"
    if isinstance(example, str):
        return f"({name} is null or lower({name}) not in {(*SPELLINGS['no'], *SPELLINGS['bad'])})"
    return f"({name} is null or {name} not in (0, -1))"


def read_chat(record: Record, source: SourceConfig) -> Chat:
    """Reads a chat from `messages`, from `prompt` with `completion`, or from Alpaca's columns."""
    prompt: list[Message] = []
    if "output" in record:
        turns = read_messages(_alpaca_turns(record), source)
    elif record.get("completion") is not None:
        turns = read_turns(record["completion"], "assistant", source)
        prompt = with_context(read_turns(record.get("prompt"), "user", source), turns, record)
    elif isinstance(stored := decoded(parse_json(record.get("messages"))), list | None):
        turns = read_messages(stored or [], source)
    else:
        raise unusable("has no list of messages.")
    return chat_of(prompt, turns, record, source)


def chat_of(prompt: list[Message], turns: list[Message], record: Record, source: SourceConfig) -> Chat:
    """Joins the turns that were read from a record with its system prompt, its tools and its variables."""
    if not turns:
        return Chat([], None, {}, 0)
    messages, tools = prompt + turns, None
    if not _BESIDE.isdisjoint(record):
        for name in filter(record.get, SYSTEM_COLUMNS):
            _add_system(messages, name, record[name] or "", source)
        tools = next(filter(None, map(_tools_in, filter(None, map(record.get, TOOL_COLUMNS)))), None)
        unread = _UNREAD_BY_ALPACA if "output" in record else UNREAD_COLUMNS
        _refuse_unread(record, [*CONTEXT_COLUMNS, *unread], messages, source)
    for message in messages:
        if "tool_calls" in message:
            message["tool_calls"] = [without_added_nulls(call, tools) for call in message["tool_calls"]]
    variables = decoded(parse_json(record.get("chat_template_kwargs"))) or {}
    if not isinstance(variables, dict):
        raise unusable("has chat_template_kwargs that are no object of names and values.")
    return Chat(messages, tools, variables, len(messages) - len(turns))


@lru_cache(64)
def _tools_in(text: str) -> Any:
    """Records often have the same tools. They then share these objects, so nothing may change them."""
    return read_tools(parse_json(text))


def depends_on_contents(turns: list[Message], record: Record) -> bool:
    """Whether `read_chat` looks into the contents of these stored turns, which have only a speaker and a string."""
    roles = [usual_role(next(turn[key] for key in SPELLINGS["speaker"] if key in turn)) for turn in turns]
    others = (name for name in SYSTEM_COLUMNS if name != "system" or roles[0] in ("system", None))
    return "call" in roles or any(map(record.get, others))


def read_turns(text: str | None, role: str, source: SourceConfig) -> list[Message]:
    """The messages of a column that holds a text, a message or a chat."""
    value = parse_json(text)
    if isinstance(value, str):
        return [{"role": role, "content": value}] if value else []
    return read_messages(value if isinstance(value, list) else [] if value is None else [value], source)


def with_context(prompt: list[Message], others: list[Message], record: Record) -> list[Message]:
    """The prompt, with the record's input and context after its last question, unless the chat has them already."""
    if not any(map(record.get, CONTEXT_COLUMNS)):
        return prompt
    if not (added := _lacking(record, CONTEXT_COLUMNS, prompt + [one for one in others if one["role"] != "assistant"])):
        return prompt
    for number in reversed(range(len(prompt))):
        if prompt[number]["role"] == "user" and isinstance(asked := text_of(prompt[number]["content"]), str):
            return [*prompt[:number], prompt[number] | {"content": "\n\n".join([asked, *added])}, *prompt[number + 1 :]]
    return [*prompt, {"role": "user", "content": "\n\n".join(added)}]


def _alpaca_turns(record: Record) -> list[Message]:
    """The history, the instruction and the output. A record with no output has no turns."""
    if not record["output"]:
        return []
    history = decoded(parse_json(record.get("history"))) or []
    if not isinstance(history, list) or not all(
        isinstance(pair, list) and list(map(type, pair)) == [str, str] for pair in history
    ):
        raise unusable("has a history that is no list of [instruction, reply] pairs.")
    asked = [record["instruction"], record.get("input")]
    question = "\n\n".join(filter(None, [*asked, *_lacking(record, ["context"], asked)]))
    pairs = [*history, [question, record["output"]]]
    return [{"role": role, "content": text} for pair in pairs for role, text in zip(("user", "assistant"), pair)]


def _add_system(messages: list[Message], name: str, system: str, source: SourceConfig) -> None:
    first = messages[0]
    if first["role"] == "system" and not first["content"]:
        first["content"] = system
    elif first["role"] != "system" and (name == "system" or not _holds(messages, system)):
        messages.insert(0, {"role": "system", "content": system})
    elif not _holds(messages, system):
        refuse_unless_ignored(source, f"has a system turn and a {name!r} column that differ.", name, "system")


def _holds(example: Any, text: str) -> bool:
    return not text.strip() or any(text.strip() in other for other in strings_in(example))


def _lacking(record: Record, names: Iterable[str], example: Any) -> list[str]:
    """The texts of those of these columns that the example does not hold yet."""
    texts: list[str] = []
    for name in names:
        if not (text := record.get(name)) or not text.strip():
            continue
        if name in CONTEXT_COLUMNS and len(text.strip()) < TELLING_LENGTH:
            is_held = any(f"\n{text.strip()}\n" in f"\n{other}\n" for other in strings_in([example, texts]))
        else:
            is_held = _holds([example, texts], text)
        texts += [] if is_held else [text]
    return texts


def _refuse_unread(record: Record, names: Iterable[str], example: Any, source: SourceConfig) -> None:
    for name in filter(record.get, names):
        value = decoded(record[name]) if name not in CONTEXT_COLUMNS else record[name]
        if name in MEDIA_COLUMNS:
            if value and value is not True:
                refuse_unless_ignored(source, f"has a value in the column {name!r}, and raypipe reads only text.", name)
        elif "reason" in name and isinstance(value, str) and len(value.split()) == 1:
            continue  # One word, such as "on" or "high", is a mode and not reasoning.
        elif not all(_holds(example, text) for text in strings_in(value)):
            reason = f"has text in the column {name!r} that is no part of its example. A transform can join it."
            refuse_unless_ignored(source, reason, name, *["tools"] * (name in TOOL_COLUMNS))


def as_turns(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Turns each text into JSON, as a chat's turns are stored. A text that spells messages becomes those messages."""

    def as_turn(text: str | None) -> str | None:
        is_messages = text and re.match(SPELLS_MESSAGES, text) and not isinstance(decoded(text), str)
        return text if text is None or is_messages else json.dumps(text)

    for number, name in enumerate(batch.column_names):
        if name in TURN_ROLES:
            batch = batch.set_column(number, name, string_array(map(as_turn, batch[name].to_pylist())))
    return batch


def plain_prompts(batch: pa.RecordBatch, source: SourceConfig) -> pa.Array:
    """The prompts of examples that no template renders. Each other text that belongs there is a paragraph of its own.

    A prompt comes last, because its completion goes on from it. Alpaca's output starts a new paragraph.
    """
    for name in ("completion", "chosen") if source.chat is None else ():
        if name in batch.column_names:
            for index in pc.indices_nonzero(pc.match_substring_regex(batch[name], SPELLS_MESSAGES))[:1].to_pylist():
                raise DoubtError(
                    index,
                    f"has a string as `{name}` that spells messages, as Python prints them to CSV. Set `chat: true` on "
                    "the source to read them with a chat template, or `chat: false` to train on that text.",
                )
    if set(batch.column_names) <= set(TURN_ROLES):
        return batch["prompt"]
    prompts = []
    for index, record in enumerate(batch.to_pylist()):
        with naming_sample(index):
            prompts.append(_plain_prompt(record, source))
    return to_strings(prompts)


def _plain_prompt(record: Record, source: SourceConfig) -> str:
    if "output" in record:
        last, turns = "", [message["content"] for message in _alpaca_turns(record)[:-1]]
        before = [record.get("system"), *_lacking(record, SYSTEM_COLUMNS[1:], [record.get("system"), turns]), *turns]
        unread = _UNREAD_BY_ALPACA
    elif instruction := record.get(INSTRUCTED):
        last, unread = "", list(UNREAD_COLUMNS)
        before = [*_lacking(record, SYSTEM_COLUMNS, instruction), instruction]
        before += _lacking(record, CONTEXT_COLUMNS, instruction)
    else:
        last, unread = record["prompt"] or "", list(UNREAD_COLUMNS)
        before = [*_lacking(record, chain(SYSTEM_COLUMNS, reversed(CONTEXT_COLUMNS)), last)]
    prompt = "".join(f"{text}\n\n" for text in before if text) + last
    if any(answers := [record.get(name) for name in ("output", "completion", "chosen", "rejected")]):
        _refuse_unread(record, [*TOOL_COLUMNS, *unread], [prompt, answers], source)
    return prompt
