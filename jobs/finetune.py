"""Fine-tune a chat model on conversations or instructions, with the training loop of train.py."""

from typing import Annotated, Any

import ray.cloudpickle
import torch
import train
import typer

import raypipe


def main(
    chats: Annotated[str, typer.Argument(help="A file, folder or URL of chats, Alpaca records or completions.")],
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    seq_len: int = 2048,
    global_size: Annotated[int, typer.Option(help="Rows in a step.")] = 8,
    chat: Annotated[bool | None, typer.Option(help="sources.chat: whether a plain prompt is a user's turn.")] = None,
    layout: Annotated[str | None, typer.Option(help="batch.layout: packed, or padded.")] = None,
    pad_id: Annotated[int | None, typer.Option(help="batch.pad_id, if the tokenizer has none.")] = None,
    epochs: int = 2,
    workers: int = 1,
    use_gpu: bool = False,
    learning_rate: float = 2e-5,
    storage: Annotated[
        str, typer.Option(help="For checkpoints: a folder or URL that all nodes see.")
    ] = "~/ray_results",
    name: str = "finetune",
) -> None:
    """Train on the assistant's replies only, with conversations packed into rows but never split."""

    def load_model() -> torch.nn.Module:
        from transformers import AutoModelForCausalLM

        return AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)

    batch: dict[str, Any] = {"global_size": global_size, "micro_size": 1, "shape": "tight", "balance": True}
    batch |= {"layout": layout, "pad_id": pad_id}
    pipeline = raypipe.Pipeline({"path": chats, "chat": chat}, model, packing={"seq_len": seq_len}, batch=batch)
    pipeline = train.pin_commits(pipeline, storage, name)
    ray.cloudpickle.register_pickle_by_value(train)  # Workers do not have this folder on their path.
    train.fit(train.Job(load_model, pipeline, {}, epochs, learning_rate), workers, use_gpu, storage, name)


if __name__ == "__main__":
    try:
        typer.run(main)
    except raypipe.RaypipeError as error:
        raise SystemExit(f"Error: {error}") from None
