"""Telling a task that kills its worker from one that loses its node. Ray runs both again, without end."""

from collections.abc import Callable

import ray
from ray.experimental import internal_kv

from raypipe.errors import DataError

_MOST_DEATHS = 4
_MOST_NAMED = 8
_NAMESPACE = "raypipe"


def refuse_if_deadly(list_inputs: Callable[[], list[str]]) -> None:
    """Call it as a Ray task starts. It raises if earlier attempts died too often on nodes that still live."""
    context = ray.get_runtime_context()
    if not (attempt := context.worker.core_worker.get_current_task_attempt_number()):
        return  # So a first attempt costs nothing. Its node stays unknown, and counts as alive.
    keys = [f"attempt {context.get_task_id()} {number}" for number in range(1, attempt + 1)]
    internal_kv._internal_kv_put(keys.pop(), context.get_node_id(), namespace=_NAMESPACE)
    alive = {node["NodeID"].encode() for node in ray.nodes() if node["Alive"]}
    deaths = 1 + sum(internal_kv._internal_kv_get(key, namespace=_NAMESPACE) in alive for key in keys)
    if deaths >= _MOST_DEATHS:
        inputs = list_inputs()
        more = inputs[_MOST_NAMED:]
        error = DataError(
            f"A Ray task has killed its worker {deaths} times, by a crash or by taking too much memory. It reads "
            f"{'; '.join(inputs[:_MOST_NAMED])}{f'; and {len(more)} more' * bool(more)}. Ray's logs tell which it was. "
            "Give the nodes more memory, or find the record with `raypipe check`."
        )
        if more:
            error.add_note("It also reads:\n" + "\n".join(more))
        raise error
