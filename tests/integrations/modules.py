"""Small runs of Lightning, and the plain loop that they should equal."""

import lightning
import torch
from torchmetrics import MeanMetric

from raypipe.integrations.lightning import PipelineDataModule
from tests.integrations import runs
from tests.support import pipeline, steps, tiny_llama


def accumulating(data, micro_size=2):
    """Epochs of four steps, of which the last is short."""
    return pipeline({"path": data, "holdout": 9}, seq_len=16, global_size=3, micro_size=micro_size)


def flat_gradient(model):
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()]).float()


class Tuned(lightning.LightningModule):
    """Notes each step's gradient, and the pipeline's steps from which that came."""

    def __init__(self):
        super().__init__()
        self.model, self.held_out = tiny_llama(num_hidden_layers=1), MeanMetric(nan_strategy="ignore")
        self.pending, self.noted, self.validated = set(), [], []

    def training_step(self, batch, number):
        self.pending.add(batch.step)
        return batch.scale(self.model(**batch).loss)

    def on_before_optimizer_step(self, optimizer):
        self.noted.append((self.global_step, *self.pending, flat_gradient(self.model)))
        self.pending = set()

    def validation_step(self, batch, number, dataloader_idx=0):
        self.held_out.update(self.model(**batch).loss, batch.supervised_tokens)

    def on_validation_epoch_end(self):
        self.validated.append(self.held_out.compute().item())
        self.held_out.reset()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.5)


class SaveAlways(lightning.Callback):
    """Saves at each moment at which a checkpoint callback might, and notes the steps that were done by then."""

    def __init__(self, folder):
        self.folder, self.saved = folder, {}

    def save(self, trainer, *_):
        trainer.save_checkpoint(path := self.folder / f"{len(self.saved)}.ckpt")
        self.saved[path] = trainer.global_step

    on_train_epoch_start = on_train_batch_end = on_validation_end = on_train_epoch_end = on_exception = save


def trainer(**settings):
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    return lightning.Trainer(**quiet | {"accelerator": "cpu", "num_sanity_val_steps": 0} | settings)


def fit(source, checkpoint=None, validates=False, kind=Tuned, **settings):
    module, data = kind(), PipelineDataModule(source, source.validation() if validates else None, check_model=False)
    trainer(**settings).fit(module, datamodule=data, ckpt_path=checkpoint)
    return module


def plain_loop(source, epochs):
    """Gives each step's gradient, with each document run alone, and the model after the last."""
    module, gradients = Tuned(), []
    optimizer = module.configure_optimizers()
    for documents in steps(source, epochs=epochs).values():
        runs.mean_loss(module.model, documents).backward()
        gradients.append(flat_gradient(module.model))
        optimizer.step()
        optimizer.zero_grad()
    return gradients, module.model


def assert_same_steps(noted, gradients, first=0, case=None):
    found = [one[:-1] for one in noted]
    assert found == [(step, step) for step in range(first, len(gradients))], (case, found)
    for step, _, gradient in noted:
        assert (gradient - gradients[step]).norm() <= 1e-4 * gradient.norm(), case
