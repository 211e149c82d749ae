"""Ranks under torchrun share one Ray."""

import json
import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests import spy, writers
from tests.support import eventually, pipeline, plain, run, torchrun

WINDOWS = {"window_bytes": 1, "seq_len": 16}
SCRIPT = """
import json, os, signal, sys
from pathlib import Path
import psutil, ray, torch
import raypipe
from raypipe.engine.ray_data.start import job_name
from tests import spy
from tests.drills.test_torchrun import WINDOWS
from tests.support import eventually, pipeline, plain

folder, ending = Path(sys.argv[1]), sys.argv[2]
torch.distributed.init_process_group("gloo")
rank = torch.distributed.get_rank()
options = {} if "RAY_ADDRESS" in os.environ else {"num_cpus": 2, "include_dashboard": False}
raypipe.init_ray(runtime_env=spy.RUNTIME_ENV, **options)
seen = []
with pipeline(f"spy://{folder}/data", **WINDOWS).loader(read_ahead=0) as loader:
    for batch in loader:
        torch.distributed.barrier()
        seen.append(plain(batch))
keepers = [child for child in psutil.Process().children() if "keep_ray" in " ".join(child.cmdline())]
processes = [process.pid for keeper in keepers for process in (keeper, *keeper.children(recursive=True))]
sockets = [found for found in psutil.net_connections() if found.pid in processes]
note = {"seen": seen, "ray": ray.get_runtime_context().gcs_address, "job": job_name(), "processes": processes}
note |= {"pid": os.getpid(), "addresses": [end.ip for found in sockets for end in (found.laddr, found.raddr) if end]}
(folder / f"{rank}.json").write_text(json.dumps(note))
eventually(lambda: len(list(folder.parent.glob("*/?.json"))) == 2 * len(list(folder.parent.glob("*/data"))), 600)
torch.distributed.barrier()
if ending == "killed":
    os.kill(os.getpid(), signal.SIGKILL)
if ending == "apart" and not keepers:  # The rank that started Ray ends first, and the other still uses it.
    other = json.loads((folder / f"{1 - rank}.json").read_text())["pid"]
    eventually(lambda: not psutil.pid_exists(other) or psutil.Process(other).status() == "zombie")
    assert ray.get(ray.remote(lambda: 7).remote()) == 7
"""


def job(folder, ending):
    spy.corpus(folder / "data", 24)
    script = writers.write(folder / "job.py", SCRIPT)
    return lambda: torchrun(script, folder, ending)


def check(folder):
    """Gives the first rank's note, with the processes of both."""
    notes = [json.loads((folder / f"{rank}.json").read_text()) for rank in (0, 1)]
    assert Counter(Counter(note["file"] for note in spy.reads(folder / "data")).values()) == {1: 24}
    for rank, note in enumerate(notes):
        expected = run(pipeline(f"spy://{folder}/data", **WINDOWS), rank=rank, world_size=2)
        assert note["seen"] == json.loads(json.dumps(list(map(plain, expected))))
        assert (note["ray"], note["job"]) == (notes[0]["ray"], notes[0]["job"])
    return notes[0] | {key: notes[0][key] + notes[1][key] for key in ("processes", "addresses")}


def running(processes):
    return [p for p in psutil.process_iter(["status"]) if p.pid in processes and p.info["status"] != "zombie"]


def test_two_jobs_on_one_machine_each_read_once_stay_apart_and_leave_nothing(tmp_path):
    def fail_if_killed(start):
        with pytest.raises(AssertionError, match="SIGKILL"):
            start()

    apart, killed = job(tmp_path / "a", "apart"), job(tmp_path / "b", "killed")
    with ThreadPoolExecutor() as pool:
        failing = pool.submit(fail_if_killed, killed)
        apart()
        first = check(tmp_path / "a")
        assert len(first["processes"]) > 3
        assert not running(first["processes"])
        failing.result()
    second = check(tmp_path / "b")
    assert first["ray"] != second["ray"]
    assert {"127.0.0.1"} <= set(first["addresses"]) <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    eventually(lambda: not running(second["processes"]))


def test_two_jobs_that_join_a_cluster_each_share_their_own_work(start_cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", start_cluster({"num_cpus": 2}, connect=False).address)
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda start: start(), [job(tmp_path / name, "together") for name in "ab"]))
    first, second = check(tmp_path / "a"), check(tmp_path / "b")
    assert (first["ray"], first["processes"]) == (second["ray"], []) == (os.environ["RAY_ADDRESS"], [])
    assert first["job"] != second["job"]


def test_one_rank_may_call_it_alone_and_the_local_engine_says_once_what_sharing_saves(tmp_path):
    script = """
import logging, sys
import torch
import raypipe
from tests.support import pipeline, run

logging.basicConfig(stream=sys.stdout)
torch.distributed.init_process_group("gloo")
run(pipeline(sys.argv[1] + "/ids.jsonl"))
print("tokens are done", flush=True)
torch.distributed.barrier()
for _ in range(2):
    run(pipeline(sys.argv[1] + "/text.jsonl", {"type": "byte"}))
if torch.distributed.get_rank() == 1:
    raypipe.init_ray(num_cpus=1, include_dashboard=False)
torch.distributed.barrier()
"""
    writers.jsonl(tmp_path / "ids.jsonl", [{"input_ids": [1, 2]}])
    writers.jsonl(tmp_path / "text.jsonl", [{"text": "some words"}])
    before, _, after = torchrun(writers.write(tmp_path / "job.py", script), tmp_path).rpartition("tokens are done")
    assert ("ranks reads" in before, after.count("Each of the 2 ranks reads and tokenizes all")) == (False, 1)
