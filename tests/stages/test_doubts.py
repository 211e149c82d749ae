"""A doubt about a record's meaning is refused among the first records, and left out later as long as it is rare."""

import pytest

from raypipe import DataError
from tests import writers
from tests.support import left_out, pipeline

BYTES = {"type": "byte"}


def rated(path, count, bad=(), **source):
    records = [{"prompt": "Q", "completion": str(n), "label": n not in bad} for n in range(count)]
    return pipeline({"path": writers.jsonl(path / "a.jsonl", records), **source}, BYTES, seq_len=64)


@pytest.mark.parametrize("source", [{}, {"stream": True}])
def test_a_doubt_in_the_first_records_is_refused_before_the_first_step(tmp_path, source):
    with pytest.raises(
        DataError, match=r"record 700 \(line 701\), has the label False.*`where: .label is not false.`"
    ) as caught:
        rated(tmp_path, 3000, [700], **source).loader(engine="local")
    assert "on_error" not in str(caught.value)


@pytest.mark.parametrize("source", [{}, {"stream": True}])
def test_one_later_doubt_in_a_thousand_is_left_out_counted_and_logged(tmp_path, caplog, source):
    assert left_out(rated(tmp_path, 3000, [1500, 1501, 2999], **source))["doubtful_records"] == 3
    assert ["has the label False" in message for message in caplog.messages] == [True] * 3


def test_more_later_doubts_stop_the_run_unless_bad_records_are_skipped(tmp_path):
    bad = [1500, 1501, 2000, 2999]
    with pytest.raises(DataError, match="at least 4 of a window's 3000 records.*`where: .label is not false.`"):
        left_out(rated(tmp_path, 3000, bad))
    assert left_out(rated(tmp_path, 3000, bad, on_error="skip"))["bad_records"] == 4


def test_skipping_bad_records_does_not_pass_a_doubt_about_half_of_the_first(tmp_path):
    assert left_out(rated(tmp_path, 10, range(4), on_error="skip")) == {"bad_records": 4}
    with pytest.raises(DataError, match="`where: .label is not false.`"):
        rated(tmp_path, 10, range(5), on_error="skip").loader(engine="local")


def test_a_fault_that_every_record_has_is_refused_without_advice_to_skip(tmp_path):
    path = writers.jsonl(tmp_path / "a.jsonl", [{"instruction": "Q", "output": "A", "history": [1]}] * 3)
    with pytest.raises(DataError, match=r"no list of \[instruction, reply\] pairs.$"):
        pipeline(path, BYTES).loader(engine="local")


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"text": ["a", "b"]}, "needs strings"),
        ({"input_ids": [999]}, "vocabulary"),
        ({"input_ids": [1] * 9}, "seq_len"),
    ],
)
def test_skipping_is_never_advised_for_a_fault_that_every_record_has(tmp_path, name, record, message):
    with pytest.raises(DataError, match=message) as caught:
        left_out(pipeline(writers.table(tmp_path / name, [record] * 3), BYTES, overlong="error"))
    assert "on_error" not in str(caught.value)
