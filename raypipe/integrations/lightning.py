"""Lightning's `Trainer`, fed by a pipeline."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

from raypipe.batch.batch import Batch
from raypipe.batch.masks import read_model_config
from raypipe.errors import StateError
from raypipe.integrations.checks import EvalPipelines, ModelCheck, list_pipelines, refuse_broken, require, share_commits
from raypipe.integrations.feeding import StepQueue, list_cuts
from raypipe.loader.loader import Loader
from raypipe.pipeline import Pipeline

require("PipelineDataModule", "lightning")

from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy

__all__ = ["PipelineDataModule"]


class PipelineDataModule(LightningDataModule):
    """Gives Lightning a pipeline's batches, and keeps the loader's state in Lightning's checkpoints.

    It sets `accumulate_grad_batches`, and `training_step` returns `batch.scale(loss)`. `eval_pipeline` is one pipeline,
    or several by name. `check_model=False` skips `Pipeline.check_model`. `allow_source_changes` is given to
    `Loader.load_state_dict` on a resume.
    """

    trainer: Trainer
    loader: Loader | None = None
    """The loader of the latest `fit`. It is up to two steps ahead of the model."""

    def __init__(
        self,
        pipeline: Pipeline,
        eval_pipeline: EvalPipelines = None,
        *,
        check_model: bool = True,
        allow_source_changes: bool = False,
    ) -> None:
        super().__init__()
        self.pipeline, self.eval_pipeline = pipeline, eval_pipeline
        _, *evaluated = pipelines = list_pipelines(pipeline, eval_pipeline)
        share_commits(pipeline, evaluated)
        self._model_check = ModelCheck(pipelines, check_model)
        self._feeder, self._allow_source_changes = EpochFeeder(), allow_source_changes
        if eval_pipeline is not None:  # Lightning validates if a data module has this hook of its own.
            self.val_dataloader = self._validation_epochs  # type: ignore[method-assign]

    def setup(self, stage: str) -> None:
        """Checks the trainer's settings before a `fit`, and sets its `accumulate_grad_batches` from the pipeline."""
        if stage != "fit":
            return
        trainer, module = self.trainer, self.trainer.lightning_module
        counts = {cut.batches for cut in list_cuts(self.pipeline.config.batch, self._place()[1])}
        _check_trainer(trainer, counts)
        trainer.accumulate_grad_batches = max(counts) if module.automatic_optimization else 1
        # A new trainer starts afresh, unless a state was loaded by hand. A checkpoint is loaded after this.
        self._feeder = EpochFeeder(self.state_dict() if trainer.global_step or not self._feeder.queue else None)
        # The feeder goes first, so that a step counts as trained before another callback saves it.
        trainer.callbacks = [self._feeder, *(one for one in trainer.callbacks if not isinstance(one, EpochFeeder))]  # type: ignore[attr-defined]

    def train_dataloader(self) -> "EpochFeeder":
        """Opens this rank's loader, at the place of any state that was loaded, and returns its batches."""
        state = self.state_dict()
        self.teardown("fit")
        if state:
            self.pipeline._go_to_commits(state["loader"], self._allow_source_changes)
        self.loader = self._open(self.pipeline)
        if state:
            self.loader.load_state_dict(state["loader"], self._allow_source_changes)
        queue = StepQueue(self.loader, self.pipeline.config.is_mixture, divisor=self.trainer.accumulate_grad_batches)
        self._feeder.start(queue, self.trainer)
        return self._feeder

    def state_dict(self) -> dict[str, Any]:
        """Returns the place in the data after the last step that was trained on, for Lightning's checkpoint."""
        return self._feeder.saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes the place in the data from a checkpoint. A checkpoint that is only validated does not move it."""
        if self.trainer is None or self.trainer.state.stage in (None, "train"):
            self._feeder.restore(state_dict)

    def teardown(self, stage: str) -> None:
        """Closes the loader, which releases its threads and memory."""
        if self.loader:
            self.loader.close()

    def on_exception(self, exception: BaseException) -> None:
        """Closes the loader when training fails or is interrupted."""
        self.teardown("fit")

    def _validation_epochs(self) -> Any:
        if isinstance(given := self.eval_pipeline, Mapping):
            return {name: FirstEpoch(self, pipeline) for name, pipeline in given.items()}
        return given and FirstEpoch(self, given)

    def _open(self, pipeline: Pipeline) -> Loader:
        trainer, module = self.trainer, self.trainer.lightning_module
        trained = [child for child in module.children() if any(one.requires_grad for one in child.parameters())]
        model = trained[0] if len(trained) == 1 else module
        pipeline._model_config = read_model_config(model)  # The check would tell it, but may be skipped.
        # A part of a sharded module cannot be run alone.
        if not isinstance(trainer.strategy, FSDPStrategy | ModelParallelStrategy):
            with trainer.precision_plugin.forward_context():
                self._model_check(model)
        rank, world_size = self._place()
        return pipeline.loader(rank=rank, world_size=world_size, device=trainer.strategy.root_device)

    def _place(self) -> tuple[int, int]:
        """Gives the data-parallel rank and world size."""
        place = self.trainer.distributed_sampler_kwargs
        return (place["rank"], place["num_replicas"]) if place else (0, 1)


class FirstEpoch:
    """Gives the same batches each time that it is iterated, however much of them was read before."""

    def __init__(self, data: PipelineDataModule, pipeline: Pipeline) -> None:
        self._data, self._pipeline = data, pipeline

    def __iter__(self) -> Iterator[Batch]:
        with self._data._open(self._pipeline) as loader:
            yield from loader


class EpochFeeder(Callback):
    """Lightning's data loader, and the callback that tells which of its batches were trained on."""

    def __init__(self, saved: dict[str, Any] | None = None) -> None:
        self._saved, self._is_restored = saved or {}, False
        self.queue: StepQueue | None = None

    @property
    def saved(self) -> dict[str, Any]:
        """The loader's state after the last step that was trained on, and the batches that Lightning has in a step."""
        if self.queue is None:
            return self._saved
        return {"loader": self.queue.loader_state, "accumulated": self._accumulated}

    def restore(self, saved: dict[str, Any]) -> None:
        self._saved, self._is_restored, self.queue = saved, True, None

    def start(self, queue: StepQueue, trainer: Trainer) -> None:
        self.queue, self._trainer, self._accumulated = queue, trainer, trainer.accumulate_grad_batches

    def __iter__(self) -> Iterator[Batch]:
        """Gives the rest of an epoch. Lightning may have dropped batches that it fetched, and those come again."""
        assert self.queue
        self._handed_out = self._trained_batches = 0
        if (first := self.queue.peek()) is None:  # A mixture has run out.
            self._trainer.should_stop = True
            return
        while (step := self.queue.peek(self._handed_out)) and step.epoch == first.epoch:
            self._handed_out += 1
            yield from step.batches

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        self._trained_batches += 1
        if self.queue and (step := self.queue.peek()) and self._trained_batches == len(step.batches):
            self.queue.pop()
            self._handed_out, self._trained_batches = self._handed_out - 1, 0

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn != "fit":  # The callback stays with the trainer, which may validate a checkpoint later.
            return
        if self._is_restored:
            _recount(checkpoint["loops"]["fit_loop"], self.saved["accumulated"], trainer)
        elif checkpoint["global_step"]:
            raise StateError(
                "The checkpoint has no state of this data module, so its place in the data is unknown. To start a new "
                "run from its weights, load them into the module, and do not pass ckpt_path."
            )


