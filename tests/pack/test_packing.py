import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from raypipe import ConfigError, DataError
from raypipe.pack.strategies import best_fit
from tests import writers
from tests.support import documents, left_out, numbered, pipeline, rows_of, run, segments_of, steps

X = -100


def free_space_by_plain_best_fit(lengths, seq_len):
    rooms = []
    for length in sorted(lengths, reverse=True):
        room = min((room for room in rooms if room >= length), default=None)
        if room is not None:
            rooms.remove(room)
        rooms.append((seq_len if room is None else room) - length)
    return sorted(rooms)


@given(st.integers(1, 40), st.data())
def test_best_fit_equals_placing_one_segment_at_a_time(seq_len, data):
    lengths = np.array(data.draw(st.lists(st.integers(1, seq_len), min_size=1, max_size=200)))
    filled = np.bincount(best_fit(lengths, seq_len), lengths)
    assert sorted(seq_len - filled) == free_space_by_plain_best_fit(lengths, seq_len)


@pytest.mark.parametrize("length", [0, 5])
def test_best_fit_refuses_a_segment_that_no_row_can_take(length):
    with pytest.raises(ValueError, match="empty, or longer than a row"):
        best_fit(np.array([2, length]), 4)


@pytest.mark.parametrize(
    ("labels", "expected"),
    [("next_token", [X, 6, 7, X, 9, X]), ("shifted", [6, 7, X, 9, X, X]), ("same_position", [5, 6, 7, 8, 9, X])],
)
def test_a_packed_row(tmp_path, labels, expected):
    writers.parquet(tmp_path / "a.parquet", input_ids=[[5, 6, 7], [8, 9]])
    (batch,) = run(pipeline(tmp_path, sampler="sequential", seq_len=6, labels=labels))
    assert batch["input_ids"].tolist() == [[5, 6, 7, 8, 9, 0]]
    assert batch["position_ids"].tolist() == [[0, 1, 2, 0, 1, 0]]
    assert batch["labels"].tolist() == [expected]
    assert batch["cu_seq_lens_q"].tolist() == batch["cu_seq_lens_k"].tolist() == [0, 3, 5, 6]
    assert (batch["max_length_q"], batch["max_length_k"], batch["use_cache"]) == (3, 3, False)
    assert (batch.lengths.tolist(), batch.boundaries.tolist(), batch.num_examples) == ([3, 2], [0, 3, 5], 2)
    assert batch.attention_mask.tolist() == [[True] * 5 + [False]]
    assert batch.get("shift_labels") is (batch["labels"] if labels == "shifted" else None)
    assert "attention_mask" not in batch
    assert {
        key: str(value.dtype) for key, value in batch.items() if key in ("input_ids", "labels", "cu_seq_lens_q")
    } == {
        "input_ids": "torch.int64",
        "labels": "torch.int64",
        "cu_seq_lens_q": "torch.int32",
    }


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"layout": "packed", "shape": "fixed"}, [[1, 2, 3, 99, 99], [4, 5, 99, 99, 99]]),
        ({"layout": "packed"}, [[1, 2, 3, 4, 5]]),
        ({"layout": "padded", "shape": "fixed"}, [[1, 2, 3, 99, 99], [4, 5, 99, 99, 99]]),
        ({"layout": "padded"}, [[1, 2, 3], [4, 5, 99]]),
        ({"layout": "padded", "padding_side": "left"}, [[1, 2, 3], [99, 4, 5]]),
        ({"layout": "padded", "padding_side": "left", "shape": "fixed"}, [[99, 99, 1, 2, 3], [99, 99, 99, 4, 5]]),
    ],
)
def test_layouts_and_shapes(tmp_path, settings, expected):
    writers.parquet(tmp_path / "a.parquet", input_ids=numbered([3, 2]))
    (batch,) = run(
        pipeline(tmp_path, sampler="sequential", strategy="none", seq_len=5, pad_id=99, labels="none", **settings)
    )
    assert batch["input_ids"].tolist() == expected
    assert "labels" not in batch


