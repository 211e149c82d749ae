"""`raypipe plan`: what a config will deliver."""

from dataclasses import dataclass
from itertools import cycle, pairwise

import numpy as np

from raypipe.cli.dry_run import DryRun
from raypipe.cli.figures import Figure
from raypipe.cli.pass_stats import PassStats
from raypipe.config import Config
from raypipe.deal.dealer import explain_loss, weight_schedules
from raypipe.deal.schedule import Schedule, count_steps
from raypipe.errors import DataError
from raypipe.util.arrays import Array


@dataclass(frozen=True)
class Stage:
    """The settings from a step on, until the next stage."""

    step: int
    global_size: int
    shares: list[float] | None
    """Of tokens, for each source of a mixture."""


@dataclass(frozen=True)
class SourceForecast:
    name: str
    files: int
    samples: int | None
    """None where it was not counted."""
    pass_tokens: Figure | None
    """None where the windows that were sampled hold none of its tokens."""
    passes: Figure
    """In the run."""


@dataclass(frozen=True)
class Memory:
    window_bytes: Figure
    block_bytes: Figure
    loader_bytes: Figure


@dataclass(frozen=True)
class Forecast:
    epoch_steps: Figure
    pass_steps: Figure | None
    """None in a mixture, whose sources each have their own passes."""
    run_steps: Figure
    pass_rows: Figure
    pass_tokens: Figure
    fill: Figure
    left_out: dict[str, Figure]
    """In a pass."""
    sources: list[SourceForecast]
    stages: list[Stage]
    memory: Memory
    notes: list[str]


