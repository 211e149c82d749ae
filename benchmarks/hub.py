"""A data set on a hub beside the same files on disk and beside `datasets`. The hub is the tests' own, on loopback."""

import json
import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from importlib import import_module
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

import pyarrow.parquet as pq
import typer
from huggingface_hub import hf_hub_download

import raypipe
from benchmarks.data import parquet_files
from benchmarks.loaders import ours
from benchmarks.process import in_fresh_process
from benchmarks.shape import GPT2, ROWS, SEQ_LEN, Batches

_MANY_FILES = 20_000
_server: Any = import_module("tests.hub")

Prepare = Callable[[Any], Callable[[], Batches]]
"""It loads a tokenizer while the usual caches are in place, and gives the function that makes a pass."""


def main(corpus: Annotated[Path, typer.Argument(help="A folder of Parquet text, which is held in memory.")]) -> None:
    """Time one pass of each in a fresh process, and count what the hub was asked."""
    raypipe.load_tokenizer(GPT2)  # Downloads it: the passes run offline, but for the hub on loopback.
    files = parquet_files(corpus)
    os.environ["HF_DATASETS_OFFLINE"] = "1"  # `lead_to` lifts this, once the hub on loopback is the endpoint.
    with _server.Hub().running() as hub, tempfile.TemporaryDirectory() as scratch:
        stored = _fill(hub, files)
        homes = [Path(scratch, str(number)) for number in range(6)]
        passes = [
            ("Local Parquet", homes[0], partial(_ours, {"path": files}), "b/parquet"),
            ("Hub, Parquet", homes[1], partial(_ours, {"path": "b/parquet"}), "b/parquet"),
            ("The same again", homes[1], partial(_ours, {"path": "b/parquet"}), "b/parquet"),
            ("Hub, Parquet, streamed", homes[2], partial(_ours, {"path": "b/parquet", "stream": True}), "b/parquet"),
            ("Hub, JSON Lines", homes[3], partial(_ours, {"path": "b/jsonl"}), "b/jsonl"),
            ("Hub, datasets streaming, one file", homes[4], partial(_theirs, "b/one"), "b/one"),
            (
                "First batch of 20,000 files",
                homes[5],
                partial(_ours, {"path": "b/many", "stream": True}, most_batches=1),
                "b/many",
            ),
        ]
        print(f"{'':36}{'Mtok/CPU s':>11}{'CPU s':>7}{'Wall s':>8}{'To hub':>8}{'To CDN':>8}{'Fetched/stored':>16}")
        for name, home, prepare, repository in passes:
            before = _traffic(hub)
            tokens, cpu, wall = in_fresh_process(partial(_measure, prepare, hub.url, home))
            asked, sent_on, fetched = (now - then for now, then in zip(_traffic(hub), before))
            speed = f"{tokens / cpu / 1e6:11.1f}{cpu:7.1f}{wall:8.1f}"
            print(f"{name:36}{speed}{asked:8}{sent_on:8}{fetched / stored[repository]:16.2f}", flush=True)


def _fill(hub: Any, files: list[Path]) -> dict[str, int]:
    """Gives the bytes in each repository."""
    parquet = {f"data/train-{number}.parquet": file.read_bytes() for number, file in enumerate(files)}
    columns = [pq.read_table(file, columns=["text"]).to_pylist() for file in files]
    lines = [[f"{json.dumps(record)}\n".encode() for record in records] for records in columns]
    repositories = {
        "b/parquet": parquet,
        "b/one": dict(islice(parquet.items(), 1)),
        "b/jsonl": {f"train-{number}.jsonl": b"".join(its) for number, its in enumerate(lines)},
        "b/many": dict.fromkeys(map("data/train-{:05}.parquet".format, range(_MANY_FILES)), files[0].read_bytes()),
    }
    for name, contents in repositories.items():
        hub.push(name, contents)
    return {name: sum(map(len, contents.values())) for name, contents in repositories.items()}


def _traffic(hub: Any) -> tuple[int, int, int]:
    return len(hub.requests), len(hub.cdn.requests), hub.sent + hub.cdn.sent


def _measure(prepare: Prepare, url: str, home: Path) -> tuple[int, float, float]:
    """Gives the tokens, the CPU time and the wall time. Listing and counting are timed, and loading code is not."""
    from pytest import MonkeyPatch  # noqa: PT013

    one_pass = prepare(patch := MonkeyPatch())
    _server.lead_to(url, home, patch)
    cpu, wall = time.process_time(), time.perf_counter()
    tokens = sum(batch.num_tokens for batch in one_pass())
    return tokens, time.process_time() - cpu, time.perf_counter() - wall


def _ours(source: dict[str, Any], patch: Any, most_batches: int | None = None) -> Callable[[], Batches]:
    ours.import_everything()
    raypipe.load_tokenizer(tokenizer := Path(hf_hub_download(GPT2, "tokenizer.json")).parent).encode("")

    def one_pass() -> Batches:
        pipeline = raypipe.Pipeline(source, tokenizer, packing={"seq_len": SEQ_LEN}, batch={"global_size": ROWS})
        with pipeline.loader(read_ahead=most_batches and 0) as loader:
            yield from map(ours.take, islice(loader, most_batches))

    return one_pass


def _theirs(name: str, patch: Any) -> Callable[[], Batches]:
    from benchmarks.loaders import encoders, streaming

    encode = encoders.Encoder(GPT2)

    def one_pass() -> Batches:
        _server.datasets_library(patch)
        return streaming.text_on_hub(name, encode)

    return one_pass


if __name__ == "__main__":
    typer.run(main)
