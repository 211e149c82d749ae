"""grain, without its reading threads: on data in memory they only contend for the interpreter."""

from pathlib import Path

import grain
import numpy as np

from benchmarks.loaders.common import chunk_batch, chunks_of, documents_of, packed_batch
from benchmarks.shape import ROWS, SEQ_LEN, Batches

_NO_THREADS = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
_BINS = 1000


def chunks(folder: Path) -> Batches:
    rows = chunks_of(folder)
    # Batching the numbers, and not the rows, leaves one read for each batch.
    numbers = grain.MapDataset.range(len(rows)).shuffle(seed=0).batch(ROWS, batch_fn=list)
    yield from numbers.map(lambda batch: chunk_batch(rows[batch])).to_iter_dataset(_NO_THREADS)


def first_fit(folder: Path) -> Batches:
    # Its packer refuses a document that is longer than a row.
    parts = [
        {"ids": document[start : start + SEQ_LEN]}
        for document in documents_of(folder)
        for start in range(0, len(document), SEQ_LEN)
    ]
    shuffled = grain.MapDataset.source(parts).shuffle(seed=0).to_iter_dataset(_NO_THREADS)
    rows = grain.experimental.FirstFitPackIterDataset(shuffled, length_struct={"ids": SEQ_LEN}, num_packing_bins=_BINS)
    for batch in rows.batch(ROWS):
        yield packed_batch(batch["ids"], batch["ids_positions"], int(np.count_nonzero(batch["ids_segment_ids"])))
