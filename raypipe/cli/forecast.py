"""`raypipe plan`: what a config will deliver."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import pairwise

from raypipe.cli.dry_run import DryRun
from raypipe.cli.figures import Figure
from raypipe.cli.foresight import ForeseenRun, foresee_run
from raypipe.cli.pass_stats import PassStats
from raypipe.config import Config
from raypipe.deal.dealer import explain_loss
from raypipe.deal.schedule import Schedule, count_steps, stage_starts, weight_schedules
from raypipe.errors import DataError

_MOST_USEFUL_PASSES = 4


@dataclass(frozen=True)
class Stage:
    """The settings from a step on, until the next stage."""

    step: int
    global_size: int
    shares: list[float] | None
    """Each source's share of the tokens, in a mixture."""
    seq_len: int


@dataclass(frozen=True)
class SourceForecast:
    name: str
    files: int
    samples: int | None
    """This is None where the source was not counted."""
    pass_tokens: Figure | None
    """This is None where the sampled windows hold none of the source's tokens."""
    passes: Figure
    tokens: Figure
    """The passes and the tokens are those of the run."""
    runs_out_at: Figure | None
    """The step of the run in which it reaches `max_passes`."""


@dataclass(frozen=True)
class Memory:
    window_bytes: Figure
    block_bytes: Figure
    loader_bytes: Figure


@dataclass(frozen=True)
class Forecast:
    epoch_steps: Figure
    pass_steps: Figure | None
    """This is None in a mixture, whose sources each have their own passes."""
    run_steps: Figure
    run_tokens: Figure
    pass_rows: Figure
    pass_tokens: Figure
    fill: Figure
    step_examples: Figure
    """The mean number of examples in a full step, with the settings of step 0."""
    step_pieces: Figure | None
    """How many pieces a step mixes, after the opening of a pass. This is None in a user's order."""
    left_out: dict[str, Figure]
    """What is left out of one pass."""
    sources: list[SourceForecast]
    stages: list[Stage]
    memory: Memory
    notes: list[str]


