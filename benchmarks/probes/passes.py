"""A whole pass into a consumer that does nothing, and how well its batches are mixed."""

import gc
import time
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.process import peak_mib
from benchmarks.shape import ROWS, SEQ_LEN, Batch, Figures, Input, Loader, TightBatch

_JUDGED_BATCHES, _STRETCH = 1000, 10


def speed(loader: Loader, expected_tokens: int) -> Figures:
    """From opening the first file to the last batch's tensors."""
    batches = loader()
    gc.collect()  # Imports leave a full collection due, which takes a tenth of a short pass.
    started, cpu_started = time.perf_counter(), time.process_time()
    first = next(batches)
    tokens, slots = first.num_tokens, first.input_ids.numel()
    for batch in batches:
        tokens += batch.num_tokens
        slots += batch.input_ids.numel()
    seconds, cpu_seconds = time.perf_counter() - started, time.process_time() - cpu_started
    if not isinstance(first, TightBatch):
        _check(first)
    return {
        "rate": tokens / seconds / 1e6,
        "cpu_rate": tokens / cpu_seconds / 1e6,
        "tokens": tokens,
        "lost": expected_tokens - tokens,
        "fill": 100 * tokens / slots,
    }


def speed_and_memory(loader: Loader, expected_tokens: int) -> Figures:
    return speed(loader, expected_tokens) | {"peak_mib": peak_mib()}


def over_inputs(loader: Callable[[Path], Iterator[Any]], inputs: dict[str, Input]) -> Figures:
    """Gives the CPU time for the small input, and the rate for a CPU second on each large one.

    The inputs share no records, so a tokenizer's caches hold only what other text left there, as in a long run.
    A loader must not read ahead, or its work on the next pass would count too.
    """
    figures: Figures = {}
    for kind, (folder, millions, expected_tokens) in inputs.items():
        batches = loader(folder)
        gc.freeze()  # A pass is too short to bear a collection of all that was imported.
        started = time.process_time()
        tokens = sum(batch.num_tokens if expected_tokens else 0 for batch in batches)
        seconds = time.process_time() - started
        gc.unfreeze()
        if kind != "warm-up":
            figures[kind] = 1000 * seconds if kind == "small" else millions / seconds
        if expected_tokens:
            figures["lost"] = figures.get("lost", 0) + abs(expected_tokens - tokens)
    return figures


def mixing(loader: Loader) -> Figures:
    """Distinct sources in a batch and in ten in a row, where each token is its source's number and 0 is padding."""
    seen = [set(np.unique(batch.input_ids.numpy()).tolist()) - {0} for batch in islice(loader(), _JUDGED_BATCHES)]
    stretches = [set().union(*seen[start : start + _STRETCH]) for start in range(0, len(seen), _STRETCH)]
    return {
        "sources": sum(map(len, seen)) / len(seen),
        "sources_in_ten": sum(map(len, stretches)) / len(stretches),
    }


def _check(batch: Batch) -> None:
    for tensor in batch.input_ids, batch.labels, batch.position_ids:
        if tensor is None:
            raise ValueError("A batch has no position_ids.")
        if (tensor.dtype, tensor.shape) != (torch.int64, (ROWS, SEQ_LEN)):
            raise ValueError(f"A batch holds {tensor.dtype} in {list(tensor.shape)}, not int64 in {[ROWS, SEQ_LEN]}.")
