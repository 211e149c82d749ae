"""Finding and parsing many records of JSON at once, with NumPy and Arrow.

A function gives None if the records are unusual or faulty. The caller then takes them one at a time.
"""

from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from raypipe.formats.tables.found import (
    CARRIAGE_RETURN,
    LINE_FEED,
    QUOTE,
    RawRecords,
    content_ends,
    cut_text,
    has_lone_return,
    is_among,
)
from raypipe.formats.tables.values import look_up
from raypipe.util.arrays import Array, offsets_of, ranges, run_of, string_bytes

_OPEN, _CLOSE, _BACKSLASH, _COLON = b"{}\\:"
_NULL = np.frombuffer(b"null", np.uint8)
_TYPES = {str: pa.large_string(), bool: pa.bool_(), int: pa.int64(), float: pa.float64(), type(None): pa.null()}
_TYPING_RECORDS = 8
"""How many records are searched for a column's first value, whose type the column is assumed to have."""


def split_lines(text: bytes, bare: Callable[[bytes], bytes]) -> RawRecords:
    """Gives the whole lines that are not blank.

    If a line does not start and end with a brace, `bare` is asked for the part that counts towards its size.
    """
    data = np.frombuffer(text, np.uint8)
    offsets = np.concatenate([[0], np.flatnonzero(data == LINE_FEED) + 1])
    starts, stops = offsets[:-1], offsets[1:]
    ends, lines = content_ends(data, stops), np.arange(len(stops))
    sizes = ends - starts
    for line in np.flatnonzero((data[starts] != _OPEN) | (data[ends - 1] != _CLOSE)).tolist():
        sizes[line] = len(bare(text[starts[line] : stops[line]]))
    return RawRecords(lines, cut_text(text, offsets), sizes, stops, lines + 1)[sizes > 0]


def split_objects(text: bytes, start: int, is_valid: bool) -> RawRecords | None:
    """Gives the whole objects from `start` on, which have only commas and blanks between them.

    Each record's text has line feeds in place of whatever stands before its object.
    """
    data = np.frombuffer(text, np.uint8)
    places = np.flatnonzero(is_among(data, b'{}"\r\n'))
    marks = data[places]
    is_quote = marks == QUOTE
    is_quote[is_quote] = ~_are_escaped(data, places[is_quote])
    is_brace = (marks >= _OPEN) & ~np.logical_xor.accumulate(is_quote)
    braces, opens = places[is_brace], marks[is_brace] == _OPEN
    depths = np.where(opens, 1, -1).cumsum()
    if depths.min(initial=0) < 0 or has_lone_return(data, places[marks == CARRIAGE_RETURN]):
        return None
    stops = braces[depths == 0] + 1
    starts, offsets = braces[opens & (depths == 1)][: len(stops)], np.concatenate([[0], stops])
    gaps = ranges(offsets[:-1], starts - offsets[:-1])
    if not is_among(data[gaps[start:]], b" \t\r\n,").all():
        return None
    blanked = data[: offsets[-1]].copy()
    blanked[gaps] = LINE_FEED
    if len(stops) and not is_valid and _read(blanked, len(stops), {}) is None:
        return None
    breaks = places[marks == LINE_FEED]
    lines, next_lines = breaks.searchsorted(starts), breaks.searchsorted(stops)
    sizes = stops - starts
    if (lines != next_lines).any():  # Indentation does not count.
        cuts = np.unique(np.concatenate([offsets, breaks[: next_lines[-1]]]))
        trimmed = pc.ascii_trim_whitespace(cut_text(blanked, cuts, pa.large_string()))
        sizes = np.diff(string_bytes(trimmed)[1][cuts.searchsorted(offsets)])
    return RawRecords(lines, cut_text(blanked, offsets), sizes, stops, next_lines)


def _are_escaped(data: Array, places: Array) -> Array:
    """Tells for each place whether an odd number of backslashes stands before it."""
    is_odd, suspects, back = np.zeros(len(places), bool), np.flatnonzero(data[places - 1] == _BACKSLASH), 1
    while len(suspects := suspects[places[suspects] >= back]):
        is_odd[suspects] ^= True
        back += 1
        suspects = suspects[data[places[suspects] - back] == _BACKSLASH]
    return is_odd


