"""The usual way to pack on the fly. It imports no torch, which would slow the start of Ray's workers."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from benchmarks.shape import SEQ_LEN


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


def shuffle_join_and_cut(table: pa.Table) -> dict[str, np.ndarray]:
    return join_and_cut(np.random.default_rng(0).permutation(table["input_ids"].to_numpy()).tolist())
