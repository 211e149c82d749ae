"""Feeding a trainer that fetches batches ahead of training, and has its own idea of accumulation."""

from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

from raypipe.batch.batch import Batch
from raypipe.config import BatchConfig
from raypipe.deal.schedule import Schedule
from raypipe.loader.loader import Loader


class StepCut(NamedTuple):
    """How steps are cut up for a number of ranks."""

    step_rows: int
    """The rows in a step, over all ranks."""
    batch_rows: int
    """The most rows in a batch."""
    batches: int
    """The batches that each rank has in a step, also in an epoch's short last one."""


def list_cuts(settings: BatchConfig, world_size: int) -> list[StepCut]:
    """Gives one cut for each stage of the schedules of `global_size` and `micro_size`."""
    sizes = settings.global_size, settings.micro_size or settings.global_size
    cuts = []
    for step in sorted({0}.union(*(size for size in sizes if isinstance(size, dict)))):
        step_rows, micro_size = (Schedule(size).at(step) for size in sizes)
        rank_rows = -(-step_rows // world_size)
        batch_rows = micro_size if settings.micro_size else rank_rows
        cuts.append(StepCut(step_rows, batch_rows, -(-rank_rows // batch_rows)))
    return cuts


class Step(NamedTuple):
    batches: list[Batch]
    """This rank's batches."""
    epochs_done: float
    """How far the loader has come after this step."""

    @property
    def epoch(self) -> int:
        return self.batches[0].epoch


class StepQueue:
    """A loader's steps that are not trained on yet. Looking at them leaves `loader_state` where training stands."""

    def __init__(
        self, loader: Loader, is_mixture: bool, epochs: int | None = None, steps: int | None = None, divisor: int = 1
    ) -> None:
        """The queue ends when the loader reaches `epochs` or `steps`, or when a mixture runs out.

        `divisor` is what the trainer divides each loss by. The batches' `scale` makes up for it.
        """
        self._loader, self._first_state = loader, loader.state_dict()
        self._last_trained: Batch | None = None
        left = None if steps is None else max(steps - loader.step, 0)
        self._unread = islice(_read_steps(loader, is_mixture, epochs, divisor), left)
        self._untrained: deque[Step] = deque()

    @property
    def loader_state(self) -> dict[str, Any]:
        """The state after the last step that was trained on."""
        return self._first_state if self._last_trained is None else self._loader.state_dict(after=self._last_trained)

    def peek(self, ahead: int = 0) -> Step | None:
        """Gives the step to train on next, or the one so many steps after it. Past the end it gives None."""
        self._untrained.extend(islice(self._unread, max(ahead + 1 - len(self._untrained), 0)))
        return self._untrained[ahead] if ahead < len(self._untrained) else None

    def pop(self) -> Step:
        """Takes out the first step, which the trainer has now trained on."""
        step = self._untrained.popleft()
        self._last_trained = step.batches[-1]
        return step


def _read_steps(loader: Loader, is_mixture: bool, epochs: int | None, divisor: int) -> Iterator[Step]:
    empty_epochs = 0
    # One empty epoch may be the rest of a resumed one. A second means that a mixture has run out. Other pipelines
    # can have several, and raise if a whole pass is empty.
    while (epochs is None or loader.epoch < epochs) and not (is_mixture and empty_epochs == 2):
        empty_epochs += 1
        batches = []
        for batch in loader:
            batch._world_size *= divisor  # To `scale`, a mean over batches is like one over ranks.
            batches.append(batch)
            if batch.ends_step:
                yield Step(batches, loader.epoch + loader.progress)
                batches, empty_epochs = [], 0