def read_columns(
    texts: pa.Array, types: dict[str, pa.DataType], others: Collection[str], parse: Callable[[bytes], dict[str, Any]]
) -> dict[str, pa.ChunkedArray] | None:
    """Parses records into columns, with the same values and types that `parse` and `look_up` would give."""
    try:
        firsts = list(map(parse, texts[: _TYPING_RECORDS if others else 0].to_pylist()))
        for name in others:
            values = (value for record in firsts if (value := look_up(record, name)) is not None)
            types = types | {name: _TYPES[type(next(values, None))]}
    except (ValueError, KeyError):
        return None
    if not (fields := _to_fields(types)) or (table := _read(string_bytes(texts)[0], len(texts), fields)) is None:
        return None
    columns = {}
    for name, datatype in types.items():
        outer, _, inner = name.partition(".")
        columns[name] = column = pc.struct_field(table[outer], [inner]) if inner else table[name]
        if datatype == pa.float64():  # Arrow reads 3 as 3.0, but a condition can tell them apart.
            numbers = column.to_numpy()
            try:
                whole = map(parse, texts.filter(numbers == numbers.round()).to_pylist())
                if any(type(look_up(record, name)) is int for record in whole):
                    return None
            except ValueError:
                return None
    return columns


def _to_fields(types: dict[str, pa.DataType]) -> dict[str, pa.DataType] | None:
    """Gives Arrow's fields for these columns, where a dotted name is a field of a nested object.

    The whole dotted name also gets a field of nulls, so that parsing fails if a record has a key of that name.
    """
    fields, nested = dict(types), dict[str, dict[str, pa.DataType]]()
    for name, datatype in types.items():
        outer, dot, inner = name.partition(".")
        if dot:
            if not inner or "." in inner or outer in types:
                return None
            fields[name], nested.setdefault(outer, {})[inner] = pa.null(), datatype
    return fields | {name: pa.struct(inner) for name, inner in nested.items()}


def _read(data: Array, count: int, fields: dict[str, pa.DataType]) -> pa.Table | None:
    """Parses `count` objects that lie end to end. Arrow also checks the syntax of the keys that `fields` lacks."""
    if data[-1] != LINE_FEED:  # Arrow would cut the text at its last line feed.
        data = np.append(data, np.uint8(LINE_FEED))
    reading = pyarrow.json.ReadOptions(use_threads=False, block_size=min(len(data) + 1, 2**31 - 1))
    parsing = pyarrow.json.ParseOptions(pa.schema(fields), unexpected_field_behavior="ignore")
    try:
        cut_text(data, offsets_of(np.array([len(data)]))).cast(pa.large_string())  # This checks that it is UTF-8.
        table = pyarrow.json.read_json(pa.BufferReader(pa.py_buffer(data)), reading, parsing)
        table.validate(full=True)  # An escape may spell half of a character.
    except pa.ArrowException:
        return None
    return table if len(table) == count and _has_plain_words(data) else None


def _has_plain_words(data: Array) -> bool:
    """Tells whether every bare word that starts with `n` is `null`, and no key has an escape.

    Arrow does not check this. It takes any such word for null, and passes over some keys.
    """
    quotes = np.flatnonzero(data == QUOTE)
    quotes = quotes[~_are_escaped(data, quotes)]
    opening, after = quotes[::2], quotes[1::2] + 1
    lengths = np.append(opening[1:], len(data))[: len(after)] - after
    outside = data[ranges(after, lengths)]
    keys = run_of(offsets_of(lengths), np.flatnonzero(outside == _COLON))
    if (data[ranges(opening[keys] + 1, after[keys] - opening[keys] - 2)] == _BACKSLASH).any():
        return False
    words = outside.take(np.flatnonzero(outside == _NULL[0])[:, None] + np.arange(5), mode="clip")
    return bool((words[:, :4] == _NULL).all() and is_among(words[:, 4], b" \t\r\n,]}").all())
