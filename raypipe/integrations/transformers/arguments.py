"""Trainer's arguments that contradict a pipeline: some are overridden, and the others refused."""

import copy
import logging
import os
from collections.abc import Sequence
from typing import Any

from transformers import Trainer, TrainingArguments

from raypipe.errors import ConfigError
from raypipe.integrations.checks import refuse_broken
from raypipe.integrations.feeding import StepCut, list_cuts
from raypipe.objectives.generation import Generating
from raypipe.pipeline import Pipeline
from raypipe.stages.metadata import Metadata

logger = logging.getLogger(__name__)

_OF_DATA_LOADERS = "dataloader_drop_last", "dataloader_num_workers", "data_seed", "train_sampling_strategy"
"""They may still apply to an `eval_dataset`, so they keep their values."""


def step_rows(pipeline: Pipeline) -> int:
    """The rows in a step over all ranks; with a schedule, in the largest step."""
    return _largest_cut(pipeline, 1).step_rows


def fit_arguments(given: TrainingArguments, pipeline: Pipeline, evaluated: Sequence[Pipeline]) -> TrainingArguments:
    """A copy that suits the pipeline. One line tells what is overridden."""
    rows, batch_rows, batches = _largest_cut(pipeline, given.world_size)
    decided = {"per_device_train_batch_size": batch_rows, "gradient_accumulation_steps": batches}
    if evaluated:
        decided["per_device_eval_batch_size"] = _largest_cut(evaluated[0], given.world_size).batch_rows
    usual = {name: getattr(TrainingArguments, name, None) for name in _OF_DATA_LOADERS}
    overridden = [
        f"{name}={getattr(given, name)!r}"
        for name, value in (decided | usual).items()
        if getattr(given, name, value) != value
    ]
    if overridden and given.process_index == 0:
        logger.warning(
            "The pipeline decides the batches (rows in a step: up to %d, ranks: %d, batches for each rank: %d), "
            "which overrides %s.",
            *(rows, given.world_size, batches, ", ".join(overridden)),
        )
    args = copy.copy(given)
    vars(args).update(decided)
    # Trainer can only accumulate a fixed number of batches, so it is handed a whole step as if that were one batch.
    args.gradient_accumulation_steps = 1
    # `batch.scale` already allows for the other ranks.
    args.average_tokens_across_devices = False
    # The loader's state says where to go on.
    args.ignore_data_skip = True
    return args


def fit_deepspeed(settings: dict[str, Any], pipeline: Pipeline, world_size: int) -> None:
    """Tells DeepSpeed the sizes that it would otherwise ask a data loader for. `training_step` ends each step."""
    zero = settings.get("zero_optimization") or {}
    if any((zero.get(name) or {}).get("device") == "nvme" for name in ("offload_optimizer", "offload_param")):
        raise ConfigError("PipelineTrainer has not been tested with offloading to NVMe. Set that `device` to cpu.")
    _, batch_rows, batches = _largest_cut(pipeline, world_size)
    settings.update(train_micro_batch_size_per_gpu=batch_rows, gradient_accumulation_steps=batches)
    settings.update(train_batch_size=batch_rows * batches * world_size)


def check_trainer(trainer: Trainer, pipeline: Pipeline, evaluated: Sequence[Pipeline]) -> None:
    """Refuse what would otherwise train on other batches than the pipeline's, or with a wrong loss."""
    args, batches = trainer.args, [one.config.batch for one in (pipeline, *evaluated)]
    sharding = getattr(getattr(trainer.model, "config", None), "distributed_config", None)
    stages = getattr(sharding, "pp_size", None) or 1
    rules = {
        "The pipeline takes the place of train_dataset. Remove that.": trainer.train_dataset is not None,
        "auto_find_batch_size cannot change a pipeline's batches. Lower batch.micro_size instead.": (
            args.auto_find_batch_size
        ),
        "The pipeline decides accumulation. Remove num_steps from accelerator_config, and set batch.micro_size.": (
            args.gradient_accumulation_steps != 1
        ),
        "transformers leaves only -100 out of a loss. Remove batch.ignore_index.": any(
            batch.ignore_index != -100 for batch in batches
        ),
        "label_smoothing_factor would shift labels a second time. Set batch.labels to next_token.": (
            args.label_smoothing_factor and any(batch.labels == "shifted" for batch in batches)
        ),
        "compute_loss must return `batch.scale(loss)`. Remove `loss_is_scaled_for_ga = False`.": (
            getattr(trainer, "loss_is_scaled_for_ga", None) is False
        ),
        "Several processes were started, but each would train alone. On CPUs, set use_cpu=True.": (
            args.world_size == 1 and int(os.environ.get("WORLD_SIZE", 1)) > 1
        ),
        "DataParallel cannot split a pipeline's batch. Use torchrun, or show one GPU with CUDA_VISIBLE_DEVICES.": (
            args.n_gpu > 1
        ),
        "PipelineTrainer has not been tested with FSDP1. Set `version` to 2 in fsdp_config, or `fsdp_version` to 2 in "
        "accelerate's config.": trainer.is_fsdp_enabled and not trainer.accelerator.is_fsdp2,
        "PipelineTrainer has data parallelism alone. For other kinds, write a loop over pipeline.loader(mesh=mesh).": (
            trainer.get_tp_size() * trainer.get_cp_size() * trainer.get_sp_size() * stages > 1
        ),
    }
    refuse_broken(rules)


def check_evaluation(args: TrainingArguments, metadata: Metadata, predicts: bool) -> None:
    """Refuse to ask a pipeline for a loss that it lacks, or for predictions in a form that they do not have."""
    objective = metadata.objective
    if not predicts and isinstance(objective, Generating):
        raise ConfigError("objective generation gives no loss. Pass compute_metrics, without prediction_loss_only.")
    rules = {
        f"Predictions have one row for each record, so they cannot hold {objective.holds}. Remove compute_metrics, "
        "and call evaluate in place of predict.": objective.most_lines > 1,
        "A pipeline's predictions are joined, and given to compute_metrics at once. Remove batch_eval_metrics and "
        "eval_do_concat_batches. To save memory, pass preprocess_logits_for_metrics.": (
            args.batch_eval_metrics or not args.eval_do_concat_batches
        ),
        "A pipeline's batch has one loss for all its documents. Remove 'loss' from include_for_metrics.": (
            "loss" in args.include_for_metrics
        ),
    }
    refuse_broken(rules if predicts else {})


def _largest_cut(pipeline: Pipeline, world_size: int) -> StepCut:
    return StepCut(*map(max, zip(*list_cuts(pipeline.config.batch, world_size))))
