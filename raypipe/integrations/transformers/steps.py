"""A loader's steps, in the form that Trainer's loop needs."""

from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from raypipe.batch.batch import Batch
from raypipe.loader.loader import Loader


class Step(NamedTuple):
    batches: list[Batch]
    """This rank's."""
    epochs_done: float
    loader_state: dict[str, Any]
    """After the step, as is `epochs_done`."""


class StepFeeder(TrainerCallback):
    """Trainer's data loader, whose items are whole steps, and the callback that ends its epochs and its run.

    Only reading tells where packed text or a mixture ends, so it stays one step ahead of training.
    """

    def __init__(self, loader: Loader, is_mixture: bool, max_steps: int, epochs: int | None) -> None:
        """The run ends after `epochs`, for which `max_steps` is only a forecast, or else after `max_steps`."""
        self.max_steps, self.epochs = max_steps, epochs
        self.loader_state = loader.state_dict()
        """After the last step that was trained on."""
        steps = _read_steps(loader, is_mixture, epochs)
        self._rest = steps if epochs else islice(steps, max(max_steps - loader.step, 0))
        self._next = next(self._rest, None)

    @property
    def is_over(self) -> bool:
        return self._next is None

    def __iter__(self) -> Iterator[list[Batch]]:
        while self._next:
            self._current, self._next = self._next, next(self._rest, None)
            yield self._current.batches

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        batches, state.epoch, self.loader_state = self._current
        # At `max_steps` Trainer evaluates, saves and stops, so that must be the true last step.
        if self._next is None:
            state.max_steps = state.global_step
            control.should_training_stop = True
        else:
            state.max_steps = max(state.max_steps, state.global_step + 1)
            control.should_epoch_stop = self._next.batches[0].epoch != batches[0].epoch

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        # Later callbacks may copy the checkpoint, as Ray's does on every rank, so all its files must be written.
        args.distributed_state.wait_for_everyone()


def _read_steps(loader: Loader, is_mixture: bool, epochs: int | None) -> Iterator[Step]:
    empty_epochs = 0
    # One empty epoch may be the rest of a resumed one. A second means that a mixture has run out. Other pipelines
    # can have several, and raise if a whole pass is empty.
    while (epochs is None or loader.epoch < epochs) and not (is_mixture and empty_epochs == 2):
        empty_epochs += 1
        batches = []
        for batch in loader:
            batches.append(batch)
            if batch.ends_step:
                yield Step(batches, loader.epoch + loader.progress, loader.state_dict())
                batches, empty_epochs = [], 0
