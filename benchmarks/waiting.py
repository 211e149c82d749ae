"""What the loader adds to real training steps on a GPU. Run as `python -m benchmarks.waiting`."""

import time
from collections.abc import Iterable
from itertools import count, islice, tee
from pathlib import Path
from typing import Annotated

import torch
import typer
from transformers import LlamaConfig, LlamaForCausalLM

import raypipe
from benchmarks.shape import GPT2, ROWS, SEQ_LEN

_MICRO_SIZE, _WARM_BATCHES, _HEAD_SIZE = 8, 20, 128


def time_training(model: torch.nn.Module, optimizer: torch.optim.Optimizer, batches: Iterable[raypipe.Batch]) -> float:
    torch.cuda.synchronize()
    started = time.perf_counter()
    for batch in batches:
        with torch.autocast("cuda", torch.bfloat16):
            loss = batch.scale(model(**batch).loss)
        loss.backward()
        if batch.ends_step:
            optimizer.step()
            optimizer.zero_grad()
    torch.cuda.synchronize()
    return time.perf_counter() - started


def main(
    corpus: Annotated[Path, typer.Argument(help="A folder of text tables.")],
    tokenizer: str = GPT2,
    steps: int = 60,
    width: Annotated[int, typer.Option(help="Of the Llama.")] = 2048,
    layers: int = 16,
) -> None:
    """Train from the loader, and then on the same batches again, which by then are on the GPU.

    The loader's own count of its waiting would miss what its threads take from the training loop's.
    """
    batch = {"global_size": ROWS, "micro_size": _MICRO_SIZE}
    pipeline = raypipe.Pipeline(corpus, tokenizer, packing={"seq_len": SEQ_LEN}, batch=batch)
    size = {"hidden_size": width, "intermediate_size": width * 11 // 4, "num_attention_heads": width // _HEAD_SIZE}
    with torch.device("cuda"):
        model = LlamaForCausalLM(LlamaConfig(vocab_size=pipeline.vocab_size, num_hidden_layers=layers, **size))  # type: ignore[arg-type]
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    with pipeline.loader(device="cuda") as loader:
        time_training(model, optimizer, islice(loader, _WARM_BATCHES))
    with pipeline.loader(device="cuda") as loader:
        endless = (batch for _ in count() for batch in loader)
        batches, kept = tee(islice(endless, steps * ROWS // _MICRO_SIZE))
        first = next(batches)  # The first window is waited for once in a run. Those after it are being read by now.
        first_wait = loader.stats()["wait_seconds"]
        loading = time_training(model, optimizer, batches)
        stats = loader.stats()
    replaying = time_training(model, optimizer, islice(kept, 1, None))
    print(f"{torch.cuda.get_device_name()}, {model.num_parameters() / 1e9:.2f}B parameters, {steps} steps")
    rate = (stats["tokens"] - first.num_tokens) / loading
    print(f"{first_wait:.2f} s to the first batch, then {rate:,.0f} tokens a second")
    print(f"{(stats['wait_seconds'] - first_wait) / loading:.2%} of the time in the loader")
    print(f"{loading / replaying:.4f} times as long as with the batches on the GPU beforehand")


if __name__ == "__main__":
    typer.run(main)
