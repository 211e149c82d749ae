"""The loop of jobs/train.py, on one rank and without a cluster."""

import importlib
import shutil

import pytest
import ray.train
import torch
import typer

from raypipe import StateError
from tests import command, writers
from tests.support import ROOT, pipeline, tiny_llama

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("has_notices", [True, False])
def test_each_notice_of_a_preemption_saves_one_checkpoint(tmp_path, monkeypatch, has_notices):
    monkeypatch.syspath_prepend(ROOT / "jobs")
    monkeypatch.setattr(torch.distributed, "all_reduce", lambda total: None)
    train, model, saved = importlib.import_module("train"), tiny_llama(), []
    source = pipeline(writers.parquet(tmp_path / "a.parquet", input_ids=[[1] * 8] * 32), micro_size=2)
    notices = iter([None, None, "one node", "one node", "two nodes", "two nodes", "two nodes", "two nodes"])
    monkeypatch.setattr(ray.train, "get_preemption_info", notices.__next__, raising=False)
    if not has_notices:
        monkeypatch.delattr(ray.train, "get_preemption_info")
    job, optimizer = train.Job(lambda: model, source, {}, 1, 0.1), torch.optim.SGD(model.parameters(), 0.1)
    with source.loader(engine="local") as loader:
        train.train_epoch(model, optimizer, loader, job, None, lambda metrics: saved.append(loader.step))
    assert saved == ([3, 5] if has_notices else [])


def test_a_tighter_filter_needs_the_flag_and_then_holds(tmp_path, monkeypatch):
    def report(metrics, checkpoint=None):
        reported.append(metrics)
        shutil.copytree(checkpoint.path, tmp_path / "last", dirs_exist_ok=True)
        monkeypatch.setattr(ray.train, "get_checkpoint", lambda: ray.train.Checkpoint.from_directory(tmp_path / "last"))

    def start(source, *flags):
        config = command.config(tmp_path, source, seq_len=8, global_size=4)
        arguments = [config, "--storage", tmp_path, "--vocab-size", 64, *flags]
        app(list(map(str, arguments)), standalone_mode=False)

    monkeypatch.syspath_prepend(ROOT / "jobs")
    train, app, reported = importlib.import_module("train"), typer.Typer(), []
    app.command()(train.main)
    monkeypatch.setattr(torch.distributed, "all_reduce", lambda total: None)
    monkeypatch.setattr(train, "fit", lambda job, *others: train.train_loop(job))
    for name, stand_in in ("get_device", lambda: "cpu"), ("prepare_model", lambda model: model):
        monkeypatch.setattr(train, name, stand_in)
    for name, stand_in in ("get_checkpoint", lambda: None), ("get_preemption_info", lambda: None), ("report", report):
        monkeypatch.setattr(ray.train, name, stand_in, raising=False)
    path = writers.jsonl(tmp_path / "a.jsonl", [{"input_ids": [n + 1] * 8, "odd": n % 2} for n in range(16)])
    start(path, "--epochs", 1)
    with pytest.raises(StateError, match="where of source 'a'.*pass --allow-source-changes"):
        start({"path": path, "where": "odd = 1"}, "--epochs", 2)
    start({"path": path, "where": "odd = 1"}, "--epochs", 2, "--allow-source-changes")
    assert [(metrics["step"], metrics["tokens_seen"]) for metrics in reported] == [(4, 128), (6, 192)]


def test_a_job_on_a_hub_data_set_restarts_after_a_push_that_cannot_be_read(tmp_path, monkeypatch, hub):
    monkeypatch.syspath_prepend(ROOT / "jobs")
    train, finetune, counts = *map(importlib.import_module, ("train", "finetune")), []
    monkeypatch.setattr(train, "fit", lambda job, *others: counts.append(job.training.num_samples))
    hub.push("some/data", {"train.jsonl": b'{"input_ids": [1, 2, 3]}\n' * 5})
    for _ in range(2):
        finetune.main("some/data", model={"type": "byte"}, storage=str(tmp_path))
        hub.push("some/data", {"train.jsonl": None})
    assert counts == [5, 5]
