"""`keep` and `keep_per_token`."""

import math

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from raypipe import ConfigError, DataError
from tests import writers
from tests.support import left_out, numbered, pipeline, plain, random_lengths, run

BYTES = {"type": "byte"}
KEPT = {"keep": ["id", "meta.score", "good", "answer"], "keep_per_token": ["half", "top"]}
RECORDS = [
    {
        "input_ids": ids,
        "id": 2**60 + number,
        "meta": {"score": number / 4},
        "good": number % 3 == 0,
        "answer": [f"answer {number}"],
        "half": [token / 2 for token in ids],
        "top": [[token, -token, 7] for token in ids],
    }
    for number, ids in enumerate(numbered(random_lengths(40, 14)))
]


def check_columns(batch):
    """Each value follows from its token or its record. Tokens from 1000 on are of a source that keeps nothing."""
    columns, ids = batch.columns, batch["input_ids"]
    ids = ids * (batch.attention_mask & (ids < 1000))
    assert torch.equal(columns["half"], ids.double() / 2)
    assert torch.equal(columns["top"], torch.stack([ids, -ids, 7 * (ids > 0)], dim=2))
    blank = {"id": 0, "meta": {"score": 0}, "good": False, "answer": None}
    records = [blank if segment.source == "other" else RECORDS[segment.record] for segment in batch.segments()]
    assert [columns[name].dtype for name in KEPT["keep"][:3]] == [torch.int64, torch.float64, torch.bool]
    assert columns["id"].tolist() == [record["id"] for record in records]
    assert columns["meta.score"].tolist() == [record["meta"]["score"] for record in records]
    assert columns["good"].tolist() == [record["good"] for record in records]
    assert columns["answer"] == [record["answer"] for record in records]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "own", "settings"),
    [
        ("a.parquet", {}, {}),
        ("a.parquet", {"stream": True}, {"strategy": "concat", "micro_size": 1}),
        ("a.arrow", {"where": "id % 2 = 0"}, {"overlong": "truncate", "balance": True, "global_size": 7}),
        ("a.jsonl", {}, {"layout": "padded", "padding_side": "left", "pad_id": 0, "overlong": "drop"}),
        ("a.jsonl", {"stream": True}, {"shape": "tight", "labels": "shifted", "window_bytes": 900}),
        ("a.parquet", {"transform": lambda record, seed: record}, {"seq_len": {0: 6, 2: 11, 4: 5}}),
    ],
)
def test_values_follow_their_tokens(tmp_path, name, own, settings):
    source = {"path": writers.table(tmp_path / name, RECORDS), **own}
    for rank in range(3):
        batches = run(pipeline(source | KEPT, **settings), rank=rank, world_size=3)
        assert list(map(plain, batches)) == list(map(plain, run(pipeline(source, **settings), rank=rank, world_size=3)))
        for batch in batches:
            check_columns(batch)
            check_columns(batch.split_sequence(1, 3, zigzag=True))
    assert batches[0].to("meta").columns["top"].is_meta
    assert not batches[0].columns["top"].is_meta


@pytest.mark.parametrize("weight", [None, 1])
@pytest.mark.parametrize(
    "other", [writers.megatron, lambda path, ids: writers.parquet(path.with_suffix(".parquet"), input_ids=ids)]
)
def test_a_source_that_does_not_keep_a_column_gives_blanks(tmp_path, weight, other):
    sources = [
        {"path": other(tmp_path / "other.bin", numbered(random_lengths(40, 14), 1000)), "weight": weight},
        {"path": writers.table(tmp_path / "a.parquet", RECORDS), "weight": weight} | KEPT,
    ]
    batches = run(pipeline(sources, global_size=2, window_bytes=600, epoch_steps=weight and 40))
    assert {frozenset(batch.source_ids.tolist()) for batch in batches} >= {frozenset([0, 1])}
    for batch in batches:
        check_columns(batch)


def test_columns_may_be_added_on_resume(tmp_path):
    path = writers.table(tmp_path / "a.parquet", RECORDS)
    with pipeline(path).loader(engine="local") as loader:
        next(iter(loader))
        state = loader.state_dict()
    batches = run(pipeline({"path": path} | KEPT), state=state)
    assert list(map(plain, batches)) == list(map(plain, run(pipeline(path))[1:]))
    check_columns(batches[0])


def test_text_takes_a_value_for_each_token_from_a_transform(tmp_path):
    def weigh(record, seed):
        return record | {"weights": torch.arange(len(record["text"]) + 1) / 2, "size": len(record["text"])}

    path = writers.jsonl(tmp_path / "a.jsonl", [{"text": "ab"}, {"text": ""}, {"text": "cde"}])
    source = {"path": path, "transform": weigh, "keep": "size", "keep_per_token": "weights"}
    (batch,) = run(pipeline(source, BYTES, sampler="sequential"))
    assert batch.columns["size"].tolist() == [2, 3]
    assert batch.columns["weights"].tolist() == [[0, 0.5, 1, 0, 0.5, 1, 1.5, 0]]