def test_concat_joins_and_cuts(tmp_path):
    writers.parquet(tmp_path / "a.parquet", input_ids=numbered([3, 6, 1]))
    (batch,) = run(pipeline(tmp_path, sampler="sequential", strategy="concat", seq_len=4, labels="shifted"))
    assert rows_of(batch) == [[1, 2, 3, 4], [5, 6, 7, 8], [9, 10]]
    assert segments_of(batch, "labels") == [[2, 3, X], [5], [6, 7, 8, 9], [X], [X]]


@pytest.mark.parametrize("strategy", ["best_fit", "concat", "none"])
@pytest.mark.parametrize(
    ("overlong", "kept", "lost"),
    [
        ("split", [1, 7, 8, 9, 26], {}),
        ("truncate", [1, 7, 8, 8, 8], {"truncated_tokens": 19}),
        ("drop", [1, 7, 8, 0, 0], {"overlong_records": 2, "overlong_tokens": 35}),
    ],
)
def test_overlong_documents_lose_exactly_what_is_reported(tmp_path, strategy, overlong, kept, lost):
    stored = numbered([1, 7, 8, 9, 26])
    source = pipeline(writers.parquet(tmp_path / "a.parquet", input_ids=stored), strategy=strategy, overlong=overlong)
    expected = writers.flat(document[:length] for document, length in zip(stored, kept))
    assert sorted(writers.flat(writers.flat(steps(source).values()))) == expected
    assert left_out(source) == lost


@pytest.mark.parametrize("settings", [{"overlong": "error"}, {"strategy": "none"}, {"layout": "padded", "pad_id": 0}])
def test_an_overlong_document_can_be_an_error_that_names_it(tmp_path, settings):
    writers.parquet(tmp_path / "a.parquet", input_ids=[[], *numbered([2, 2, 2, 2, 9])])
    with pytest.raises(DataError, match=r"a.parquet, record 5, has 9 tokens.*seq_len \(8\).*split, truncate or drop"):
        run(pipeline(tmp_path, **settings))


def test_each_source_may_have_its_own_overlong_policy(tmp_path):
    sources = [
        {"path": writers.parquet(tmp_path / "a.parquet", input_ids=[[1] * 5]), "overlong": "truncate"},
        writers.parquet(tmp_path / "b.parquet", input_ids=[[2] * 5]),
    ]
    assert documents(sources, strategy="best_fit", seq_len=4) == [[1] * 4, [2] * 4, [2]]


def test_a_split_may_take_none_of_the_chunks_in_its_window(tmp_path):
    sources = [
        writers.llmq(tmp_path / "a.bin", range(8)),
        writers.parquet(tmp_path / "b.parquet", input_ids=[[9]] * 10),
    ]
    batches = run(pipeline(sources, splits=2, sampler="sequential"), epochs=2)
    assert [token for batch in batches for token in writers.flat(rows_of(batch))] == [*range(8), *[9] * 10]


def test_sources_of_different_kinds_are_one_dataset(tmp_path):
    sources = [
        writers.parquet(tmp_path / "a.parquet", text=["ab"] * 40),
        writers.megatron(tmp_path / "b.bin", [[1] * 5] * 40),
        writers.llmq(tmp_path / "c.bin", [2] * 8 * 40, vocab_size=259),
    ]
    found = steps(pipeline(sources, {"type": "byte"}, global_size=20), view=rows_of)
    assert sorted(map(sorted, writers.flat(found.values()))) == [[1] * 5 + [97, 98, 257]] * 40 + [[2] * 8] * 40
    assert all(len({min(row) for row in rows}) == 2 for rows in found.values())


