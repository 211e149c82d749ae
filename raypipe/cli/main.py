"""The command's arguments and help."""

import atexit
import gc
import re
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Literal

import typer

import raypipe
from raypipe.errors import ConfigError, RaypipeError, printable

# Help in plain text, because importing rich for it would double the time that it takes.
app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)

ConfigPath = Annotated[Path, typer.Argument(metavar="CONFIG", help="A pipeline's YAML file.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, for programs.")]
Parallelism = Annotated[
    int | None, typer.Option(min=1, metavar="N", help="The most tasks at once. By default, one a CPU.")
]
RunSteps = Annotated[
    int | None,
    typer.Option(
        min=1,
        metavar="N",
        help="The length of the run. By default one epoch, or enough to reach a mixture's last stage.",
    ),
]
RunTokens = Annotated[
    str | None, typer.Option(metavar="N", help="The length of the run in tokens, such as 300M, 15B or 2T.")
]


def _count_tokens(text: str | None, run_steps: int | None) -> int | None:
    if text is None:
        return None
    if run_steps:
        raise ConfigError("--run-steps and --run-tokens both give the length of the run. Keep one of them.")
    found = re.fullmatch(r"(\d[\d_]{0,24}(?:\.\d{1,9})?(?:E\d{1,2})?) ?([KMBGT]?)", text.upper())
    scale = {"": 1, "K": 10**3, "M": 10**6, "B": 10**9, "G": 10**9, "T": 10**12}
    if not found or not 1 <= (tokens := int(Decimal(found[1].replace("_", "")) * scale[found[2]])) <= 2**62:
        raise ConfigError(f"--run-tokens is {text!r:.40}, but should be a count such as 5000, 300M, 15B or 2T.")
    return tokens


def _tell_version(asked: bool) -> None:
    if asked:
        print(f"raypipe {raypipe.__version__}")
        raise typer.Exit


@app.callback()
def describe(
    version: Annotated[bool, typer.Option("--version", callback=_tell_version, help="Print the version.")] = False,
) -> None:
    """Look at training data, and prepare it. Only index and prepare start Ray."""


