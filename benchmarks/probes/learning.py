"""What an order does to the validation loss of a tiny model that reads bytes.

Two cores cannot train on steps of a million tokens. So the model reads only the start of each record, and the step, the
row group, the window and the shuffle's memory are all shrunk by one factor, which keeps their proportions.
"""

import statistics
from pathlib import Path
from typing import Any

import torch
from transformers import GPT2Config, GPT2LMHeadModel

import raypipe
from benchmarks.shape import Figures

_ROWS, _SEQ_LEN, _SEEDS = 32, 48, 3
_PEAK_RATE, _LAST_RATE, _WARM_UP_STEPS = 3e-3, 0.1, 20


def validation_loss(train: Path, validation: Path, order: dict[str, Any]) -> Figures:
    """Trains for one pass with each seed, which decides the model's first weights and the order."""
    torch.set_num_threads(1)
    losses = []
    for seed in range(_SEEDS):
        torch.manual_seed(seed)
        model = _train(_pipeline(train, order | {"seed": seed}))
        with torch.no_grad(), _pipeline(validation, {}).loader() as loader:
            parts = [(_loss(model, batch).item(), batch.num_tokens) for batch in loader]
        losses.append(statistics.fmean(*zip(*parts)))
    return {"loss": statistics.mean(losses), "least_loss": min(losses), "most_loss": max(losses)}


def _pipeline(folder: Path, order: dict[str, Any]) -> raypipe.Pipeline:
    """Each record is a padded row of its own, so the orders differ in nothing but which records share a step."""
    return raypipe.Pipeline(
        folder,
        {"type": "byte"},
        order=order,
        packing={"seq_len": _SEQ_LEN, "strategy": "none", "overlong": "truncate"},
        batch={"global_size": _ROWS, "layout": "padded", "last": "drop"},
    )


def _train(pipeline: raypipe.Pipeline) -> GPT2LMHeadModel:
    assert pipeline.tokenizer
    sizes = {"vocab_size": len(pipeline.tokenizer), "n_positions": _SEQ_LEN, "n_embd": 64, "n_layer": 2, "n_head": 2}
    plain = {"activation_function": "relu", "attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
    model = GPT2LMHeadModel(GPT2Config.from_dict(sizes | plain | {"bos_token_id": None, "eos_token_id": None}))
    optimizer, steps = torch.optim.AdamW(model.parameters(), _PEAK_RATE), pipeline.num_steps()
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / _WARM_UP_STEPS, 1 - (1 - _LAST_RATE) * step / steps)
    )
    with pipeline.loader() as loader:
        for batch in loader:
            torch.autograd.backward(_loss(model, batch))
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
    return model


def _loss(model: GPT2LMHeadModel, batch: raypipe.Batch) -> torch.Tensor:
    """The padding is on the right, where no token attends to it, so the model needs no mask."""
    return model(batch["input_ids"], labels=batch["labels"], use_cache=False).loss
