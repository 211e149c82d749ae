"""transformers' `Trainer`, fed by a pipeline."""

from raypipe.integrations.checks import require

require("PipelineTrainer", "accelerate")

from raypipe.integrations.transformers.trainer import PipelineTrainer

__all__ = ["PipelineTrainer"]
