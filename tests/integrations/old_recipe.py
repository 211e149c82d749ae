"""A recipe for the stock Trainer, without `PipelineTrainer`. Programs have copied it, so it must go on working."""

OLD_RECIPE = """
# trainer.py
import json
from pathlib import Path

from transformers import Trainer, TrainerCallback, TrainingArguments

import raypipe

pipeline = raypipe.Pipeline.from_yaml("pipeline.yaml")
sizes = pipeline.config.batch
arguments = TrainingArguments("out", max_steps=4, save_steps=2, ignore_data_skip=True, report_to=[])
arguments.gradient_accumulation_steps = -(-sizes.global_size // (arguments.world_size * sizes.micro_size))
loader = pipeline.loader(rank=arguments.process_index, world_size=arguments.world_size, device=arguments.device)


class Batches:
    def __iter__(self):
        while True:
            yield from map(dict, loader)


class RaypipeTrainer(Trainer):
    def get_train_dataloader(self):
        return Batches()


class KeepLoaderState(TrainerCallback):
    def on_save(self, args, state, control, **kwargs):
        if state.is_world_process_zero:
            self.file(args, state).write_text(json.dumps(loader.state_dict()))

    def on_train_begin(self, args, state, control, **kwargs):
        if state.global_step:  # Resuming.
            loader.load_state_dict(json.loads(self.file(args, state).read_text()))

    def file(self, args, state):
        return Path(args.output_dir, f"checkpoint-{state.global_step}", "loader.json")


RaypipeTrainer(model, arguments, callbacks=[KeepLoaderState()]).train()
"""