def forecast(dry_run: DryRun, steps: int | None = None, exact: bool = False, tokens: int | None = None) -> Forecast:
    """The run is so many `steps` or `tokens`. By default it is an epoch, or enough to reach a mixture's last stage."""
    config, stages = dry_run.config, _stages(dry_run.config)
    measure = cache(lambda stream, seq_len: PassStats(dry_run, dry_run.plans[stream], exact, seq_len))
    all_stats = [measure(stream, config.packing.first_len) for stream in range(len(dry_run.plans))]
    estimated, left_out = any(stats.estimated for stats in all_stats), _left_out(dry_run, all_stats)
    foresee = partial(foresee_run, dry_run, measure, exact)
    pass_steps = None
    if config.order.epoch_steps:
        epoch_steps = Figure(config.order.epoch_steps)
        usual = (stages[-1].step // config.order.epoch_steps + 1) * config.order.epoch_steps
        run = foresee("tokens", tokens) if tokens else foresee("step", steps or usual)
    else:
        (stats,) = all_stats
        lengths, dropped = _cut_epochs(config, stats)
        if not stats.rows and not stats.estimated:
            raise DataError(f"The first pass has no rows. {explain_loss(stats.left_out)}")
        if not any(lengths):
            dry_run.deal(1)  # Says why there is nothing to train on.
        epoch_steps, pass_steps = Figure(lengths[0], not stats.knows_rows(0)), Figure(sum(lengths), estimated)
        if any(stage.seq_len != stages[0].seq_len and stage.step <= pass_steps.value for stage in stages):
            epoch_steps, pass_steps = (foresee("epoch", epochs).steps for epochs in (1, config.order.splits))
        else:
            left_out |= dropped
        if goal := tokens or steps:
            run = foresee("tokens" if tokens else "step", goal)
        else:
            run = foresee("epoch", 1)._replace(steps=epoch_steps, passes=[Figure(1 / config.order.splits)])

    rows, pass_tokens = sum(stats.rows for stats in all_stats), sum(stats.tokens for stats in all_stats)
    sources = []
    for number, source in enumerate(dry_run.metadata.sources):
        stats = all_stats[stream := number if config.is_mixture else 0]
        own = Figure.count(stats.source_tokens[number], stats.estimated)
        known = own if own.value or not own.estimated else None
        given = run.tokens[stream]
        if len(config.sources) > len(all_stats):
            given = Figure.count(given.value * stats.source_tokens[number] / (stats.tokens or 1), estimated=True)
        counts = source.name, len(source.shards), source.num_samples
        runs_out_at = run.spent_at[stream] if config.is_mixture else None
        sources.append(SourceForecast(*counts, known, run.passes[stream], given, runs_out_at))
    run_tokens = Figure(sum(given.value for given in run.tokens), run.tokens[0].estimated)
    return Forecast(
        epoch_steps=epoch_steps,
        pass_steps=pass_steps,
        run_steps=run.steps,
        run_tokens=run_tokens,
        pass_rows=Figure(rows, estimated),
        pass_tokens=Figure.count(pass_tokens, estimated),
        fill=Figure(
            pass_tokens / max(sum(stats.lines for stats in all_stats) * config.packing.first_len, 1), estimated
        ),
        step_examples=_step_examples(dry_run, all_stats, stages[0]),
        step_pieces=_step_pieces(dry_run, all_stats, stages[0]),
        left_out=left_out,
        sources=sources,
        stages=stages,
        memory=_memory(all_stats, dry_run.engine.parallelism),
        notes=list(_notes(dry_run, sources, run)),
    )


def _step_examples(dry_run: DryRun, all_stats: list[PassStats], stage: Stage) -> Figure:
    """A mixture's shares are of tokens, so a source with emptier rows gets more of a step's rows."""
    rows = [share * stats.rows / (stats.tokens or 1) for share, stats in zip(stage.shares or [1.0], all_stats)]
    segments_a_row = sum(count * stats.segments_a_row for count, stats in zip(rows, all_stats)) / (sum(rows) or 1)
    step_rows = stage.global_size if dry_run.config.is_mixture else min(stage.global_size, all_stats[0].rows)
    return Figure.count(step_rows * segments_a_row / dry_run.metadata.objective.sides, estimated=True)


def _step_pieces(dry_run: DryRun, all_stats: list[PassStats], stage: Stage) -> Figure | None:
    """Each segment of a step is from any of its window's pieces, so a small step has fewer than the window."""
    expected = 0.0
    for plan, stats, share in zip(dry_run.plans, all_stats, stage.shares or [1.0]):
        if not (pieces := plan.mixed_pieces):
            return None
        expected += pieces * (1 - (1 - 1 / pieces) ** (stage.global_size * share * stats.segments_a_row))
    return Figure.count(expected, estimated=True)


def _notes(dry_run: DryRun, sources: list[SourceForecast], run: ForeseenRun) -> Iterator[str]:
    for name in dry_run.uncounted:
        yield (
            f"Source {name!r} takes long to count, so it was sampled as if it had `stream: true`. Without that, "
            "a run counts it first, and takes more memory if its files are large and compressed."
        )
    if len(set(lengths := dry_run.config.packing.lengths)) > 1:
        yield f"The rows, fill and losses of a pass are those at the first seq_len, {lengths[0]:,}."
    remedy = " Lower its weight, or set its max_passes." * dry_run.config.is_mixture
    for source in sources:
        if source.passes.value > _MOST_USEFUL_PASSES:
            yield (
                f"Warning: source {source.name!r} is repeated {source.passes.value:,.1f} times, "
                f"and more than {_MOST_USEFUL_PASSES} passes teach a model little.{remedy}"
            )
    if run.is_cut_short:
        yield "Warning: the run ends early, as every source with a weight has reached its max_passes."


def _stages(config: Config) -> list[Stage]:
    sizes, lengths = Schedule(config.batch.global_size), Schedule(config.packing.seq_len)
    weights, stages = weight_schedules(config) if config.is_mixture else [], []
    for step in stage_starts(config):
        now = [schedule.at(step) for schedule in weights]
        stages.append(Stage(step, sizes.at(step), [weight / sum(now) for weight in now] or None, lengths.at(step)))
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


def _memory(all_stats: list[PassStats], threads: int) -> Memory:
    window, block = max(stats.window_bytes for stats in all_stats), max(stats.block_bytes for stats in all_stats)
    # Each stream holds the window in use. Between them they hold one more, and one for every thread. A thread at work
    # also holds its window as read and as ids.
    held = sum(stats.block_bytes for stats in all_stats) + (threads + 1) * block + threads * (window + block)
    held += threads * max(stats.overhead_bytes for stats in all_stats)
    held += sum(stats.open_bytes for stats in all_stats)
    return Memory(*(Figure(size, estimated=True) for size in (window, block, held)))
