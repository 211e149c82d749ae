"""The glue that a peer leaves to its user, written in NumPy so that it costs the peer as little as it can."""

from pathlib import Path

import numpy as np
import torch

from benchmarks.shape import IGNORE_INDEX, ROWS, SEQ_LEN, Batch

_CHUNK_POSITIONS = np.tile(np.arange(SEQ_LEN, dtype=np.int64), (ROWS, 1))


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


def chunk_batch(rows: np.ndarray) -> Batch:
    """The ids, the labels and the positions each have their own memory, as in raypipe's batches."""
    arrays = rows.astype(np.int64), rows.astype(np.int64), _CHUNK_POSITIONS[: len(rows)].copy()
    return Batch(rows.size, *map(torch.from_numpy, arrays))


def packed_batch(rows: np.ndarray, positions: np.ndarray, num_tokens: int | None = None) -> Batch:
    """No document is trained to predict the next one's first token."""
    labels = rows.astype(np.int64)
    labels[positions == 0] = IGNORE_INDEX
    tensors = map(torch.from_numpy, (rows.astype(np.int64), labels, positions.astype(np.int64)))
    return Batch(rows.size if num_tokens is None else num_tokens, *tensors)
