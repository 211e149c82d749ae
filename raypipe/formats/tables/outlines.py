"""Plain chats, whose messages hold only a speaker and a string, are read as an outline and a list of contents.

The outline is the chat's JSON with a null for each content. Many chats share one, so what depends on it alone is done
once, and the contents need never become Python objects.
"""

import json
from collections.abc import Mapping
from functools import lru_cache
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raypipe.formats import records as shard
from raypipe.formats.strings import is_string
from raypipe.util.arrays import Array, offsets_of, single_chunk, string_array, string_bytes

OUTLINE, CONTENTS = "outline", "contents"
"""The columns that stand for `messages` in a plain chat."""
CONTENTS_TYPE = pa.large_list(pa.large_string())
_KEYS = {"role": "content", "from": "value"}
_LAYOUTS: dict[tuple[str, ...], tuple[str, str]] = {
    order: pair for pair in _KEYS.items() for order in (pair, pair[::-1])
}
"""This maps a message's keys in their stored order, which a template can see, to those of speaker and content."""
_MOST_ESCAPED_BYTES = 6


class Outlined(NamedTuple):
    others: Any
    """The chats as they were given, with a null for each plain one."""
    columns: dict[str, pa.Array]


def outline_values(chats: list[Any]) -> Outlined:
    outlines, contents, counts = [], [], []
    for chat in chats:
        outline, its = _split(chat) if type(chat) is list and chat else (None, [])
        outlines.append(outline)
        contents += its
        counts.append(len(its))
    try:
        columns = _columns(string_array(outlines), string_array(contents), counts)
    except UnicodeEncodeError:
        columns = {}
    return Outlined(
        [None if outline else chat for chat, outline in zip(chats, outlines)] if columns else chats, columns
    )


def outline_column(column: pa.ChunkedArray) -> Outlined:
    unchanged = Outlined(column, {})
    if not (keys := _keys_of(column.type)) or not len(column):
        return unchanged
    chats = single_chunk(column)
    try:
        fields = dict(zip(chats.type.value_type.names, chats.flatten().flatten()))
        speakers, contents = (fields.pop(key).cast(pa.large_string()) for key in _LAYOUTS[keys])
        speakers.validate(full=True)
        contents.validate(full=True)
    except pa.ArrowException:
        return unchanged
    is_null = np.asarray(chats.is_null())
    counts = pc.list_value_length(chats).fill_null(0).to_numpy()
    offsets = offsets_of(counts)
    # A table gives each message the keys of all the others, as nulls.
    odd = [speakers.is_null(), contents.is_null(), *(field.is_valid() for field in fields.values())]
    is_plain = (counts > 0) & (np.diff(offsets_of(np.any(list(map(np.asarray, odd)), axis=0))[offsets]) == 0)

    if not is_plain.any():
        return unchanged

    encoded = speakers.dictionary_encode(null_encoding="encode")
    names, codes = encoded.dictionary.to_pylist(), encoded.indices.to_numpy()
    outlines, known = [], dict[bytes, str]()
    for start, stop, plain in zip(offsets.tolist(), offsets[1:].tolist(), is_plain.tolist()):
        if plain and (key := codes[start:stop].tobytes()) not in known:
            known[key] = _outline(keys, tuple(names[code] for code in codes[start:stop].tolist()))
        outlines.append(known[key] if plain else None)
    if not (columns := _columns(string_array(outlines), contents, counts)):
        return unchanged
    # The same lists with more of them null, which copies nothing.
    others = type(chats).from_arrays(
        chats.offsets.to_numpy(), chats.values, chats.type, mask=pa.array(is_plain | is_null)
    )
    return Outlined(pa.chunked_array([others]), columns)


def with_messages(record: Mapping[str, Any]) -> Mapping[str, Any]:
    """The record with its chat as JSON text in `messages`, as those have it that are not plain."""
    if not record.get(OUTLINE):
        return record
    turns = zip(json.loads(record[OUTLINE]), record[CONTENTS])
    messages = [{key: content if value is None else value for key, value in turn.items()} for turn, content in turns]
    return {**record, "messages": json.dumps(messages)}


def _split(chat: list[Any]) -> tuple[str | None, list[str]]:
    layouts = set(map(tuple, chat)) if set(map(type, chat)) == {dict} else set()
    if len(layouts) == 1 and (keys := layouts.pop()) in _LAYOUTS:
        speakers, contents = (list(map(itemgetter(key), chat)) for key in _LAYOUTS[keys])
        if set(map(type, speakers + contents)) == {str}:
            return _outline(keys, tuple(speakers)), contents
    return None, []


def _keys_of(datatype: pa.DataType) -> tuple[str, ...] | None:
    if not isinstance(datatype, pa.ListType | pa.LargeListType) or not pa.types.is_struct(datatype.value_type):
        return None
    names = datatype.value_type.names
    if len(set(names)) < len(names):
        return None
    strings = [field.name for field in datatype.value_type if is_string(field.type)]
    return next(
        (keys for pair in _KEYS.items() if (keys := tuple(filter(pair.__contains__, strings))) in _LAYOUTS), None
    )


@lru_cache(1024)
def _outline(keys: tuple[str, ...], speakers: tuple[str, ...]) -> str:
    return json.dumps([dict.fromkeys(keys) | {_LAYOUTS[keys][0]: speaker} for speaker in speakers])


def _columns(outlines: pa.Array, contents: pa.Array, counts: Array | list[int]) -> dict[str, pa.Array]:
    """Gives no columns if a chat may be beyond the limit of a record, which is measured on its JSON."""
    offsets = offsets_of(np.asarray(counts, np.int64))
    sizes = np.diff(string_bytes(outlines)[1]) + _MOST_ESCAPED_BYTES * np.diff(string_bytes(contents)[1][offsets])
    if sizes.max(initial=0) > shard.RECORD_LIMIT:
        return {}
    return {OUTLINE: outlines, CONTENTS: pa.LargeListArray.from_arrays(offsets, contents)}
