"""Several Ray nodes on this machine, with ranks on them, and what Ray itself counts of their traffic."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice, repeat
from typing import Any

import ray
from ray._private.internal_api import node_stats
from ray.cluster_utils import Cluster

import raypipe
from raypipe.engine.ray_data.start import private_start

_STORE_BYTES = 2**30


@ray.remote(num_cpus=0)
class NodeRanks:
    """The loaders of one node's ranks. They share a process to save memory, and each is a reader of its own."""

    def __init__(self, pipeline: raypipe.Pipeline, ranks: Sequence[int], world_size: int) -> None:
        self._loaders = [pipeline.loader(rank=rank, world_size=world_size) for rank in ranks]
        self._steps = zip(*(chain.from_iterable(repeat(loader)) for loader in self._loaders))

    def take(self, steps: int) -> int:
        return sum(batch.num_tokens for step in islice(self._steps, steps) for batch in step)

    def close(self) -> None:
        for loader in self._loaders:
            loader.close()


@contextmanager
def trainer_nodes(count: int, store_bytes: int = _STORE_BYTES) -> Iterator[list[str]]:
    """Their ids. They have no CPUs, so every task runs on the head, and all that they hold has been sent to them."""
    head = {"num_cpus": 2, "include_dashboard": False, "object_store_memory": store_bytes}
    with private_start():
        cluster: Any = Cluster(initialize_head=True, head_node_args=head)
        nodes = [cluster.add_node(num_cpus=0, object_store_memory=store_bytes) for _ in range(count)]
    try:
        ray.init(cluster.address, log_to_driver=False, logging_level=logging.ERROR)
        yield [node.node_id for node in nodes]
    finally:
        ray.shutdown()
        cluster.shutdown()


def start_ranks(pipeline: raypipe.Pipeline, nodes: Sequence[str], each: int) -> list[Any]:
    actor: Any = NodeRanks
    return [
        actor.options(label_selector={"ray.io/node-id": node}).remote(
            pipeline, range(number * each, (number + 1) * each), len(nodes) * each
        )
        for number, node in enumerate(nodes)
    ]


def train(ranks: Sequence[Any], steps: int) -> int:
    """The nodes wait for each other after every step. Gives the tokens of them all."""
    return sum(sum(ray.get([node.take.remote(1) for node in ranks])) for _ in range(steps))


def bytes_stored(node: str) -> int:
    """All that has ever been in its object store."""
    return int(_stats(node).store_stats.cumulative_created_bytes)


def calls_taken(actor: Any) -> int:
    ray.get(actor.__ray_ready__.remote())  # One that is still starting has no statistics.
    workers = (worker for node in ray.nodes() if node["Alive"] for worker in _stats(node["NodeID"]).core_workers_stats)
    return next(int(worker.num_executed_tasks) for worker in workers if worker.actor_id == actor._actor_id.binary())


def _stats(node_id: str) -> Any:
    (node,) = (node for node in ray.nodes() if node["NodeID"] == node_id)
    return node_stats(node["NodeManagerAddress"], node["NodeManagerPort"], False)
