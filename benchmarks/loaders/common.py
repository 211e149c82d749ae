"""The glue that a peer leaves to its user, written in NumPy so that it costs the peer as little as it can."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from benchmarks.shape import IGNORE_INDEX, SEQ_LEN, Batch


def chunks_of(folder: Path) -> np.ndarray:
    """A flat file as rows. `asarray` sheds the memmap class, which makes indexing slower."""
    tokens = np.asarray(np.memmap(folder / "tokens.bin", np.uint16, "r"))
    return tokens[: len(tokens) // SEQ_LEN * SEQ_LEN].reshape(-1, SEQ_LEN)


def documents_of(folder: Path) -> list[np.ndarray]:
    """Every document of some Megatron files, as a view of its file."""
    documents = []
    for index in sorted(folder.glob("*.idx")):
        count = int(np.fromfile(index, "<u8", 1, offset=18)[0])
        ends = np.fromfile(index, "<i4", count, offset=34).cumsum().tolist()
        tokens = np.asarray(np.memmap(index.with_suffix(".bin"), np.uint16, "r"))
        documents += [tokens[start:end] for start, end in zip([0, *ends], ends)]
    return documents


def join_and_cut(documents: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
    """Rows of ids and of positions in their documents. What does not fill the last row is lost, as is usual."""
    lengths = np.array([len(document) for document in documents], np.int32)
    size = int(lengths.sum()) // SEQ_LEN * SEQ_LEN
    starts = np.union1d(lengths.cumsum() - lengths, np.arange(0, size, SEQ_LEN)).astype(np.int32)
    starts = starts[starts < size]
    positions = np.arange(size, dtype=np.int32) - np.repeat(starts, np.diff(starts, append=size))
    return {
        "input_ids": np.concatenate(documents)[:size].astype(np.uint16).reshape(-1, SEQ_LEN),
        "position_ids": positions.astype(np.uint16).reshape(-1, SEQ_LEN),
    }


def chunk_batch(rows: np.ndarray) -> Batch:
    return Batch(rows.size, torch.from_numpy(rows.astype(np.int64)), torch.from_numpy(rows.astype(np.int64)))


def packed_batch(rows: np.ndarray, positions: np.ndarray, num_tokens: int | None = None) -> Batch:
    """No document is trained to predict the next one's first token."""
    labels = rows.astype(np.int64)
    labels[positions == 0] = IGNORE_INDEX
    tensors = map(torch.from_numpy, (rows.astype(np.int64), labels, positions.astype(np.int64)))
    return Batch(rows.size if num_tokens is None else num_tokens, *tensors)
