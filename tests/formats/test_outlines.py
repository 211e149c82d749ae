import json
import random

import pyarrow as pa
import pytest

from raypipe.formats.strings import to_values
from raypipe.formats.tables.outlines import OUTLINE, outline_column, outline_values, with_messages

KEYS = [("role", "content"), ("content", "role"), ("from", "value"), ("value", "from"), ("role", "value")]


def random_chat(rng, keys, odd):
    def message():
        plain = {key: rng.choice(["user", "gpt", "", 'é"\n']) for key in keys}
        return (
            rng.choice([None, plain | {"name": "a"}, plain | {rng.choice(keys): odd}]) if rng.random() < 0.1 else plain
        )

    return [message() for _ in range(rng.randint(0, 3))] if rng.random() < 0.9 else None


def read_back(others, columns):
    """As JSON text, which shows the order of keys too."""
    records = pa.table(columns).to_pylist() if columns else [{}] * len(others)
    assert not any(record.get(OUTLINE) and other is not None for record, other in zip(records, others))
    return [with_messages(record).get("messages", json.dumps(other)) for record, other in zip(records, others)]


@pytest.mark.parametrize("odd", [None, 3, ["a"], "\ud800"])
def test_outlined_values_are_the_same_chats(odd):
    rng = random.Random(0)
    chats = [random_chat(rng, rng.choice(KEYS), odd) for _ in range(300)] + ["[]", {"role": "user"}]
    chats += [[dict.fromkeys(KEYS[0], "a"), dict.fromkeys(KEYS[1], "a")]]
    others, columns = outline_values(chats)
    assert read_back(others, columns) == list(map(json.dumps, chats))
    assert odd == "\ud800" or len(chats) - columns[OUTLINE].null_count > 100


@pytest.mark.parametrize("keys", KEYS)
@pytest.mark.parametrize(
    "string", [pa.string(), pa.large_string(), pa.string_view(), pa.dictionary(pa.int8(), pa.string())]
)
def test_an_outlined_column_has_the_same_chats(keys, string):
    rng = random.Random(0)
    datatype = pa.list_(pa.struct([(keys[0], string), ("name", pa.string()), (keys[1], pa.string())]))
    stored = pa.array([random_chat(rng, keys, None) for _ in range(300)], datatype)
    for column in pa.chunked_array([stored[7:290]]), pa.chunked_array([stored[:9], stored[9:]]):
        others, columns = outline_column(column)
        assert read_back(to_values(others), columns) == list(map(json.dumps, to_values(column)))
        assert bool(columns) == (keys != ("role", "value"))


def test_a_chat_that_may_be_too_large_or_is_not_utf8_is_left_as_it_is(monkeypatch):
    bad = pa.array([b"\xff"]).view(pa.string())
    messages = pa.StructArray.from_arrays([pa.array(["user"]), bad], ["role", "content"])
    assert not outline_column(pa.chunked_array([pa.ListArray.from_arrays([0, 1], messages)])).columns
    monkeypatch.setattr("raypipe.formats.records.RECORD_LIMIT", 100)
    assert not outline_values([[{"role": "user", "content": "\x00" * 20}]]).columns