def forecast(dry_run: DryRun, steps: int | None = None, exact: bool = False) -> Forecast:
    """`steps` is the length of the run. By default that is an epoch, or enough to reach a mixture's last stage."""
    config, stages = dry_run.config, _stages(dry_run.config)
    all_stats = [PassStats(dry_run, plan, exact) for plan in dry_run.plans]
    estimated = any(stats.estimated for stats in all_stats)
    left_out = _left_out(dry_run, all_stats)
    pass_steps = None
    if config.order.epoch_steps:
        epoch_steps = Figure(config.order.epoch_steps)
        run_steps = Figure(steps or (stages[-1].step // config.order.epoch_steps + 1) * config.order.epoch_steps)
        passes = _mixture_passes(dry_run, all_stats, stages, int(run_steps.value), exact)
    else:
        (stats,) = all_stats
        lengths, dropped = _cut_epochs(config, stats)
        if not stats.rows and not stats.estimated:
            raise DataError(f"The first pass has no rows. {explain_loss(stats.left_out)}")
        if not any(lengths):
            dry_run.deal(1)  # Says why there is nothing to train on.
        epoch_steps, pass_steps = Figure(lengths[0], not stats.knows_rows(0)), Figure(sum(lengths), estimated)
        left_out |= dropped
        run_steps = Figure(steps) if steps else epoch_steps
        passes = [_dataset_passes(dry_run, stats, steps, exact)] * len(config.sources)

    rows, tokens = sum(stats.rows for stats in all_stats), sum(stats.tokens for stats in all_stats)
    sources = []
    for number, source in enumerate(dry_run.metadata.sources):
        stats = all_stats[number if config.is_mixture else 0]
        own = Figure.count(stats.source_tokens[number], stats.estimated)
        known = own if own.value or not own.estimated else None
        sources.append(SourceForecast(source.name, len(source.shards), source.num_samples, known, passes[number]))
    return Forecast(
        epoch_steps=epoch_steps,
        pass_steps=pass_steps,
        run_steps=run_steps,
        pass_rows=Figure(rows, estimated),
        pass_tokens=Figure.count(tokens, estimated),
        fill=Figure(tokens / max(rows * config.packing.seq_len, 1), estimated),
        left_out=left_out,
        sources=sources,
        stages=stages,
        memory=_memory(all_stats, dry_run.engine.parallelism),
        notes=[
            f"Source {name!r} takes long to count, so it was sampled as if it had `stream: true`. Without that, "
            "a run counts it first, and takes more memory if its files are large and compressed."
            for name in dry_run.uncounted
        ],
    )


def _stages(config: Config) -> list[Stage]:
    sizes, weights = Schedule(config.batch.global_size), weight_schedules(config) if config.is_mixture else []
    stages = []
    for step in sorted({*sizes.starts, *(start for schedule in weights for start in schedule.starts)}):
        now = [schedule.at(step) for schedule in weights]
        stages.append(Stage(step, sizes.at(step), [weight / sum(now) for weight in now] or None))
    return stages


def _left_out(dry_run: DryRun, all_stats: list[PassStats]) -> dict[str, Figure]:
    left_out = {}
    for reason in sorted({reason for stats in all_stats for reason in stats.left_out}):
        count = sum(stats.left_out.get(reason, 0) for stats in all_stats)
        left_out[reason] = Figure.count(count, any(stats.estimated for stats in all_stats))
    tails = sum(plan.tail_tokens for plan in dry_run.plans)
    return left_out | ({"tail_tokens": Figure(tails)} if tails else {})


def _cut_epochs(config: Config, stats: PassStats) -> tuple[list[int], dict[str, Figure]]:
    """The steps in each epoch of the first pass, and what `last: drop` leaves out of them."""
    sizes, keep_short = Schedule(config.batch.global_size), config.batch.last == "pad"
    lengths, step, rows, tokens = [], 0, 0, 0.0
    for epoch in range(config.order.splits):
        lengths.append(count_steps(stats.epoch_rows(epoch), sizes, step, keep_short))
        spare = max(stats.epoch_rows(epoch) - _rows_between(sizes, step, step := step + lengths[-1]), 0)
        rows, tokens = rows + spare, tokens + stats.last_tokens(epoch, spare)
    saw_all = all(map(stats.saw_all, range(config.order.splits)))
    dropped = {"last_step_rows": Figure(rows, stats.estimated), "last_step_tokens": Figure.count(tokens, not saw_all)}
    return lengths, dropped if rows else {}


def _rows_between(sizes: Schedule[int], start: int, stop: int) -> int:
    offsets = [start, *(step for step in sizes.starts if start < step < stop), stop]
    return sum((last - first) * sizes.at(first) for first, last in pairwise(offsets))


def _dataset_passes(dry_run: DryRun, stats: PassStats, steps: int | None, exact: bool) -> Figure:
    config, splits = dry_run.config, dry_run.config.order.splits
    if not steps:
        return Figure(1 / splits)
    if exact:
        position = dry_run.deal(steps)
        return Figure((position.epoch + position.progress) / splits)
    sizes, step, epochs = Schedule(config.batch.global_size), 0, 0.0
    for rows in cycle(map(stats.epoch_rows, range(splits))):
        length = count_steps(rows, sizes, step, config.batch.last == "pad")
        if not length or step + length > steps:
            epochs += _rows_between(sizes, step, steps) / rows if length else 0
            break
        step, epochs = step + length, epochs + 1
    return Figure(epochs / splits, estimated=True)


def _mixture_passes(
    dry_run: DryRun, all_stats: list[PassStats], stages: list[Stage], steps: int, exact: bool
) -> list[Figure]:
    for source, stats in zip(dry_run.metadata.sources, all_stats):
        if not stats.rows:
            raise DataError(f"Source {source.name!r} has no rows in what was read. Left out: {stats.left_out}.")
    drawn: Array = np.zeros(len(all_stats))
    if exact:
        drawn += [account.tokens for account in dry_run.deal(steps).accounts]
    else:
        # Weights share out tokens, but steps are counted in rows, which some sources fill better than others.
        rows_a_token = np.array([stats.rows / stats.tokens for stats in all_stats])
        for stage, stop in zip(stages, [*(stage.step for stage in stages[1:]), steps]):
            shares, rows = np.array(stage.shares), max(min(stop, steps) - stage.step, 0) * stage.global_size
            drawn += shares * rows / (shares @ rows_a_token)
    return [Figure(tokens / stats.tokens, not exact) for tokens, stats in zip(drawn.tolist(), all_stats)]


def _memory(all_stats: list[PassStats], threads: int) -> Memory:
    window, block = max(stats.window_bytes for stats in all_stats), max(stats.block_bytes for stats in all_stats)
    # Each stream holds a window for every thread, the one in use and the one before it. A thread at work holds its
    # window as read and as ids.
    held = (threads + 2) * sum(stats.block_bytes for stats in all_stats) + threads * (window + block)
    held += sum(stats.open_bytes for stats in all_stats)
    return Memory(*(Figure(size, estimated=True) for size in (window, block, held)))
