"""An object that only the driver has, on a cluster whose work is all done by other nodes."""

from pathlib import Path

import ray.train

from tests import training
from tests.objects import makers
from tests.support import pipeline, steps


def test_only_the_drivers_node_opens_a_datasets_files_and_a_killed_worker_changes_no_step(start_cluster, tmp_path):
    cluster = start_cluster({"num_cpus": 0}, {"num_cpus": 3})
    records = [{"text": f"record {number} " * 5} for number in range(200)]

    def note_node(record, seed):
        """Notes whether a process of the other node has opened the Dataset's files, which would map them."""
        has_files = str(tmp_path / "saved") in Path("/proc/self/maps").read_text()
        if ray.get_runtime_context().get_node_id() == other:
            (tmp_path / f"mapped {has_files}").touch()
        return record

    other = cluster.nodes[0].node_id
    settings = {"seq_len": 128, "global_size": 5, "window_bytes": 3000}
    source = pipeline(makers.dataset(tmp_path, records) | {"transform": note_node}, {"type": "byte"}, **settings)
    training.trainer(source, tmp_path, ray.train.ScalingConfig(num_workers=2), save_at=[7], die_at=9).fit()
    found, attempts = training.trained_steps(tmp_path)
    assert attempts == [(0, 2), (7, 2)]
    assert found == steps(source)
    assert [path.name for path in tmp_path.glob("mapped *")] == ["mapped False"]
