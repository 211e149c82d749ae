"""What a streamed corpus costs: to start on, to resume in, and to decode."""

import gc
import os
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa

from benchmarks.loaders import ours
from benchmarks.probes import startup
from benchmarks.probes import steady as steady_state
from benchmarks.process import peak_mib
from benchmarks.shape import Figures, Loader
from raypipe.formats.slices import Place
from raypipe.plan.lanes import Bookmark
from raypipe.plan.streamed import StreamedPlan
from raypipe.util.order_constants import DEFAULT_OPEN_FILES


def start(loader: Loader, batches: int) -> Figures:
    """The time and the bytes read up to the first batch, and the peak of memory after some more."""
    running = loader()
    gc.collect()  # Imports leave a full collection due.
    started, read = time.perf_counter(), _bytes_read()
    next(running)
    figures = {"seconds": time.perf_counter() - started, "read_mb": (_bytes_read() - read) / 1e6}
    deque(islice(running, batches), 0)
    return figures | {"peak_mib": peak_mib()}


def state_at(folder: Path, tokenizer: str, fraction: float) -> dict[str, Any]:
    """Reading that far would take an hour. The files are all alike, so one of them tells where each lane stands."""
    pipeline = ours.pipeline(folder, tokenizer)
    (plan,) = pipeline._plan()[1]
    assert isinstance(plan, StreamedPlan)
    lanes = plan.deal(0)
    done, share = divmod(fraction * min(map(len, lanes)), 1)
    shard = lanes[0][0][1]
    reader = shard.open(Place())
    while reader.stored < share * shard.file.size:
        reader.take(2**16)
    with pipeline.loader() as loader:
        state = loader.state_dict()
    bookmark = Bookmark(1, int(fraction * plan.size), [(int(done), reader.place)] * len(lanes))
    state["position"]["streams"] = [[0, 1, 0, 0, 0.0, str(bookmark)]]
    return state


def resume(folder: Path, tokenizer: str, state: dict[str, Any]) -> Figures:
    figures = startup.first_batch(folder, tokenizer, state)
    return figures | {"decoding_seconds": _decoding_seconds(sorted(folder.iterdir())[:DEFAULT_OPEN_FILES])}


def steady(folder: Path, tokenizer: str, epochs: int = 2) -> Figures:
    figures = steady_state.on_local(folder, tokenizer, 1, epochs)
    decoding = epochs * _decoding_seconds(sorted(folder.iterdir()))
    rate = figures["tokens"] / (figures["tokens"] / figures["rate"] - 1e6 * decoding)
    return figures | {"decoding_seconds": decoding, "rate_less_decoding": rate}


def _decoding_seconds(files: list[Path]) -> float:
    """With Arrow's decoder, on all cores."""

    def decode(file: Path) -> None:
        with pa.input_stream(file) as stream:
            while stream.read_buffer(2**20).size:
                pass

    started = time.perf_counter()
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(decode, files))
    return time.perf_counter() - started


def _bytes_read() -> int:
    """By this process, from files of any kind."""
    return int(Path("/proc/self/io").read_text().split("rchar:")[1].split()[0])
