"""The example jobs, as users start them."""

import json
import math
import os
import re
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import ray.train
import torch
import yaml
from ray.job_submission import JobSubmissionClient

import raypipe
from tests import docs, writers
from tests.support import ROOT, SMOL, documents, eventually, python, real_texts, tiny_llama

BIN = Path(sys.executable).parent


def write_config(folder, **order):
    writers.parquet(folder / "data/a.parquet", 10, text=real_texts(300))
    config = {"sources": "data", "tokenizer": {"type": "byte"}, "order": order}
    config |= {"packing": {"seq_len": 64}, "batch": {"global_size": 5, "micro_size": 2}}
    return writers.write(folder / "pipeline.yaml", yaml.safe_dump(config))


def last_checkpoint(folder):
    return torch.load(max(folder.glob("checkpoint_2*")) / "state.pt")


@pytest.fixture
def job_server(start_cluster, monkeypatch):
    monkeypatch.setenv("PATH", f"{BIN}{os.pathsep}{os.environ['PATH']}")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    start_cluster(
        {"num_cpus": 4, "include_dashboard": True, "dashboard_port": port, "dashboard_agent_listen_port": 0},
        connect=False,
    )
    return f"http://127.0.0.1:{port}"


def test_submitted_jobs_share_a_cluster_and_one_that_is_killed_goes_on_the_same(job_server, tmp_path):
    config, client = write_config(tmp_path, splits=16), JobSubmissionClient(job_server)

    def submit(job, name):
        command = ["job", "submit", "--address", job_server, "--submission-id", job, "--no-wait", "--working-dir", "."]
        train = ["python", "jobs/train.py", config, "--validation", validation, "--storage", tmp_path, "--name", name]
        subprocess.run([BIN / "ray", *command, "--", *train, "--epochs", "5"], cwd=ROOT, check=True)

    def finish(job):
        eventually(lambda: client.get_job_status(job).is_terminal(), 600)
        assert client.get_job_status(job) == "SUCCEEDED", client.get_job_logs(job)
        return client.get_job_logs(job)

    validation = write_config(tmp_path / "validation", splits=100)
    submit("unbroken", "unbroken")
    submit("killed", "broken")
    eventually(
        lambda: "finished epoch 1" in client.get_job_logs("killed") or client.get_job_status("killed").is_terminal(),
        600,
    )
    client.stop_job("killed")
    log = finish("unbroken")
    submit("again", "broken")
    assert re.search("resuming at epoch [1-5]", finish("again"))

    losses = [float(loss) for loss in re.findall(r"validation_loss (\d\.\d+)", log)]
    assert losses[-1] < losses[0]
    assert re.search(r"epoch 0 +\d+% +step \d+ +loss [\d.]+ +[\d,]+ tokens/s +waiting for data [\d.]+%", log)
    unbroken, broken = last_checkpoint(tmp_path / "unbroken"), last_checkpoint(tmp_path / "broken")
    assert broken["loader"] == unbroken["loader"]
    torch.testing.assert_close(broken["model"], unbroken["model"])

    python("jobs/prepare.py", config, tmp_path / "shards", "--format", "parquet", "--address", job_server)
    assert documents(tmp_path / "shards") == documents(tmp_path / "data", {"type": "byte"})


def test_finetuning_smollm2_from_an_alpaca_file_on_a_ray_of_its_own(tmp_path):
    records = [{"instruction": f"Code {n}?", "input": "", "output": "Plum tuba."} for n in range(4)]
    data = writers.write(tmp_path / "alpaca.json", json.dumps(records, indent=2))
    log = python("jobs/finetune.py", data, "--seq-len", 96, "--global-size", 1, "--storage", tmp_path)
    first, second = map(float, re.findall(r"finished epoch \d, loss ([\d.]+)", log))
    assert second < first
    assert last_checkpoint(tmp_path / "finetune")["loader"]["position"]["epoch"] == 2


