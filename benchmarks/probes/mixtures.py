"""What a mixture of many sources costs. Every source is the same token files, under another name."""

import time
from collections import deque
from itertools import islice
from pathlib import Path

import raypipe
from benchmarks.loaders import ours
from benchmarks.process import peak_mib
from benchmarks.shape import ROWS, Figures

_STEP_ROWS, _TIMED_STEPS = 4096, 50
_WINDOW_ROWS = 2**13


def step(folder: Path, sources: int, world_size: int, balance: bool = False) -> Figures:
    """The mean time that a rank's loop spends in the loader, with taking over windows and building its batch."""
    seconds = []
    pipeline = mixture(folder, sources, _STEP_ROWS, balance)
    with pipeline.loader(rank=world_size // 2, world_size=world_size) as loader:
        batches = (batch for _ in range(100) for batch in loader)
        for _ in range(1 + _TIMED_STEPS):
            time.sleep(0.1)  # Training, during which the next windows become ready.
            started = time.perf_counter()
            next(batches)
            seconds.append(time.perf_counter() - started)
    return {"ms": 1000 * sum(seconds[1:]) / _TIMED_STEPS}


def memory(folder: Path, sources: int) -> Figures:
    """Until the sources have had two windows each, on average."""
    with mixture(folder, sources, ROWS).loader() as loader:
        deque(islice(loader, 2 * sources * _WINDOW_ROWS // ROWS), 0)
    return {"peak_mib": peak_mib()}


def seek(folder: Path, sources: int, to_step: int) -> Figures:
    with mixture(folder, sources, ROWS).loader() as loader:
        loader.seek(1)  # The compiled loop is loaded.
        started = time.perf_counter()
        loader.seek(to_step)
        return {"seconds": time.perf_counter() - started}


def mixture(folder: Path, sources: int, step_rows: int, balance: bool = False) -> raypipe.Pipeline:
    """With weights from 1 to 3. With no sources, the files alone."""
    alone = ours.pipeline(folder, global_size=step_rows, balance=balance)
    config, weights = alone.config, [1 + 2 * number / sources for number in range(sources)]
    listed = [config.sources[0].model_copy(update={"name": f"{weight:.3f}", "weight": weight}) for weight in weights]
    return raypipe.Pipeline(listed, None, {"epoch_steps": 10**9}, config.packing, config.batch) if sources else alone
