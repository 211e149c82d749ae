"""raypipe, with default settings. Compressed files are streamed."""

import pkgutil
from collections import deque
from collections.abc import Callable, Iterator
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

import pyarrow as pa

import raypipe
from benchmarks.shape import ROWS, SEQ_LEN, Batch, Batches

_NOT_FOR_LOCAL_LOADING = ("__main__", "cli", "export", "engine.ray_data", "integrations")


def pipeline(folder: Path, tokenizer: str | None = None, seq_len: int = SEQ_LEN, **batch: Any) -> raypipe.Pipeline:
    flat = folder / "tokens.bin"
    source: Any = {"path": flat, "dtype": "uint16"} if flat.exists() else folder
    if next(folder.glob("*.zst"), None):
        source = {"path": folder, "stream": True}
    return raypipe.Pipeline(source, tokenizer, packing={"seq_len": seq_len}, batch={"global_size": ROWS} | batch)


def import_everything() -> None:
    """raypipe imports its parts when they are first used, and imports are timed for no one."""
    import_module("numpy.ma")
    for module in pkgutil.walk_packages(raypipe.__path__, "raypipe."):
        if not module.name.removeprefix("raypipe.").startswith(_NOT_FOR_LOCAL_LOADING):
            import_module(module.name)


def on_local(folder: Path, tokenizer: str | None = None) -> Batches:
    import_everything()
    source = pipeline(folder, tokenizer)
    if tokenizer:
        finish_loading(source)
    return one_pass(source)


def finish_loading(source: raypipe.Pipeline) -> None:
    """A tokenizer loads its engine once it has had some text. This is one word, so the caches stay cold."""
    assert source.tokenizer
    source.tokenizer.encode_plain(pa.array([" a" * 1000] * 500, pa.large_string()))


def on_local_cold(folder: Path, tokenizer: str) -> Batches:
    """Loading the tokenizer waits for the first batch."""
    import_everything()
    return one_pass(pipeline(folder, tokenizer))


def on_ray(folder: Path, tokenizer: str | None = None) -> Batches:
    warm_up(_pass_over, folder, tokenizer)
    return _pass_over(folder, tokenizer)


@cache
def warm_up(loader: Callable[..., Iterator[object]], *arguments: Any) -> None:
    """Makes one untimed pass in a process, in which all of Ray's workers start and make their imports."""
    deque(loader(*arguments), 0)


def take(batch: raypipe.Batch) -> Batch:
    return Batch(batch.num_tokens, batch["input_ids"], batch["labels"], batch["position_ids"])


def _pass_over(folder: Path, tokenizer: str | None) -> Batches:
    return one_pass(pipeline(folder, tokenizer))


def one_pass(source: raypipe.Pipeline) -> Batches:
    with source.loader() as loader:
        yield from map(take, loader)
