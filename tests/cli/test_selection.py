"""The commands on sources that select, transform or skip."""

import random

import pytest

from raypipe.stages.opening import open_sources
from tests import command, writers
from tests.command import BYTES, exactly
from tests.stages.test_selecting import scored
from tests.support import left_out, pipeline, run

SELECTED = {"where": "score > 2", "fraction": 0.8, "holdout": 10, "on_error": "skip"}


def unsteady(record, seed):
    return {"text": f"{record['text']} {random.random()}"}


def bracketed(record, seed):
    return {"text": f"<{record['text']}>"} if not record["text"].endswith("9") else {"text": 9}


@pytest.mark.slow
@pytest.mark.parametrize("stream", [False, True])
def test_plan_check_show_and_report_agree_with_the_loader(tmp_path, stream):
    source = {"path": scored(tmp_path / "data"), "stream": stream, "transform": bracketed} | SELECTED
    config, lost = command.config(tmp_path, source, BYTES), left_out(pipeline(source, BYTES))
    assert lost.keys() == {"held_out_records", "unsampled_records", "filtered_records", "bad_records"}
    assert command.data("plan", config)["left_out"] == {reason: exactly(count) for reason, count in lost.items()}
    checked = command.data("check", config)
    assert (checked["ok"], checked["left_out"]) == (True, lost)
    faults = lost["bad_records"] + left_out(pipeline(source, BYTES).validation())["bad_records"]
    assert [fault["skipped"] for fault in checked["faults"]] == [True] * faults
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


def test_check_reads_the_holdout_and_what_counting_would_refuse(tmp_path):
    path = writers.jsonl(tmp_path / "a.jsonl", [{"text": 1}, *[{"text": "a"}] * 9])
    held = command.config(tmp_path, {"path": path, "stream": True, "holdout": 1}, BYTES)
    assert [fault["record"] for fault in command.data("check", held, status=1)["faults"]] == [0]
    writers.write(path, "oops\n" + '{"text": "a"}\n' * 99)
    sampled = command.config(tmp_path, {"path": path, "fraction": 0.1}, BYTES)
    assert "line 1, is not valid JSON" in command.text("check", sampled, status=1)


def test_check_passes_a_streamed_file_that_the_run_skips_and_holds_out_the_same(tmp_path):
    writers.write(scored(tmp_path / "data") / "00.parquet", "PAR1 and no more")
    source = {"path": tmp_path / "data", "stream": True, "holdout": 9, "on_error": "skip", "where": "score > 4"}
    checked = command.data("check", command.config(tmp_path, source, BYTES))
    assert [fault["skipped"] for fault in checked["faults"]] == [True]
    streamed = pipeline(source, BYTES)
    assert checked["left_out"] | {"bad_records": 1} == left_out(streamed)
    (counted,) = open_sources(streamed.config, count_all=True)
    runs = zip(counted.held_out.shards, counted.held_out.starts, counted.held_out.counts)
    held = {(counted.shards[shard].file.url, start + n) for shard, start, count in runs for n in range(count)}
    assert len(held) == 9
    assert held >= {(one.file, one.record) for batch in run(streamed.validation()) for one in batch.segments()} != set()


def test_plan_says_what_leaves_nothing(tmp_path):
    config = command.config(tmp_path, {"path": scored(tmp_path / "data"), "where": "score > 9"}, BYTES)
    assert "sources.where or transform leaves nothing" in command.text("plan", config, status=1)
