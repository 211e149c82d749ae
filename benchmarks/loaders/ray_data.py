"""Stock Ray Data: files shuffled, then each block's documents shuffled, joined and cut."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import ray.data

from benchmarks.loaders.cluster import start_cluster
from benchmarks.loaders.common import join_and_cut, packed_batch
from benchmarks.shape import ROWS, Batches


def ids(folder: Path, warm_up: Path | None) -> Batches:
    start_cluster(_one_pass(warm_up) if warm_up else ())
    return _one_pass(folder)


def _one_pass(folder: Path) -> Batches:
    stored = ray.data.read_parquet(str(folder), shuffle="files")
    rows = stored.map_batches(_to_rows, batch_size=None, batch_format="pyarrow")
    for batch in rows.iter_batches(batch_size=ROWS):
        yield packed_batch(batch["input_ids"], batch["position_ids"])


def _to_rows(table: pa.Table) -> dict[str, np.ndarray]:
    return join_and_cut(np.random.default_rng(0).permutation(table["input_ids"].to_numpy()).tolist())
