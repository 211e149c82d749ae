"""The commands on sources that are streamed, or should be."""

import os
import random

import pytest
import yaml

from raypipe.cli import sampling, starter
from raypipe.cli.overview import take_overview
from raypipe.sources import catalog, estimate
from raypipe.util import order_constants
from tests import command, writers
from tests.command import BYTES, about, exactly
from tests.support import pipeline, run

FILES, RECORDS, TOKENS = 40, 200, 101


def shards(folder, form="jsonl.gz", group_rows=10):
    noise = random.Random(0)
    records = [{"text": noise.randbytes(50).hex()} for _ in range(RECORDS)]
    first = writers.table(folder / f"data/00.{form}", records, group_rows)
    for number in range(1, FILES):
        os.link(first, first.with_name(f"{number:02}.{form}"))
    return first.parent


@pytest.fixture
def as_if_huge(monkeypatch, folder):
    """Counting seems to take hours. It must not be tried, which would leave a cache entry for each file."""
    monkeypatch.setattr(estimate, "_SCANNED_BYTES_A_SECOND", 100)
    monkeypatch.setattr(sampling, "_SAMPLE_BYTES", 50_000)
    monkeypatch.setenv("RAYPIPE_CACHE_DIR", str(cache := folder()))
    yield
    assert len(list(cache.glob("*.json"))) < FILES / 2


@pytest.mark.usefixtures("as_if_huge")
def test_inspect_samples_a_huge_corpus_and_writes_a_config_that_streams_it(tmp_path):
    found = command.data("inspect", data := shards(tmp_path), "--tokenizer", "byte", "-o", tmp_path / "starter.yaml")
    assert (found["documents"], found["documents_estimated"]) == (pytest.approx(FILES * RECORDS, rel=0.1), True)
    assert found["tokens"] == about(FILES * RECORDS * TOKENS)
    assert ({file["documents"] for file in found["files"]}, found["columns"][0]["read_as"]) == ({None}, "text")
    assert yaml.safe_load((tmp_path / "starter.yaml").read_text())["sources"] == [{"path": str(data), "stream": True}]
    assert command.text("inspect", data).count("(an estimate)") == 2
    assert command.data("show", tmp_path / "starter.yaml")["num_rows"] == found["config"]["batch"]["global_size"]


@pytest.mark.slow
@pytest.mark.parametrize(("group_rows", "streams"), [(RECORDS, True), (10, False)])
def test_inspect_and_a_warning_point_huge_row_groups_to_streaming(tmp_path, monkeypatch, caplog, group_rows, streams):
    monkeypatch.setattr(catalog, "LARGE_PART_BYTES", 10_000)
    monkeypatch.setattr(starter, "LARGE_PART_BYTES", 10_000)
    monkeypatch.setattr(order_constants, "UNCUT_BYTES", 100_000)
    data = shards(tmp_path, "parquet", group_rows)
    found = command.data("inspect", data)
    assert (found["documents"], found["documents_estimated"]) == (FILES * RECORDS, False)
    assert found["config"]["sources"][0].get("stream", False) == streams
    caplog.clear()
    pipeline(data, BYTES).loader().close()
    assert ("Set `stream: true`" in caplog.text) == streams
    caplog.clear()
    command.text("check", command.config(tmp_path, {"path": data, "stream": True}, BYTES, seq_len=128))
    assert not caplog.text


@pytest.mark.usefixtures("as_if_huge")
@pytest.mark.parametrize("stream", [True, False])
def test_plan_estimates_from_the_first_windows_and_says_so(tmp_path, stream):
    source = {"path": shards(tmp_path), "stream": stream}
    config = command.config(tmp_path, source, BYTES, seq_len=101, window_bytes=30_000)
    found = command.data("plan", config)
    assert (found["pass_tokens"], found["epoch_steps"]) == (about(FILES * RECORDS * TOKENS), about(FILES * RECORDS / 4))
    assert found["sources"][0]["samples"] is None
    assert ("as if it had `stream: true`" in command.text("plan", config)) == (not stream)


def test_an_exact_plan_and_check_agree_with_the_loader(tmp_path):
    source, settings = {"path": shards(tmp_path), "stream": True}, {"seq_len": 999, "window_bytes": 10**5, "splits": 2}
    config, batches = command.config(tmp_path, source, BYTES, **settings), run(pipeline(source, BYTES, **settings), 2)
    found = command.data("plan", config, "--exact")
    assert (found["pass_steps"], found["pass_tokens"]) == (exactly(len(batches)), exactly(FILES * RECORDS * TOKENS))
    assert command.data("check", config)["tokens"] == FILES * RECORDS * TOKENS
    writers.write(tmp_path / "data/bad.jsonl", '{"text": "a"}\n{"text": 1}\n{"text": 2}')
    assert [fault["record"] for fault in command.data("check", config, status=1)["faults"]] == [1, 2]


@pytest.mark.slow
def test_a_report_draws_the_lanes_of_a_streamed_source(tmp_path):
    source = {"path": shards(tmp_path), "stream": True, "open_files": 4}
    overview = take_overview(pipeline(source, BYTES, seq_len=101, window_bytes=30_000).config, 0, 50)
    (when, _, planned), dealt = overview.order.T, overview.dealt[:, 2]
    assert set((planned[when < 0.02] * FILES).astype(int)) == set((dealt * FILES).astype(int))
    assert len(set((planned * FILES).astype(int))) == FILES
    sources = [
        source | {"weight": 1},
        {"path": writers.llmq(tmp_path / "b.bin", range(99), vocab_size=259), "weight": 1},
    ]
    command.text("report", command.config(tmp_path, sources, BYTES, epoch_steps=5), "-o", tmp_path / "report.html")
