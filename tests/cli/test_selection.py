"""The commands on sources that select, transform or skip."""

import random

import pytest

from tests import command, writers
from tests.command import BYTES, exactly
from tests.stages.test_selecting import scored
from tests.support import left_out, pipeline

SELECTED = {"where": "score > 2", "fraction": 0.8, "holdout": 10, "on_error": "skip"}


def unsteady(record, seed):
    return {"text": f"{record['text']} {random.random()}"}


def bracketed(record, seed):
    return {"text": f"<{record['text']}>"} if not record["text"].endswith("9") else {"text": 9}


@pytest.mark.parametrize("stream", [False, True])
def test_plan_check_show_and_report_agree_with_the_loader(tmp_path, stream):
    source = {"path": scored(tmp_path / "data"), "stream": stream, "transform": bracketed} | SELECTED
    config, lost = command.config(tmp_path, source, BYTES), left_out(pipeline(source, BYTES))
    assert lost.keys() == {"held_out_records", "unsampled_records", "filtered_records", "bad_records"}
    assert command.data("plan", config)["left_out"] == {reason: exactly(count) for reason, count in lost.items()}
    checked = command.data("check", config)
    assert (checked["ok"], checked["left_out"]) == (True, lost)
    assert [fault["skipped"] for fault in checked["faults"]] == [True] * lost["bad_records"]
    assert "Skipped: " in command.text("check", config)
    segment = command.data("show", config)["rows"][0]["segments"][0]
    assert "".join(run["text"] for run in segment["runs"]).startswith("<")
    if stream:
        command.text("report", config, "-o", tmp_path / "report.html")
        assert "10 held out records" in (tmp_path / "report.html").read_text()


def test_check_reports_a_transform_whose_results_differ(tmp_path):
    config = command.config(tmp_path, {"path": scored(tmp_path / "data"), "transform": unsteady}, BYTES)
    (fault,) = command.data("check", config, status=1)["faults"]
    assert "0.parquet, record 0, gives two results when the transform" in fault["message"]


def test_check_lists_what_follows_a_bad_record_and_precedes_damage(tmp_path):
    data = writers.CODECS["gz"](b'{"text": 1}\n' + b'{"text": "a"}\n' * 9)[:-4]
    found = command.data(
        "check", command.config(tmp_path, writers.write(tmp_path / "a.jsonl.gz", data), BYTES), status=1
    )
    assert [(fault["record"], fault["skipped"]) for fault in found["faults"]] == [(None, False), (0, False)]
