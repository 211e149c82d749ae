"""litdata's `TokensLoader`, on its own format."""

from pathlib import Path

import numpy as np
from litdata import StreamingDataLoader, StreamingDataset, TokensLoader
from litdata.streaming import Cache

from benchmarks.loaders.common import chunk_batch, chunks_of
from benchmarks.shape import ROWS, SEQ_LEN, Batches
from benchmarks.writers import build_once

_ROWS_AN_ITEM = 512


def convert(folder: Path) -> Path:
    def write(out: Path) -> None:
        rows, cache = chunks_of(folder), Cache(str(out), chunk_bytes="64MB", item_loader=TokensLoader())
        for number, start in enumerate(range(0, len(rows), _ROWS_AN_ITEM)):
            cache[number] = rows[start : start + _ROWS_AN_ITEM].ravel()
        cache.done()
        cache.merge()

    return build_once(folder.with_name(f"{folder.name}-litdata"), write)


def chunks(folder: Path) -> Batches:
    dataset = StreamingDataset(str(convert(folder)), item_loader=TokensLoader(SEQ_LEN), shuffle=True)
    yield from StreamingDataLoader(dataset, batch_size=ROWS, collate_fn=lambda rows: chunk_batch(np.array(rows)))
