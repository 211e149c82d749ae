"""The steady state: whole epochs after a warm-up, in one process or in Ray Train's workers."""

import json
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import raypipe
from benchmarks.loaders import ours
from benchmarks.shape import ROWS, Figures

_WORKERS = 2


class Stretch(NamedTuple):
    """Its ends are on the wall clock, which the workers share."""

    start: float
    end: float
    tokens: int


def on_local(folder: Path, tokenizer: str | None, warm_epochs: int, epochs: int) -> Figures:
    return _together([_run_epochs(ours.pipeline(folder, tokenizer), warm_epochs, epochs)])


def on_train(folder: Path, tokenizer: str | None, warm_epochs: int, epochs: int) -> Figures:
    """Each worker gets batches of the usual size. Nothing holds the workers together."""
    from ray.train import RunConfig, ScalingConfig, get_context
    from ray.train.torch import TorchTrainer

    pipeline = ours.pipeline(folder, tokenizer, global_size=_WORKERS * ROWS)
    with tempfile.TemporaryDirectory() as scratch:

        def work() -> None:
            stretch = _run_epochs(pipeline, warm_epochs, epochs)
            Path(scratch, f"{get_context().get_world_rank()}.rank").write_text(json.dumps(stretch))

        scaling = ScalingConfig(num_workers=_WORKERS)
        TorchTrainer(work, scaling_config=scaling, run_config=RunConfig(storage_path=scratch)).fit()
        return _together([Stretch(*json.loads(file.read_text())) for file in Path(scratch).glob("*.rank")])


def _run_epochs(pipeline: raypipe.Pipeline, warm_epochs: int, epochs: int) -> Stretch:
    """Both ends lie between two epochs, so that as much has been read ahead at the one as at the other."""
    with pipeline.loader() as loader:

        def run(count: int) -> int:
            return sum(ours.take(batch).num_tokens for _ in range(count) for batch in loader)

        run(warm_epochs)
        start = time.time()
        tokens = run(epochs)
        return Stretch(start, time.time(), tokens)


def _together(stretches: list[Stretch]) -> Figures:
    starts, ends, tokens = zip(*stretches)
    return {"rate": sum(tokens) / (max(ends) - min(starts)) / 1e6, "tokens": sum(tokens)}
