"""Suggesting settings from the values in a file. Training never does that, so each guess is shown to the user."""

import re
from contextlib import suppress
from typing import Any

import numpy as np

from raypipe.chat.messages import is_message
from raypipe.chat.stored import decoded
from raypipe.config import SourceConfig
from raypipe.errors import DataError
from raypipe.formats.registry import peek
from raypipe.formats.tables.roles import Shape, choose_roles
from raypipe.storage.files import File

Columns = dict[str, list[Any]]
"""For each column of a table, this has its first values that are not null. Nested ones are under their dotted paths."""

_RECORDS, _DEEPEST = 200, 3
_PROMPTS = "prompt", "instruction", "question", "problem", "query", "input"
_SIDES = [
    *(("chosen", "rejected"), ("Chosen", "Rejected"), ("accepted", "rejected"), ("chosen", "reject")),
    *(("preferred", "non_preferred"), ("preferred", "dispreferred")),
]
_REJECTED = re.compile(r"(?i)reject|(non_?|dis|un)preferred|negative|worse|(^|_)(los(er|ing)|bad)($|_)")
_SHAPES: dict[str, Shape] = {"list": "list", "object": "object"}
_PAIRS = [
    (prompt, completion)
    for prompt in _PROMPTS
    for completion in ("completion", "response", "answer", "solution", "output")
]
_TYPE_NAMES = {str: "string", bytes: "string", int: "integer", bool: "boolean", dict: "object"}
_CONTROL_TOKEN = re.compile(r"\s*(<[|｜][^<>\s]+[|｜]>|<s>|<bos>|<start_of_turn>|\[INST]|\[gMASK]|<BOS_TOKEN>)")
_LARGEST_VOCABULARY = 2**20


def peek_columns(file: File, format_name: str) -> Columns:
    """Gives nothing for a file that is no table, or is damaged. Opening the source will say what is wrong with it."""
    with suppress(DataError):
        return _columns_of(peek(file, _RECORDS, format_name))
    return {}


def _columns_of(records: list[dict[str, Any]], depth: int = 1) -> Columns:
    columns = {}
    for name in dict.fromkeys(name for record in records for name in record):
        columns[name] = values = [record[name] for record in records if record.get(name) is not None]
        if depth < _DEEPEST and all(isinstance(value, dict) for value in values):
            columns |= {f"{name}.{key}": inner for key, inner in _columns_of(values, depth + 1).items()}
    return columns


def type_name(values: list[Any]) -> str:
    if not values:
        return "null"
    if all(isinstance(value, list) for value in values):
        return f"list of {type_name(next(filter(None, values), []))}"
    return _TYPE_NAMES.get(type(values[0]), type(values[0]).__name__)


def guess_columns(columns: Columns, source: SourceConfig) -> dict[str, str]:
    """Gives the settings that name the columns to read, and none where the loader finds them itself, or none is fit."""
    present: dict[str, Shape] = {
        name: _SHAPES.get(type_name(its).split()[0], "scalar") for name, its in columns.items()
    }
    if choose_roles(source, present):
        return {}
    if pair := guess_pair(columns):
        return pair

    def longest_first(wanted: str) -> list[str]:
        names = [name for name, values in columns.items() if type_name(values) == wanted and not _REJECTED.search(name)]
        return sorted(names, key=lambda name: -len(str(columns[name])))

    strings = longest_first("string")
    chats = [
        name
        for name in [*longest_first("list of object"), *strings]
        if any(_is_chat(decoded(value)) for value in columns[name][:5])
    ]
    instruction = {"instruction": "instruction"} | ({"input": "context"} if "context" in strings else {})
    ids = [name for name in longest_first("list of integer") if "label" not in name and "mask" not in name]
    guesses = [
        *({"messages": name} for name in chats),
        *({"tokens": name} for name in ids if "token" in name or not strings),
        *(
            instruction | {"output": name}
            for name in ("response", "answer")
            if {"instruction", name} <= set(strings) and {"input", "context", "system"} & set(strings)
        ),
        *({"prompt": first, "completion": second} for first, second in _PAIRS if {first, second} <= set(strings)),
        *({"text": name} for name in strings),
    ]
    return guesses[0] if guesses else {}


def guess_pair(columns: Columns) -> dict[str, str]:
    """Gives the settings that read two columns as the sides of pairs, if their names differ as those of sides do."""
    turns = {name for name, values in columns.items() if type_name(values) in ("string", "object", "list of object")}
    for sides in [
        (name.replace(bad, good), name)
        for name in sorted(turns, key=lambda name: (len(name), name))
        for good, bad in _SIDES
        if bad in name
    ]:
        if turns.issuperset(sides):
            is_whole = all(_is_chat(value) and len(value) > 1 for value in columns[sides[0]])
            prompts = [
                name
                for name in (("prompt",) if is_whole else (*_PROMPTS, "conversations", "messages"))
                if name in turns
            ]
            return dict(zip(("chosen", "rejected", "prompt"), (*sides, *prompts)))
    return {}


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) and any(map(is_message, value[:1]))


def is_rendered(texts: list[Any]) -> bool:
    """Whether most of them start with what looks like a chat template's control token."""
    starts = [isinstance(text, str) and bool(_CONTROL_TOKEN.match(text)) for text in texts]
    return 2 * sum(starts) > len(starts)


def guess_dtype(file: File) -> str:
    """Two 16-bit ids read as one number are nearly always beyond any vocabulary."""
    is_wide = file.size % 4 == 0 and np.frombuffer(file.head(2**16), "<u4").max() < _LARGEST_VOCABULARY
    return "uint32" if is_wide else "uint16"
