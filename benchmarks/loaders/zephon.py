"""Zephon. On two cores, its thread and process runners lose more in hand-overs than they gain, so it runs inline."""

import gc
import logging
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from zephon import Pipeline
from zephon.io import Dataset
from zephon.work import StaticMixtureWorkSource

from benchmarks.loaders.encoders import Encoder
from benchmarks.shape import ROWS, SEQ_LEN, Batch, Batches

_RECORDS_AT_ONCE = 1024
_BEST_SHUFFLE = {"shuffle_within_shard": True, "shuffle_block_size": "auto"}

logging.getLogger("zephon").setLevel(logging.ERROR)


def text(folder: Path, tokenizer: str) -> Batches:
    return _one_pass(folder, Encoder(tokenizer))


def ids(folder: Path) -> Batches:
    return _one_pass(folder, None)


def ids_as_usual(folder: Path) -> Batches:
    return _one_pass(folder, None, shuffle={})


def fetched(folder: Path, shuffle: Mapping[str, Any] = _BEST_SHUFFLE) -> Pipeline:
    work = StaticMixtureWorkSource(
        [Dataset.from_path("data", str(folder))],
        {"data": 1.0},
        exhausted_policy="redistribute",  # Exactly one pass.
        **shuffle,
    )
    return Pipeline(work).fetch(parallelism=1, max_batch=_RECORDS_AT_ONCE)


def inline(pipeline: Pipeline, cache: str) -> Pipeline:
    # Without this cache, every fetch of shuffled records decodes their row groups again.
    io_options = {"parquet": {"rg_cache": {"root": cache}}}
    pipeline.options(
        runner="inline", prefetch_batches=0, default_stage_prefetch=0, auto_validation="off", io_options=io_options
    )
    return pipeline


def _one_pass(folder: Path, encode: Encoder | None, shuffle: Mapping[str, Any] = _BEST_SHUFFLE) -> Batches:
    torch.set_num_threads(1)  # Torch's idle threads would spin after each batch's cast.
    gc.freeze()  # Its many small objects set off collections, which need not walk all that was imported.
    pipeline = fetched(folder, shuffle)
    if encode:
        # Its own `tokenize` goes through transformers, which also works out offsets, and hands on lists.
        pipeline.add_op("encode", process_many=lambda records: _encoded(records, encode), preserves_cursor_order=True)
    # One token more, because it shifts the labels itself. That token is never an input, so it counts as lost.
    pipeline.pack_flat(SEQ_LEN + 1, algorithm="wrap").batch(ROWS, drop_last=False)
    with tempfile.TemporaryDirectory() as cache:
        for records in inline(pipeline, cache):
            batch = records.to_training(return_labels=True)
            yield Batch(batch["input_ids"].numel(), batch["input_ids"], batch["labels"], batch["positions"])


def _encoded(records: list[Any], encode: Encoder) -> list[Any]:
    for record, document in zip(records, encode([record.payload["text"] for record in records])):
        record.payload = {"input_ids": document}
    return records
