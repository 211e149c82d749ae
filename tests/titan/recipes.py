"""torchtitan's debug model, fed as the manual says."""

from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.components.loss import CrossEntropyLoss
from torchtitan.components.optim import AdamW, Optim, OptimizersContainer
from torchtitan.components.validator import Validator
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.models.llama3 import build_model_config
from torchtitan.trainer import Trainer

from raypipe import Pipeline
from raypipe.integrations.torchtitan import PipelineDataLoader
from tests import docs


def debug_model():
    parallelism = ParallelismConfig()
    config = Trainer.Config(
        model=build_model_config("debugmodel", seq_len=64, parallelism=parallelism),
        parallelism=parallelism,
        loss=CrossEntropyLoss.Config(global_vocab_size=2048),
        optim=Optim.Config(optimizer=OptimizersContainer.Config(optimizers=[AdamW.Config(pattern=".*", lr=0.002)])),
        checkpointer=CheckpointManager.Config(interval=2),
        hf_assets_path="tokenizer",
        activation_remat=None,
    )
    (example,) = docs.examples("trainers", "torchtitan")
    docs.run_examples([example], {"config": config})
    config.training.steps, config.training.disable_accelerator_graphs = 5, True
    config.metrics.log_freq, config.precision.param_dtype = 1, "float32"
    config.debug.seed, config.dataloader.max_num_documents = 0, 40
    held_out = PipelineDataLoader.Config(pipeline=Pipeline.from_yaml("pipeline.yaml").validation())
    config.validator = Validator.Config(freq=5, steps=1, dataloader=held_out)
    return config


def with_other_steps():
    config = debug_model()
    config.training.num_tokens_per_train_step = -1
    return config
