"""One picture of the rates: a group of bars for each of the README's kinds of work."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.patches import Patch

from benchmarks.contest import Result

_HEADLINES = "gpt2", "chat", "packed", "chunks", "parquet"
_COLOURS = {"raypipe": "#d1495b", "peer": "#30638e", "reference": "#b8bcc2"}


def is_plotted(result: Result) -> bool:
    return result.key in _HEADLINES and any(entry.role == "peer" and not entry.error for entry in result.entries)


def plot_rates(results: Sequence[Result], caption: str, paths: Sequence[Path]) -> None:
    groups = [[entry for entry in result.entries if not entry.error] for result in results]
    rates = [rate for entries in groups for entry in entries for rate in entry.values("rate")]
    heights = [len(entries) for entries in groups]
    figure = Figure((8, 1.1 + 0.23 * sum(heights) + 0.36 * len(groups)), layout="constrained")
    panels = figure.subplots(len(groups), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    for panel, result, entries in zip(panels, results, groups):
        entries.sort(key=lambda entry: entry.median("rate"))
        for entry in entries:
            median, low, high = entry.median("rate"), min(entry.values("rate")), max(entry.values("rate"))
            panel.barh(entry.name, median, 0.72, color=_COLOURS[entry.role])
            panel.hlines(entry.name, low, high, color="black", linewidth=0.8)
            panel.text(high * 1.07, entry.name, f"{median:,.0f}" if median >= 100 else f"{median:.3g}", va="center")
        panel.set_title(result.title, loc="left", fontsize=10, fontweight="bold")
        panel.set(xscale="log", xlim=(min(rates) / 2, max(rates) * 2), axisbelow=True)
        panel.grid(axis="x", color="#e4e4e4")
        panel.spines[:].set_visible(False)
        panel.tick_params(which="both", length=0)
    panels[-1].xaxis.set_major_formatter("{x:,g}")
    panels[-1].set_xlabel(f"Millions of tokens a second, on a log scale: median and spread\n{caption}")
    handles = [Patch(color=colour, label=role) for role, colour in _COLOURS.items()]
    figure.legend(handles=handles, loc="outside upper right", ncols=len(handles), frameon=False)
    for path in paths:
        figure.savefig(path, dpi=150)
