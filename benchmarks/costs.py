"""What a cluster pays: one rank's dealing at a large world size, bytes sent, memory, and the balance of ranks."""

import pickle
import statistics
import tempfile
import time
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from benchmarks.data import Data, Files
from benchmarks.loaders import ours
from benchmarks.probes import passes
from benchmarks.process import in_fresh_process
from benchmarks.shape import GPT2
from raypipe.stages import run_stages
from raypipe.stages.context import TaskContext
from raypipe.stages.opening import read_metadata


def report_dealing(tokens: Path) -> None:
    print("\nOne rank's time for a step, with one row a rank: dealing and building its batch")
    for world_size, balance in (8, False), (4096, False), (4096, True):
        pipeline = ours.pipeline(tokens, global_size=world_size, balance=balance)
        seconds = []
        with pipeline.loader(rank=world_size // 2, world_size=world_size, read_ahead=4) as loader:
            batches = (batch for _ in range(100) for batch in loader)
            for _ in range(60):
                time.sleep(0.1)  # Training, during which the next windows become ready.
                started = time.perf_counter()
                next(batches)
                seconds.append(time.perf_counter() - started)
        print(f"  {world_size:5} ranks, balance {balance!s:5}  {1000 * statistics.mean(seconds[1:]):.2f} ms on average")


def report_tasks(corpus: Path, tokens: Path) -> None:
    print("\nThe work of one pass")
    for name, pipeline in ("Text", ours.pipeline(corpus, GPT2)), ("Megatron", ours.pipeline(tokens)):
        metadata = read_metadata(pipeline.config)
        tasks = [task for window in metadata.plans(pipeline.config.order)[0].windows(0) for task in window.tasks]
        started, count, size = time.process_time(), 0, 0
        for task in tasks:
            block = run_stages(TaskContext(metadata, task))
            count, size = count + int(block.lengths.sum()), size + len(pickle.dumps(block))
        rate = count / (time.process_time() - started) / 1e6
        print(
            f"  {name:9} {rate:6.1f} M tokens a core-second, blocks of {size / len(tasks) / 2**20:.0f} MiB, "
            f"{size / count:.2f} bytes a token"
        )


def report_memory(usual: Files, tenfold: Files) -> None:
    small, large = (
        in_fresh_process(partial(passes.speed, partial(ours.on_local, folder), num_tokens))["peak_mib"]
        for folder, num_tokens in (usual, tenfold)
    )
    print(f"\nLocal peak memory: {small:.0f} MiB, and {large / small:.2f} x that on ten times the data")


def report_balance(corpus: Path, world_size: int = 8, rows_a_rank: int = 4) -> None:
    print(f"\nAttention cost of the slowest rank over the mean, with {world_size} ranks of {rows_a_rank} rows")
    for seq_len in 8192, 32768:
        ratios = []
        for balance in False, True:
            pipeline = ours.pipeline(
                corpus, GPT2, seq_len, global_size=world_size * rows_a_rank, balance=balance, last="drop"
            )
            ranks = []
            for rank in range(world_size):
                with pipeline.loader(rank=rank, world_size=world_size, read_ahead=0) as loader:
                    ranks.append([int(batch.lengths.long().square().sum()) for batch in islice(loader, 200)])
            costs = np.array(ranks)
            ratios.append((costs.max(axis=0) / costs.mean(axis=0)).mean())
        print(f"  seq_len {seq_len:5}  {ratios[0]:.2f} without balance, {ratios[1]:.2f} with")


def main(corpus: Annotated[Path, typer.Argument(help="A folder of Parquet text.")]) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        data = Data(corpus, Path(scratch))
        tokens = data.megatron(4)
        report_dealing(tokens.folder)
        report_tasks(corpus, tokens.folder)
        report_memory(tokens, data.linked(tokens, 10))
    report_balance(corpus)


if __name__ == "__main__":
    typer.run(main)