@pytest.mark.parametrize("column", ["labels", "mask"])
@pytest.mark.parametrize("strategy", ["best_fit", "concat"])
def test_labels_and_masks_travel_with_their_tokens(tmp_path, column, strategy):
    stored = numbered([3, 21, 6, 2, 9])

    def label(token):
        return X if token % 3 == 0 else token + 1000 * (column == "labels")

    values = [[label(t) if column == "labels" else label(t) != X for t in document] for document in stored]
    source = {"path": writers.parquet(tmp_path / "a.parquet", input_ids=stored, extra=values), column: "extra"}
    ends = {document[-1] for document in stored}
    for batch in run(pipeline(source, strategy=strategy, labels="shifted")):
        ids, labels = (writers.flat(segments_of(batch, key)) for key in ("input_ids", "labels"))
        assert labels == [X if token in ends else label(token + 1) for token in ids]
        assert batch.supervised_tokens == sum(value != X for value in labels)


@pytest.mark.parametrize(
    ("ignore_index", "expected"), [(-1, [-1, -1, 9, 0]), (0, [0, 0, 9, 0]), (7777, [7777, 7777, 9, 0])]
)
def test_a_labels_column_is_used_with_any_ignore_index(tmp_path, ignore_index, expected):
    writers.parquet(tmp_path / "a.parquet", input_ids=[[1, 2, 3, 4]], labels=[[1, X, 9, 0]])
    (batch,) = run(pipeline(tmp_path, seq_len=4, ignore_index=ignore_index))
    assert batch["labels"].tolist() == [expected]
    assert batch.supervised_tokens == sum(label != ignore_index for label in expected)


@pytest.mark.parametrize(("tail", "last", "lost"), [("keep", [[8]], {}), ("drop", [], {"tail_tokens": 1})])
def test_chunks_have_the_following_token_as_their_last_target(tmp_path, tail, last, lost):
    source = {"path": writers.raw(tmp_path / "a.bin", range(9)), "dtype": "uint16", "tail": tail}
    chunks = pipeline(source, sampler="sequential", seq_len=4, labels="shifted")
    (batch,) = run(chunks)
    assert rows_of(batch) == [[0, 1, 2, 3], [4, 5, 6, 7], *last]
    assert batch["labels"][:2].tolist() == [[1, 2, 3, 4], [5, 6, 7, 8]]
    assert left_out(chunks) == lost


@pytest.mark.parametrize(
    ("delimiter", "segments", "labels"),
    [
        ("eos_id", [[1, 9], [2, 9], [3, 4, 5, 6], [9], [7]], [[9, X], [9, X], [4, 5, 6, 9], [X], [X]]),
        ("bos_id", [[1], [9, 2], [9], [3, 4, 5, 6], [9, 7]], [[9], [2, 9], [3], [4, 5, 6, 9], [7, X]]),
    ],
)
def test_segments_restart_at_a_delimiter(tmp_path, delimiter, segments, labels):
    source = {"path": writers.llmq(tmp_path / "a.bin", [1, 9, 2, 9, 3, 4, 5, 6, 9, 7]), delimiter: 9}
    (batch,) = run(pipeline(source, sampler="sequential", seq_len=4, labels="shifted"))
    assert (segments_of(batch), segments_of(batch, "labels")) == (segments, labels)
    assert len(batch["input_ids"]) == 3


def test_eos_is_trained_when_it_doubles_as_padding(tmp_path):
    writers.parquet(tmp_path / "a.parquet", input_ids=[[5, 6, 2]])
    (batch,) = run(pipeline(tmp_path, layout="padded", shape="fixed", seq_len=6, pad_id=2))
    assert batch["labels"].tolist() == [[X, 6, 2, X, X, X]]
    assert batch["attention_mask"].tolist() == [[True] * 3 + [False] * 3]


def test_padded_never_borrows_eos_as_its_pad_id(tmp_path):
    writers.parquet(tmp_path / "a.parquet", text=["1 2"])
    with pytest.raises(ConfigError, match="batch.pad_id"):
        pipeline(tmp_path, {"type": "pretokenized", "vocab_size": 5, "eos_id": 4}, layout="padded").loader()
