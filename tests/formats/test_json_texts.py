"""Arrow's parser either gives the texts that Python's does, or leaves the records to it."""

import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from raypipe import DataError
from raypipe.formats import json_records
from raypipe.formats.json_texts import read_texts
from raypipe.formats.tables.sequential import COLUMN_RECORDS
from tests import writers
from tests.support import texts

SOUND = rb'{"id": 12, "meta": {"a": [1, 2.5e3, null], "b": "x\n\u00e9"}, "text": "a \"b\"", "z": false}'


@given(st.lists(st.tuples(st.text(), st.text("ab\n"), st.booleans()), min_size=1, max_size=5))
def test_sound_records_give_their_texts(records):
    lines = [json.dumps({"meta": {"text": meta}, "text": text}, ensure_ascii=esc) for text, meta, esc in records]
    assert read_texts([line.encode() for line in lines], "text")["text"].to_pylist() == [text for text, *_ in records]


@pytest.mark.parametrize("before", [[], [SOUND]])
def test_no_damage_gets_past_that_the_other_parser_would_see(before):
    rng, accepted = random.Random(0), 0
    for _ in range(1000):
        at, byte = rng.randrange(len(SOUND)), rng.choice(b'{}[],:"\\ 0-.en\t\xe9')
        damaged = SOUND[:at] + bytes([byte] * rng.randint(0, 1)) + SOUND[at + rng.randint(0, 1) :]
        if table := read_texts([*before, damaged], "text"):
            accepted += 1
            assert table["text"][-1].as_py() == json.loads(damaged)["text"]
    assert 0 < accepted < 1000


def outcome(path):
    try:
        return texts(path)
    except DataError as error:
        return str(error)


@pytest.mark.parametrize(
    "lines",
    [
        rb'{"text": "a \ud83d b"}',
        rb'{"text": "a \ude00 b"}',
        rb'{"text": "a \u0000 b"}',
        b'{"text": "a \t b"}',
        b'{"text": "caf\xe9"}',
        b'{"text": "a", "title": "caf\xe9"}',
        b'{"text": "a", "text": "b"}',
        b'{"text": "a"}{"text": "b"}',
        b'{"text": "a"} {"text": "b"}\n{"text":\n"c"}',
        b'{"text": "a",}',
        b'{"text": "a", "meta": [1, nulu]}',
        b'{"text": null}',
        b'{"title": "a"}',
        b'{"text": 7}',
        b'{"text": ["a"]}',
        b'["a"]',
        pytest.param(b'{"text": "a", "meta": %s}' % (b"[" * 10**5 + b"]" * 10**5), id="deep"),
    ],
)
def test_odd_records_come_out_the_same_with_either_parser(tmp_path, monkeypatch, lines):
    sound = b'{"text": "sound"}\n'  # The first records are also parsed apart, to find the columns.
    path = writers.write(tmp_path / "a.jsonl", sound * COLUMN_RECORDS + lines + b"\n" + sound)
    found = outcome(path)
    monkeypatch.setattr(json_records, "read_texts", lambda records, name: None)
    assert found == outcome(path)
    assert isinstance(found, list) or f"line {COLUMN_RECORDS + 1}" in found


def test_plain_text_is_not_parsed_record_by_record(tmp_path, monkeypatch):
    stored = [f"Text {number}" for number in range(2000)]
    path = writers.write(tmp_path / "a.jsonl", "".join(json.dumps({"text": text}) + "\n" for text in stored))
    parsed, parse = [], json_records._parse
    monkeypatch.setattr(json_records, "_parse", lambda raw: parsed.append(raw) or parse(raw))
    assert texts(path) == stored
    assert len(parsed) < len(stored)
