"""A report's plots, as SVG. No text from the data is drawn: the page names the sources, by colour."""

import io
from collections.abc import Callable

import numpy as np
from matplotlib import colormaps, style
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.colors import to_hex, to_rgba
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullFormatter, PercentFormatter

from raypipe.cli.forecast import Forecast
from raypipe.cli.overview import Overview
from raypipe.deal.schedule import Schedule
from raypipe.util.arrays import Array

_INK = "#3b4252"
_STYLE = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 10,
    "font.size": 9,
    "svg.hashsalt": "raypipe",  # The same report is then the same file.
    **dict.fromkeys(["axes.edgecolor", "axes.labelcolor", "text.color", "xtick.color", "ytick.color"], _INK),
}
_PALETTE = [to_hex(colormaps["tab20"](number)) for number in (*range(0, 20, 2), *range(1, 20, 2))]
_MOST_DOTS = 12_000


def colour(source: int) -> str:
    return _PALETTE[source % len(_PALETTE)]


def draw(plot: Callable[[Figure, Overview], None], overview: Overview) -> bytes:
    with style.context(["default", _STYLE]):
        figure, svg = Figure((9.6, 3.2), layout="constrained"), io.BytesIO()
        plot(figure, overview)
        figure.savefig(svg, format="svg", dpi=192, metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    return svg.getvalue()


def lengths(figure: Figure, overview: Overview) -> None:
    axes, seq_lens = figure.subplots(), sorted(set(overview.config.packing.lengths))
    everything = np.concatenate([*overview.lengths, seq_lens])
    # Whole numbers, or some bins of short documents could hold no length at all.
    edges = np.unique(np.geomspace(max(everything.min() // 2, 1), everything.max() * 2, 60).round())
    for source, own in enumerate(overview.lengths):
        shares = np.histogram(own, edges)[0] / max(len(own), 1)
        axes.stairs(shares, edges, fill=True, facecolor=to_rgba(colour(source), 0.25), edgecolor=colour(source), lw=1.2)
    for seq_len in {seq_lens[0], seq_lens[-1]}:
        axes.axvline(seq_len, color=_INK, linestyle="--", linewidth=1)
        axes.annotate(f" seq_len {seq_len:,}", (seq_len, 1), xycoords=("data", "axes fraction"), va="top")
    axes.set(xscale="log", xlabel="Tokens", ylabel="Share of the source's documents")
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.yaxis.set_major_formatter(PercentFormatter(1))


def batch(figure: Figure, overview: Overview) -> None:
    rows, seq_len = overview.step.rows, Schedule(overview.config.packing.seq_len).at(overview.step.step)
    figure.set_figheight(1 + 0.14 * len(rows))
    axes, boxes, colours, ends = figure.subplots(), [], [], []
    for number, row in enumerate(rows):
        at, top, bottom = 0, number - 0.4, number + 0.4
        for segment in row.segments:
            own = colour(overview.sources_of_files[segment.source, segment.file])
            for run in segment.runs:
                boxes.append([(at, top), (at, bottom), (at + run.length, bottom), (at + run.length, top)])
                colours.append(to_rgba(own, 0.7 if run.trained else 0.2))
                at += run.length
            ends.append((at, top, bottom))
    axes.add_collection(PolyCollection(boxes, facecolors=colours, linewidths=0, rasterized=True))
    axes.vlines(*np.array(ends).T, color="black", linewidth=1.4, rasterized=True, clip_on=False)
    axes.set(
        xlim=(0, max(seq_len, *(end[0] for end in ends))), ylim=(len(rows) - 0.4, -0.6), xlabel="Tokens", ylabel="Row"
    )
    axes.yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    _count_along(axes)


def mixture(figure: Figure, overview: Overview) -> None:
    planned, (steps, sources, _, tokens) = overview.forecast, overview.dealt.T
    panels = figure.subplots(1, 1 + overview.config.is_mixture, sharey=True, squeeze=False)[0]
    figure.set_figheight(3.2 if len(planned.sources) > 1 else 1.3)
    dealt = np.zeros((int(steps[-1]) + 1, len(planned.sources)))
    np.add.at(dealt, (steps.astype(int), sources.astype(int)), tokens)
    _stack(panels[0], np.arange(len(dealt) + 1), dealt, "The first steps, as dealt")
    panels[0].set_ylabel("Share of tokens")
    if overview.config.is_mixture:
        _stack(panels[1], *_planned_shares(planned), "The whole run, by its weights")


def _planned_shares(planned: Forecast) -> tuple[Array, Array]:
    """The steps at which the weights change or a source drops out, and the weights from each on."""
    end, stages = max(planned.run_steps.value, 1), Schedule({stage.step: n for n, stage in enumerate(planned.stages)})
    stops = np.array([source.runs_out_at.value + 1 if source.runs_out_at else end for source in planned.sources])
    starts = [int(step) for step in sorted({*stages.starts, *stops}) if step < end]
    weights = [np.array(planned.stages[stages.at(step)].shares) * (step < stops) for step in starts]
    return np.array([*starts, end]), np.array(weights)


def shuffle(figure: Figure, overview: Overview) -> None:
    first, whole = figure.subplots(1, 2, sharey=True)
    _scatter(first, overview.dealt)
    first.set(title="The first steps, as dealt", xlabel="Step", ylabel="Place in its source")
    _count_along(first)
    _scatter(whole, overview.order)
    span = "each source's first pass" if overview.config.is_mixture else "the first epoch"
    whole.set(title=f"All of {span}, as planned", xlabel="Samples done", xlim=(0, 1), ylim=(0, 1))
    for axis in whole.xaxis, whole.yaxis:
        axis.set_major_formatter(PercentFormatter(1))


def pieces(figure: Figure, overview: Overview) -> None:
    axes, counts, planned = figure.subplots(), overview.step_pieces, overview.forecast.step_pieces
    figure.set_figheight(2.2)
    axes.stairs(counts, np.arange(len(counts) + 1), baseline=None, color=_INK, linewidth=1.4)
    if planned:
        axes.axhline(planned.value, color=_INK, linestyle="--", linewidth=1)
    top = 1.1 * max(counts.max(), planned.value if planned else 0)
    axes.set(xlabel="Step", ylabel="Pieces", xlim=(0, len(counts)), ylim=(0, top))
    axes.yaxis.set_major_locator(MaxNLocator("auto", integer=True))
    _count_along(axes)


def _stack(axes: Axes, edges: Array, amounts: Array, title: str) -> None:
    tops = (amounts / amounts.sum(axis=1, keepdims=True)).cumsum(axis=1)
    for source in reversed(range(tops.shape[1])):
        axes.stairs(tops[:, source], edges, fill=True, color=colour(source))
    axes.set(title=title, xlabel="Step", xlim=(0, edges[-1]), ylim=(0, 1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    _count_along(axes)


def _scatter(axes: Axes, points: Array) -> None:
    # In random order, so that no source covers the others.
    times, sources, places = np.random.default_rng(0).permutation(points)[:_MOST_DOTS, :3].T
    size = np.clip(12_000 / len(times), 2, 16)
    axes.scatter(times, places, size, [colour(int(source)) for source in sources], lw=0, alpha=0.7, rasterized=True)


def _count_along(axes: Axes) -> None:
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter("{x:,.0f}")
