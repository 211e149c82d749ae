"""A run in round numbers, from the size of each stream's pass. It takes rows for a fluid, and deals none."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from raypipe.config import Config
from raypipe.deal.schedule import Schedule, stage_starts, weight_schedules


class PassSize(NamedTuple):
    rows: float
    tokens: float


class Projection(NamedTuple):
    steps: float
    tokens: list[float]
    passes: list[float]
    spent_at: list[int | None]
    """The step in which a stream reaches `max_passes`. Like the two before it, it has an entry for each stream."""


def project(
    config: Config,
    measure: Callable[[int, int], PassSize],
    steps: float = math.inf,
    tokens: float = math.inf,
    passes: float = math.inf,
) -> Projection:
    """Up to the first of these goals, or until nothing is left. `measure` takes a stream and a `seq_len`."""
    weights = weight_schedules(config) if config.is_mixture else [Schedule(1.0)]
    limits = np.array([source.max_passes or passes for source in config.sources[: len(weights)]])
    sizes, lengths = Schedule(config.batch.global_size), Schedule(config.packing.seq_len)
    given, done = np.zeros((2, len(weights)))
    spent_at: list[int | None] = [None] * len(weights)
    step, starts = 0.0, stage_starts(config)
    while step < steps and given.sum() < tokens:
        shares = np.array([its.at(int(step)) for its in weights]) * (done < limits)
        if not len(active := np.flatnonzero(shares)):
            break
        size = sizes.at(int(step))
        rows, whole = np.array([_as_dealt(config, measure(n, lengths.at(int(step))), size) for n in active.tolist()]).T
        # Weights share out tokens, but steps are counted in rows, which some sources fill better than others.
        a_step = (shares := shares[active] / shares.max()) * size / (shares @ (rows / whole))
        until_spent = step + (limits - done)[active] * whole / a_step
        until_enough = step + (tokens - given.sum()) / a_step.sum()
        stop = min(steps, until_enough, until_spent.min(), *(start for start in starts if start > step))
        given[active] += (stop - step) * a_step
        done[active] += (stop - step) * a_step / whole
        for stream in active[until_spent <= stop].tolist():
            done[stream], spent_at[stream] = limits[stream], max(math.ceil(round(stop, 6)) - 1, 0)
        if (step := stop) == until_enough:
            break
    return Projection(round(step, 6), given.tolist(), done.tolist(), spent_at)


def _as_dealt(config: Config, size: PassSize, step_rows: int) -> PassSize:
    """Outside a mixture, an epoch's short last step is filled up or dropped."""
    if config.is_mixture:
        return size
    steps = size.rows / config.order.splits / step_rows
    rows = (
        max(math.ceil(steps) if config.batch.last == "pad" else math.floor(steps), 1) * step_rows * config.order.splits
    )
    return PassSize(rows, size.tokens * min(rows / size.rows, 1))
