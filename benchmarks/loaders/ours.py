"""raypipe, with default settings. Compressed files are streamed."""

import pkgutil
import time
from collections import deque
from collections.abc import Callable, Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

import pyarrow as pa

import raypipe
from benchmarks.shape import GPT2, ROWS, SEQ_LEN, Batch, Batches

_NOT_FOR_LOCAL_LOADING = ("__main__", "cli", "export", "engine.ray_data", "integrations")
_COMPILING_MEGABYTES = 80
_LINGER_SECONDS = 4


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
    finish_loading(source := pipeline(folder, tokenizer))
    return one_pass(source)


def finish_loading(source: raypipe.Pipeline, megabytes: int = 1) -> None:
    """Compiled loops are loaded once they have work. This work has one word, so a tokenizer's caches stay cold."""
    documents = pa.table({"input_ids": [[50_000] * length for length in range(1, 400)]})
    next(one_pass(raypipe.Pipeline(documents, packing={"seq_len": SEQ_LEN}, batch={"global_size": ROWS}), 0))
    if source.config.tokenizer and source.tokenizer:
        source.tokenizer.encode_plain(pa.array([" a" * 1000] * 500 * megabytes, pa.large_string()))


def compile_loops(folder: Path) -> None:
    """A new machine puts off compiling until it has had much text. Only one section is to measure that."""
    finish_loading(pipeline(folder, GPT2), _COMPILING_MEGABYTES)


def on_local_cold(folder: Path, tokenizer: str) -> Batches:
    """Loading the tokenizer waits for the first batch."""
    import_everything()
    return one_pass(pipeline(folder, tokenizer))


def on_ray(folder: Path, tokenizer: str | None = None) -> Batches:
    warm_up(_pass_over, folder, tokenizer)
    return _pass_over(folder, tokenizer)


def on_ray_with_short_shuffle(folder: Path) -> Batches:
    """Mixes only the row groups of one window, which is still more than Ray Data's own shuffle of files does."""

    def short_pass() -> Batches:
        sizes: dict[str, Any] = {"packing": {"seq_len": SEQ_LEN}, "batch": {"global_size": ROWS}}
        return one_pass(raypipe.Pipeline(folder, order={"shuffle_bytes": 0}, **sizes))

    warm_up(short_pass)
    return short_pass()


def on_ray_starting(folder: Path) -> Batches:
    """The actors of an earlier pass have exited by now, so this pass includes starting them."""
    time.sleep(_LINGER_SECONDS)
    return _pass_over(folder, None)


def warm_up(loader: Callable[..., Iterator[object]], *arguments: Any) -> None:
    """Makes an untimed pass, in which Ray's workers and actors start. Each turn needs one, as idle actors exit."""
    deque(loader(*arguments), 0)


def take(batch: raypipe.Batch) -> Batch:
    return Batch(batch.num_tokens, batch["input_ids"], batch["labels"], batch["position_ids"])


def _pass_over(folder: Path, tokenizer: str | None) -> Batches:
    return one_pass(pipeline(folder, tokenizer))


def one_pass(source: raypipe.Pipeline, read_ahead: int | None = None) -> Batches:
    with source.loader(read_ahead=read_ahead) as loader:
        yield from map(take, loader)
