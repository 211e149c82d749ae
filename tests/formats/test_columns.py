"""Nested columns, and the masks beside token ids."""

import json

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import feather

from raypipe import DataError
from tests import writers
from tests.support import documents, numbered, pipeline, random_lengths, run, steps, texts


@pytest.fixture(params=["parquet", "arrow", "jsonl"])
def table(request, tmp_path):
    """Writes records in each kind of table."""

    def write(records, name="a"):
        path, stored = tmp_path / f"{name}.{request.param}", pa.Table.from_pylist(records)
        if request.param == "arrow":
            feather.write_feather(stored, path)
            return path
        return writers.jsonl(path, records) if request.param == "jsonl" else writers.parquet(path, **stored.to_pydict())

    return write


def targets(source):
    return [
        [label for label in labels if label >= 0] for labels in documents(source, key="labels", labels="same_position")
    ]


def test_every_column_setting_takes_a_dotted_path(table):
    inner = {"body": "Rain.", "q": "Sky?", "ids": [5, 6, 7], "keep": [0, 1, 1], "gold": [-100, -100, 9]}
    path = table([{"text": "no", "a.b": "Dotted.", "doc": {"n": 1, "in": inner}}, {"text": "no", "doc": None}])
    assert texts({"path": path, "text": "doc.in.body"}) == ["Rain."]
    assert texts({"path": path, "text": "a.b"}) == ["Dotted."]
    assert texts({"path": path, "prompt": "doc.in.q", "completion": "doc.in.body"}) == ["Sky?Rain."]
    assert texts({"path": path, "instruction": "doc.in.q", "output": "doc.in.body"}) == ["Sky?\n\nRain."]
    assert targets({"path": path, "tokens": "doc.in.ids", "mask": "doc.in.keep"}) == [[6, 7]]
    assert targets({"path": path, "tokens": "doc.in.ids", "labels": "doc.in.gold"}) == [[9]]
    with pytest.raises(DataError, match="has no column 'doc.in.bdy'"):
        texts({"path": path, "text": "doc.in.bdy"})


def test_columns_of_arrows_json_type(tmp_path):
    def typed(*values):
        return pa.array([json.dumps(value) for value in values], pa.json_())

    columns = {"text": typed('A "b".', None), "doc": typed({"body": "Rain.", "ids": [1, 2]}, {}), "odd": typed(1, 2)}
    path = writers.parquet(tmp_path / "a.parquet", **columns)
    assert (texts(path), texts({"path": path, "text": "doc.body"})) == (['A "b".'], ["Rain."])
    assert documents({"path": path, "tokens": "doc.ids"}) == [[1, 2]]
    with pytest.raises(DataError, match="record 0, has 1 under 'odd', but `text` needs strings"):
        texts({"path": path, "text": "odd"})


def test_an_attention_mask_removes_padding_on_either_side(table):
    rows = [
        ([5, 6, 0, 0], [1, 1, 0, 0]),
        ([0, 0, 7, 8], [0, 0, 1, 1]),
        ([0] * 4, [0] * 4),
        ([0, 1, 2, 0], [2, 2, 2, 0]),
    ]
    path = table([{"input_ids": ids, "attention_mask": mask, "labels": [*ids[:3], 9]} for ids, mask in rows])
    assert documents(path) == [[5, 6], [7, 8], [0, 1, 2]]
    assert targets(path) == [[5, 6], [7, 9], [0, 1, 2]]
    assert pipeline(path).num_tokens is None


@pytest.mark.parametrize("name", ["completion_mask", "assistant_masks", "loss_mask"])
def test_loss_masks_are_followed_unless_another_is_named(table, name):
    record = {"input_ids": [5, 6, 7, 8, 0], name: [False, False, True, True, True], "attention_mask": [1, 1, 1, 1, 0]}
    assert targets(table([record])) == [[7, 8]]
    assert targets(table([record | {"labels": [5, 6, -100, 8, 0]}], "b")) == [[8]]
    assert targets({"path": table([record | {"mine": [1, 0, 0, 0, 1]}], "c"), "mask": "mine"}) == [[5]]
    with pytest.raises(DataError, match=f"has 5 token ids but 2 entries in its {name}"):
        targets(table([record | {name: [0, 1]}], "d"))


