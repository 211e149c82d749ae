"""The share of real training steps on a GPU that is spent in the loader. Run as `python -m benchmarks.waiting`."""

import time
from collections.abc import Iterator
from itertools import count, islice
from pathlib import Path
from typing import Annotated

import torch
import typer
from transformers import LlamaConfig, LlamaForCausalLM

import raypipe
from benchmarks.shape import GPT2, ROWS, SEQ_LEN

_MICRO_SIZE, _WARM_STEPS = 8, 5
_SIZE = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 16, "num_attention_heads": 16}


def train(model: torch.nn.Module, loader: raypipe.Loader) -> Iterator[None]:
    """Yields after each step."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    for _ in count():
        for batch in loader:
            with torch.autocast("cuda", torch.bfloat16):
                loss = batch.scale(model(**batch).loss)
            loss.backward()
            if batch.ends_step:
                optimizer.step()
                optimizer.zero_grad()
                yield


def main(
    corpus: Annotated[Path, typer.Argument(help="A folder of text tables.")], tokenizer: str = GPT2, steps: int = 400
) -> None:
    batch = {"global_size": ROWS, "micro_size": _MICRO_SIZE}
    pipeline = raypipe.Pipeline(corpus, tokenizer, packing={"seq_len": SEQ_LEN}, batch=batch)
    with torch.device("cuda"):
        model = LlamaForCausalLM(LlamaConfig(vocab_size=pipeline.vocab_size, **_SIZE))  # type: ignore[arg-type]
    with pipeline.loader(device="cuda") as loader:
        running = train(model, loader)
        list(islice(running, _WARM_STEPS))
        torch.cuda.synchronize()
        before, started = loader.stats(), time.perf_counter()
        list(islice(running, steps))
        torch.cuda.synchronize()
        after, seconds = loader.stats(), time.perf_counter() - started
    tokens, waited = (after[name] - before[name] for name in ("tokens", "wait_seconds"))
    print(f"{torch.cuda.get_device_name()}, {model.num_parameters() / 1e9:.2f}B parameters, {steps} steps")
    print(
        f"{seconds / steps:.3f} s a step, {tokens / seconds:,.0f} tokens a second, {waited / seconds:.3%} in the loader"
    )


if __name__ == "__main__":
    typer.run(main)
