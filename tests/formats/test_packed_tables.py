"""Token tables whose records were stored packed, with token types, or with shifted labels."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from raypipe import DataError
from tests import writers
from tests.support import documents, left_out, numbered, pipeline, plain, run, segments_of

BOUNDARIES = {
    "seq_lengths": lambda lengths: lengths,
    "position_ids": lambda lengths: [place for length in lengths for place in range(length)],
    "attention_mask": lambda lengths: [number for number, length in enumerate(lengths, 1) for _ in range(length)],
}
RECORDS = st.lists(st.lists(st.integers(1, 6), min_size=1, max_size=4), min_size=1, max_size=6)


def packed(folder, records, column):
    expected = numbered(writers.flat(records))
    each = iter(expected)
    ids = [writers.flat(itertools.islice(each, len(lengths))) for lengths in records]
    marks = {column: list(map(BOUNDARIES[column], records))}
    return writers.parquet(folder / "a.parquet", input_ids=ids, **marks), expected


@given(records=RECORDS, column=st.sampled_from(list(BOUNDARIES)), layout=st.sampled_from(["packed", "padded"]))
def test_packed_records_keep_their_boundaries(folder, records, column, layout):
    path, expected = packed(folder(), records, column)
    assert documents(path) == expected
    source = pipeline(path, layout=layout, pad_id=0, labels="shifted")
    batches = run(source)
    assert sorted(part for batch in batches for part in segments_of(batch)) == expected
    labels = [part for batch in batches for part in segments_of(batch, "labels")]
    assert sorted(labels) == sorted([*ids[1:], -100] for ids in expected)
    assert source.num_steps(exact=True) == sum(batch.ends_step for batch in batches)


def test_boundaries_hold_through_a_change_of_length_and_a_resume(tmp_path):
    path, expected = packed(tmp_path, [[3, 2, 4, 3, 1]] * 12, "seq_lengths")
    source = pipeline(path, seq_len={0: 4, 2: 16}, global_size=2)
    batches = run(source)
    assert sorted(part for batch in batches for part in segments_of(batch)) == expected
    with source.loader(engine="local") as loader:
        done = len(list(itertools.islice(loader, 3)))
        state = loader.state_dict()
    assert list(map(plain, run(source, state=state))) == list(map(plain, batches[done:]))


@pytest.mark.parametrize(
    "marks",
    [{"seq_lengths": [[2, 1], None]}, {"seq_lengths": [[2, 0, 2], []]}, {"position_ids": [[1, 2, 3, 2], None]}],
)
def test_padding_is_no_document_and_a_record_may_lack_its_boundaries(tmp_path, marks):
    is_left = "position_ids" in marks
    ids, mask = ([0, 5, 6, 7], [0, 1, 1, 1]) if is_left else ([5, 6, 7, 0], [1, 1, 1, 0])
    path = writers.parquet(tmp_path / "a.parquet", input_ids=[ids, [8, 9]], attention_mask=[mask, [1, 1]], **marks)
    assert documents(path) == [[5, 6], [7], [8, 9]]


@pytest.mark.parametrize("lengths", [[2, 2], [1], [4, -1]])
def test_lengths_that_do_not_divide_their_record_are_refused(tmp_path, lengths):
    path = writers.parquet(tmp_path / "a.parquet", input_ids=[[1], [5, 6, 7]], seq_lengths=[[1], lengths])
    with pytest.raises(DataError, match="record 1.* has 3 token ids, which its seq_lengths"):
        documents(path)


def test_stored_token_types_reach_the_batch(tmp_path):
    columns = {"attention_mask": [[1, 1, 1, 0], [1, 1]], "token_type_ids": [[0, 0, 1, 0], None]}
    path = writers.parquet(tmp_path / "a.parquet", input_ids=[[5, 6, 7, 0], [8, 9]], **columns)
    assert documents(path, key="token_type_ids", layout="padded", pad_id=0, seq_len=8) == [[0, 0, 1], [0, 0]]


def test_shifted_labels_are_refused_until_the_source_says_what_they_are(tmp_path):
    ids, labels = [[5, 6, 7, 8], [3, 4]], [[-100, 7, 8, 9], [4, -100]]
    path = writers.parquet(tmp_path / "a.parquet", input_ids=ids, labels=labels)
    with pytest.raises(DataError, match="record 0.* already shifted.*`shifted_labels: true`"):
        pipeline(path).loader(engine="local")
    shifted = {"path": path, "shifted_labels": True}
    assert documents(shifted, key="labels", labels="shifted") == labels
    assert documents(shifted, key="labels") == [[-100, -100, 7, 8], [-100, 4]]
    assert documents(shifted, key="labels", labels="shifted", seq_len=3, overlong="truncate")[0] == [-100, 7, -100]
    assert documents({"path": path, "shifted_labels": False}, key="labels", labels="same_position") == labels


def test_labels_that_only_resemble_shifted_ones_are_read(tmp_path):
    ids = [[5, 5, 5, 5], [3, 103, 7, 8], [5, 6, 7, 8]]
    labels = [[5, 5, 5, 5], [-100, 7, -100, -100], [6, 7, 1, 1]]
    path = writers.parquet(tmp_path / "a.parquet", input_ids=ids, labels=labels)
    assert documents(path, key="labels", labels="same_position") == labels


def test_a_rare_later_record_with_shifted_labels_is_left_out(tmp_path):
    path = writers.parquet(
        tmp_path / "a.parquet", input_ids=[[5, 6, 7]] * 3000, labels=[[5, 6, 7]] * 2999 + [[6, 7, 8]]
    )
    assert left_out(pipeline(path, seq_len=999)) == {"doubtful_records": 1}