def test_values_at_stored_padding_are_removed_with_it(tmp_path):
    columns = {"input_ids": [[0, 5, 6], [7, 8, 0]], "attention_mask": [[0, 1, 1], [1, 1, 0]], "w": [[9, 5, 6], [7, 8]]}
    (batch,) = run(pipeline({"path": writers.parquet(tmp_path / "a.parquet", **columns), "keep_per_token": "w"}))
    assert torch.equal(batch.columns["w"], batch["input_ids"])


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
@pytest.mark.parametrize(
    ("main", "bad", "message"),
    [
        ({"input_ids": [1, 2, 3]}, [[1, 2]] * 2, "has 3 tokens but 2 entries in 'w'"),
        ({"input_ids": [1, 2, 3]}, None, "has 3 tokens but 0 entries"),
        ({"text": "ab"}, [[1, 2]] * 2, "has 3 tokens but 2 entries in 'w'. BOS, EOS"),
        ({"text": "ab"}, [[1, 2], [1], [1, 2]], r"under 'w', where .* shaped \[2\]"),
        ({"text": "ab"}, [[1, None]] * 3, "under 'w'"),
    ],
)
def test_a_wrong_list_names_its_record(tmp_path, name, main, bad, message):
    records = [main | {"w": bad if number == 5 else [[1, 2]] * 3} for number in range(8)]
    source = {"path": writers.table(tmp_path / name, records), "keep_per_token": "w"}
    with pytest.raises(DataError, match=f"{name}, record 5.*{message}"):
        run(pipeline(source, BYTES))
    assert left_out(pipeline(source | {"on_error": "skip"}, BYTES)) == {"bad_records": 1}


def kept_of(path):
    (batch,) = run(pipeline({"path": path, "keep": "x"}, sampler="sequential"))
    return batch.columns["x"]


@pytest.mark.parametrize("values", [[1, None], ["a", 1], [None, None], [1, 2**63 + 1], [[1], [2]], [{"a": 1}, {}]])
def test_what_no_tensor_holds_is_a_list(tmp_path, values):
    assert kept_of(writers.jsonl(tmp_path / "a.jsonl", [{"input_ids": [1], "x": x} for x in values])) == values


def test_floats_keep_their_width_and_a_null_is_nan(tmp_path):
    pq.write_table(
        pa.table({"input_ids": [[1], [2]], "x": pa.array([0.5, None], pa.float32())}), tmp_path / "a.parquet"
    )
    torch.testing.assert_close(kept_of(tmp_path), torch.tensor([0.5, math.nan]), equal_nan=True)


def test_a_later_value_of_another_type_is_not_rounded(tmp_path):
    path = writers.jsonl(tmp_path / "a.jsonl", [{"input_ids": [1], "x": x} for x in [1] * 1500 + [1.5]])
    with pytest.raises(DataError, match=r"record 1500 .* has 1\.5 under 'x', where the first records have 64-bit"):
        run(pipeline({"path": path, "keep": "x"}))


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
@pytest.mark.parametrize(
    ("own", "message"),
    [
        ([{"keep": "anser"}], "keep reads the column 'anser'.* Did you mean 'answer'"),
        ([{"keep_per_token": "id"}], "needs lists of numbers"),
        ([{"keep": "half", "keep_per_token": "half"}], "twice"),
        ([{"keep": "half"}, {"keep_per_token": "half"}], "Make them alike"),
    ],
)
def test_wrong_settings_are_refused_at_once(tmp_path, name, own, message):
    path = writers.table(tmp_path / name, RECORDS)
    with pytest.raises(ConfigError, match=message):
        pipeline([{"path": path, "name": str(n)} | one for n, one in enumerate(own)]).loader(engine="local")


def test_what_has_no_place_for_columns_refuses_them(tmp_path):
    with pytest.raises(ConfigError, match="keep applies to a table"):
        run(pipeline({"path": writers.megatron(tmp_path / "a.bin", [[1]]), "keep": "id"}))
    path = writers.table(tmp_path / "a.parquet", RECORDS)
    with pytest.raises(ConfigError, match="no kept columns"):
        pipeline({"path": path} | KEPT).dataset()
    with pytest.raises(ConfigError, match="would lose the kept column"):
        pipeline({"path": path} | KEPT).prepare(tmp_path / "out", "megatron")
    with pytest.raises(ConfigError, match="would decide what is trained"):
        pipeline({"path": path, "keep": "input_ids"}).prepare(tmp_path / "out")
