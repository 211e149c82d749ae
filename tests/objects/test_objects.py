"""Lists of dicts and Arrow tables as sources, and how a state knows them."""

import datetime
import decimal
import pickle
import re

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from raypipe import ConfigError, DataError, StateError
from tests import command, writers
from tests.support import documents, pipeline, plain, run, texts

BYTES = {"type": "byte"}
ROWS = [{"text": f"row {number}", "score": number / 2} for number in range(3000)]


def identity(data):
    return pipeline({"data": data}, BYTES).files[0].path


def test_a_bare_list_is_rows_unless_it_names_a_path(tmp_path):
    file = writers.jsonl(tmp_path / "a.jsonl", [{"text": "stored"}])
    assert texts([{"text": "a"}, {"text": "b"}]) == ["a", "b"]
    assert texts([{"path": file, "text": "text"}]) == ["stored"]
    assert texts({"data": [{"path": "a.py", "text": "code"}]}) == ["code"]
    assert texts([[{"text": "a"}], file, pa.table({"text": ["b"]})]) == ["a", "stored", "b"]
    assert texts([{"text": "a", "weight": 2}] * 9) == ["a"] * 9
    with pytest.raises(ConfigError, match="Did you mean 'path'"):
        pipeline([{"paht": file, "text": "text"}])
    with pytest.raises(ConfigError, match='sources.path is required.*{"data": rows}'):
        pipeline([{"text": "content", "weight": 1}])


def test_objects_without_names_are_told_apart():
    assert pipeline(ROWS).source_names == ["data"]
    mixed = pipeline([{"data": ROWS, "weight": 1}, {"data": ROWS[:9], "weight": 1}], BYTES, epoch_steps=9)
    assert {segment.source for batch in run(mixed) for segment in batch.segments()} == {"data-0", "data-1"}


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"data": ROWS, "path": "a"}, "sources.path applies to files"),
        ({"data": ROWS, "manifest": "a"}, "sources.manifest applies to files"),
        ({"data": ROWS, "exclude": "a"}, "sources.exclude applies to files"),
        ({"data": ROWS, "split": "train"}, "the list has no splits"),
        ({"data": {"text": ["a"]}}, "is a dict, .* pyarrow.table"),
        ({"data": iter(ROWS)}, "is a list_iterator, but it should be"),
        ({"data": pa.chunked_array([["a"]])}, "is a ChunkedArray"),
        ({"data": pa.table([["a"], ["b"]], ["text", "text"])}, "several columns called 'text'"),
        ({"data": ["a"]}, "Row 0 of sources.data is 'a', and not a dict"),
        ({"data": [{"text": "a", "lock": object()}]}, "column 'lock' .* not plain data"),
    ],
)
def test_what_cannot_be_read_is_refused_at_once(source, message):
    with pytest.raises((ConfigError, DataError), match=message):
        pipeline(source)


@pytest.mark.parametrize("data", [[], pa.table({"text": pa.array([], pa.string())})])
def test_an_empty_object_is_refused(data):
    with pytest.raises(DataError, match="holds no samples"):
        texts({"data": data})


def test_a_value_of_another_type_is_the_fault_of_its_row_alone():
    source = {"data": [*ROWS[:5], {"text": 5}, *ROWS[6:]], "name": "notes"}
    with pytest.raises(DataError, match=re.escape("<list of source 'notes'>, record 5, has 5 under 'text'")):
        texts(source)
    assert len(texts(source | {"on_error": "skip"})) == len(ROWS) - 1


def test_nested_values_come_back_as_they_were():
    values = [{"b": 1, "a": None}, {"a": 1.5, "b": [{"c": "x"}, "y"]}, {}]
    for some in values, values[:1], [{"a": 1}, {"a": 1.5}], [{"a": 1, "b": 2}, {"b": 2, "a": 1}]:
        rows = [{"value": value} for value in some]
        spelt = texts({"data": rows, "transform": lambda row, seed: {"text": repr(row["value"])}})
        assert spelt == list(map(repr, some))


def test_ids_may_be_arrays_tensors_or_tuples():
    rows = [{"input_ids": ids} for ids in (np.array([1, 2]), torch.tensor([3, 4]), (5, 6), np.array([7, 8], "u2"))]
    assert documents(rows) == [[1, 2], [3, 4], [5, 6], [7, 8]]


def test_later_changes_to_a_list_change_nothing():
    rows = [dict(row) for row in ROWS[:20]]
    source = pipeline(rows, BYTES)
    rows[0]["text"] = "changed"
    assert list(map(plain, run(source))) == list(map(plain, run(pipeline(ROWS[:20], BYTES))))


def test_a_slice_of_a_table_is_pickled_without_the_rest():
    pickled = pickle.dumps(pipeline(pa.table({"text": ["a" * 1000] * 1000})[5:7], BYTES))
    assert len(pickled) < 20_000
    assert list(pickle.loads(pickled).texts()) == ["a" * 1000] * 2


