"""Tune an embedding model on texts that belong together, with the training loop of train.py."""

from typing import Annotated, Any

import ray.cloudpickle
import torch
import train
import typer

import raypipe


def embedding_loss(model: Any, batch: raypipe.Batch) -> torch.Tensor:
    return batch.scale(raypipe.contrastive_loss(model, batch))


def main(
    records: Annotated[str, typer.Argument(help="A file, folder or URL of records with the columns of --texts.")],
    texts: Annotated[str, typer.Option(help="With commas: a query, its answer, and any negatives.")] = "query,positive",
    model: str = "sentence-transformers/all-MiniLM-L6-v2",
    seq_len: int = 256,
    global_size: Annotated[int, typer.Option(help="Examples in a step. A worker's are each other's negatives.")] = 64,
    epochs: int = 1,
    workers: int = 1,
    use_gpu: bool = False,
    learning_rate: float = 2e-5,
    storage: Annotated[str, typer.Option(help="For checkpoints: a folder or URL that all see.")] = "~/ray_results",
    name: str = "embed",
) -> None:
    """Train with in-batch negatives, on the mean of each text's hidden states."""

    def load_model() -> torch.nn.Module:
        from transformers import AutoModel

        loaded = AutoModel.from_pretrained(model, dtype=torch.float32)
        if pooler := getattr(loaded, "pooler", None):  # The loss does not use it, and DDP would wait for its gradients.
            pooler.requires_grad_(False)
        return loaded

    source, packing, batch = (
        {"path": records, "texts": texts.split(",")},
        {"seq_len": seq_len},
        {"global_size": global_size},
    )
    pipeline = raypipe.Pipeline(source, model, packing=packing, batch=batch, objective="contrastive")
    pipeline = train.pin_commits(pipeline, storage, name)
    job = train.Job(load_model, pipeline, {}, epochs, learning_rate, make_loss=lambda device: embedding_loss)
    ray.cloudpickle.register_pickle_by_value(train)  # Workers do not have this folder on their path.
    train.fit(job, workers, use_gpu, storage, name)


if __name__ == "__main__":
    try:
        typer.run(main)
    except raypipe.RaypipeError as error:
        raise SystemExit(f"Error: {error}") from None
