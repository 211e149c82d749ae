"""Several Ray nodes on one machine."""

import itertools
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import ray
import ray.train

from raypipe.engine import base
from raypipe.engine.ray_data import remote_window
from tests import spy, training, writers
from tests.support import eventually, pipeline, plain, run, steps

WINDOWS = {"window_bytes": 1, "seq_len": 16}


def test_data_tasks_use_a_cpu_node_and_survive_its_loss_when_trainers_hold_the_rest(start_cluster, tmp_path):
    cluster = start_cluster({"num_cpus": 0}, {"num_cpus": 2, "num_gpus": 2}, {"num_cpus": 2})
    data_node = cluster.nodes[1]
    ray.get(ray.util.placement_group([{"CPU": 1, "GPU": 1}] * 2).ready())
    source = pipeline(spy.corpus(tmp_path, 96), **WINDOWS)
    with source.loader(read_ahead=1) as loader:
        batches = iter(loader)
        seen = list(itertools.islice(batches, 10))
        assert {(note["node"], note["cpus"]) for note in spy.reads(tmp_path)} == {(data_node.node_id, 1)}
        cluster.remove_node(data_node, allow_graceful=False)
        seen += batches
    assert list(map(plain, seen)) == list(map(plain, run(source)))
    assert spy.reads(tmp_path)[-1]["cpus"] == 0
    assert cluster.head_node.node_id not in {note["node"] for note in spy.reads(tmp_path)}


def test_an_elastic_run_goes_from_three_workers_to_two_and_back(start_cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S", "20")
    monkeypatch.setenv("RAY_TRAIN_HEALTH_CHECK_INTERVAL_S", "0.2")
    cluster = start_cluster({"num_cpus": 2}, {"num_cpus": 1})
    source = pipeline(spy.corpus(tmp_path / "data", 24), **WINDOWS, global_size=5, micro_size=1)
    for name in "hold 4 3", "hold 9 2":
        (tmp_path / name).touch()

    def has_reached(step, world_size):
        return running.done() or any(note[1] == step and note[3] == world_size for note in training.notes(tmp_path))

    scaling = ray.train.ScalingConfig(num_workers=(2, 3), elastic_resize_monitor_interval_s=2)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(training.trainer(source, tmp_path, scaling, save_at=[3, 8]).fit)
        try:
            eventually(lambda: has_reached(3, 3), 300)
            cluster.remove_node(cluster.nodes[0], allow_graceful=False)
            eventually(lambda: has_reached(8, 2), 300)
            cluster.add_node(num_cpus=1)
            eventually(lambda: has_reached(9, 3), 300)
        finally:
            for hold in tmp_path.glob("hold *"):
                os.unlink(hold)
        running.result()
    found, attempts = training.trained_steps(tmp_path)
    assert attempts == [(0, 3), (3, 2), (8, 3)]
    assert found == steps(source)


def with_large_blocks(folder, stream):
    """Blocks this large stay on the node that made them, and do not travel with a task's answer."""
    for number in range(40):
        writers.table(folder / f"{number}.jsonl.gz", [{"text": f"{number} {n} " * 500} for n in range(40)])
    return pipeline({"path": folder, "stream": stream}, {"type": "byte"}, window_bytes=300_000, seq_len=4096)


def test_a_streamed_source_survives_the_loss_of_the_node_that_packs_it(start_cluster, tmp_path):
    cluster = start_cluster({"num_cpus": 0}, {"num_cpus": 2})
    source = with_large_blocks(tmp_path, stream=True)
    with source.loader(read_ahead=3) as loader:
        batches = iter(loader)
        seen = list(itertools.islice(batches, 30))
        cluster.remove_node(cluster.nodes[0], allow_graceful=False)
        seen += batches
    assert list(map(plain, seen)) == list(map(plain, run(source)))


@pytest.mark.parametrize("stream", [False, True])
def test_finished_blocks_are_made_again_when_the_last_cpus_go_with_them(start_cluster, tmp_path, monkeypatch, stream):
    cluster = start_cluster({"num_cpus": 0}, {"num_cpus": 2})
    source, finished = with_large_blocks(tmp_path, stream), []
    set_answer = remote_window.RemoteWindow.set_answer

    def hold_back(window, answer):
        """Otherwise the blocks of the second and third windows would be copied here in good time."""
        finished.append((window, answer)) if window.ticket in (1, 2) and len(finished) < 2 else set_answer(
            window, answer
        )

    monkeypatch.setattr(remote_window.RemoteWindow, "set_answer", hold_back)
    monkeypatch.setattr(base, "PATIENCE_SECONDS", 3)
    with source.loader(read_ahead=2) as loader:
        seen = [next(batches := iter(loader))]
        eventually(lambda: len(finished) == 2, 120)
        cluster.remove_node(cluster.nodes[0], allow_graceful=False)
        for window, answer in finished:
            set_answer(window, answer)
        seen += batches
    assert list(map(plain, seen)) == list(map(plain, run(source)))


def test_a_task_survives_the_loss_of_more_nodes_than_it_may_kill_workers(start_cluster, tmp_path):
    cluster = start_cluster({"num_cpus": 0}, {"num_cpus": 2})
    source = pipeline(spy.corpus(tmp_path, 1))
    expected = list(map(plain, run(source)))
    (hold := tmp_path / "_hold").touch()
    with ThreadPoolExecutor() as pool:
        running = pool.submit(run, source, engine="ray", read_ahead=0)
        try:
            node = cluster.nodes[0]
            for _ in range(5):
                eventually(lambda node=node: node.node_id in {note["node"] for note in spy.reads(tmp_path)}, 180)
                lost, node = node, cluster.add_node(num_cpus=2)
                cluster.remove_node(lost, allow_graceful=False)
        finally:
            hold.unlink()
        assert list(map(plain, running.result())) == expected


def test_index_on_a_head_alone_waits_for_a_worker(start_cluster, tmp_path):
    cluster = start_cluster({"num_cpus": 0})
    source = pipeline({"path": spy.corpus(tmp_path / "data", 8), "manifest": tmp_path / "manifest"})
    with ThreadPoolExecutor() as pool:
        running = pool.submit(source.index)
        eventually(lambda: running.done() or "{'CPU': 1.0}" in str(pending_demands()))
        worker = cluster.add_node(num_cpus=1)
        assert running.result().sources[0].samples == 80
    assert {note["node"] for note in spy.reads(tmp_path / "data")} == {worker.node_id}


def pending_demands():
    from ray.autoscaler.v2.sdk import get_cluster_status

    return get_cluster_status(ray.get_runtime_context().gcs_address).resource_demands
