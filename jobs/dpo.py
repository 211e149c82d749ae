"""Tune a model on preference pairs by direct preference optimisation, with the training loop of train.py."""

from functools import partial
from typing import Annotated, Any

import ray.cloudpickle
import torch
import train
import typer
from torch.nn.functional import cross_entropy, logsigmoid

import raypipe


def log_probs(model: Any, batch: raypipe.Batch) -> torch.Tensor:
    """For each segment, that of all its targets together."""
    logits = model(**{key: value for key, value in batch.items() if key != "labels"}).logits
    losses = cross_entropy(logits.flatten(0, 1).float(), batch["labels"].roll(-1).flatten(), reduction="none")
    return losses.new_zeros(len(batch.lengths) + 1).index_add(0, batch.segment_ids.flatten() + 1, -losses)[1:]


def dpo_loss(reference: Any, beta: float, model: Any, batch: raypipe.Batch) -> torch.Tensor:
    with torch.no_grad():
        before = log_probs(reference, batch)
    chosen, rejected = (log_probs(model, batch) - before)[batch.pairs].unbind(1)
    return batch.scale(-logsigmoid(beta * (chosen - rejected)).mean(), per="example")


def main(
    pairs: Annotated[str, typer.Argument(help="A file, folder or URL of records with `chosen` and `rejected`.")],
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    seq_len: int = 2048,
    global_size: Annotated[int, typer.Option(help="Rows in a step.")] = 8,
    chat: Annotated[bool | None, typer.Option(help="sources.chat: whether a plain prompt is a user's turn.")] = None,
    layout: Annotated[str | None, typer.Option(help="batch.layout: packed, or padded.")] = None,
    pad_id: Annotated[int | None, typer.Option(help="batch.pad_id, if the tokenizer has none.")] = None,
    epochs: int = 1,
    workers: int = 1,
    use_gpu: bool = False,
    learning_rate: float = 1e-6,
    beta: float = 0.1,
    storage: Annotated[str, typer.Option(help="For checkpoints: a folder or URL that all see.")] = "~/ray_results",
    name: str = "dpo",
) -> None:
    """Train on pairs that are packed into rows. The model as it starts is the reference."""

    def load_model() -> Any:
        from transformers import AutoModelForCausalLM

        return AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)

    batch: dict[str, Any] = {"global_size": global_size, "micro_size": 1, "shape": "tight", "balance": True}
    batch |= {"layout": layout, "pad_id": pad_id}
    source = {"path": pairs, "chosen": "chosen", "chat": chat}
    pipeline = raypipe.Pipeline(source, model, packing={"seq_len": seq_len}, batch=batch)
    pipeline = train.pin_commits(pipeline, storage, name)
    job = train.Job(load_model, pipeline, {}, epochs, learning_rate)
    job = job._replace(make_loss=lambda device: partial(dpo_loss, load_model().to(device), beta))
    ray.cloudpickle.register_pickle_by_value(train)  # Workers do not have this folder on their path.
    train.fit(job, workers, use_gpu, storage, name)


if __name__ == "__main__":
    try:
        typer.run(main)
    except raypipe.RaypipeError as error:
        raise SystemExit(f"Error: {error}") from None
