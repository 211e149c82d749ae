"""How many pieces the steps of a large run mix, and what that costs."""

import gc
import json
import time
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

import raypipe
from benchmarks.loaders import ours
from benchmarks.process import peak_mib
from benchmarks.shape import GPT2, SEQ_LEN, Figures

STEP_ROWS, SETTLED_STEP, STEPS_TOGETHER = 512, 40, 8
_STEPS = 100


def run(folder: Path, state_file: Path) -> Figures:
    """Follows a new run, and saves a state for `resume`. The pieces are from step 40 on."""
    since, seen = _start_clocks(), []
    with (pipeline := _pipeline(folder)).loader() as loader:
        for batch in islice(loader, _STEPS):
            if not batch.step:
                figures = since()
            seen.append([(one.file, one.record) for one in batch.segments()])
        state_file.write_text(json.dumps(loader.state_dict()))
    return figures | {"peak_mib": peak_mib(), "pieces": _least_pieces(pipeline, seen[SETTLED_STEP:])}


def resume(folder: Path, state_file: Path) -> Figures:
    since = _start_clocks()
    with _pipeline(folder).loader() as loader:
        loader.load_state_dict(json.loads(state_file.read_text()))
        next(iter(loader))
        return since()


def _start_clocks() -> Callable[[], Figures]:
    """The wait for a first batch includes making the pipeline and loading its tokenizer, but no import."""
    ours.import_everything()
    gc.collect()  # Imports leave a full collection due.
    wall, cpu = time.perf_counter(), time.process_time()
    return lambda: {"seconds": time.perf_counter() - wall, "cpu_seconds": time.process_time() - cpu}


def _pipeline(folder: Path) -> raypipe.Pipeline:
    first = min(folder.iterdir())
    source = {"path": folder, "read_copies": True, "stream": first.suffix == ".zst"}
    if first.suffix == ".bin" and not first.with_suffix(".idx").exists():
        source["dtype"] = "uint16"
    tokenizer = None if first.suffix == ".bin" else GPT2
    return raypipe.Pipeline(source, tokenizer, packing={"seq_len": SEQ_LEN}, batch={"global_size": STEP_ROWS})


def _least_pieces(pipeline: raypipe.Pipeline, steps: list[list[tuple[Any, ...]]]) -> int:
    """Gives the fewest distinct pieces in any eight steps in a row. A streamed file is one piece."""
    metadata, (plan,) = pipeline._plan()
    shards = {shard.file.url: number for number, shard in enumerate(metadata.shards)}
    found = []
    for segments in steps:
        numbers, records = np.array([(shards[file], record) for file, record in segments]).T
        found.append(set(plan.pieces_holding(numbers, records).tolist()))
    return min(len(set().union(*found[at : at + STEPS_TOGETHER])) for at in range(len(found) - STEPS_TOGETHER + 1))
