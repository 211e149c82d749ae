"""raypipe on the rows of some Parquet files in another form. Making the form is not timed, but reading an object is."""

import json
import os
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import raypipe
from benchmarks.loaders.ours import import_everything, take
from benchmarks.shape import ROWS, SEQ_LEN, Batches

_SHARD_BYTES = 2**26
"""Mosaic's writer ends a shard at this size by default."""


def in_form(folder: Path, tokenizer: str | None, form: str) -> Batches:
    import_everything()
    scratch = Path(tempfile.mkdtemp(dir=os.environ["RAYPIPE_CACHE_DIR"]))  # The benchmark removes that folder.
    source = folder if form == "Parquet" else _MAKERS[form](pq.read_table(folder), scratch)
    if tokenizer:
        raypipe.load_tokenizer(tokenizer).encode("")

    def one_pass() -> Batches:
        pipeline = raypipe.Pipeline(source, tokenizer, packing={"seq_len": SEQ_LEN}, batch={"global_size": ROWS})
        with pipeline.loader(engine="local") as loader:
            yield from map(take, loader)

    return one_pass()


def _dataset(table: pa.Table, folder: Path) -> Any:
    import datasets

    datasets.Dataset(table).save_to_disk(folder)
    return datasets.load_from_disk(folder)


def _polars(table: pa.Table, folder: Path) -> Any:
    import polars

    return polars.from_arrow(table)


def _ray_dataset(table: pa.Table, folder: Path) -> Any:
    import ray.data

    from benchmarks.loaders.cluster import start_cluster

    start_cluster()
    return ray.data.from_arrow(table, override_num_blocks=8)


def _lance(table: pa.Table, folder: Path) -> Path:
    import lance

    lance.write_dataset(table, folder)
    return folder


def _mds(table: pa.Table, folder: Path, is_compressed: bool = False) -> Path:
    (name,), values = table.column_names, table[0].to_numpy()
    if name == "text":
        encoding, stored = "str", [text.encode() for text in values]
    else:  # The first byte says that there is one axis, whose length is a uint32.
        encoding, stored = f"ndarray:{values[0].dtype}", [b"\6" + _uint32(len(ids)) + ids.tobytes() for ids in values]
    columns = json.dumps({"column_names": [name], "column_encodings": [encoding], "column_sizes": [None]}).encode()
    samples, listed = [_uint32(len(value)) + value for value in stored], []
    shard_numbers = np.cumsum(list(map(len, samples))) // _SHARD_BYTES
    for number in np.unique(shard_numbers):
        parts = [columns, *(samples[at] for at in np.flatnonzero(shard_numbers == number))]
        offsets = 4 * (len(parts) + 1) + np.cumsum(list(map(len, parts)))
        basename = f"shard.{number:05}.mds{'.zstd' * is_compressed}"
        with pa.output_stream(folder / basename, "zstd" if is_compressed else None) as file:
            file.write(_uint32(len(parts) - 1, *offsets) + b"".join(parts))
        listed.append({"raw_data": {"basename": basename}})
    (folder / "index.json").write_text(json.dumps({"shards": listed}))
    return folder


def _uint32(*numbers: int) -> bytes:
    return np.array(numbers, "<u4").tobytes()


_MAKERS: dict[str, Callable[[pa.Table, Path], Any]] = {
    "Dataset": _dataset,
    "Dataset, shuffled": lambda table, folder: _dataset(table, folder).shuffle(seed=0),
    "list": lambda table, folder: table.to_pylist(),
    "pandas": lambda table, folder: table.to_pandas(),
    "Polars": _polars,
    "Arrow": lambda table, folder: table,
    "Ray dataset": _ray_dataset,
    "Lance": _lance,
    "MDS": _mds,
    "MDS, zstd": partial(_mds, is_compressed=True),
}
