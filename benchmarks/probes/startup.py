"""The wait for a first batch, in a new run and in a resumed one."""

import gc
import time
from pathlib import Path
from typing import Any

from benchmarks.loaders import ours
from benchmarks.shape import Figures


def states_at(folder: Path, tokenizer: str | None, fractions: list[float]) -> list[dict[str, Any]]:
    with ours.pipeline(folder, tokenizer).loader() as loader:
        states = [loader.state_dict() for _ in loader]
    return [states[int(fraction * (len(states) - 1))] for fraction in fractions]


def first_batch(folder: Path, tokenizer: str | None, state: dict[str, Any] | None) -> Figures:
    """Making the pipeline and loading its tokenizer are timed here."""
    ours.import_everything()
    gc.collect()  # Imports leave a full collection due.
    started = time.perf_counter()
    with ours.pipeline(folder, tokenizer).loader() as loader:
        if state:
            loader.load_state_dict(state)
        ours.take(next(iter(loader)))
        return {"seconds": time.perf_counter() - started}
