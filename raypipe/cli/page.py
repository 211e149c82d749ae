"""A report as one HTML page, with no script and nothing to fetch."""

import base64
import html
from collections.abc import Iterator

import numpy as np

from raypipe.cli import plots
from raypipe.cli.overview import Overview
from raypipe.cli.terminal import Grid
from raypipe.cli.views import forecast_tables
from raypipe.errors import printable

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #222a38; background: white; max-width: 60rem; margin: 2rem auto;
       padding: 0 1rem; overflow-wrap: anywhere }
h1 { margin-bottom: 0 }
h2 { margin: 2.5rem 0 0; padding-top: 1rem; border-top: 1px solid #d8dee9 }
p { margin: .4rem 0; color: #4c566a }
img { width: 100% }
table { border-collapse: collapse; margin: 1rem 0; font-variant-numeric: tabular-nums }
th, td { text-align: left; padding: .2rem 2rem .2rem 0; border-bottom: 1px solid #e5e9f0 }
.key { display: inline-block; margin-right: 1.2rem }
</style>"""


def render_page(title: str, overview: Overview) -> str:
    shown = overview.step
    parts = [_HEAD, _tag("title", f"{title}: a raypipe report"), _tag("h1", title)]
    parts += [
        _tag("p", "What this config delivers. ~ marks an estimate."),
        *map(_table, forecast_tables(overview.forecast)),
    ]
    sections = {
        "Document lengths": (
            plots.lengths,
            "From pieces spread over each source, before anything is split or dropped. Token files with no document "
            "index show their chunks.",
        ),
        "A packed batch": (
            plots.batch,
            f"Step {shown.step}: rows 0 to {len(shown.rows) - 1} of {shown.num_rows:,}. Black lines end segments, pale "
            "tokens are not trained on, and white is room that is not filled.",
        ),
        "The mixture over steps": (
            plots.mixture,
            "Each source's share of the tokens in a step." if len(overview.lengths) > 1 else "There is one source.",
        ),
        "The shuffle": (
            plots.shuffle,
            "Each dot is a sample: when it comes, and where it is stored. Stored order is a diagonal. Streaks are the "
            "pieces that are open together.",
        ),
        "Pieces in a step": (
            plots.pieces,
            "How many pieces each of the first steps comes from. A pass opens with few, and the dashed line is what "
            "the plan expects after that. Where large pieces limit it, a larger shuffle_bytes mixes more of them.",
        ),
    }
    key = "".join(
        f'<span class="key"><span style="color: {plots.colour(number)}">■</span> {_tag("bdi", source.name)}</span>'
        for number, source in enumerate(overview.forecast.sources)
    )
    for heading, (plot, caption) in sections.items():
        image = base64.b64encode(plots.draw(plot, overview)).decode()
        parts += [_tag("h2", heading), _tag("p", caption), f"<p>{key}</p>"]
        parts.append(f'<img alt="{heading}" src="data:image/svg+xml;base64,{image}">')
        if plot is plots.lengths:
            header = ["Source", "Documents read", "Median", "90th percentile", "Longest", "Over seq_len"]
            header[-1] += " at step 0" * (len(overview.config.packing.lengths) > 1)
            parts.append(_table(Grid(list(_length_rows(overview)), header)))
    return "\n".join([*parts, "</html>\n"])


def _length_rows(overview: Overview) -> Iterator[list[str]]:
    for source, lengths in zip(overview.forecast.sources, overview.lengths):
        if len(lengths):
            figures = [f"{figure:,.0f}" for figure in (len(lengths), *np.percentile(lengths, [50, 90, 100]))]
            yield [source.name, *figures, f"{np.mean(lengths > overview.config.packing.first_len):.1%}"]


def _table(table: Grid) -> str:
    rows = [("th", table.header)] if table.header else []
    rows += [("td", row) for row in table.rows]
    lines = [f"<tr>{''.join(_tag(name, cell) for cell in row)}</tr>" for name, row in rows]
    return "\n".join(["<table>", *lines, "</table>"])


def _tag(name: str, text: str) -> str:
    """The one way by which text gets onto the page."""
    return f"<{name}>{html.escape(printable(text))}</{name}>"
