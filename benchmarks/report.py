"""Results as Markdown tables, which read well in a terminal too, and as JSON."""

import json
import os
import platform
from collections.abc import Sequence
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Any

from benchmarks.contest import Entry, Result
from benchmarks.targets import Verdict

_COLUMNS = {
    "rate": ("M tokens/s", "{:,.2f}"),
    "cpu_rate": ("M tokens a CPU second", "{:,.2f}"),
    "short": ("Short records", "{:,.2f}"),
    "long": ("Long records", "{:,.2f}"),
    "non-Latin": ("Non-Latin records", "{:,.2f}"),
    "small": ("CPU ms for 100 records", "{:,.2f}"),
    "large_ms": ("CPU ms for the corpus", "{:,.2f}"),
    "differing": ("Batches with other ids", "{:,.0f}"),
    "wall_rate": ("MB/s", "{:,.2f}"),
    "gil": ("Holds the GIL", "{:.1%}"),
    "samples": ("Samples", "{:,.0f}"),
    "token_bytes": ("Bytes a token", "{:.2f}"),
    "imbalance": ("Over the mean", "{:.2f}"),
    "pieces": ("Pieces", "{:,.0f}"),
    "cost": ("Extra CPU time", "{:.1%}"),
    "copies": ("Copies in a pass", "{:,.0f}"),
    "start_seconds": ("CPU seconds at the start", "{:.2f}"),
    "seconds": ("Seconds", "{:.3f}"),
    "cpu_seconds": ("CPU seconds", "{:.3f}"),
    "warm_seconds": ("Seconds once compiled", "{:.3f}"),
    "ms": ("Milliseconds", "{:.2f}"),
    "process_ms": ("With Ray's threads", "{:.2f}"),
    "wall_ms": ("With waiting", "{:.2f}"),
    "share": ("Of the stream", "{:.3f}"),
    "calls": ("Calls", "{:,.0f}"),
    "cores": ("Cores", "{:.4f}"),
    "sources": ("Sources in a batch", "{:.1f}"),
    "sources_in_ten": ("In ten batches", "{:.1f}"),
    "variation": ("Variation, over a uniform shuffle's", "{:.2f}"),
    "least_share": ("The largest topic's least share", "{:.1%}"),
    "most_share": ("Its greatest", "{:.1%}"),
    "loss": ("Validation loss", "{:.4f}"),
    "least_loss": ("Of the best seed", "{:.4f}"),
    "most_loss": ("Of the worst", "{:.4f}"),
    "first_window_seconds": ("To the first window", "{:.3f}"),
    "requests": ("Requests", "{:,.0f}"),
    "store_requests": ("To its store", "{:,.0f}"),
    "fetched": ("Fetched, over stored", "{:.2f}"),
    "looks": ("Of them looks", "{:,.0f}"),
    "start_requests": ("At the start", "{:,.0f}"),
    "read_mb": ("MB read", "{:,.0f}"),
    "decoding_seconds": ("Decoding alone", "{:.3f}"),
    "rate_less_decoding": ("Less the decoder's time", "{:,.2f}"),
    "tokens": ("Tokens", "{:,.0f}"),
    "lost": ("Lost", "{:,.0f}"),
    "fill": ("Fill", "{:.3f}%"),
    "added_mib": ("MiB added", "{:,.0f}"),
    "peak_mib": ("Peak MiB", "{:,.0f}"),
}
_PACKAGES = (
    "raypipe torch numpy pyarrow ray tokenizers fastokens transformers datasets torchdata litdata grain trl zephon"
    " datatrove"
)


def result_table(result: Result) -> str:
    finished = [entry for entry in result.entries if not entry.error]
    rows = [_row(result, entry) for entry in finished]
    headings = [heading for heading in rows[0] if any(row[heading] for row in rows)] if rows else []
    table = _table(headings, [[row[heading] for heading in headings] for row in rows]) if rows else ""
    failures = [f"\n\n{entry.name} FAILED: {entry.error}" for entry in result.entries if entry.error]
    return f"\n## {result.title}\n\n{table}{''.join(failures)}"


def target_table(verdicts: Sequence[Verdict]) -> str:
    rows = [[*verdict[:3], "met" if verdict.met else "MISSED"] for verdict in verdicts]
    return f"\n## Targets\n\n{_table(['Work', 'Must reach', 'Measured', 'Verdict'], rows)}"


def write_json(path: Path, settings: dict[str, Any], results: Sequence[Result], verdicts: Sequence[Verdict]) -> None:
    installed = {found.name.lower(): found.version for found in metadata.distributions()}
    content = {
        "settings": settings,
        "machine": describe_machine(),
        "versions": {name: installed[name] for name in _PACKAGES.split() if name in installed},
        "results": [asdict(result) for result in results],
        "targets": [verdict._asdict() for verdict in verdicts],
    }
    path.write_text(json.dumps(content, indent=2) + "\n")


def describe_machine() -> str:
    names = [line.split(":")[1] for line in Path("/proc/cpuinfo").read_text().splitlines() if "model name" in line]
    processor = names[0].strip() if names else platform.machine()
    return f"{len(os.sched_getaffinity(0))} cores of {processor}, Python {platform.python_version()}"


def _row(result: Result, entry: Entry) -> dict[str, str]:
    """Medians, and for the figure that is compared its spread and the ratio of raypipe's first entry to this one."""
    heading, form = _COLUMNS[result.figure]
    values = entry.values(result.figure)
    ours = next((one for one in result.entries if one.role == "raypipe" and not one.error), None)
    ratio = (
        ours.median(result.figure) / entry.median(result.figure) if ours and values and entry.role != "raypipe" else 0
    )
    row = {
        "Contender": entry.name,
        heading: form.format(entry.median(result.figure)) if values else "",
        "Spread": f"{form.format(min(values))} to {form.format(max(values))}" if len(values) > 1 else "",
        "Runs": str(len(entry.runs)),
        "raypipe's ratio": f"{ratio:.2f} x" if ratio else "",
    }
    for figure, (heading, form) in _COLUMNS.items():
        row.setdefault(heading, form.format(entry.median(figure)) if entry.values(figure) else "")
    return row | {"Setting": entry.setting}


def _table(headings: list[str], rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(headings, *rows)]
    justify = [str.ljust if heading in (headings[0], "Setting") else str.rjust for heading in headings]
    lines = [headings, ["-" * width for width in widths], *rows]
    padded = ([pad(cell, width) for pad, cell, width in zip(justify, line, widths)] for line in lines)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in padded)
