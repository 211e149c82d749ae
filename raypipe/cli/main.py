"""The command's arguments and help."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

import typer

import raypipe
from raypipe.errors import RaypipeError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

ConfigPath = Annotated[Path, typer.Argument(metavar="CONFIG", help="A pipeline's YAML file.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, for programs.")]


@app.callback()
def describe() -> None:
    """Look at training data, and prepare it."""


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
    parallelism: Annotated[int | None, typer.Option(help="The most tasks at once. By default, one a CPU.")] = None,
    as_json: AsJson = False,
) -> None:
    """Tokenize once into shards, as a Ray Data job. Fits a bpe or char tokenizer that has no vocabulary yet."""
    import yaml

    prepared = raypipe.Pipeline.from_yaml(config).prepare(out, format, parallelism)
    if as_json:
        typer.echo(json.dumps(asdict(prepared), indent=2))
        return
    counts = ", ".join(f"{count:,} {name.replace('_', ' ')}" for name, count in prepared.written.items())
    typer.echo(
        f"{prepared.num_shards} shards are ready. This run: {counts or 'nothing was left to do'}. Train on them with:\n"
    )
    typer.echo(yaml.safe_dump({"sources": prepared.sources}, sort_keys=False))


def main(arguments: list[str] | None = None) -> None:
    try:
        app(arguments, prog_name="raypipe")
    except RaypipeError as error:
        raise SystemExit(f"Error: {error}") from None
