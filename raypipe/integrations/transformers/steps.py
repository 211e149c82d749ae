"""A loader's steps, in the form that Trainer's loop needs."""

from collections.abc import Iterator
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from raypipe.batch.batch import Batch
from raypipe.integrations.feeding import StepQueue
from raypipe.loader.loader import Loader


class StepFeeder(TrainerCallback):
    """Trainer's data loader, whose items are whole steps, and the callback that ends its epochs and its run.

    Only reading tells where packed text or a mixture ends, so it stays one step ahead of training.
    """

    def __init__(self, loader: Loader, is_mixture: bool, max_steps: int, epochs: int | None) -> None:
        """The run ends after `epochs`, for which `max_steps` is only a forecast, or else after `max_steps`."""
        self.max_steps, self.epochs = max_steps, epochs
        self.queue = StepQueue(loader, is_mixture, epochs, None if epochs else max_steps)

    @property
    def is_over(self) -> bool:
        return self.queue.peek() is None

    def __iter__(self) -> Iterator[list[Batch]]:
        while step := self.queue.peek():
            yield step.batches

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        trained, following = self.queue.pop(), self.queue.peek()
        state.epoch = trained.epochs_done
        # At `max_steps` Trainer evaluates, saves and stops, so that must be the true last step.
        if following is None:
            state.max_steps = state.global_step
            control.should_training_stop = True
        else:
            state.max_steps = max(state.max_steps, state.global_step + 1)
            control.should_epoch_stop = following.epoch != trained.epoch

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        # Later callbacks may copy the checkpoint, as Ray's does on every rank, so all its files must be written.
        args.distributed_state.wait_for_everyone()
