"""The example jobs, as users start them. Those that start their own Ray come before the shared cluster runs."""

import json
import math
import os
import re
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import ray.train
import torch
import yaml
from ray.job_submission import JobSubmissionClient

import raypipe
from tests import docs, guide, writers
from tests.drills.conftest import running_cluster
from tests.support import ROOT, SMOL, documents, eventually, python, real_texts, tiny_llama

BIN = Path(sys.executable).parent
POLL_SECONDS = "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S"


def write_config(folder, **order):
    writers.parquet(folder / "data/a.parquet", 10, text=real_texts(300))
    config = {"sources": "data", "tokenizer": {"type": "byte"}, "order": order}
    config |= {"packing": {"seq_len": 64}, "batch": {"global_size": 5, "micro_size": 2}}
    return writers.write(folder / "pipeline.yaml", yaml.safe_dump(config))


def last_checkpoint(folder):
    return torch.load(max(folder.glob("checkpoint_2*")) / "state.pt")


@pytest.fixture(autouse=True, scope="module")
def environment():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", f"{BIN}{os.pathsep}{os.environ['PATH']}")
        patch.setenv(POLL_SECONDS, "0.2")  # Each report to Ray Train would otherwise wait for up to two seconds.
        yield


@pytest.fixture(scope="module")
def shared():
    """A cluster for several tests: the `url` of its job server, and an `env` under which a program joins it."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    head = {"num_cpus": 4, "include_dashboard": True, "dashboard_port": port, "dashboard_agent_listen_port": 0}
    with running_cluster(head) as cluster:
        yield SimpleNamespace(url=f"http://127.0.0.1:{port}", env=os.environ | {"RAY_ADDRESS": cluster.address})


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """The folder of a tiny Llama with SmolLM2's tokenizer and chat template."""
    folder = tmp_path_factory.mktemp("model")
    tiny_llama(49152).save_pretrained(folder)
    raypipe.load_tokenizer(SMOL).save(folder)
    return folder


def epoch_losses(log):
    return list(map(float, re.findall(r"finished epoch \d, loss ([\d.]+)", log)))


def test_finetuning_from_an_alpaca_file_on_a_ray_of_its_own(model, tmp_path):
    records = [{"instruction": f"Code {n}?", "input": "", "output": "Plum tuba."} for n in range(4)]
    data = writers.write(tmp_path / "alpaca.json", json.dumps(records, indent=2))
    options = "--seq-len", 96, "--global-size", 1, "--learning-rate", 0.01, "--storage", tmp_path
    first, second = epoch_losses(python("jobs/finetune.py", data, "--model", model, *options))
    assert second < first
    assert last_checkpoint(tmp_path / "finetune")["loader"]["position"]["epoch"] == 2


def test_a_worker_knows_which_ray_is_its_own():
    script = """
import os, ray, raypipe
raypipe.init_ray(num_cpus=1, include_dashboard=False)
print(ray.get(ray.remote(lambda: os.environ["RAY_ADDRESS"]).remote()) == ray.get_runtime_context().gcs_address)
"""
    assert "True" in python("-c", script).split()


def test_the_examples_of_the_clusters_page(tmp_path, monkeypatch):
    docs.lay_out(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))  # For the runs' folders.
    log = python(writers.write(tmp_path / "examples.py", "".join(docs.examples("clusters"))), cwd=tmp_path)
    assert re.search(r"\d torch.Size\(\[4, 64\]\)", log)
    assert re.search(r"m torch.Size\(\[4, 64\]\)", log)


def test_submitted_jobs_share_a_cluster_and_one_that_is_killed_twice_goes_on_the_same(shared, tmp_path):
    config, validation = write_config(tmp_path, splits=4), write_config(tmp_path / "validation", splits=100)
    client = JobSubmissionClient(shared.url)

    def submit(job, name, *options, poll_seconds=0.2):
        command = ["job", "submit", "--address", shared.url, "--submission-id", job, "--no-wait", "--working-dir", "."]
        train = ["env", f"{POLL_SECONDS}={poll_seconds}", "python", "jobs/train.py", config, "--validation", validation]
        train += ["--storage", tmp_path, "--name", name, "--epochs", "3", *options]
        subprocess.run([BIN / "ray", *command, "--", *train], cwd=ROOT, check=True)

    def kill(job, line):
        eventually(lambda: line in client.get_job_logs(job) or client.get_job_status(job).is_terminal(), 600)
        client.stop_job(job)
        return client.get_job_logs(job)

    def finish(job):
        eventually(lambda: client.get_job_status(job).is_terminal(), 600)
        assert client.get_job_status(job) == "SUCCEEDED", client.get_job_logs(job)
        return client.get_job_logs(job)

    submit("unbroken", "unbroken")
    # Each checkpoint holds this job up for seconds, so it is still within its first epoch when it is killed.
    submit("first", "broken", "--checkpoint-every", "7", poll_seconds=2)
    kill("first", "step 20 ")
    submit("second", "broken")
    step = int(re.search(r"resuming at epoch 0, step (\d+)", kill("second", "finished epoch 1"))[1])
    assert step in range(7, 999, 7)
    log = finish("unbroken")
    submit("third", "broken")
    assert re.search("resuming at epoch [1-3]", finish("third"))

    losses = [float(loss) for loss in re.findall(r"validation_loss (\d\.\d+)", log)]
    assert losses[-1] < losses[0]
    assert re.search(r"epoch 0 +\d+% +step \d+ +loss [\d.]+ +[\d,]+ tokens/s +waiting for data [\d.]+%", log)
    unbroken, broken = last_checkpoint(tmp_path / "unbroken"), last_checkpoint(tmp_path / "broken")
    assert broken["loader"] == unbroken["loader"]
    torch.testing.assert_close(broken["model"], unbroken["model"])


