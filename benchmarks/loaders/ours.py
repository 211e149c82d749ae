"""raypipe, with default settings. Compressed files are streamed."""

import pkgutil
from importlib import import_module
from pathlib import Path
from typing import Any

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
    if tokenizer and source.tokenizer:
        source.tokenizer.encode("")  # It finishes loading at its first use.
    return _one_pass(source)


def selecting(folder: Path, tokenizer: str, setting: str) -> Batches:
    """With a `where` that keeps everything, or a `transform` that changes nothing."""
    return _one_pass(_with(folder, tokenizer, {setting: {"where": "score >= 0", "transform": _unchanged}[setting]}))


def keeping(folder: Path, tokenizer: str) -> Batches:
    """A string and a number of each record."""

    def one_pass(source: raypipe.Pipeline) -> Batches:
        with source.loader() as loader:
            yield from (take(batch) for batch in loader if batch.columns)

    return one_pass(_with(folder, tokenizer, {"keep": ["id", "score"]}))


def _with(folder: Path, tokenizer: str, settings: dict[str, Any]) -> raypipe.Pipeline:
    import_everything()
    config = pipeline(folder, tokenizer).config
    source = raypipe.Pipeline(**dict(config.model_copy(update={"sources": {"path": folder} | settings})))
    assert source.tokenizer
    source.tokenizer.encode("")
    return source


def _unchanged(record: dict[str, Any], seed: int) -> dict[str, Any]:
    return record


def on_local_cold(folder: Path, tokenizer: str) -> Batches:
    """Loading the tokenizer waits for the first batch."""
    import_everything()
    return _one_pass(pipeline(folder, tokenizer))


def on_ray(folder: Path, warm_up: Path) -> Batches:
    from benchmarks.loaders.cluster import start_cluster

    start_cluster(_one_pass(pipeline(warm_up)))
    return _one_pass(pipeline(folder))


def take(batch: raypipe.Batch) -> Batch:
    return Batch(batch.num_tokens, batch["input_ids"], batch["labels"], batch["position_ids"])


def _one_pass(source: raypipe.Pipeline) -> Batches:
    with source.loader() as loader:
        yield from map(take, loader)
