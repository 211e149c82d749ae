"""Small runs of a PipelineTrainer, and the plain computation that they should equal."""

import pytest
import torch
from transformers import TrainerCallback, TrainingArguments

from raypipe.integrations.transformers import PipelineTrainer
from tests import writers
from tests.support import pipeline, random_lengths, steps, tiny_llama

RATE = 0.01


def corpus(path, count=30):
    lengths = [length + 1 for length in random_lengths(count, 12)]
    return writers.parquet(
        path, input_ids=[[(n * 7 + i * i) % 63 + 1 for i in range(k)] for n, k in enumerate(lengths)]
    )


def uneven(data, **settings):
    """Steps of one batch and then of several, with filler on a second rank and a short one at each epoch's end."""
    settings = {"seq_len": 16, "global_size": {0: 1, 2: 5}, "micro_size": 2, "window_bytes": 200} | settings
    return pipeline({"path": data, "holdout": 9}, **settings)


def arguments(folder, **settings):
    usual = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "logging_steps": 1, "learning_rate": RATE}
    return TrainingArguments(str(folder), **usual | settings)


def trainer(source, folder, model=None, callbacks=None, kind=PipelineTrainer, **settings):
    held = source.validation() if source.config.sources[0].holdout else None
    args = arguments(folder, **settings)
    return kind(model=model or tiny_llama(), args=args, pipeline=source, eval_pipeline=held, callbacks=callbacks)


def lora():
    from peft import LoraConfig, get_peft_model

    return get_peft_model(tiny_llama(), LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights=False))


def logged(history, key="loss"):
    return [entry[key] for entry in history if key in entry]


def mean_loss(model, documents, smoothing=0.0):
    """Over all targets, with each document run alone."""
    ids = [torch.tensor(document) for document in documents]
    logits = torch.cat([model(input_ids=one[None]).logits[0, :-1] for one in ids])
    return torch.nn.functional.cross_entropy(logits, torch.cat([one[1:] for one in ids]), label_smoothing=smoothing)


def held_out_loss(model, source):
    return mean_loss(model, writers.flat(steps(source).values())).item()


def by_hand(source, model=None, epochs=1, max_steps=None, smoothing=0.0):
    """What Trainer's defaults should log: AdamW, clipping and a rate that falls to zero."""
    model, history = model or tiny_llama(), []
    chosen = list(steps(source, epochs=epochs).values())[:max_steps]
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0)
    for done, documents in enumerate(chosen):
        (loss := mean_loss(model, documents, smoothing)).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.param_groups[0]["lr"] = rate = RATE * (1 - done / len(chosen))
        optimizer.step()
        optimizer.zero_grad()
        history.append({"loss": loss.item(), "grad_norm": norm.item(), "learning_rate": rate})
    return history


def assert_same_training(found, expected):
    for key in "loss", "grad_norm", "learning_rate":
        assert logged(found, key) == pytest.approx(logged(expected, key), rel=1e-4), key


class Interrupt(TrainerCallback):
    """Calls `how` once a step is trained, before it is saved."""

    def __init__(self, step, how):
        self.step, self.how = step, how

    def on_step_end(self, args, state, control, **_):
        if state.global_step == self.step:
            self.how()
