"""Texts to ids with no loader around it, and loading a tokenizer. Every cache starts cold."""

import gc
import json
import pickle
import subprocess
import time
from collections.abc import Callable
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import tokenizers

from benchmarks.process import peak_mib
from benchmarks.shape import Figures
from raypipe import load_tokenizer

_ROOT = Path(__file__).parents[2]
APART = _ROOT / ".venv-peers-apart" / "bin" / "python"
_BATCH_TEXTS = 1000


def call_apart(*arguments: str, given: object = None) -> Any:
    command = [str(APART), "-m", "benchmarks.apart", *arguments]
    done = subprocess.run(command, input=json.dumps(given), stdout=subprocess.PIPE, text=True, check=True, cwd=_ROOT)
    return json.loads(done.stdout)


def ours(folder: Path, file: Path) -> Figures:
    texts, tokenizer = _read(folder), load_tokenizer(file)
    tokenizer.encode("")
    return _rate(lambda: len(tokenizer.encode_plain(texts).tokens))


def reference(folder: Path, file: Path) -> Figures:
    texts, tokenizer = _read(folder).to_pylist(), tokenizers.Tokenizer.from_file(str(file))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    tokenizer.encode_special_tokens = True

    def encode(first: int) -> int:
        encodings = tokenizer.encode_batch_fast(texts[first : first + _BATCH_TEXTS], add_special_tokens=False)
        return len(np.fromiter(chain.from_iterable(encoding.ids for encoding in encodings), np.uint32))

    return _rate(lambda: sum(map(encode, range(0, len(texts), _BATCH_TEXTS))))


def newest(folder: Path, file: Path) -> Figures:
    return call_apart("encode", str(file), given=_read(folder).to_pylist())


def send(name: str, file: Path) -> None:
    file.write_bytes(pickle.dumps(load_tokenizer(name)))


def load_sent(file: Path) -> Figures:
    """As a Ray worker gets it."""
    return _loading(lambda: pickle.loads(file.read_bytes()))


def load_by_name(name: str) -> Figures:
    return _loading(lambda: load_tokenizer(name))


def _loading(load: Callable[[], Any]) -> Figures:
    """Until it has encoded a text."""
    before, started = peak_mib(), time.perf_counter()
    load().encode("A first text.")
    return {"seconds": time.perf_counter() - started, "added_mib": peak_mib() - before, "peak_mib": peak_mib()}


def _read(folder: Path) -> pa.Array:
    return pq.read_table(folder)["text"].cast(pa.large_string()).combine_chunks()


def _rate(encode: Callable[[], int]) -> Figures:
    gc.collect()
    started = time.perf_counter()
    tokens = encode()
    return {"rate": tokens / (time.perf_counter() - started) / 1e6, "tokens": tokens}