def test_the_guides_run_resumes_on_fewer_workers_and_as_a_submitted_job(shared, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RAY_ADDRESS", shared.env["RAY_ADDRESS"])
    guide.follow(guide.read("cluster").replace("http://127.0.0.1:8265", shared.url))


def test_shards_are_prepared_by_a_submitted_job(shared, tmp_path):
    config = write_config(tmp_path, splits=16)
    python("jobs/prepare.py", config, tmp_path / "shards", "--format", "parquet", "--address", shared.url)
    assert documents(tmp_path / "shards") == documents(tmp_path / "data", {"type": "byte"})


def test_dpo_on_two_workers_starts_at_its_reference_and_learns(shared, model, tmp_path):
    records = [{"prompt": f"Code {n}?", "chosen": " Plum tuba.", "rejected": " No."} for n in range(5)]
    data = writers.jsonl(tmp_path / "a.jsonl", records)
    options = "--no-chat", "--seq-len", 32, "--epochs", 2, "--workers", 2, "--learning-rate", 0.01
    log = python("jobs/dpo.py", data, "--model", model, *options, "--storage", tmp_path, env=shared.env)
    first, second = epoch_losses(log)
    assert second < first == pytest.approx(math.log(2), abs=1e-3)


def test_a_masked_model_learns_from_raw_text_on_two_workers(shared, tmp_path):
    data = writers.parquet(tmp_path / "a.parquet", text=[text[:200] for text in real_texts(60)])
    options = "--seq-len", 64, "--global-size", 4, "--holdout", 10, "--epochs", 2, "--storage", tmp_path
    log = python("jobs/masked.py", data, *options, env=shared.env)
    first, second = map(float, re.findall(r"validation_loss ([\d.]+)", log))
    assert second < first < math.log(30522)


def test_an_embedding_model_learns_on_two_workers(shared, tmp_path):
    data = writers.jsonl(tmp_path / "a.jsonl", [{"query": f"{n}?", "positive": f"{n * 7 % 17}."} for n in range(17)])
    options = "--global-size", 16, "--epochs", 3, "--workers", 2, "--learning-rate", 1e-4, "--storage", tmp_path
    first, *_, last = epoch_losses(python("jobs/embed.py", data, *options, env=shared.env))
    assert last < first


def test_a_mixture_trains_to_a_count_of_tokens_with_each_sources_loss_and_holdout(shared, tmp_path):
    config = yaml.safe_load(write_config(tmp_path, epoch_steps=3).read_text())
    writers.table(tmp_path / "logs.jsonl.gz", [{"text": f"line {number}"} for number in range(99)])
    config["sources"] = [
        {"path": "data", "holdout": 5, "weight": 1},
        {"path": "logs.jsonl.gz", "stream": True, "holdout": 7, "weight": 1},
    ]
    path = writers.write(tmp_path / "pipeline.yaml", yaml.safe_dump(config))
    log = python("jobs/train.py", path, "--max-tokens", 1100, "--storage", tmp_path, env=shared.env)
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
    assert f"The last checkpoint is in {tmp_path}" in log
    assert re.search(r"validation_loss/data \d\.\d+, validation_loss/logs \d\.\d+", log)


def test_a_file_that_is_damaged_during_a_run_is_blocked_and_the_run_goes_on(shared, tmp_path):
    for part in range(8):
        lines = [f"Part {part}, line {n}. " * 3 for n in range(60)]
        writers.parquet(tmp_path / f"data/{part}.parquet", 5, text=lines, part=[part] * 60)
    config = {"sources": [{"path": "data", "holdout": 4}], "tokenizer": {"type": "byte"}}
    config |= {"order": {"window_bytes": 3000}, "packing": {"seq_len": 64}, "batch": {"global_size": 24}}
    path, checkpoints = writers.write(tmp_path / "run.yaml", yaml.safe_dump(config)), tmp_path / "run"
    train = ["jobs/train.py", path, "--storage", tmp_path, "--workers", "1", "--max-failures", "0"]

    # The run has no end of its own, so it meets the damage whenever that comes.
    arguments = [sys.executable, *train, "--epochs", "1000000", "--checkpoint-every", "5"]
    with (
        (tmp_path / "log").open("w") as log,
        subprocess.Popen(arguments, cwd=ROOT, env=shared.env, stdout=log, stderr=log) as job,
    ):
        try:
            eventually(lambda: len(list(checkpoints.glob("checkpoint_2*"))) > 1 or job.poll() is not None, 600)
            writers.write(tmp_path / "data/3.parquet", "garbage")
            assert job.wait(600) != 0
        finally:
            job.kill()
    assert re.search(r"3.parquet.*`blocklist`", (tmp_path / "log").read_text())

    config["sources"][0] |= {"blocklist": [{"file": "3.parquet"}], "where": "part != 5"}
    writers.write(path, yaml.safe_dump(config))
    epochs = last_checkpoint(checkpoints)["loader"]["position"]["epoch"] + 2
    elsewhere = {"RAYPIPE_CACHE_DIR": str(tmp_path / "another cache")}
    printed = python(*train, "--epochs", epochs, "--allow-source-changes", env=shared.env | elsewhere)
    assert int(re.search(r"resuming at epoch \d+, step (\d+)", printed)[1]) >= 5
    assert re.search(
        rf"finished epoch {epochs - 1}, loss [\d.]+, loss/data [\d.]+, bits_per_byte/data \d\.\d+", printed
    )
    reported = ray.train.Result.from_path(checkpoints).metrics
    assert 60 <= reported["left_out/blocked_records"] <= 120
    assert 56 <= reported["left_out/filtered_records"] <= 120
    assert reported["bits_per_byte/data"] == pytest.approx(reported["loss/data"] / math.log(2), rel=0.05)
