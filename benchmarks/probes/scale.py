"""What a node, a rank and the hub pay as a cluster grows."""

import os
import time
from collections.abc import Iterator
from concurrent.futures import wait
from itertools import islice
from pathlib import Path
from typing import Any

import psutil
import ray

import raypipe
from benchmarks.loaders import ours
from benchmarks.loaders.nodes import bytes_stored, calls_taken, start_ranks, train, trainer_nodes
from benchmarks.probes.mixtures import mixture
from benchmarks.shape import Figures
from raypipe.engine.ray_data.registry import Wanted
from raypipe.engine.ray_data.tree import find_broker

_STEP_ROWS, _WARM_STEPS, _STEPS = 1024, 16, 128
_TOKEN_BYTES = 2
_LARGE_STEP_ROWS = 2**14
_LARGE_PARALLELISM, _LARGE_STORE_BYTES = 64, 2**32
"""The default on a cluster of that size, and a store that holds so many windows."""


def share(folder: Path, case: str) -> Figures:
    """The bytes that reach the busiest of four nodes, over those of the tokens that all four train on."""
    config = mixture(folder, 3 if case == "mixture" else 0, _STEP_ROWS, case == "balance").config
    order = config.order.model_copy(update={"window_bytes": 2**27} if case == "large windows" else {})
    with trainer_nodes(4) as nodes:
        ranks = start_ranks(raypipe.Pipeline(config.sources, None, order, config.packing, config.batch), nodes, 2)
        train(ranks, _WARM_STEPS)
        before = list(map(bytes_stored, nodes))
        tokens = train(ranks, _STEPS)
        reached = max(bytes_stored(node) - start for node, start in zip(nodes, before))
    return {"share": reached / (tokens * _TOKEN_BYTES)}


def hub_calls(folder: Path, ranks_a_node: int) -> Figures:
    """From the start of a run on two nodes."""
    with trainer_nodes(2) as nodes:
        train(ranks := start_ranks(ours.pipeline(folder, global_size=_STEP_ROWS), nodes, ranks_a_node), _STEPS)
        calls = calls_taken(find_broker(1, 1))
        del ranks
    return {"calls": calls}


def rank_step(folder: Path, sources: int, balance: bool) -> Figures:
    """The CPU time of a rank's own thread, and of its whole process, which also holds Ray's.

    As many steps are timed as the data has, so that they include their share of planning.
    """
    source = mixture(folder, sources, _LARGE_STEP_ROWS, balance)
    count = ours.pipeline(folder, global_size=_LARGE_STEP_ROWS).num_steps()
    options: Any = {"rank": _LARGE_STEP_ROWS // 2, "world_size": _LARGE_STEP_ROWS, "parallelism": _LARGE_PARALLELISM}
    with trainer_nodes(1, _LARGE_STORE_BYTES), source.loader(**options) as loader:
        engine: Any = loader._context.engine
        engine._link.nodes = 2048  # For the cut alone. The actors were chosen for the real nodes.
        timed = list(islice(_timed_steps(loader), _WARM_STEPS, _WARM_STEPS + count))
    own, whole, waited = (1000 * sum(times) / count for times in zip(*timed))
    return {"ms": own, "process_ms": whole, "wall_ms": waited}


def call_cost(folder: Path, windows: int) -> Figures:
    """The CPU time of the real hub's process for one call, as a relay makes it for windows that are ready."""
    calls = 4000
    with trainer_nodes(1), ours.pipeline(folder).loader(read_ahead=windows) as loader:
        next(batches := iter(loader))
        engine: Any = loader._context.engine
        connection, hub = engine._link.connection, find_broker(1, 1)
        process = psutil.Process(ray.get(hub.__ray_call__.remote(lambda _: os.getpid())))
        keys = ray.get(hub.__ray_call__.remote(lambda actor: list(actor._registry._offered)))[:windows]
        parcel = ray.put(None)  # The hub has these windows, so it never looks into this.

        def ask() -> Any:
            tickets = [connection.want(Wanted(key, place, None)) for place, key in enumerate(keys)]
            connection.released += tickets
            return connection.send(parcel)

        time.sleep(2)  # The windows ahead are made.
        before = sum(process.cpu_times()[:2])
        for _ in range(calls // 50):
            wait([ask() for _ in range(50)])
        del batches
        return {"ms": 1000 * (sum(process.cpu_times()[:2]) - before) / calls}


def _timed_steps(loader: raypipe.Loader) -> Iterator[list[float]]:
    clocks = time.thread_time, time.process_time, time.perf_counter
    batches = (batch for _ in range(10**6) for batch in loader)
    while True:
        process_before = time.process_time()
        time.sleep(0.4)  # Training, during which these two cores make the next windows.
        before = [clock() for clock in clocks]
        before[1] = process_before
        next(batches)
        yield [clock() - start for clock, start in zip(clocks, before)]
