"""`PipelineTrainer`, which is transformers' `Trainer` with its batches from a pipeline."""

import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer, TrainingArguments
from transformers.trainer_utils import EvalLoopOutput, TrainOutput, denumpify_detensorize

from raypipe.batch.batch import Batch, Segment
from raypipe.batch.contrast import contrastive_loss
from raypipe.batch.masks import read_model_config
from raypipe.errors import ConfigError
from raypipe.integrations.checks import EvalPipelines, ModelCheck, list_pipelines, share_commits
from raypipe.integrations.transformers.arguments import (
    check_evaluation,
    check_trainer,
    fit_arguments,
    fit_deepspeed,
    step_rows,
)
from raypipe.integrations.transformers.checkpoints import (
    find_checkpoint,
    read_loader_state,
    trainer_state,
    write_loader_state,
)
from raypipe.integrations.transformers.evaluation import Evaluation
from raypipe.integrations.transformers.saving import save_tokenizer
from raypipe.integrations.transformers.steps import StepFeeder
from raypipe.loader.loader import Loader
from raypipe.objectives.generation import Generating
from raypipe.pipeline import Pipeline


class PipelineTrainer(Trainer):
    """A `Trainer` whose batches come from a pipeline, and whose checkpoints hold the loader's state.

    `eval_pipeline` is one pipeline, or several by name. `check_model=False` skips `Pipeline.check_model`, for a
    `compute_loss` that does not give the model its batch as it is. `allow_source_changes` is given to
    `Loader.load_state_dict` on a resume. The other arguments are `Trainer`'s.

    A subclass may name another subclass of `Trainer` as its second base, as the trainers for TRL do.
    """

    loader: Loader | None = None
    """The loader of the latest `train`. It is one step ahead of the model."""
    _steps: StepFeeder | None = None
    """What feeds the steps to `Trainer`. It is set only during training."""
    predicted_segments: Sequence[Segment] = ()
    """Where each row of the latest predictions on a pipeline came from. `compute_metrics` may read it."""
    _evaluation: Evaluation | None = None
    """What gathers the results of an evaluation. It is set only while a pipeline is evaluated."""

    def __init__(
        self,
        model: torch.nn.Module | None = None,
        args: TrainingArguments | None = None,
        *,
        pipeline: Pipeline,
        eval_pipeline: EvalPipelines = None,
        check_model: bool = True,
        allow_source_changes: bool = False,
        **options: Any,
    ) -> None:
        _, *evaluated = pipelines = list_pipelines(pipeline, eval_pipeline)
        if eval_pipeline is not None:
            if options.get("eval_dataset") is not None:
                raise ConfigError("Pass eval_pipeline or eval_dataset, not both.")
            options["eval_dataset"] = dict(eval_pipeline) if isinstance(eval_pipeline, Mapping) else eval_pipeline
        if options.get("data_collator") and (evaluated or options.get("eval_dataset") is None):
            raise ConfigError("A pipeline makes its own batches. Remove data_collator.")
        self.pipeline, self.eval_pipeline = pipeline, eval_pipeline
        self._allow_source_changes = allow_source_changes
        share_commits(pipeline, evaluated)
        super().__init__(model=model, args=fit_arguments(args or TrainingArguments(), pipeline, evaluated), **options)
        check_trainer(self, pipeline, evaluated)
        self._model_check = ModelCheck(pipelines, check_model)
        if self.is_deepspeed_enabled:
            fit_deepspeed(self.accelerator.state.deepspeed_plugin.deepspeed_config, pipeline, self.args.world_size)
        pipeline._attempt(self._check_data)

    def train(self, resume_from_checkpoint: str | bool | None = None, *more: Any, **options: Any) -> TrainOutput:
        """Trains on the pipeline, with the arguments of `Trainer.train`.

        `resume_from_checkpoint=True` resumes from the last whole checkpoint, or starts afresh if there is none.
        """
        if self.pipeline.config.objective.type == "generation":
            raise ConfigError("objective generation has no targets to train on. It is for eval_pipeline and predict.")
        with find_checkpoint(resume_from_checkpoint, self.args) as checkpoint, self._resume(checkpoint) as loader:
            self.loader = loader
            self._steps = StepFeeder(loader, self.pipeline.config.is_mixture, *self._plan_run(checkpoint))
            # It goes first, so that the other callbacks see the epoch and the last step as it sets them.
            self.callback_handler.callbacks.insert(0, self._steps)
            try:
                return super().train(str(checkpoint) if checkpoint else None, *more, **options)
            finally:
                self.remove_callback(self._steps)
                self._steps = None

    def compute_loss(
        self, model: torch.nn.Module, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """Returns the loss of the `Batch` in `inputs`. An override must pass its own loss through `inputs.scale`."""
        if not isinstance(inputs, Batch):  # From a dataset that was given to `evaluate` or `predict`.
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        if _has_sides(inputs) and type(self).compute_loss is PipelineTrainer.compute_loss:
            raise ConfigError(
                "The pipeline holds preference pairs, and the model's own loss would teach it the rejected sides too. "
                "Override compute_loss."
            )
        loss: Any
        outputs: Any = None
        if inputs._spec.objective.model == "embedder" and not self.compute_loss_func:
            loss = contrastive_loss(model, inputs)
        elif "labels" not in inputs and not self.compute_loss_func:
            outputs = model(**inputs)
            loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs[0]
            if loss is None or loss.dim():
                raise ConfigError(
                    "With batch.labels none, the model gives no loss. Remove batch.labels, or override compute_loss."
                )
        else:
            # Some models divide by the count that they are given, and some by their own. This count suits both.
            targets = torch.tensor(max(_counts(inputs)[0], 1))
            given: Any = super().compute_loss(model, dict(inputs), return_outputs, targets)
            loss, outputs = given if return_outputs else (given, None)
        return (inputs.scale(loss), outputs) if return_outputs else inputs.scale(loss)

    def training_step(self, model: torch.nn.Module, inputs: Any, num_items_in_batch: Any = None) -> torch.Tensor:
        """Runs forward and backward on this rank's batches of one step, which `inputs` lists.

        The ranks exchange gradients after the last batch.
        """
        self._check_model()
        always_sync = self.is_deepspeed_enabled or self.accelerator.gradient_state.plugin_kwargs.get("sync_each_batch")
        losses = []
        for batch in inputs:
            self.accelerator.sync_gradients = batch.ends_step  # DeepSpeed takes its step within that backward pass.
            with nullcontext() if batch.ends_step or always_sync else self.accelerator.no_sync(model):
                losses.append(super().training_step(model, batch, batch.step_supervised_tokens))
        return torch.stack(losses).sum()

    def get_train_dataloader(self) -> Any:
        """Returns the steps of the current `train`, or a new loader of the pipeline outside training."""
        return self._steps or self._open(self.pipeline)

    def set_initial_training_values(self, args: TrainingArguments, dataloader: Any) -> Any:
        """Tells `Trainer` how many epochs, steps and rows the run has, as the pipeline counts them."""
        epochs = 0 if dataloader.is_over else dataloader.epochs or sys.maxsize
        rows, max_steps = step_rows(self.pipeline), dataloader.max_steps
        epoch_steps = sys.maxsize  # `StepFeeder` ends each epoch.
        return epochs, epoch_steps, rows * max_steps, rows * max_steps, rows, epoch_steps, max_steps

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Saves the model with the pipeline's tokenizer. A checkpoint also gets the loader's state."""
        super().save_model(output_dir, _internal_call)
        if self.args.should_save and (folder := Path(output_dir or self.args.output_dir or "")).is_dir():
            save_tokenizer(self.pipeline, folder, has_own=self.processing_class is not None)
        # This call begins a checkpoint. `on_save` would be too late: by then the older ones may have been deleted.
        if self._steps and output_dir and _internal_call and self.args.should_save:
            write_loader_state(Path(output_dir), self._steps.queue.loader_state)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        """Returns a loader of the pipeline to evaluate on. Any other data set is left to `Trainer`."""
        given: Any = self.eval_dataset
        chosen = (
            given[eval_dataset] if isinstance(eval_dataset, str) else given if eval_dataset is None else eval_dataset
        )
        return self._open_checked(chosen) if isinstance(chosen, Pipeline) else super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        """Returns a loader of the pipeline to predict on. Any other data set is left to `Trainer`."""
        is_pipeline = isinstance(test_dataset, Pipeline)
        return self._open_checked(test_dataset) if is_pipeline else super().get_test_dataloader(test_dataset)

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> EvalLoopOutput:
        """Evaluates a pipeline's first epoch. The loss is the mean over all its targets, or else all its examples."""
        if not isinstance(dataloader, Loader):
            return super().evaluation_loop(
                dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
            )
        loss_only = self.args.prediction_loss_only if prediction_loss_only is None else prediction_loss_only
        check_evaluation(self.args, dataloader._context.metadata, predicts=not loss_only)
        self._evaluation = evaluation = Evaluation(self.preprocess_logits_for_metrics)
        # Trainer would gather the inputs of each batch, whose shapes differ between ranks.
        included, self.args.include_for_metrics = self.args.include_for_metrics, []
        try:
            with dataloader:
                output = super().evaluation_loop(dataloader, description, loss_only, ignore_keys, metric_key_prefix)  # type: ignore[arg-type]
        finally:
            self._evaluation, self.args.include_for_metrics = None, included
        (loss, examples), metrics = evaluation.gather_loss(), {}
        if not loss_only:
            found, self.predicted_segments = evaluation.gather_predictions("inputs" in included)
            output = output._replace(predictions=found.predictions, label_ids=found.label_ids)
            if self.compute_metrics and examples and (found.label_ids is not None or description != "Prediction"):
                metrics = denumpify_detensorize(self.compute_metrics(found))
        metrics |= {} if loss is None else {"loss": loss}
        prefix = f"{metric_key_prefix}_"
        named = {prefix + name.removeprefix(prefix): value for name, value in metrics.items()}
        return output._replace(metrics=named | (output.metrics or {}), num_samples=examples)

    def prediction_step(
        self, model: Any, inputs: Any, prediction_loss_only: bool, ignore_keys: list[str] | None = None
    ) -> Any:
        """Runs the model on one batch of an evaluation.

        The results for a pipeline are kept here and not returned, because `Trainer` expects batches of equal shape.
        """
        if self._evaluation is None:
            return super().prediction_step(model, inputs, prediction_loss_only, ignore_keys)
        count, in_step = (inputs.num_examples, inputs.step_examples) if _has_sides(inputs) else _counts(inputs)
        with torch.no_grad(), self.compute_loss_context_manager():
            if prediction_loss_only:
                scaled = self.compute_loss(model, inputs, num_items_in_batch=inputs.step_supervised_tokens)
            elif isinstance(inputs._spec.objective, Generating):
                scaled, outputs = None, self.accelerator.unwrap_model(model).generate(**inputs)
            elif "labels" in inputs:
                scaled, outputs = self.compute_loss(model, inputs, True, inputs.step_supervised_tokens)
            else:
                scaled, outputs = None, model(**inputs)
            if not prediction_loss_only:
                self._evaluation.add_outputs(inputs, outputs)
        total = None if scaled is None else scaled.item() * in_step / self.args.world_size
        self._evaluation.add_loss(inputs, total, count)
        return None, None, None

    def floating_point_ops(self, inputs: Any) -> int:
        """Returns `Trainer`'s estimate of the operations for one batch, or the sum for a list of batches."""
        return sum(map(super().floating_point_ops, inputs if isinstance(inputs, list) else [inputs]))

    def _track_num_input_tokens(self, inputs: list[Batch]) -> None:
        if self.args.include_num_input_tokens_seen != "no":
            for batch in inputs:
                masked = dict.fromkeys(("input_ids", "attention_mask"), batch.attention_mask)
                super()._track_num_input_tokens(masked)  # type: ignore[no-untyped-call]

    def _prepare_inputs(self, inputs: Any) -> Any:
        """A batch is on its device already, so it needs no copy."""
        return inputs if isinstance(inputs, Batch) else super()._prepare_inputs(inputs)

    @contextmanager
    def _resume(self, checkpoint: Path | None) -> Iterator[Loader]:
        """Gives the training loader. The data is checked as it was at the checkpoint, whatever was pushed since."""
        if checkpoint:
            self.pipeline._go_to_commits(state := read_loader_state(checkpoint), self._allow_source_changes)
        self._check_data()
        with self._open(self.pipeline) as loader:
            if checkpoint:
                loader.load_state_dict(state, self._allow_source_changes)
            yield loader

    def _check_data(self) -> None:
        """Makes the checks that must open the pipelines."""
        predicts = bool(self.compute_metrics) and not self.args.prediction_loss_only
        for one in list_pipelines(self.pipeline, self.eval_pipeline)[1:]:
            check_evaluation(self.args, one._plan()[0], predicts)
        self._check_model()

    def _check_model(self, *more: Pipeline) -> None:
        """FSDP and DeepSpeed give the model its weights and its device only when training begins."""
        assert self.model is not None
        if self.callback_handler.train_dataloader or not (self.is_fsdp_enabled or self.is_deepspeed_enabled):
            with self.accelerator.autocast():
                self._model_check(self.model, *more)

    def _open_checked(self, pipeline: Pipeline) -> Loader:
        self._check_data()
        self._check_model(pipeline)
        return self._open(pipeline)

    def _open(self, pipeline: Pipeline) -> Loader:
        pipeline._model_config = read_model_config(self.model)  # The check would tell it, but may come later or never.
        return pipeline.loader(rank=self.args.process_index, world_size=self.args.world_size, device=self.args.device)

    def _plan_run(self, checkpoint: Path | None) -> tuple[int, int | None]:
        """The steps of the learning rate's schedule, and the epochs after which the run ends if those are whole."""
        if self.args.max_steps > 0:
            return self.args.max_steps, None
        epochs, config = self.args.num_train_epochs, self.pipeline.config
        whole = int(epochs) if epochs == int(epochs) else None
        # An exact count may read all the data. Streaming is chosen to avoid that, and a resume should not repeat it.
        exact = not config.is_mixture and self.pipeline.num_samples is not None
        if exact and whole and checkpoint and (saved := trainer_state(checkpoint)) and saved.num_train_epochs == whole:
            return saved.max_steps, whole
        counts = (self.pipeline.num_steps(epoch, exact) * min(epochs - epoch, 1) for epoch in range(math.ceil(epochs)))
        return math.ceil(sum(counts)), whole


def _has_sides(batch: Batch) -> bool:
    return batch._spec.objective.sides > 1


def _counts(batch: Batch) -> tuple[int, int]:
    """What `batch.scale` takes its mean over by default: how many are in this batch, and how many in the step."""
    if batch.alignment == "none":
        return batch.num_examples, batch.step_examples
    return batch.supervised_tokens, batch.step_supervised_tokens