@app.command()
def inspect(
    path: Annotated[str, typer.Argument(metavar="PATH", help="A file, folder, quoted glob, URL or hub data set.")],
    tokenizer: Annotated[
        str | None,
        typer.Option(help="A hub name, a path or byte, to count tokens with and to put in the config."),
    ] = None,
    format: Annotated[str, typer.Option(help="As a source's format, for files whose names do not tell.")] = "auto",
    dtype: Annotated[str | None, typer.Option(help="Such as uint16, for token files with no header.")] = None,
    config: Annotated[str | None, typer.Option(help="One of the configs that the README declares.")] = None,
    split: Annotated[str | None, typer.Option(help="By default, the training split.")] = None,
    revision: Annotated[str | None, typer.Option(help="A branch, tag or commit of a hub data set.")] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Save the starter config as this new file.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Describe the data at a path, and give a starter config.

    Tells the format, files, columns, documents and tokens. It reads metadata and a small sample.
    """
    from raypipe.cli import inspection, terminal, views

    found = inspection.inspect(path, format, dtype, tokenizer, config=config, split=split, revision=revision)
    if output:
        _save(output, views.starter_config(found), "x")
    terminal.present(found, views.inspection, as_json)


@app.command()
def plan(
    config: ConfigPath,
    run_steps: RunSteps = None,
    run_tokens: RunTokens = None,
    exact: Annotated[bool, typer.Option("--exact", help="Count a whole pass, not a few windows of it.")] = False,
    as_json: AsJson = False,
) -> None:
    """Tell what a config will deliver.

    Steps in an epoch and a pass, the fill of rows, what is left out, passes over each source, and memory. Estimates
    rest on three windows of each stream, and are marked with ~.
    """
    from raypipe.cli import terminal, views
    from raypipe.cli.dry_run import DryRun
    from raypipe.cli.forecast import forecast

    tokens = _count_tokens(run_tokens, run_steps)
    with DryRun(raypipe.Pipeline.from_yaml(config).config, may_sample=not exact) as dry_run:
        terminal.present(forecast(dry_run, run_steps, exact, tokens), views.forecast, as_json)


@app.command()
def show(
    config: ConfigPath,
    step: Annotated[
        int | None,
        typer.Option(min=0, metavar="N", help="Counted from 0 across epochs. By default the state's next, or 0."),
    ] = None,
    state: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A loader's state to start from: JSON, or a torch checkpoint.")
    ] = None,
    rank: Annotated[int, typer.Option(min=0, metavar="R", help="Show this rank's share of the step.")] = 0,
    world_size: Annotated[int, typer.Option(min=1, metavar="W", help="The number of ranks that share the step.")] = 1,
    rows: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Show only this many rows. By default, all.")
    ] = None,
    tokens: Annotated[bool, typer.Option("--tokens", help="Mark the end of each token with ¦.")] = False,
    blocklist: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Add the step's records to this blocklist, and print no text.")
    ] = None,
    last_step: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="With --blocklist, add all steps up to and with this one.")
    ] = None,
    allow_source_changes: Annotated[
        bool, typer.Option("--allow-source-changes", help="Load the state as a resume with that flag does.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Print a step as text, and where it came from.

    Each segment has a heading with its source, file, record and offset. The margin tells trained tokens from
    untrained ones.
    """
    from raypipe.cli import blocking, steps, terminal, views
    from raypipe.cli.decoding import Decoder
    from raypipe.cli.state_file import read_state

    if last_step is not None and not blocklist:
        raise ConfigError("--last-step needs --blocklist. As text, one step is shown at a time.")
    pipeline = steps.row_by_row(raypipe.Pipeline.from_yaml(config).config)
    with pipeline.loader(rank=rank, world_size=world_size, device="cpu", engine="local") as loader:
        if state:
            loader.load_state_dict(read_state(state), allow_source_changes)
        else:
            typer.echo(
                "Without --state, this is what the config gives from step 0. "
                "A run whose settings changed had other steps.",
                err=True,
            )
        if step is not None:
            loader.seek(step)
        if blocklist:
            return terminal.present(blocking.block_steps(loader, last_step, blocklist), blocking.view, as_json)
        shown = steps.show_step(loader, steps.next_step(loader), Decoder(pipeline.tokenizer), rows, tokens)
    return terminal.present(shown, views.step, as_json)


@app.command()
def check(config: ConfigPath, parallelism: Parallelism = None, as_json: AsJson = False) -> None:
    """List every bad file and record.

    Reads and tokenizes all the data. The exit status is 1 if a fault would stop a run.
    """
    from raypipe.cli import terminal, views
    from raypipe.cli.check import check_data

    found = check_data(raypipe.Pipeline.from_yaml(config).config, parallelism)
    terminal.present(found, views.check_result, as_json)
    bad_records = sum(fault.record is not None and not fault.skipped for fault in found.faults)
    if not as_json and 0 < 2 * bad_records <= found.samples:  # A run does not skip more than half.
        typer.echo("A source with `on_error: skip` leaves out its bad records, and goes on.", err=True)
    raise typer.Exit(0 if found.ok else 1)


@app.command()
def report(
    config: ConfigPath,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The HTML file to write.")],
    step: Annotated[int, typer.Option(min=0, metavar="N", help="The step whose rows are drawn.")] = 0,
    run_steps: RunSteps = None,
    run_tokens: RunTokens = None,
) -> None:
    """Write an HTML page of plots.

    Document lengths, a packed batch, the mixture over steps and the shuffle, in one file that fetches nothing.
    """
    from raypipe.cli import terminal
    from raypipe.cli.overview import take_overview

    try:
        from raypipe.cli.page import render_page
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"A report needs matplotlib ({error}). Install it, or raypipe with its extra: raypipe[report]."
        ) from None
    if not output.parent.is_dir():  # Before the work, which may take a minute.
        raise ConfigError(f"{output} cannot be written: there is no folder {output.parent}.")
    if output.is_dir() or (output.exists() and output.suffix.lower() not in (".html", ".htm")):
        raise ConfigError(f"{output} cannot be written: it exists, and is no .html file. Choose another name.")
    overview = take_overview(
        raypipe.Pipeline.from_yaml(config).config, step, run_steps, _count_tokens(run_tokens, run_steps)
    )
    _save(output, render_page(config.name, overview), "w")
    terminal.print_all([f"Wrote {output}"])


@app.command()
def prepare(
    config: ConfigPath,
    out: Annotated[
        str, typer.Argument(metavar="OUT", help="A new folder or URL, or one that this job left unfinished.")
    ],
    format: Annotated[
        Literal["megatron", "llmq", "parquet"] | None,
        typer.Option(help="By default megatron, or parquet where there are loss masks."),
    ] = None,
    parallelism: Parallelism = None,
    as_json: AsJson = False,
) -> None:
    """Tokenize once into shards, as a Ray Data job.

    Fits a bpe or char tokenizer that has no vocabulary yet.
    """
    from raypipe.cli import terminal, views

    terminal.present(raypipe.Pipeline.from_yaml(config).prepare(out, format, parallelism), views.prepared, as_json)


@app.command()
def index(config: ConfigPath, parallelism: Parallelism = None, as_json: AsJson = False) -> None:
    """Write the manifests that sources name, as a Ray Data job.

    Run it again to go on after a failure, or to add files that have arrived since.
    """
    from raypipe.cli import indexing, terminal

    terminal.present(raypipe.Pipeline.from_yaml(config).index(parallelism), indexing.view, as_json)


def _save(path: Path, text: str, mode: str) -> None:
    try:
        with path.open(mode, encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise ConfigError(f"{path} cannot be written: {error.strerror}.") from None


def main(arguments: list[str] | None = None) -> None:
    """Typer itself ends quietly on Ctrl-C and on a closed pipe."""
    atexit.register(gc.freeze)  # Otherwise Python would look through every module for garbage before it ends.
    try:
        app(arguments, prog_name="raypipe")
    except (RaypipeError, OSError) as error:
        message = f"Error: {error}".replace("allow_source_changes=True", "--allow-source-changes")
        raise SystemExit("\n".join(map(printable, message.split("\n")))) from None