def test_a_mask_goes_with_its_own_ids(table):
    padded = {"input_ids": [5, 6, 0], "attention_mask": [1, 1, 0]}
    others = {"target_ids": [7, 8, 9], "chosen_input_ids": [0, 4], "chosen_attention_mask": [0, 1]}
    path = table(
        [padded | others | {"e": {"input_ids": [0, 1, 2], "attention_mask": [0, 1, 1], "labels": [0, -100, 2]}}]
    )
    found = [documents({"path": path, "tokens": name}) for name in ("target_ids", "chosen_input_ids", "e.input_ids")]
    assert found == [[[7, 8, 9]], [[4]], [[1, 2]]]
    assert targets({"path": path, "tokens": "e.input_ids"}) == [[2]]


def test_masks_may_be_floats_and_an_attention_mask_may_be_missing(table):
    rows = [([1.0, 1.0, 0.0], [0.0, 1.0, 1.0]), (None, [1.0, 0.0, 1.0])]
    path = table([{"input_ids": [5, 6, 7], "attention_mask": real, "loss_mask": trained} for real, trained in rows])
    assert (documents(path), targets(path)) == ([[5, 6], [5, 6, 7]], [[6], [5, 7]])
    with pytest.raises(DataError, match="has 0.5 in its loss_mask"):
        targets(table([{"input_ids": [5], "loss_mask": [0.5]}], "b"))


@pytest.mark.parametrize("system", [float("nan"), {"os": "any"}])
def test_what_pandas_writes_for_a_missing_value_is_missing(table, system):
    assert texts(table([{"instruction": "Say.", "input": float("nan"), "output": "So.", "system": system}])) == [
        "Say.\n\nSo."
    ]


def test_messages_that_a_plain_completion_spells_are_refused(table):
    path = table([{"prompt": "a", "completion": (spelt := json.dumps([{"role": "assistant", "content": "b"}]))}])
    with pytest.raises(DataError, match="spells messages.*`chat: false`"):
        texts(path)
    assert texts({"path": path, "chat": False}) == ["a" + spelt]


@pytest.mark.parametrize("name", ["attention_mask", "loss_mask"])
def test_a_mask_that_only_late_records_have_is_not_missed(tmp_path, name):
    path = writers.jsonl(tmp_path / "a.jsonl", [{"input_ids": [1]}] * 1200 + [{"input_ids": [1], name: [0]}])
    with pytest.raises(DataError, match=f"record 1200 .* has {name}, and the file's first records have none"):
        documents(path)


def test_a_mask_with_no_padding_changes_neither_the_order_nor_the_counts(tmp_path):
    ids = numbered(random_lengths(200, 9))
    bare = pipeline(writers.parquet(tmp_path / "a/a.parquet", input_ids=ids), window_bytes=500)
    masks = [[1] * len(row) for row in ids]
    masked = pipeline(writers.parquet(tmp_path / "b/a.parquet", input_ids=ids, attention_mask=masks), window_bytes=500)
    assert (steps(masked), masked.num_tokens) == (steps(bare), bare.num_tokens)


def test_ids_that_a_wrong_dtype_gives_are_refused_with_the_files_name(tmp_path):
    ids = np.random.default_rng(0).integers(0, 50_000, 400)
    writers.raw(tmp_path / "wide/good.bin", ids, "<u4")
    writers.raw(tmp_path / "wide/narrow.bin", ids, "<u2")
    with pytest.raises(DataError, match="narrow.bin holds ids that no vocabulary has.*dtype"):
        run(pipeline({"path": tmp_path / "wide", "dtype": "uint32"}))
    with pytest.raises(DataError, match="good.bin is wider than dtype uint16"):
        run(pipeline({"path": tmp_path / "wide", "dtype": "uint16"}))
    converted = writers.parquet(tmp_path / "a.parquet", input_ids=[ids.astype("<u2").view("<u4").tolist()])
    with pytest.raises(DataError, match="a.parquet holds ids that no vocabulary has"):
        run(pipeline(converted))
    assert run(pipeline(converted, {"type": "pretokenized", "vocab_size": 2**32}))
