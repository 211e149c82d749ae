"""Counting a source's files as Ray tasks, while a loader starts."""

from collections.abc import Callable, Generator
from itertools import chain, zip_longest
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raypipe.engine.ray_data.attempts import attempts_actor, count_deaths, refuse_if_deadly
from raypipe.errors import DataError
from raypipe.sources.counting import TICK_SECONDS, Batch, Counts

_MOST_TASKS = 256


class RayTasks:
    """There is a task for each CPU, and none reserves it: trainers may hold them all, and are idle meanwhile."""

    @property
    def size(self) -> int:
        return len(_find_slots())

    def map(self, count: Callable[[Batch], Counts], batches: list[Batch]) -> Generator[Counts, None, None]:
        waiting, free = batches[::-1], _find_slots()
        running: dict[Any, tuple[Batch, str]] = {}
        try:
            while waiting or running:
                while waiting and free:
                    batch, node = waiting.pop(), free.pop()
                    place = NodeAffinitySchedulingStrategy(node, soft=True)
                    running[_count.options(scheduling_strategy=place).remote(count, batch, attempts_actor())] = (
                        batch,
                        node,
                    )
                ready, _ = ray.wait(list(running), timeout=TICK_SECONDS)
                if not ready:
                    yield {}
                    continue
                batch, node = running.pop(ready[0])
                free.append(node)
                try:
                    counts = ray.get(ready[0])
                except RayError:
                    counts = dict.fromkeys(batch)
                if isinstance(counts, DataError):
                    raise counts
                yield counts
        finally:
            for task in running:
                ray.cancel(task, force=True)


def _find_slots() -> list[str]:
    """List a node's id for each of its CPUs. The nodes take turns, so that a few tasks are spread too."""
    nodes = [[node["NodeID"]] * int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]]
    return list(filter(None, chain.from_iterable(zip_longest(*nodes))))[:_MOST_TASKS]


def count_in_task(count: Callable[[Batch], Counts], batch: Batch, attempts: Any) -> Counts | DataError:
    """The error is one that must not be met again in the asker's process: it would wait as long there, or die."""
    try:
        refuse_if_deadly(count_deaths(attempts), lambda: list(map(str, batch.values())))
        return count(batch)
    except DataError as error:
        return error


_count = ray.remote(num_cpus=0, max_retries=-1)(count_in_task)
