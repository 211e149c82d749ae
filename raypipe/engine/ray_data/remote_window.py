"""From a broker's answer to a window's blocks. They are brought to the rank's node before it needs them."""

import weakref
from concurrent.futures import Future
from functools import partial
from typing import Any, cast

import ray

from raypipe.engine.base import Packed
from raypipe.engine.ray_data.protocol import Answer, LostError, Made
from raypipe.engine.ray_data.slabs import StoredSlabs
from raypipe.engine.ray_data.task_result import TaskResult
from raypipe.pack.slabs import SlabbedBlock
from raypipe.plan.tasks import PlannedWindow, Window
from raypipe.util.pool import Latch


class RemoteWindow:
    """The future of a window that is made on Ray."""

    def __init__(self, planned: PlannedWindow) -> None:
        self.planned = planned
        self.ticket: int | None = None
        """It is None until the window is asked for."""
        self._answered = Latch()
        self._answer: Made | BaseException = LostError("The window was never asked for.")
        self._pulls: list[Future[Any]] = []
        self._arrivals: list[Latch] = []
        self._packed: Packed | None = None

    def wait(self, timeout: float) -> bool:
        """Blocks that were made, and then do not come in all that time, count as lost.

        Ray's own repair runs a task as it was, and waits for ever if the CPU that it reserved has gone with the node.
        """
        if not self._answered.wait(timeout):
            return False
        if not all(arrival.wait(timeout) for arrival in self._arrivals):
            if not timeout:
                return False
            self._answer, self._pulls, self._arrivals = LostError("The window's blocks did not come."), [], []
        return True

    def result(self) -> Packed | None:
        if isinstance(self._answer, BaseException):
            raise self._answer
        window = self.planned if isinstance(self.planned, Window) else self._answer.read
        if window and not self._packed:
            self._packed = window, [_open(pull, *made) for pull, made in zip(self._pulls, self._answer.results)]
        return self._packed

    def set_answer(self, answer: Made | BaseException) -> None:
        self._answer = answer
        if isinstance(answer, Made):
            self._pulls = [reference.future() for _, reference in answer.results]
            self._arrivals = list(map(_watch, self._pulls))
        self._answered.set()


def await_answers(futures: list[RemoteWindow], answers: Future[list[Answer]]) -> None:
    """Have each window fetched as soon as the request is answered, unless the rank has dropped it by then."""
    answers.add_done_callback(partial(_deliver, list(map(weakref.ref, futures))))


def _deliver(futures: list[weakref.ref[RemoteWindow]], answers: Future[list[Answer]]) -> None:
    for place, reference in enumerate(futures):
        if (future := reference()) and ray.is_initialized():
            future.set_answer(answers.exception() or answers.result()[place])


def _watch(pull: Future[Any]) -> Latch:
    """An interrupt in a wait for the future itself could leave it locked, and Ray's thread would hang on it."""
    arrival = Latch()
    pull.add_done_callback(lambda _: arrival.set())
    return arrival


def _open(pull: Future[Any], number: int, reference: Any) -> Any:
    stored = pull.result()
    result = stored if isinstance(stored, TaskResult) else TaskResult.from_table(stored)
    if result.number != number:
        raise RuntimeError("Ray Data delivered blocks out of order.")
    if isinstance(block := result.get(), SlabbedBlock):
        cast(StoredSlabs, block.slabs).summary = reference
    return block
