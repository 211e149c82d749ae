"""transformers' `Trainer`, fed by a pipeline."""

from raypipe.integrations.setup import require

require("PipelineTrainer", "transformers", "accelerate")

from raypipe.integrations.transformers.trainer import PipelineTrainer  # noqa: E402

__all__ = ["PipelineTrainer"]
