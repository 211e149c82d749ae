"""Which actor a rank talks to. Ranks ask their node's relay, and on many nodes those ask their group's relay.

Each asks its parent once for all its readers, so no actor has more readers than about the root of the number of nodes.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import ray

from raypipe.engine.ray_data.hub import Hub
from raypipe.engine.ray_data.relay import Relay
from raypipe.engine.ray_data.start import job_name

NAMESPACE = "raypipe"
_MOST_UNGROUPED = 32


def find_broker(world_size: int, nodes: int) -> Any:
    """It is started on this node, with those above it, unless it is there."""
    node = ray.get_runtime_context().get_node_id()

    def find(name: str, *above: str) -> Any:
        if not above:
            return _find_or_start(name, node, Hub, list)
        return _find_or_start(name, node, Relay, lambda: [find(*above)])

    return find(*(f"{name}-{job_name()}" for name in path_to_hub(node, world_size, nodes)))


def path_to_hub(node: str, world_size: int, nodes: int) -> list[str]:
    """The names of the actors that a rank's requests pass through. A node's id is random, in hexadecimal."""
    if world_size == 1 or nodes == 1:  # A relay would take all the calls that it spares the hub.
        return ["hub"]
    group = [f"group-{int(node, 16) % math.isqrt(nodes)}"] if nodes > _MOST_UNGROUPED else []
    return [f"relay-{node}", *group, "hub"]


def _find_or_start(name: str, node: str, kind: type, arguments: Callable[[], list[Any]]) -> Any:
    # Outside the trainers' placement group, and on this node: it dies with this process in any case.
    options: dict[str, Any] = {"scheduling_strategy": "DEFAULT", "label_selector": {"ray.io/node-id": node}}
    options |= {"num_cpus": 0, "max_concurrency": 10**6, "enable_task_events": False}
    options |= {"name": name, "namespace": NAMESPACE}
    while True:
        with suppress(ValueError):
            return ray.get_actor(name, NAMESPACE)
        with suppress(ray.exceptions.ActorAlreadyExistsError):  # Another rank was quicker.
            actor: Any = ray.remote(kind).options(**options).remote(*arguments())
            actor.start.remote(actor)
            return actor
