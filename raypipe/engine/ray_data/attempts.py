"""Telling a task that kills its worker from one that loses its node. Ray runs both again, without end."""

from collections import OrderedDict
from collections.abc import Callable
from functools import cache
from typing import Any

import ray

from raypipe.errors import DataError

_MOST_DEATHS = 4
_MOST_NAMED = 8
_MOST_REMEMBERED = 2**16


class Attempts:
    """Remembers on which nodes the latest tasks have started."""

    def __init__(self) -> None:
        self._nodes: OrderedDict[str, list[str]] = OrderedDict()

    def note(self, task_id: str, node: str) -> int:
        """Note that a task starts, and count its earlier attempts on nodes that still live."""
        earlier = self._nodes.setdefault(task_id, [])
        alive = live_nodes() if earlier else set()
        deaths = sum(one in alive for one in earlier)
        earlier.append(node)
        if len(self._nodes) > _MOST_REMEMBERED:
            self._nodes.popitem(last=False)
        return deaths


def live_nodes() -> set[str]:
    return {node["NodeID"] for node in ray.nodes() if node["Alive"]}


def on_this_node() -> dict[str, Any]:
    """Give the options of an actor that needs no CPU, and stays outside the trainers' placement group."""
    selector = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    return {"num_cpus": 0, "scheduling_strategy": "DEFAULT", "label_selector": selector}


def attempts_actor() -> Any:
    """Give this process's `Attempts`, for tasks that no hub starts."""
    return _start_actor(ray.get_runtime_context().get_worker_id())


@cache
def _start_actor(worker: str) -> Any:
    return ray.remote(Attempts).options(max_restarts=-1, max_task_retries=-1, **on_this_node()).remote()


def count_deaths(actor: Any, *details: object) -> Any:
    """Call `note` on an actor from a task that starts, and give its answer."""
    context = ray.get_runtime_context()
    return ray.get(actor.note.remote(context.get_task_id(), context.get_node_id(), *details))


def refuse_if_deadly(deaths: int, list_inputs: Callable[[], list[str]]) -> None:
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
