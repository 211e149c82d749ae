"""Hugging Face datasets in streaming mode, with documents joined and cut."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pyarrow as pa

from benchmarks.loaders import encoders
from benchmarks.loaders.common import packed_batch
from benchmarks.loaders.joining import join_and_cut
from benchmarks.shape import ROWS, SEQ_LEN, Batches

_SHUFFLE_BUFFER, _DOCUMENTS_AT_ONCE = 10_000, 1000

datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN = 0  # Else it sleeps for five seconds as a pass ends.


def text(folder: Path, tokenizer: str) -> Batches:
    encode = encoders.Encoder(tokenizer)
    return _one_pass(folder, lambda table: encode(table["text"].to_pylist()))


def text_with_fastokens(folder: Path, tokenizer: str) -> Batches:
    encode = encoders.FastEncoder(tokenizer)
    return _one_pass(folder, lambda table: encode(table["text"].to_pylist()))


def ids(folder: Path) -> Batches:
    return _one_pass(folder, lambda table: list(table["input_ids"].to_numpy()))


def text_as_usual(folder: Path, tokenizer: str) -> Batches:
    encode = encoders.Encoder(tokenizer)
    return _as_usual(folder, lambda records: encode(records["text"]))


def ids_as_usual(folder: Path) -> Batches:
    return _as_usual(folder, lambda records: list(map(np.array, records["input_ids"])))


def _as_usual(folder: Path, to_documents: Callable[[dict[str, Any]], list[np.ndarray]]) -> Batches:
    """JSON Lines, with the shuffle's defaults."""
    stream = datasets.IterableDataset.from_json([str(file) for file in sorted(folder.iterdir())]).shuffle(seed=0)
    for records in stream.iter(_DOCUMENTS_AT_ONCE):
        rows, positions = join_and_cut(to_documents(records)).values()
        for start in range(0, len(rows) - ROWS + 1, ROWS):
            yield packed_batch(rows[start : start + ROWS], positions[start : start + ROWS])


def _one_pass(folder: Path, to_documents: Callable[[pa.Table], list[np.ndarray]]) -> Batches:
    files = [str(file) for file in sorted(folder.iterdir())]
    stream = datasets.IterableDataset.from_parquet(files)

    def to_rows(table: pa.Table) -> pa.Table:
        rows = join_and_cut(to_documents(table))
        return pa.table({name: pa.FixedSizeListArray.from_arrays(rows[name].ravel(), SEQ_LEN) for name in rows})

    # In Arrow throughout, so that no token becomes a Python integer on the way.
    stream = stream.with_format("arrow").shuffle(seed=0, buffer_size=_SHUFFLE_BUFFER)
    for table in stream.map(to_rows, batched=True, batch_size=_DOCUMENTS_AT_ONCE).iter(ROWS):
        rows, positions = (column.combine_chunks().flatten().to_numpy().reshape(-1, SEQ_LEN) for column in table)
        yield packed_batch(rows, positions)
