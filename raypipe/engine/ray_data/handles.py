"""From the hub's answer to a window's blocks. They are brought to the rank's node before it needs them."""

import weakref
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast

import ray
from ray.exceptions import GetTimeoutError, ObjectLostError, RayError
from ray.experimental import get_object_locations

from raypipe.engine.base import Blocks
from raypipe.engine.ray_data.slabs import StoredSlabs
from raypipe.engine.ray_data.task_result import TaskResult
from raypipe.pack.slabs import SlabbedBlock
from raypipe.plan.tasks import Window


@dataclass
class Handle:
    answer: Any
    """The hub's, which may be for several windows."""
    windows: range
    """Those that it is for."""
    place: int
    """Of this one among them."""
    pulls: list[Future[Any]] = field(default_factory=list)
    numbered: list[tuple[int, Any]] = field(default_factory=list)
    """The number and reference of each task's result."""
    _blocks: Blocks | None = None

    @staticmethod
    def for_each(answer: Any, windows: range) -> list["Handle"]:
        handles = [Handle(answer, windows, place) for place in range(len(windows))]
        answer.future().add_done_callback(partial(_pull, list(map(weakref.ref, handles))))
        return handles

    @property
    def is_ready(self) -> bool:
        return bool(self.pulls) and all(pull.done() for pull in self.pulls)

    def blocks(self, window: Window, timeout: float) -> Blocks | None:
        """None if the hub should be asked again."""
        if self._blocks is None:
            if self.is_ready and not any(pull.exception() for pull in self.pulls):
                numbered, stored = self.numbered, [pull.result() for pull in self.pulls]
            elif (answer := ray.get(self.answer, timeout=timeout)) is None:
                return None
            else:
                numbered = answer[self.place]
                stored = _get_finished([reference for _, reference in numbered], timeout)
            results = [one if isinstance(one, TaskResult) else TaskResult.from_table(one) for one in stored]
            if [result.number for result in results] != [number for number, _ in numbered]:
                raise RuntimeError(f"Ray Data delivered the blocks of {window} out of order.")
            self._blocks = [result.get() for result in results]
            for block, (_, reference) in zip(self._blocks, numbered):
                if isinstance(block, SlabbedBlock):
                    cast(StoredSlabs, block.slabs).summary = reference
        return self._blocks

    def peek(self, window: Window) -> Blocks | None:
        """None unless they are ready, in slabs and sound. An error is raised only in its turn."""
        if self.is_ready and all(not pull.exception() and _has_slabs(pull.result()) for pull in self.pulls):
            return self.blocks(window, 0)
        return None


def _get_finished(references: list[Any], timeout: float) -> list[Any]:
    """Blocks that are late and on no node count as lost, so that the hub makes them anew.

    Ray's own repair runs the task as it was, and waits for ever if the CPU that it reserved has gone with the node.
    """
    try:
        return ray.get(references, timeout=timeout)
    except GetTimeoutError:
        _, late = ray.wait(references, num_returns=len(references), timeout=0)
        for reference, location in get_object_locations(late, int(1000 * timeout)).items():
            if not location["node_ids"]:
                raise ObjectLostError(reference.hex(), None, "") from None
        raise


def _has_slabs(stored: object) -> bool:
    return isinstance(stored, TaskResult) and not stored.error


def _pull(handles: list[weakref.ref[Handle]], answer: Future[Any]) -> None:
    """`Handle.blocks` reports what goes wrong."""
    with suppress(RayError):
        for handle, numbered in zip(handles, answer.result() or ()):
            if (held := handle()) and ray.is_initialized():
                held.numbered = numbered
                held.pulls = [reference.future() for _, reference in numbered]
