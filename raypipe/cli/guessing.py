"""Suggesting settings from the values in a file. Training never does that, so each guess is shown to the user."""

import re
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from raypipe.errors import DataError
from raypipe.read.detect import FINDERS, format_by_magic, format_by_name, open_finder
from raypipe.read.storage.compression import open_stream
from raypipe.read.storage.files import File
from raypipe.read.tables import arrow
from raypipe.read.tables.roles import USUAL_COLUMNS
from raypipe.read.tables.strings import to_values
from raypipe.tokenize.messages import decoded, is_message

Columns = dict[str, list[Any]]
"""For each column of a table, its first values that are not null. Nested ones are under their dotted paths."""

_RECORDS, _DEEPEST = 200, 3
_PROMPTS = "prompt", "instruction", "question", "problem", "query", "input"
_SIDES = [(form.format("chosen"), form.format("rejected")) for form in ("{}", "{}_response", "response_{}", "text_{}")]
_PAIRS = [
    (prompt, completion)
    for prompt in _PROMPTS
    for completion in ("completion", "response", "answer", "solution", "output")
]
_TYPE_NAMES = {str: "string", bytes: "string", int: "integer", bool: "boolean", dict: "object"}
_CONTROL_TOKEN = re.compile(r"\s*(<[|｜][^<>\s]+[|｜]>|<s>|<bos>|<start_of_turn>|\[INST]|\[gMASK]|<BOS_TOKEN>)")
_LARGEST_VOCABULARY = 2**20


def peek_columns(file: File, format_name: str) -> Columns:
    """Nothing for a file that is no table, or is damaged: opening it as a shard will say what is wrong."""
    records: list[Any] = []
    with (
        file.open() as opened,
        suppress(DataError, ValueError, OverflowError, RecursionError, OSError, pa.ArrowException),
    ):
        head = file.head(8)
        if format_name == "auto":
            format_name = format_by_magic(head) or format_by_name(file.name) or ""
        batches: Any = []
        if format_name == "parquet":
            batches = pq.ParquetFile(opened.handle, buffer_size=2**20, pre_buffer=False).iter_batches(_RECORDS)
        elif format_name == "arrow" and head.startswith(arrow.FILE_MAGIC):
            reader = pa.ipc.open_file(opened.handle)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        elif format_name == "arrow":
            batches = pa.ipc.open_stream(opened.handle)
        elif format_name in FINDERS:
            finder = open_finder(file, format_name)
            with open_stream(file, finder.codec) as stream:
                records = [finder.parse(found[1]) for found in islice(finder.find(stream, 1, True), _RECORDS)]
        for batch in islice(filter(len, batches), 1):
            (first := pa.table(batch[:_RECORDS])).validate(full=True)
            records = [dict(zip(first.column_names, values)) for values in zip(*map(to_values, first.columns))]
    return _columns_of(records)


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


def guess_columns(columns: Columns) -> dict[str, str]:
    """The settings that name the columns to read. Empty where the usual ones are there, or none is fit."""
    if pair := _guess_pair(columns):
        return pair
    if any(columns.keys() >= set(usual.values()) for usual in USUAL_COLUMNS):
        return {}

    def longest_first(wanted: str) -> list[str]:
        names = [name for name, values in columns.items() if type_name(values) == wanted]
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


def _guess_pair(columns: Columns) -> dict[str, str]:
    """Preference sets often have a usual column too, such as the chosen chat again as `messages`."""
    turns = {name for name, values in columns.items() if type_name(values) in ("string", "object", "list of object")}
    for sides in _SIDES:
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
