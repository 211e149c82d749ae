"""What each stream gives in a run of some length: projected from the size of its pass, or else dealt."""

import math
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from raypipe.cli.dry_run import DryRun
from raypipe.cli.figures import Figure
from raypipe.cli.pass_stats import PassStats
from raypipe.deal.dealer import Dealer
from raypipe.deal.projection import PassSize, project
from raypipe.errors import DataError
from raypipe.loader.seeking import Unit

Measure = Callable[[int, int], PassStats]
"""Takes a stream and a `seq_len`."""


class ForeseenRun(NamedTuple):
    steps: Figure
    tokens: list[Figure]
    passes: list[Figure]
    spent_at: list[Figure | None]
    """These three have an entry for each stream."""
    is_cut_short: bool


def foresee_run(dry_run: DryRun, measure: Measure, exact: bool, unit: Unit, goal: int) -> ForeseenRun:
    def size_of(stream: int, seq_len: int) -> PassSize:
        if not (stats := measure(stream, seq_len)).rows and dry_run.config.is_mixture:
            name = dry_run.metadata.sources[stream].name
            raise DataError(f"Source {name!r} has no rows in what was read. Left out: {stats.left_out}.")
        return PassSize(stats.rows or 1, stats.tokens or 1)

    if exact:
        return _deal(dry_run, size_of, unit, goal)
    name, value = {"step": ("steps", goal), "tokens": ("tokens", goal)}.get(
        unit, ("passes", goal / dry_run.config.order.splits)
    )
    found = project(dry_run.config, size_of, **{name: value})
    is_cut_short = unit != "epoch" and (found.steps if unit == "step" else sum(found.tokens)) < goal * (1 - 1e-9)
    return ForeseenRun(
        Figure(math.ceil(found.steps), estimated=unit != "step" or is_cut_short),
        [Figure.count(tokens, estimated=True) for tokens in found.tokens],
        [Figure(passes, estimated=True) for passes in found.passes],
        [None if step is None else Figure(step, estimated=True) for step in found.spent_at],
        is_cut_short,
    )


def _deal(dry_run: DryRun, size_of: Callable[[int, int], PassSize], unit: Unit, goal: int) -> ForeseenRun:
    config, latest = dry_run.config, deque[Dealer](maxlen=1)
    position = dry_run.deal(goal, unit, latest.append)
    spent_at = latest[0].spent_at
    if config.is_mixture:
        tokens = [account.tokens for account in position.accounts]
        passes = [given / size_of(stream, config.packing.first_len).tokens for stream, given in enumerate(tokens)]
        if len(set(config.packing.lengths)) > 1:  # A pass may then hold other tokens at each length.
            passes = [stream.cursor.epoch + stream.progress for stream in latest[0].streams]
    else:
        tokens, passes = [position.tokens or 0], [(position.epoch + position.progress) / config.order.splits]
    spent = [Figure(spent_at[stream]) if stream in spent_at else None for stream in range(len(tokens))]
    figures = list(map(Figure, tokens)), list(map(Figure, passes))
    return ForeseenRun(Figure(position.step), *figures, spent, getattr(position, unit) < goal)
