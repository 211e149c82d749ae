"""What the benchmarks share: fresh processes, medians, and the corpus in other forms."""

import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

import raypipe
from raypipe.export.writers import encode_shard
from raypipe.segments import Segments
from raypipe.tokenize.base import batches_of

Result = TypeVar("Result")

GPT2 = "openai-community/gpt2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS, SEQ_LEN = 16, 2048


def pipeline(sources: Any, tokenizer: str | None = None, seq_len: int = SEQ_LEN, **batch: Any) -> raypipe.Pipeline:
    """With default settings."""
    return raypipe.Pipeline(sources, tokenizer, packing={"seq_len": seq_len}, batch={"global_size": ROWS} | batch)


def in_fresh_process(function: Callable[..., Result], *arguments: Any) -> Result:
    """So that no tokenizer's cache is warm from an earlier run."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def rate(token_counts: Iterable[int]) -> float:
    """Millions of tokens a second, over the whole of a lazy iterable."""
    started = time.perf_counter()
    return sum(token_counts) / (time.perf_counter() - started) / 1e6


def compare(title: str, contenders: Mapping[str, Callable[[], float]], repeats: int) -> None:
    """Print each one's median and spread, and the first one's ratio to it. They take turns, to share any noise."""
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(repeats):
        for name, contender in contenders.items():
            rates[name].append(in_fresh_process(contender))
    print(f"\n{title}, in millions of tokens a second")
    first = statistics.median(next(iter(rates.values())))
    for name, found in rates.items():
        median = statistics.median(found)
        print(
            f"  {name:32}{median:9.2f}  ({min(found):.2f} to {max(found):.2f})  raypipe is {first / median:.2f} x this"
        )


def tokenize_corpus(corpus: Path) -> Segments:
    tokenizer = raypipe.load_tokenizer(GPT2)
    batches = batches_of(pipeline(corpus).texts())
    return Segments.join([tokenizer.frame(tokenizer.encode_plain(batch), False, True) for _, batch in batches])


def write_megatron(documents: Segments, folder: Path, copies: int) -> Path:
    folder.mkdir()
    for suffix, content in encode_shard(documents, "megatron", None).items():
        for number in range(copies):
            (folder / f"{number:03}{suffix}").write_bytes(content)
    return folder


def shortened(documents: Segments, mean_length: int) -> Segments:
    """The same tokens, cut into documents of random lengths."""
    total = len(documents.tokens)
    cuts = np.unique(np.random.default_rng(0).integers(1, total, total // mean_length))
    return Segments.whole(documents.tokens, np.diff(cuts, prepend=0, append=total))