def test_dpo_on_two_workers_starts_at_its_reference_and_learns(tmp_path):
    tiny_llama(49152).save_pretrained(tmp_path / "model")
    raypipe.load_tokenizer(SMOL).save(tmp_path / "model")
    records = [{"prompt": f"Code {n}?", "chosen": " Plum tuba.", "rejected": " No."} for n in range(5)]
    options = (
        "--no-chat",
        "--seq-len",
        32,
        "--epochs",
        2,
        "--workers",
        2,
        "--learning-rate",
        0.01,
        "--storage",
        tmp_path,
    )
    log = python("jobs/dpo.py", writers.jsonl(tmp_path / "a.jsonl", records), "--model", tmp_path / "model", *options)
    first, second = map(float, re.findall(r"finished epoch \d, loss ([\d.]+)", log))
    assert second < first == pytest.approx(math.log(2), abs=1e-3)


def test_the_examples_of_the_clusters_page(tmp_path, monkeypatch):
    docs.lay_out(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))  # For the runs' folders.
    log = python(writers.write(tmp_path / "examples.py", "".join(docs.examples("docs/clusters.md"))), cwd=tmp_path)
    assert re.search(r"\d torch.Size\(\[4, 64\]\)", log)
    assert re.search(r"m torch.Size\(\[4, 64\]\)", log)


def test_a_mixture_trains_to_a_count_of_tokens_with_each_sources_loss_and_holdout(tmp_path):
    config = yaml.safe_load(write_config(tmp_path, epoch_steps=3).read_text())
    writers.table(tmp_path / "logs.jsonl.gz", [{"text": f"line {number}"} for number in range(99)])
    config["sources"] = [
        {"path": "data", "holdout": 5, "weight": 1},
        {"path": "logs.jsonl.gz", "stream": True, "holdout": 7, "weight": 1},
    ]
    path = writers.write(tmp_path / "pipeline.yaml", yaml.safe_dump(config))
    log = python("jobs/train.py", path, "--max-tokens", 1100, "--storage", tmp_path)
    assert re.search(r"finished epoch 1, loss [\d.]+, loss/data \d\.\d+, loss/logs \d\.\d+", log)
    reported = ray.train.Result.from_path(tmp_path / "pipeline").metrics
    assert (reported["step"], reported["sources/data/tokens"] > 0) == (4, True)
    assert 1100 <= reported["tokens_seen"] <= 4 * 5 * 64
    assert (
        min(reported["loss/data"], reported["loss/logs"])
        <= reported["loss"]
        <= max(reported["loss/data"], reported["loss/logs"])
    )
    assert "uncounted samples, and 5 + 7 held out" in log
    assert re.search(r"validation_loss/data \d\.\d+, validation_loss/logs \d\.\d+", log)


def test_a_job_that_is_killed_within_its_only_epoch_goes_on_the_same(job_server, tmp_path):
    config, client = write_config(tmp_path), JobSubmissionClient(job_server)

    def submit(job, name, *options):
        train = ["python", ROOT / "jobs/train.py", config, "--epochs", 1, "--storage", tmp_path, "--name", name]
        client.submit_job(entrypoint=shlex.join(map(str, [*train, *options])), submission_id=job)

    def finish(job):
        eventually(lambda: client.get_job_status(job).is_terminal(), 600)
        assert client.get_job_status(job) == "SUCCEEDED", client.get_job_logs(job)
        return client.get_job_logs(job)

    submit("killed", "broken", "--checkpoint-every", 7)
    eventually(
        lambda: "step 20 " in client.get_job_logs("killed") or client.get_job_status("killed").is_terminal(), 600
    )
    client.stop_job("killed")
    submit("unbroken", "unbroken")
    finish("unbroken")
    submit("again", "broken")
    step = int(re.search(r"resuming at epoch 0, step (\d+)", finish("again"))[1])

    assert step in range(7, 999, 7)
    unbroken, broken = last_checkpoint(tmp_path / "unbroken"), last_checkpoint(tmp_path / "broken")
    assert broken["loader"] == unbroken["loader"]
    torch.testing.assert_close(broken["model"], unbroken["model"])
