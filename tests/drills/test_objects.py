"""An object that only the driver has, on a cluster whose work is all done by another node."""

from pathlib import Path

import ray

from tests.objects import makers
from tests.support import pipeline, plain, run


def test_only_the_drivers_node_opens_a_datasets_files(start_cluster, tmp_path):
    other = start_cluster({"num_cpus": 0}, {"num_cpus": 2}).nodes[0].node_id

    def note_mapping(record, seed):
        """A process that had opened the Dataset's files would have them mapped."""
        if ray.get_runtime_context().get_node_id() == other:
            is_mapped = str(tmp_path / "saved") in Path("/proc/self/maps").read_text()
            (tmp_path / f"mapped {is_mapped}").touch()
        return record

    records = [{"text": f"record {number} " * 5} for number in range(60)]
    settings = makers.dataset(tmp_path, records) | {"transform": note_mapping}
    source = pipeline(settings, {"type": "byte"}, seq_len=128, window_bytes=1500)
    expected = list(map(plain, run(source)))
    assert list(map(plain, run(source, engine="ray"))) == expected
    assert [path.name for path in tmp_path.glob("mapped *")] == ["mapped False"]
    texts = ray.remote(num_cpus=1)(lambda: list(source.texts())).remote()  # A worker of Ray Train gets it so.
    assert ray.get(texts) == [record["text"] for record in records]
    assert [path.name for path in tmp_path.glob("mapped *")] == ["mapped False"]
