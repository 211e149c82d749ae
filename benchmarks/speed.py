"""Tokens a second over whole passes, beside `tokenizers` alone and a bare memmap loop."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import tokenizers
import torch
import typer
from huggingface_hub import hf_hub_download

from benchmarks import measure
from benchmarks.measure import GPT2, ROWS, SEQ_LEN, SMOLLM2

_TOKEN_FILE_TOKENS = 300 * 10**6


def raypipe_pass(source: Any, tokenizer: str | None = None) -> float:
    """From reading the first file to the last batch's tensors. Loading the tokenizer is not timed, for anyone."""
    pipeline = measure.pipeline(source, tokenizer)
    if pipeline.tokenizer:
        pipeline.tokenizer.encode("")
    with pipeline.loader() as loader:
        return measure.rate(batch.num_tokens for batch in loader)


def tokenizers_alone(corpus: Path, name: str) -> float:
    """Its fastest call, on text that is in memory already, with no ids taken out and no packing."""
    tokenizer = tokenizers.Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
    texts = list(measure.pipeline(corpus).texts())
    batches = (tokenizer.encode_batch_fast(texts[start : start + 1000]) for start in range(0, len(texts), 1000))
    return measure.rate(sum(map(len, encodings)) for encodings in batches)


def memmap_loop(path: Path) -> float:
    """Shuffled chunks as `input_ids` and `labels`: no documents, positions, counts or resume."""

    def batches() -> Iterator[int]:
        tokens = np.memmap(path, np.uint16, "r")
        chunks = np.asarray(tokens[: len(tokens) // SEQ_LEN * SEQ_LEN]).reshape(-1, SEQ_LEN)
        order = np.random.default_rng(0).permutation(len(chunks))
        for start in range(0, len(order), ROWS):
            rows = chunks[order[start : start + ROWS]]
            ids, _ = torch.from_numpy(rows.astype(np.int64)), torch.from_numpy(rows.astype(np.int64))
            yield ids.numel()

    return measure.rate(batches())


def report_fill(source: Any, tokenizer: str | None = None) -> None:
    with measure.pipeline(source, tokenizer).loader() as loader:
        tokens = sum(batch.num_tokens for batch in loader)
        stats = loader.stats()
    print(f"  Rows are {tokens / (tokens + stats['padding']):.3%} full. Left out: {sum(stats['left_out'].values())}.")


def main(corpus: Annotated[Path, typer.Argument(help="A folder of Parquet text.")], repeats: int = 3) -> None:
    for name in GPT2, SMOLLM2:
        contenders = {
            "raypipe": partial(raypipe_pass, corpus, name),
            "tokenizers alone": partial(tokenizers_alone, corpus, name),
        }
        measure.compare(f"Raw text to packed batches, {name}", contenders, repeats)
        report_fill(corpus, name)

    documents = measure.tokenize_corpus(corpus)
    copies = max(_TOKEN_FILE_TOKENS // len(documents.tokens), 1)
    with tempfile.TemporaryDirectory() as scratch:
        flat = Path(scratch, "flat.bin")
        np.tile(documents.tokens, copies).tofile(flat)
        sources = {
            "Fixed chunks": {"path": flat, "dtype": "uint16"},
            "Megatron documents, packed": measure.write_megatron(documents, Path(scratch, "whole"), copies),
            "Documents of 30 tokens, packed": measure.write_megatron(
                measure.shortened(documents, 30), Path(scratch, "short"), copies
            ),
        }
        for title, source in sources.items():
            measure.compare(
                title, {"raypipe": partial(raypipe_pass, source), "memmap loop": partial(memmap_loop, flat)}, repeats
            )
            report_fill(source)


if __name__ == "__main__":
    typer.run(main)
