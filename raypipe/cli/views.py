"""Each command's result, in words."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from raypipe.cli.check import CheckResult
from raypipe.cli.figures import Figure
from raypipe.cli.forecast import Forecast
from raypipe.cli.inspection import Inspection
from raypipe.cli.steps import Run, ShownSegment, ShownStep
from raypipe.cli.terminal import Grid, Output, Styled, as_yaml
from raypipe.formats.records import KIND_NAMES

if TYPE_CHECKING:
    from raypipe.export.prepare import Prepared

_LISTED_FILES = 10
_ESTIMATES = "~ marks an estimate."


def inspection(found: Inspection) -> Output:
    documents = found.documents
    yield Grid(
        [
            ["Format", ", ".join(found.formats)],
            ["Holds", KIND_NAMES[found.kind]],
            ["Files", f"{len(found.files):,}, of {_bytes(sum(file.bytes for file in found.files))}"],
            ["Documents", "unknown" if documents is None else _said(Figure(documents, found.documents_estimated))],
            ["Tokens", _said(found.tokens)],
        ]
    )
    yield ""
    files = [[f.path, _bytes(f.bytes), _figure(f.documents), _figure(f.tokens)] for f in found.files[:_LISTED_FILES]]
    # Only token files state their tokens. The total for text is measured on the records.
    width = 4 if any(file.tokens is not None for file in found.files) else 3
    yield Grid([row[:width] for row in files], ["File", "Size", "Documents", "Tokens"][:width])
    if len(found.files) > _LISTED_FILES:
        yield f"and {len(found.files) - _LISTED_FILES:,} more, which --json lists"
    if found.columns:
        yield ""
        yield Grid([[c.name, c.type, c.read_as or ""] for c in found.columns], ["Column", "Type", "Read as"])
    if found.notes:
        yield from ["", *found.notes]
    yield ""
    yield Styled("# A starter config", "bold")
    yield from starter_config(found).splitlines()


def starter_config(found: Inspection) -> str:
    """Gives the config as YAML, which ends in comments on what its sizes amount to."""
    step = found.step
    held = _counted(step.tokens, "token")
    if step.examples:
        held = f"{_counted(step.examples, 'example')} and {held}"
    return as_yaml(found.config) + (
        f"# global_size counts rows. A step holds about {held}.\n"
        f"# An epoch has about {_counted(step.epoch_steps, 'step')}. `raypipe plan` gives a closer figure.\n"
    )


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def forecast(found: Forecast) -> Output:
    for table in forecast_tables(found):
        yield table
        yield ""
    yield from found.notes
    yield _ESTIMATES + (" --exact counts a whole pass." if found.fill.estimated else "")


def forecast_tables(found: Forecast) -> Iterator[Grid]:
    a_pass = "a pass" if found.pass_steps else "a pass of every source"
    left_out = ", ".join(f"{_figure(count)} {reason.replace('_', ' ')}" for reason, count in found.left_out.items())
    memory = found.memory
    yield Grid(
        [
            ["Steps in an epoch", _figure(found.epoch_steps)],
            *([["Steps in a pass", _figure(found.pass_steps)]] if found.pass_steps else []),
            [f"Rows in {a_pass}", _figure(found.pass_rows)],
            [f"Tokens in {a_pass}", _figure(found.pass_tokens)],
            [f"Left out of {a_pass}", left_out or ("nothing in the sample" if found.fill.estimated else "nothing")],
            ["Tokens in the run", _figure(found.run_tokens)],
            ["Fill of rows", _figure(found.fill, "{:.2%}".format)],
            ["Examples in a step", _figure(found.step_examples)],
            *([["Pieces mixed in a step", _figure(found.step_pieces)]] if found.step_pieces else []),
            [
                "Memory for a window",
                f"{_figure(memory.window_bytes, _bytes)}, {_figure(memory.block_bytes, _bytes)} packed",
            ],
            ["Memory for a loader", _figure(memory.loader_bytes, _bytes)],
        ]
    )
    header = [
        "Source",
        "Files",
        "Samples",
        "Tokens in a pass",
        "Tokens in the run",
        f"Passes in {_figure(found.run_steps)} steps",
    ]
    rows = [
        [s.name, *map(_figure, (s.files, s.samples, s.pass_tokens, s.tokens)), _figure(s.passes, _passes)]
        for s in found.sources
    ]
    if any(source.runs_out_at for source in found.sources):
        header.append("Runs out in step")
        rows = [[*row, _figure(s.runs_out_at) if s.runs_out_at else ""] for row, s in zip(rows, found.sources)]
    yield Grid(rows, header)
    if len(found.stages) > 1 or found.stages[0].shares:
        names = [source.name for source in found.sources] if found.stages[0].shares else []
        yield Grid(
            [
                [*map(_figure, (s.step, s.global_size, s.seq_len)), *map("{:.1%}".format, s.shares or [])]
                for s in found.stages
            ],
            ["From step", "Rows a step", "seq_len", *names],
        )


def step(shown: ShownStep) -> Output:
    share = f", rank {shown.rank} of {shown.world_size}" if shown.world_size > 1 else ""
    counts = f"{_many(shown.num_rows, 'row')}, {_many(shown.tokens, 'token')}"
    if shown.objective in ("causal", "masked"):
        counts += f", {_many(shown.supervised_tokens, 'target')}"
    yield Styled(f"Step {shown.step}, epoch {shown.epoch}{share}: {counts}", "bold")
    for number, row in enumerate(shown.rows):
        yield ""
        yield Styled(f"═══ Row {number}: {_many(sum(s.length for s in row.segments), 'token')}", "bold")
        for segment in row.segments:
            yield from _segment(segment, shown.objective)
    if more := shown.num_rows - len(shown.rows):
        yield from ["", f"and {_many(more, 'more row')}"]


def _segment(segment: ShownSegment, objective: str) -> Iterator[Styled]:
    """Every line of data has a margin, so none can pass for a heading or for another kind of token."""
    place = f"record {segment.record}, {segment.side or f'offset {segment.offset}'}, {_many(segment.length, 'token')}"
    yield Styled(f"─── {segment.source}: {segment.file}, {place}", "cyan")
    parts = [("trained" if run.trained else "untrained", _marked(run)) for run in segment.runs]
    if objective != "causal":
        parts = [("prompt" if objective == "generation" else "input", "".join(text for _, text in parts))]
    others = {"following": segment.following_text, "targets": segment.target_text, "original": segment.original_text}
    others["label"] = None if segment.label is None else f"{segment.label:.7g}"
    others["reference"] = None if segment.reference is None else str(segment.reference)
    for margin, text in [*parts, *others.items()]:
        if text is not None:
            for line in text.replace("\n", "↵\n").removesuffix("\n").split("\n"):
                yield Styled(f"{margin:>9} │{line}", "dim" if margin in ("untrained", "original", "reference") else "")


def _marked(run: Run) -> str:
    """With token edges, a bar follows each token."""
    return "".join(f"{text}¦" for text in run.tokens) if run.tokens else run.text


def check_result(found: CheckResult) -> Output:
    yield from ("Skipped: " * fault.skipped + fault.message for fault in found.faults)
    read = f"{_many(found.samples, 'sample')} in {_many(found.files, 'file')}"
    if found.ok:
        left_out = _counts(found.left_out or {}) or "nothing"
        faults = f"{_many(len(found.faults), 'fault')} to skip" if found.faults else "No faults"
        yield Styled(f"{faults} in {read}, with {_many(found.tokens or 0, 'token')}. Left out: {left_out}.", "green")
    else:
        files = len({fault.file for fault in found.faults} - {None})
        where = f" in {_many(files, 'file')}" if files else ""
        yield ""
        yield Styled(f"{_many(len(found.faults), 'fault')}{where}. Checked {read}.", "bold red")


def prepared(done: "Prepared") -> Output:
    this_run = _counts(done.written) or "nothing was left to do"
    yield f"{done.num_shards} shards are ready. This run: {this_run}. Train on them with:"
    yield from ["", *as_yaml({"sources": done.sources}).splitlines()]


def _figure(figure: Figure | int | None, spell: Callable[[float], str] = "{:,}".format) -> str:
    if isinstance(figure, Figure):
        if figure.estimated and isinstance(figure.value, int):  # More digits than three would claim too much.
            return f"~{spell(round(figure.value, 3 - len(str(figure.value))))}"
        return "~" * figure.estimated + spell(figure.value)
    return "unknown" if figure is None else spell(figure)


def _said(figure: Figure) -> str:
    return _figure(figure) + " (an estimate)" * figure.estimated


def _bytes(size: float) -> str:
    power = min(max(int(size).bit_length() - 1, 0) // 10, 4)
    return f"{size / 1024**power:,.1f} {'KMGT'[power - 1]}iB" if power else f"{size} B"


def _passes(passes: float) -> str:
    return f"{passes:,.2f}" if passes >= 0.1 else f"{passes:.2g}"


def _many(count: int, thing: str) -> str:
    return f"{count:,} {thing}{'s' * (count != 1)}"


def _counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {name.replace('_', ' ')}" for name, count in counts.items() if count)
