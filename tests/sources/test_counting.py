"""Slow counting is announced, and shared with other processes."""

import io
import itertools
import os
import sys
import time
from dataclasses import replace

import pytest

from raypipe import DataError
from raypipe.formats.records import ReadSettings
from raypipe.formats.registry import open_reader
from raypipe.formats.scans import through_cache
from raypipe.sources import counting, estimate
from raypipe.sources.source import open_source
from raypipe.stages.opening import read_metadata
from raypipe.util import progress
from tests import spy, writers
from tests.indexing import InProcess
from tests.sources.test_manifests import corpus
from tests.support import eventually, pipeline, steps


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(counting, "TICK_SECONDS", 0.01)


def count_elsewhere(source, workers, monkeypatch):
    """The pipeline, with its files counted by the workers. Here each scan crawls until it is cancelled."""

    def crawl(job, file, report):
        for done in itertools.takewhile(lambda _: not shared, itertools.count()):
            report(done / 10**6)
            time.sleep(0.001)
        return real_open(job, file, report)

    shared, real_open, real_share = [], counting._Job._open, counting._Job.share
    monkeypatch.setattr(counting._Job, "_open", crawl)
    monkeypatch.setattr(counting._Job, "share", lambda *given: shared.append(1) or real_share(*given))
    made = pipeline(source)
    made._planned = (metadata := read_metadata(made.config, workers)), metadata.plans(made.config.order)
    return made


@pytest.mark.parametrize("form", ["jsonl", "arrow", "parquet", "datatrove", "llmq"])
def test_files_that_others_count_give_the_same_stream(tmp_path, form, impatient, monkeypatch):
    source, _ = corpus(tmp_path, form)
    shared = count_elsewhere(source, workers := InProcess(), monkeypatch)
    assert len(workers.names) == 3
    assert steps(shared) == steps(pipeline(source))


def test_the_local_cache_spares_the_others_work_and_gains_from_it(tmp_path, impatient, monkeypatch):
    class OnAnotherNode(InProcess):
        def map(self, count, batches):
            with monkeypatch.context() as patch:
                patch.setenv("RAYPIPE_CACHE_DIR", str(tmp_path / "their cache"))
                results = list(super().map(count, batches))
            yield from results

    source, _ = corpus(tmp_path)
    assert pipeline(tmp_path / "data/1.jsonl").num_samples == 9
    count_elsewhere(source, workers := OnAnotherNode(), monkeypatch)
    assert workers.names == ["0.jsonl", "2.jsonl"]
    assert count_elsewhere(source, workers := OnAnotherNode(), monkeypatch).num_samples == 27
    assert workers.names == []


def test_a_bad_file_is_named_wherever_it_was_met(tmp_path, impatient, monkeypatch):
    source, _ = corpus(tmp_path)
    writers.write(tmp_path / "data/1.jsonl", "{")
    with pytest.raises(DataError, match="1.jsonl, line 1, is not valid JSON"):
        count_elsewhere(source, InProcess(), monkeypatch)


def test_quick_work_stays_here_and_is_silent(tmp_path, caplog, capsys):
    read_metadata(pipeline(corpus(tmp_path)[0]).config, workers := InProcess())
    assert (workers.names, caplog.text, capsys.readouterr().err) == ([], "", "")


def test_a_long_start_is_announced_once_before_the_first_file_is_done(tmp_path, impatient, monkeypatch, caplog):
    """The file is sparse, and seems to have 100 GB. The zeros after its records are damage, which ends the scan."""

    def crawl(read):
        """Until the warning, each block of the scan waits for two more lines of progress."""
        if caplog.records:
            time.sleep(0.005)
        elif read.size > 2**20:
            lines = log.getvalue().count("\n")
            eventually(lambda: log.getvalue().count("\n") >= lines + 2)

    path = writers.write(tmp_path / "data/a.jsonl", b'{"input_ids": [1], "fill": "%s"}\n' % (b"x" * 10**5) * 240)
    os.truncate(path, 10**11)
    spy.watch(monkeypatch, crawl)
    monkeypatch.setattr(sys, "stderr", log := io.StringIO())
    monkeypatch.setattr(progress, "LINE_SECONDS", 0)
    try:
        assert pipeline({"path": f"spy://{path.parent}", "on_error": "skip"}).num_samples == 240
    finally:
        path.unlink()
    (message,) = caplog.messages
    assert all(part in message for part in ("will take about", "`stream: true`", "`manifest`", "`raypipe index`"))
    assert log.getvalue().startswith("Counting MB of 'data': 0 of 100,000\n")


@pytest.mark.parametrize("form", ["jsonl", "jsonl.gz", "csv", "arrow", "feather"])
def test_every_scan_tells_how_far_it_is_on_the_way(tmp_path, form):
    path = writers.table(tmp_path / f"a.{form}", [{"text": str(n**99)} for n in range(4000)], group_rows=1000)
    config = pipeline(path).config
    file, reports = open_source(settings := ReadSettings.of(config, config.sources[0])).shards[0].file, []
    open_reader(file, settings).count(lambda scan: scan(reports.append))
    open_reader(file, settings).count(through_cache(file, settings, reports.append))
    assert len(reports) > 3
    assert reports == sorted(set(reports))
    assert file.size / 2 < reports[-1] <= file.size


@pytest.mark.parametrize(("form", "scans"), [("jsonl", True), ("parquet", False)])
def test_the_estimate_goes_by_bytes_for_scans_and_else_by_files(tmp_path, form, scans):
    config = pipeline(writers.table(tmp_path / f"a.{form}", [{"text": "a"}])).config
    file = open_source(ReadSettings.of(config, config.sources[0])).shards[0].file
    small, large = (estimate.counting_seconds(replace(file, size=size), config.sources[0]) for size in (10**9, 10**10))
    assert large / small == pytest.approx(10 if scans else 1, rel=0.01)
