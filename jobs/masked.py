"""Pretrain a tiny masked language model from raw text, with the training loop of train.py."""

from typing import Annotated, Any

import ray.cloudpickle
import torch
import train
import typer

import raypipe


def main(
    text: Annotated[str, typer.Argument(help="A file, folder or URL of text.")],
    tokenizer: str = "google-bert/bert-base-uncased",
    seq_len: int = 128,
    global_size: Annotated[int, typer.Option(help="Rows in a step.")] = 16,
    holdout: Annotated[int, typer.Option(help="Documents to validate on, always with the same masks.")] = 100,
    epochs: int = 1,
    workers: int = 2,
    use_gpu: bool = False,
    learning_rate: float = 1e-3,
    storage: Annotated[str, typer.Option(help="For checkpoints: a folder or URL that all see.")] = "~/ray_results",
    name: str = "masked",
) -> None:
    """Train a ModernBERT of two layers on packed documents, with other masks in each pass."""
    source, packing, batch = {"path": text, "holdout": holdout}, {"seq_len": seq_len}, {"global_size": global_size}
    pipeline = raypipe.Pipeline(
        source, tokenizer, packing=packing, batch=batch | {"layout": "packed"}, objective="masked"
    )
    pipeline = train.pin_commits(pipeline, storage, name)
    settings: dict[str, Any] = {"hidden_size": 96, "intermediate_size": 256, "num_hidden_layers": 2}
    settings |= {"num_attention_heads": 3, "vocab_size": pipeline.vocab_size}
    settings |= {f"{role}_token_id": None for role in ("pad", "bos", "eos", "cls", "sep")}

    def make_model() -> torch.nn.Module:
        from transformers import ModernBertConfig, ModernBertForMaskedLM

        torch.manual_seed(0)
        return ModernBertForMaskedLM(ModernBertConfig(**settings))

    job = train.Job(make_model, pipeline, train.find_validations(pipeline), epochs, learning_rate)
    ray.cloudpickle.register_pickle_by_value(train)  # Workers do not have this folder on their path.
    train.fit(job, workers, use_gpu, storage, name)


if __name__ == "__main__":
    try:
        typer.run(main)
    except raypipe.RaypipeError as error:
        raise SystemExit(f"Error: {error}") from None
