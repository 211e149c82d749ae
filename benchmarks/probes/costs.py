"""What a cluster pays for a window, and how evenly its ranks are loaded."""

import pickle
import time
from itertools import islice
from pathlib import Path

import numpy as np

from benchmarks.loaders import ours
from benchmarks.shape import Figures
from raypipe.stages import run_stages
from raypipe.stages.context import TaskContext
from raypipe.stages.open_pieces import LocalReaders

_RANKS, _ROWS_A_RANK, _STEPS = 8, 4, 100


def tasks(folder: Path, tokenizer: str | None) -> Figures:
    """Gives the CPU time of one pass's tasks, from reading to the block that is sent, and the size of those blocks."""
    pipeline = ours.pipeline(folder, tokenizer)
    pipeline.loader().close()  # This loads the tokenizer.
    metadata, (plan,) = pipeline._plan()
    started, tokens, size = time.process_time(), 0, 0
    for window in plan.windows(0, readers=LocalReaders(metadata.shards)):
        for task in window.tasks:
            block = run_stages(TaskContext(metadata, task))
            tokens, size = tokens + int(block.lengths.sum()), size + len(pickle.dumps(block))
    return {"cpu_rate": tokens / (time.process_time() - started) / 1e6, "token_bytes": size / tokens}


def imbalance(folder: Path, seq_len: int, balance: bool) -> Figures:
    """Gives the attention cost of the slowest rank over the mean of all, as the mean of some steps."""
    pipeline = ours.pipeline(folder, None, seq_len, global_size=_RANKS * _ROWS_A_RANK, balance=balance, last="drop")
    ranks = []
    for rank in range(_RANKS):
        with pipeline.loader(rank=rank, world_size=_RANKS, read_ahead=0) as loader:
            ranks.append([int(batch.lengths.long().square().sum()) for batch in islice(loader, _STEPS)])
    costs = np.array(ranks)
    return {"imbalance": (costs.max(axis=0) / costs.mean(axis=0)).mean().item()}
