"""What a streamed corpus costs: to start on, to resume in, and to decode."""

import base64
import gc
import io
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
from raypipe.util.order_constants import OPENING_WINDOWS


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
    """Writes a state by hand, because reading that far would take an hour. The files must all be alike.

    A stored bookmark never changes its form. It is a list of varints in Base85: the window and the stored bytes that
    are done, and then for each lane its finished files and the record, the byte and the line in the next file.
    """
    files = sorted(folder.iterdir())
    lanes = _count_open(folder, tokenizer)
    done, share = divmod(fraction * (len(files) // lanes), 1)
    with io.BufferedReader(pa.input_stream(files[0])) as lines:
        sizes = list(map(len, lines))
    record = int(share * len(sizes))
    numbers = [OPENING_WINDOWS, int(fraction * len(files) * files[0].stat().st_size)]
    numbers += lanes * [int(done), record, sum(sizes[:record]), record + 1]
    with ours.pipeline(folder, tokenizer).loader() as loader:
        state = loader.state_dict()
    state["position"]["streams"] = [[0, 1, 0, 0, 0.0, base64.b85encode(b"".join(map(_varint, numbers))).decode()]]
    return state


def resume(folder: Path, tokenizer: str, state: dict[str, Any]) -> Figures:
    figures = startup.first_batch(folder, tokenizer, state)
    return figures | {"decoding_seconds": _decoding_seconds(sorted(folder.iterdir())[: _count_open(folder, tokenizer)])}


def steady(folder: Path, tokenizer: str, epochs: int = 2) -> Figures:
    figures = steady_state.on_local(folder, tokenizer, 1, epochs)
    decoding = epochs * _decoding_seconds(sorted(folder.iterdir()))
    rate = figures["tokens"] / (figures["tokens"] / figures["rate"] - 1e6 * decoding)
    return figures | {"decoding_seconds": decoding, "rate_less_decoding": rate}


def _count_open(folder: Path, tokenizer: str) -> int:
    return ours.pipeline(folder, tokenizer)._plan()[1][0].mixed_pieces or 0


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


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _bytes_read() -> int:
    """By this process, from files of any kind."""
    return int(Path("/proc/self/io").read_text().split("rchar:")[1].split()[0])