def _check_trainer(trainer: Trainer, counts: set[int]) -> None:
    """`counts` has each number of batches that a rank has in a step."""
    count, limit = max(counts), trainer.limit_train_batches
    is_limited = isinstance(limit, int) and not trainer.fast_dev_run  # type: ignore[attr-defined]
    callbacks: list[Callback] = trainer.callbacks  # type: ignore[attr-defined]
    rules = {
        "Lightning accumulates a fixed number of batches, but the schedules give a rank "
        f"{' or '.join(map(str, sorted(counts)))} in a step. Let batch.micro_size grow with batch.global_size, or "
        "remove it, or use manual optimization and step at batch.ends_step.": (
            len(counts) > 1 and trainer.lightning_module.automatic_optimization
        ),
        f"The pipeline gives each rank {count} batches in a step. Remove accumulate_grad_batches, and set "
        "batch.global_size and batch.micro_size.": trainer.accumulate_grad_batches not in (1, count),
        "The pipeline decides accumulation. Remove GradientAccumulationScheduler.": any(
            isinstance(one, GradientAccumulationScheduler) for one in callbacks
        ),
        "A pipeline goes on to new batches in each epoch. Remove overfit_batches, and give it a few records.": (
            trainer.overfit_batches  # type: ignore[attr-defined]
        ),
        "Steps differ in their number of batches, so an epoch might end within one. Remove limit_train_batches.": (
            is_limited and limit and len(counts) > 1
        ),
        f"limit_train_batches would end an epoch within a step. Make it a multiple of {count}.": (
            is_limited and limit % count
        ),
        "PipelineDataModule does not support DeepSpeed.": trainer.strategy.handles_gradient_accumulation,
        "PipelineDataModule counts one batch for each training_step. Take `batch`, and not `dataloader_iter`.": (
            "dataloader_iter" in inspect.signature(trainer.lightning_module.training_step).parameters
        ),
    }
    refuse_broken(rules)


def _recount(fit_loop: dict[str, Any], accumulated: int, trainer: Trainer) -> None:
    """Makes a checkpoint's counts of batches and epochs agree with the loader's state.

    Lightning steps the optimizer whenever its count of batches is a multiple of `accumulate_grad_batches`. That would
    be within a step if the checkpoint was saved within one, or by another number of ranks.
    """
    batches, epochs = fit_loop["epoch_loop.batch_progress"], fit_loop["epoch_progress"]
    batch, epoch = batches["current"], epochs["current"]
    is_within_step = batch["ready"] > batch["processed"] or batch["processed"] % accumulated > 0
    batches["is_last_batch"] &= not is_within_step
    # Lightning counts a batch as completed only after the hook in which it saves checkpoints.
    uncompleted = 0 if is_within_step else batch["processed"] - batch["completed"]
    if epoch["started"] == epoch["processed"]:
        # Lightning has ended an epoch. If `max_steps` ended it, its rest is still to come.
        has_rest = epoch["ready"] == epoch["started"] > 0 and not batches["is_last_batch"]
        has_rest &= isinstance(trainer.limit_train_batches, float)
        for counts in epochs.values():
            counts["processed"] = counts["completed"] = counts["started"] - has_rest
        if not has_rest:  # With the counts of the epoch before, Lightning would end the next one at once.
            batch["processed"], batches["is_last_batch"] = 0, False
    elif batches["is_last_batch"] and uncompleted:  # Lightning will begin the next epoch, but not count from 0.
        batch["processed"] = 0
    for counts in batch, batches["total"]:
        done = counts["processed"] // accumulated * trainer.accumulate_grad_batches
        counts.update(ready=done, started=done, processed=done, completed=done - uncompleted)
