"""raypipe on the rows of a Parquet file in another form. Making the form is not timed, but reading an object is."""

import json
import struct
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

import raypipe
from benchmarks import writers
from benchmarks.loaders import ours
from benchmarks.process import scratch_folder
from benchmarks.shape import GPT2, ROWS, SEQ_LEN, Batches

_SHARD_BYTES = 2**26
"""Mosaic's writer ends a shard at this size by default."""
_SEPARATOR = "<|endoftext|>"
_EOS_ID = 50256


def in_form(form: str, setting: str | None, folder: Path) -> Batches:
    table = pq.read_table(folder)
    made = folder if form == "Parquet" else _MAKERS[form](table, scratch_folder())
    source = {"path" if isinstance(made, Path) else "data": made} | _SETTINGS.get(form, {})
    source |= _SETTINGS[setting] if setting else {}
    return _one_pass(source, GPT2 if "text" in table.column_names else None, read_ahead=0)


def from_ray_dataset(folder: Path) -> Batches:
    ours.warm_up(_ray_dataset_pass, folder)
    return _ray_dataset_pass(folder)


def _ray_dataset_pass(folder: Path) -> Batches:
    import ray.data

    yield from _one_pass({"data": ray.data.read_parquet(str(folder))}, GPT2)


def _one_pass(source: dict[str, Any], tokenizer: str | None, read_ahead: int | None = None) -> Batches:
    pipeline = raypipe.Pipeline(source, tokenizer, packing={"seq_len": SEQ_LEN}, batch={"global_size": ROWS})
    with pipeline.loader(read_ahead=read_ahead) as loader:
        yield from (ours.take(batch) for batch in loader if "keep" not in source or batch.columns)


def _unchanged(record: dict[str, Any], seed: int) -> dict[str, Any]:
    return record


def _file(name: str, write: Callable[[pa.Table, Any], object], table: pa.Table, folder: Path) -> Path:
    """The file is compressed if its name says so."""
    with pa.output_stream(folder / name) as file:
        write(table, file)
    return folder


def _json_lines(table: pa.Table, file: Any) -> None:
    file.write("".join(json.dumps(record, ensure_ascii=False) + "\n" for record in table.to_pylist()).encode())


def _json_array(table: pa.Table, file: Any) -> None:
    file.write(json.dumps(table.to_pylist(), ensure_ascii=False).encode())


def _text(table: pa.Table, file: Any) -> None:
    file.write(_SEPARATOR.join(table["text"].to_pylist()).encode())


def _arrow(table: pa.Table, file: Any) -> None:
    with pa.ipc.new_file(file, table.schema) as writer:
        writer.write_table(table)


def _documents(table: pa.Table) -> writers.Documents:
    ids = table["input_ids"].combine_chunks()
    return writers.Documents(ids.flatten().to_numpy().astype("<u2"), ids.value_lengths().to_numpy())


def _flat(table: pa.Table, file: Any) -> None:
    file.write(_documents(table).tokens.tobytes())


def _llmc(table: pa.Table, file: Any) -> None:
    tokens = _documents(table).tokens
    file.write(struct.pack("<3i", 20240520, 1, len(tokens)).ljust(1024, b"\0") + tokens.tobytes())


def _llmq(table: pa.Table, file: Any) -> None:
    tokens = _documents(table).tokens.astype("<i4")
    file.write(struct.pack("<8s3i", b"BIN.TOK\n", 2, 4, len(tokens)).ljust(1024, b"\0") + tokens.tobytes())


def _numpy(table: pa.Table, folder: Path) -> Path:
    np.save(folder / "ids.npy", _documents(table).tokens)
    return folder


def _megatron(table: pa.Table, folder: Path) -> Path:
    writers.write_megatron(folder, _documents(table))
    return folder


def _datatrove(table: pa.Table, folder: Path) -> Path:
    _documents(table).offsets[1:].astype("<u8").tofile(folder / "ids.ds.index")
    return _file("ids.ds", _flat, table, folder)


def _dataset(table: pa.Table, folder: Path) -> Any:
    import datasets

    datasets.Dataset(table).save_to_disk(folder)
    return datasets.load_from_disk(folder)


def _polars(table: pa.Table, folder: Path) -> Any:
    import polars

    return polars.from_arrow(table)


def _lance(table: pa.Table, folder: Path) -> Path:
    import lance

    lance.write_dataset(table, folder)
    return folder


def _mds(table: pa.Table, folder: Path, is_compressed: bool = False) -> Path:
    name = "text" if "text" in table.column_names else "input_ids"
    values = table[name].to_numpy()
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
    "Arrow": partial(_file, "rows.arrow", _arrow),
    "Lance": _lance,
    "MDS": _mds,
    "MDS, zstd": partial(_mds, is_compressed=True),
    "JSON Lines": partial(_file, "rows.jsonl", _json_lines),
    "JSON Lines, zstd, streamed": partial(_file, "rows.jsonl.zst", _json_lines),
    "JSON array": partial(_file, "rows.json", _json_array),
    "CSV": partial(_file, "rows.csv", pyarrow.csv.write_csv),
    "Text with a separator": partial(_file, "rows.txt", _text),
    "Megatron": _megatron,
    "datatrove": _datatrove,
    "Headerless": partial(_file, "ids.bin", _flat),
    "NumPy": _numpy,
    "llm.c": partial(_file, "ids.bin", _llmc),
    "llmq": partial(_file, "ids.bin", _llmq),
    "Dataset": _dataset,
    "Dataset, shuffled": lambda table, folder: _dataset(table, folder).shuffle(seed=0),
    "Arrow table": lambda table, folder: table,
    "Polars": _polars,
    "pandas": lambda table, folder: table.to_pandas(),
    "List of dicts": lambda table, folder: table.to_pylist(),
}
_SETTINGS: dict[str, dict[str, Any]] = {
    "JSON Lines, zstd, streamed": {"stream": True},
    "Text with a separator": {"separator": _SEPARATOR},
    "Headerless": {"dtype": "uint16", "eos_id": _EOS_ID},
    "NumPy": {"eos_id": _EOS_ID},
    "llm.c": {"eos_id": _EOS_ID},
    "llmq": {"eos_id": _EOS_ID},
    "where": {"where": "score >= 0"},
    "transform": {"transform": _unchanged},
    "keep": {"keep": ["id", "score"]},
}
"""What a form needs, and settings that leave every record as it is."""
