"""Slabs in the object store.

They and their summary belong to the worker that made them, and not to the hub. Ray asks an object's owner where it is,
so the hub would otherwise hear from every node for every window. The price is that Ray cannot make them again.
"""

import pickle
from concurrent.futures import Future, wait
from typing import Any

import ray
import ray.cloudpickle
from ray.exceptions import RayError

from raypipe.engine.base import wait_patiently
from raypipe.engine.ray_data.task_result import TaskResult
from raypipe.pack.block import Block
from raypipe.pack.slabs import Cut, SlabLostError, cut_block
from raypipe.plan.tasks import Task


class StoredSlabs:
    """A task makes it, and a rank uses its pickled copy.

    Each reference is pickled apart, and a rank opens only those that it needs. Ray keeps books on all that it opens.
    """

    summary: Any = None
    """In a rank, the reference to the summary. Ray keeps the slabs only for as long as it keeps that."""

    def __init__(self, slabs: list[Block]) -> None:
        self._references = list(map(ray.put, slabs))

    def __getstate__(self) -> list[bytes]:
        """This runs inside `ray.put`, so Ray counts the references as part of the summary."""
        return list(map(ray.cloudpickle.dumps, self._references))

    def __setstate__(self, pickled: list[bytes]) -> None:
        self._pickled = pickled
        self._pulls: dict[int, Future[Block]] = {}

    def reference(self, number: int) -> Any:
        return pickle.loads(self._pickled[number])

    def request(self, number: int) -> None:
        if number not in self._pulls:
            self._pulls[number] = self.reference(number).future()

    def get(self, number: int) -> Block:
        self.request(number)
        pull = self._pulls[number]
        wait_patiently(
            lambda timeout: not wait([pull], timeout).not_done,
            lambda: "some rows to come from the node that packed them.",
        )
        try:
            return pull.result()
        except RayError as error:
            raise SlabLostError from error


def store_in_slabs(result: TaskResult, cut: Cut) -> Any:
    """Give a reference to the same result, with a `SlabbedBlock` in place of its block."""
    return ray.put(result.then(lambda block: cut_block(block, cut, StoredSlabs)))


def cut_for(cut: Cut, task: Task, window: list[Task]) -> Cut:
    """A window's blocks are merged, so a step takes only a part of its rows from each."""
    if len(window) == 1:
        return cut
    part = int(task.pieces.sizes.sum()) / max(sum(int(other.pieces.sizes.sum()) for other in window), 1)
    return cut._replace(step_rows=cut.step_rows * part, is_merged=True)
