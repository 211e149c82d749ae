"""The loop of jobs/train.py, on one rank and without a cluster."""

import importlib

import pytest
import ray.train
import torch

from tests import writers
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
