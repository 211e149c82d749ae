"""The requests that a data set on a hub costs. The hub is the tests' own, on loopback."""

from importlib import import_module
from itertools import islice
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from pytest import MonkeyPatch  # noqa: PT013

import raypipe
from benchmarks.process import scratch_folder
from benchmarks.shape import GPT2, ROWS, SEQ_LEN, Figures

_server: Any = import_module("tests.hub")


def count(folder: Path, stream: bool = False, passes: int = 1, links: int | None = None) -> Figures:
    """Counts for the last of some passes. With `links`, it counts up to the first batch of so many files."""
    contents = [file.read_bytes() for file in sorted(folder.iterdir())]
    contents = contents[:1] * links if links else contents
    tokenizer = Path(hf_hub_download(GPT2, "tokenizer.json")).parent  # The usual cache is not in reach below.
    with _server.Hub().running() as hub:
        hub.push("bench/text", {f"data/train-{number:05}.parquet": its for number, its in enumerate(contents)})
        _server.lead_to(hub.url, scratch_folder(), MonkeyPatch())
        for _ in range(passes):
            before, source = _traffic(hub), {"path": "bench/text", "stream": stream}
            pipeline = raypipe.Pipeline(source, tokenizer, packing={"seq_len": SEQ_LEN}, batch={"global_size": ROWS})
            with pipeline.loader(read_ahead=0) as loader:
                sum(1 for _ in islice(loader, 1 if links else None))
        requests, store_requests, sent = (now - then for now, then in zip(_traffic(hub), before))
    return {"requests": requests, "store_requests": store_requests, "fetched": sent / sum(map(len, contents))}


def _traffic(hub: Any) -> tuple[int, int, int]:
    return len(hub.requests), len(hub.cdn.requests), hub.sent + hub.cdn.sent
