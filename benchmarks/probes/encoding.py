"""Texts to ids with no loader around it, and loading a tokenizer."""

import json
import pickle
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks import engines
from benchmarks.process import peak_mib
from benchmarks.shape import Figures
from raypipe import load_tokenizer

_ROOT = Path(__file__).parents[2]
APART = _ROOT / ".venv-peers-apart" / "bin" / "python"


def call_apart(*arguments: str) -> Any:
    command = [str(APART), "-m", "benchmarks.engines", *arguments]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, cwd=_ROOT).stdout)


def encode(engine: str, file: Path, texts: Path) -> Figures:
    """Counts the checked batches whose ids differ from those of `tokenizers`, which must have had its turn before."""
    arguments, expected = (engine, str(file), str(texts)), file.with_name("checksums.txt")
    figures = engines.measure(*arguments) if engine in ("raypipe", "tokenizers") else call_apart("measure", *arguments)
    checksums = figures.pop("checksums")
    if engine == "tokenizers":
        expected.write_text(json.dumps(checksums))
    return figures | {"differing": sum(one != other for one, other in zip(checksums, json.loads(expected.read_text())))}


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
