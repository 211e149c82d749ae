"""Which actor a rank talks to: the job's hub, or on several nodes its own node's relay, which asks the hub."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import ray

from raypipe.engine.ray_data.attempts import on_this_node
from raypipe.engine.ray_data.hub import Hub
from raypipe.engine.ray_data.relay import Relay
from raypipe.engine.ray_data.start import job_name

NAMESPACE = "raypipe"


def find_broker(world_size: int, nodes: int) -> Any:
    """An actor that is not there yet is started on this node, since it dies with this process in any case."""
    find_hub = partial(_find_or_start, f"hub-{job_name()}", Hub, list)
    if world_size == 1 or nodes == 1:  # A relay would take all the calls that it spares the hub.
        return find_hub()
    return _find_or_start(f"relay-{ray.get_runtime_context().get_node_id()}-{job_name()}", Relay, lambda: [find_hub()])


def _find_or_start(name: str, kind: type, arguments: Callable[[], list[Any]]) -> Any:
    options = on_this_node() | {"name": name, "namespace": NAMESPACE, "max_concurrency": 10**6}
    options |= {"enable_task_events": False}
    while True:
        with suppress(ValueError):
            return ray.get_actor(name, NAMESPACE)
        with suppress(ray.exceptions.ActorAlreadyExistsError):  # Another rank was quicker.
            actor: Any = ray.remote(kind).options(**options).remote(*arguments())
            actor.start.remote(actor)
            return actor
