"""Bare NumPy loops over a uniform shuffle: no counts, ranks or resume. They are the limit, not loaders."""

from pathlib import Path

import numpy as np

from benchmarks.loaders.common import chunk_batch, chunks_of, documents_of
from benchmarks.shape import ROWS, SEQ_LEN, Batches


def chunks(folder: Path) -> Batches:
    rows = chunks_of(folder)
    order = np.random.default_rng(0).permutation(len(rows))
    for start in range(0, len(order), ROWS):
        yield chunk_batch(rows[order[start : start + ROWS]])


def documents(folder: Path) -> Batches:
    """Joined and cut."""
    stored = documents_of(folder)
    tokens = np.concatenate([stored[number] for number in np.random.default_rng(0).permutation(len(stored))])
    rows = tokens[: len(tokens) // SEQ_LEN * SEQ_LEN].reshape(-1, SEQ_LEN)
    for start in range(0, len(rows), ROWS):
        yield chunk_batch(rows[start : start + ROWS])