def test_a_state_knows_an_object_by_its_content():
    settings = {"seq_len": 512, "window_bytes": 4000}
    with (source := pipeline(ROWS, BYTES, **settings)).loader(engine="local") as loader:
        batches = list(loader)
        state = loader.state_dict(after=batches[3])
    for same in pipeline(pa.Table.from_pylist(ROWS), BYTES, **settings), pickle.loads(pickle.dumps(source)):
        assert list(map(plain, run(same, state=state))) == list(map(plain, batches[4:]))
    for other in [*ROWS[:1777], ROWS[1777] | {"text": "row 1778"}, *ROWS[1778:]], [ROWS[1], ROWS[0], *ROWS[2:]]:
        with pytest.raises(StateError, match="its rows, their order or its columns differ .* with a seed"):
            run(pipeline(other, BYTES, **settings), state=state)


ITEMS = st.none() | st.fixed_dictionaries({"a": st.none() | st.text("ab", max_size=2), "b": st.none() | st.booleans()})
RECORDS = st.lists(
    st.fixed_dictionaries(
        {"text": st.text("ab", max_size=2), "n": st.none() | st.integers(0, 2), "items": st.none() | st.lists(ITEMS)}
    ),
    min_size=1,
    max_size=6,
)
ITEM = pa.struct({"a": pa.string(), "b": pa.bool_()})
USUAL = pa.schema({"text": pa.string(), "n": pa.int64(), "items": pa.list_(ITEM)})


@given(RECORDS, RECORDS, st.sampled_from([pa.large_string(), pa.string_view(), pa.dictionary(pa.int8(), pa.string())]))
def test_the_digest_follows_the_values_and_not_their_storage(records, others, text):
    schema = pa.schema({"items": pa.large_list(ITEM), "n": pa.uint8(), "text": text})
    stored = pa.Table.from_pylist(others + records, schema)[len(others) :]
    usual = identity(pa.Table.from_pylist(records, USUAL))
    assert identity(pa.Table.from_batches(stored.to_batches(2))) == usual
    assert (identity(pa.Table.from_pylist(others, USUAL)) == usual) == (others == records)


@pytest.mark.parametrize(
    ("datatype", "one", "other"),
    [
        (pa.list_(pa.string()), ["ab", "c"], ["a", "bc"]),
        (pa.list_(pa.list_(pa.int8())), [[1], [2]], [[1, 2], []]),
        (pa.list_(pa.float32(), 2), [1, 2], [1, 2.5]),
        (pa.map_(pa.string(), pa.int8()), {"a": 1}, {"b": 1}),
        (pa.timestamp("ns"), 1, 2),
        (pa.date32(), datetime.date(2020, 1, 1), None),
        (pa.decimal128(3, 1), decimal.Decimal("1.5"), decimal.Decimal("1.6")),
        (pa.uint64(), 2**63, 0),
    ],
)
def test_a_change_in_a_column_of_any_type_is_noticed(datatype, one, other):
    tables = (pa.table({"text": ["a"], "other": pa.array([value], datatype)}) for value in (one, one, other))
    first, same, changed = map(identity, tables)
    assert first == same != changed


def test_the_digest_is_as_it_was_released():
    row = {"text": "é", "ids": [1, None], "score": 0.5, "meta": {"good": True}, "day": datetime.date(2020, 1, 1)}
    assert identity([row, {"text": "", "mixed": 1}, {"mixed": "a"}]) == "object://3caa90ba5e35b717"


def test_the_commands_take_rows_that_a_config_file_holds(tmp_path):
    settings = "tokenizer: {type: byte}\npacking: {seq_len: 16}\nbatch: {global_size: 1}\n"
    config = writers.write(tmp_path / "a.yaml", f"sources:\n- data: [{{text: alpha}}, {{text: beta}}]\n{settings}")
    assert "lpha<eos>" in command.text("show", config)
    assert "2 samples" in command.text("check", config)
    assert command.data("plan", config)["sources"][0]["files"] == 1


@pytest.mark.parametrize(
    ("rows", "named"),
    [
        (
            [{"prompt": "a", "completion": "b"}, {"instruction": "c", "output": "d"}],
            {"prompt": "prompt", "ignore": ["instruction"]},
        ),
        ([{"input_ids": [1, 2]}, {"text": "a"}], {"tokens": "input_ids"}),
    ],
)
def test_a_row_with_other_keys_is_not_taken_for_an_empty_one(rows, named):
    with pytest.raises(DataError, match=r"record 1, has \['.* where others have .* Name the column"):
        documents({"data": rows}, BYTES)
    assert documents({"data": [rows[0], dict.fromkeys(rows[1])]}, BYTES) == documents({"data": rows[:1]}, BYTES)
    assert len(documents({"data": rows, **named}, BYTES)) == 1
