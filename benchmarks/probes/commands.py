"""How long a user waits for a command, for a call of a pipeline or a loader, and for compiling on a new machine."""

import json
import os
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import raypipe
from benchmarks.process import scratch_folder
from benchmarks.shape import GPT2, ROWS, SEQ_LEN, Figures

_FIRST_BATCH = "import raypipe, sys; next(iter(raypipe.Pipeline.from_yaml(sys.argv[1]).loader(read_ahead=0)))"
_HELD_OUT = 0.1


def write_config(folder: Path, tokenizer: str, **settings: Any) -> Path:
    source = {"path": str(folder)} | settings
    config = {
        "sources": [source],
        "tokenizer": tokenizer,
        "packing": {"seq_len": SEQ_LEN},
        "batch": {"global_size": ROWS},
    }
    (path := scratch_folder() / "pipeline.yaml").write_text(json.dumps(config))
    return path


def command(name: str, folder: Path, tokenizer: str, warm_runs: int = 0) -> Figures:
    """Times a whole process. With `warm_runs` it gives their median, after a first run that fills the caches."""
    out = scratch_folder()
    config = write_config(folder, tokenizer, **({"manifest": str(out / "text.manifest")} if name == "index" else {}))
    arguments: dict[str, list[object]] = {
        "inspect": [folder, "--tokenizer", tokenizer],
        "report": [config, "--output", out / "report.html"],
        "prepare": [config, out / "shards"],
    }
    runs = [_run("-m", "raypipe", name, *arguments.get(name, [config])) for _ in range(1 + warm_runs)][-warm_runs:]
    return {figure: statistics.median(run[figure] for run in runs) for figure in runs[0]}


def compiling(folder: Path) -> Figures:
    """Gives what a first batch of text takes longer while no compiled loop is cached."""
    os.environ["NUMBA_CACHE_DIR"] = str(scratch_folder())
    cold, warm = (_run("-c", _FIRST_BATCH, write_config(folder, GPT2)) for _ in range(2))
    return {figure: cold[figure] - warm[figure] for figure in cold} | {"warm_seconds": warm["seconds"]}


def call(name: str, small: Path, large: Path) -> Figures:
    """Gives the milliseconds of a call on text. Those that move a loader include the batch that follows."""
    _, for_small, for_large = (_time_call(name, folder) for folder in (small, small, large))
    return {"small": for_small, "large_ms": for_large}


def _time_call(name: str, folder: Path) -> float:
    pipeline = raypipe.Pipeline.from_yaml(write_config(folder, GPT2, holdout=_HELD_OUT if name == "validation" else 0))
    calls: dict[str, Callable[[], object]] = {
        "loader": lambda: _take_one(pipeline),
        "num_steps": pipeline.num_steps,
        "texts": lambda: sum(1 for _ in pipeline.texts()),
        "validation": lambda: _take_one(pipeline.validation()),
        "pinned": lambda: pipeline.pinned(scratch_folder()),
    }
    if name in calls:
        return _milliseconds(calls[name])
    with pipeline.loader(read_ahead=0) as loader:
        middle, start, batch = pipeline.num_steps() // 2, loader.state_dict(), next(iter(loader))

        def move(method: Callable[[Any], None], to: object) -> None:
            method(to)
            next(iter(loader))

        calls = {
            "state_dict": loader.state_dict,
            "load_state_dict": lambda: move(loader.load_state_dict, start),
            "seek": lambda: move(loader.seek, middle),
            "stats": lambda: (loader.stats(), loader.metrics()),
            "segments": batch.segments,
        }
        return _milliseconds(calls[name])


def _take_one(pipeline: raypipe.Pipeline) -> None:
    with pipeline.loader(read_ahead=0) as loader:
        next(iter(loader))


def _milliseconds(call: Callable[[], object]) -> float:
    started = time.process_time()
    call()
    return 1000 * (time.process_time() - started)


def _run(*arguments: object) -> Figures:
    def cpu_seconds() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    started, cpu_started = time.perf_counter(), cpu_seconds()
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr[-500:])
    return {"seconds": time.perf_counter() - started, "cpu_seconds": cpu_seconds() - cpu_started}
