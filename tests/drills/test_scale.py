"""Ranks on several Ray nodes, each of which receives only its share."""

import itertools

import numpy as np
import pytest
import ray

from benchmarks.loaders.nodes import bytes_stored, start_ranks, train
from raypipe.pack.slabs import SlabbedBlock
from tests import writers
from tests.support import eventually, pipeline, plain, run

SMALL = {"object_store_memory": 300 * 10**6}


def test_each_of_four_nodes_receives_little_more_than_a_quarter_of_the_tokens(start_cluster, tmp_path):
    cluster = start_cluster({"num_cpus": 2}, *[{"num_cpus": 0} | SMALL] * 4)
    rng = np.random.default_rng(0)
    documents = [rng.integers(0, 50_000, length) for length in rng.integers(200, 3000, 8000)]
    path = writers.megatron(tmp_path / "a.bin", documents)
    nodes = [node.node_id for node in cluster.nodes]
    # A short last step needs other slabs, which would weigh too much in epochs of only four windows.
    source = pipeline(path, seq_len=512, global_size=1024, window_bytes=2**23, last="drop")
    first = train(ranks := start_ranks(source, nodes, 2), steps := source.num_steps(exact=True))
    before = list(map(bytes_stored, nodes))  # With what is fetched ahead, as at the end.
    tokens = train(ranks, 8 * steps)
    assert first + tokens == sum(batch.num_tokens for batch in run(source, epochs=10)[: 9 * steps])
    shares = [(bytes_stored(node) - start) / (2 * tokens) for node, start in zip(nodes, before)]
    assert 0.25 < min(shares) <= max(shares) < 0.4
    ray.get([node.close.remote() for node in ranks])


@pytest.mark.parametrize("stream", [False, True])
def test_the_node_that_holds_a_slab_may_be_lost(start_cluster, tmp_path, monkeypatch, stream):
    cluster = start_cluster({"num_cpus": 0}, {"num_cpus": 2})
    for number in range(4):
        writers.table(tmp_path / f"{number}.jsonl", [{"text": f"{number} {n} " * 500} for n in range(400)])
    source = pipeline({"path": tmp_path, "stream": stream}, {"type": "byte"}, window_bytes=600_000, seq_len=4096)
    monkeypatch.setattr(SlabbedBlock, "request", lambda block, rows: None)  # So that none is safe here already.
    with source.loader(rank=1, world_size=2, read_ahead=2) as loader:
        seen = list(itertools.islice(batches := iter(loader), 10))
        eventually(lambda: loader.metrics()["windows_ready"] == 2)
        (ahead,) = next(loader._iterator._read_ahead.prefetchers[0].peek(0))[1]
        places = ray.experimental.get_object_locations(list(map(ahead.slabs.reference, range(ahead.num_slabs))))
        assert {node for place in places.values() for node in place["node_ids"]} == {cluster.nodes[0].node_id}
        cluster.remove_node(cluster.nodes[0], allow_graceful=False)
        seen += batches
        assert loader._context.engine._link._lost_at[-1] > 0
    assert list(map(plain, seen)) == list(map(plain, run(source, rank=1, world_size=2)))
