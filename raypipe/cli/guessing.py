"""Suggesting settings from the values in a file. Training never does that, so each guess is shown to the user."""

import json
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from raypipe.read.detect import SUFFIXES, format_by_magic, suffix_of
from raypipe.read.storage.compression import find_codec, open_stream
from raypipe.read.storage.files import File
from raypipe.read.tables import arrow
from raypipe.read.tables.columns import USUAL_COLUMNS

Columns = dict[str, list[Any]]
"""For each column of a table, its first values that are not null."""

_RECORDS = 200
_PAIRS = [
    (prompt, completion)
    for prompt in ("prompt", "instruction", "question", "problem", "query", "input")
    for completion in ("completion", "response", "answer", "solution", "output")
]
_TYPE_NAMES = {str: "string", bytes: "string", int: "integer", bool: "boolean", dict: "object"}
_LARGEST_VOCABULARY = 2**20


def peek_columns(file: File, format_name: str) -> Columns:
    """Nothing for a file that is no table, or is damaged: opening it as a shard will say what is wrong."""
    records: list[Any] = []
    with file.open() as opened, suppress(ValueError, OverflowError, RecursionError, OSError, pa.ArrowException):
        head = file.head(8)
        if format_name == "auto":
            named = next((name for name, suffixes in SUFFIXES.items() if suffix_of(file.name) in suffixes), "")
            format_name = format_by_magic(head) or named
        batches: Any = []
        if format_name == "parquet":
            batches = pq.ParquetFile(opened.handle, buffer_size=2**20, pre_buffer=False).iter_batches(_RECORDS)
        elif format_name == "arrow" and head.startswith(arrow.FILE_MAGIC):
            reader = pa.ipc.open_file(opened.handle)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        elif format_name == "arrow":
            batches = pa.ipc.open_stream(opened.handle)
        elif format_name == "jsonl":
            with open_stream(file, find_codec(head)) as stream:
                records = list(map(json.loads, islice(filter(bytes.strip, stream), _RECORDS)))
        for batch in islice(filter(len, batches), 1):
            batch[:_RECORDS].validate(full=True)
            records = batch[:_RECORDS].to_pylist()
    records = [record for record in records if isinstance(record, dict)]
    names = dict.fromkeys(name for record in records for name in record)
    return {name: [record[name] for record in records if record.get(name) is not None] for name in names}


def type_name(values: list[Any]) -> str:
    if not values:
        return "null"
    if all(isinstance(value, list) for value in values):
        return f"list of {type_name(next(filter(None, values), []))}"
    return _TYPE_NAMES.get(type(values[0]), type(values[0]).__name__)


def guess_columns(columns: Columns) -> dict[str, str]:
    """The settings that name the columns to read. Empty where the usual ones are there, or none is fit."""
    if any(columns.keys() >= set(usual.values()) for usual in USUAL_COLUMNS):
        return {}

    def longest_first(wanted: str) -> list[str]:
        names = [name for name, values in columns.items() if type_name(values) == wanted]
        return sorted(names, key=lambda name: -len(str(columns[name])))

    strings = longest_first("string")
    chats = [name for name in longest_first("list of object") if _is_chat(columns[name])]
    ids = [name for name in longest_first("list of integer") if "label" not in name and "mask" not in name]
    guesses = [
        *({"messages": name} for name in chats),
        *({"tokens": name} for name in ids if "token" in name or not strings),
        *({"prompt": first, "completion": second} for first, second in _PAIRS if {first, second} <= set(strings)),
        *({"text": name} for name in strings),
    ]
    return guesses[0] if guesses else {}


def _is_chat(values: list[Any]) -> bool:
    return bool(next(filter(None, values))[0].keys() & {"role", "from"})


def guess_dtype(file: File) -> str:
    """Two 16-bit ids read as one number are nearly always beyond any vocabulary."""
    is_wide = file.size % 4 == 0 and np.frombuffer(file.head(2**16), "<u4").max() < _LARGEST_VOCABULARY
    return "uint32" if is_wide else "uint16"
