"""raypipe beside its peers, on the same data in the same run. `make bench` installs the peers and calls this."""

import tempfile
import time
from contextlib import nullcontext
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

import raypipe
from benchmarks import plot, report, targets
from benchmarks.contest import Contest, Result, hold
from benchmarks.data import Data, parquet_files
from benchmarks.sections import SECTIONS
from benchmarks.shape import GPT2, ROWS, SEQ_LEN, SMOLLM2

_PEERS = "datasets", "grain", "litdata", "torchdata", "trl", "zephon"
_COUNTS = "sources", "requests", "share", "calls", "variation", "loss"
"""These figures do not depend on the machine's speed, so one run does."""


def main(
    corpus: Annotated[Path, typer.Argument(help="A folder of Parquet text. Its first 128 MB are used.")],
    sections: Annotated[str, typer.Option(help=f"Some of these, with commas: {', '.join(SECTIONS)}.")] = "all",
    peers: Annotated[bool, typer.Option(help="Without them, only raypipe and the references run.")] = True,
    repeats: Annotated[int, typer.Option(min=1, help="The most runs of each contender.")] = 3,
    patience: Annotated[float, typer.Option(help="Seconds after which a peer gets no further run.")] = 20,
    scale: Annotated[float, typer.Option(min=0.01, help="Shrinks or grows all the data. Targets are set for 1.")] = 1,
    data: Annotated[Path | None, typer.Option(help="Keep the built data here, and use what is here already.")] = None,
    out: Annotated[Path, typer.Option(help="The folder for the tables, the JSON and the plot.")] = Path("runs/bench"),
) -> None:
    """Time raypipe beside other loaders, each pass in a fresh process."""
    chosen = choose_sections(sections)
    if not parquet_files(corpus):
        raise typer.BadParameter(f"{corpus} is no folder with .parquet files in it.", param_hint="CORPUS")
    if peers and (missing := [name for name in _PEERS if not find_spec(name)]):
        raise typer.BadParameter(f"Not installed: {', '.join(missing)}. Use `make bench`, or pass --no-peers.")
    for name in GPT2, SMOLLM2:
        raypipe.load_tokenizer(name)  # Downloads it: the contenders run offline.

    started, results = time.perf_counter(), []
    print(heading := f"Batches of {ROWS} x {SEQ_LEN} on {report.describe_machine()}", flush=True)
    print("Figures are medians. Slow peers get less data, as the column Tokens shows.")
    with nullcontext(data) if data else tempfile.TemporaryDirectory() as scratch:
        forms = Data(corpus, Path(scratch), scale)
        for contest in (contest for name in chosen for contest in SECTIONS[name](forms)):
            turns = 1 if contest.figure in _COUNTS else repeats
            results.append(hold(contest if peers else without_peers(contest), turns, patience))
            print(report.result_table(results[-1]), flush=True)
            save(out, heading, {"scale": scale, "repeats": repeats, "patience": patience}, results)
    print(report.target_table(list(targets.judge(results))))
    print(f"\nThis took {(time.perf_counter() - started) / 60:.1f} minutes. The results are in {out}.")
    if any(entry.error for result in results for entry in result.entries):
        raise typer.Exit(1)


def choose_sections(names: str) -> list[str]:
    chosen = list(SECTIONS) if names == "all" else [name.strip() for name in names.split(",")]
    if unknown := [name for name in chosen if name not in SECTIONS]:
        raise typer.BadParameter(f"There is no section {unknown[0]!r}. There are {', '.join(SECTIONS)}.")
    return chosen


def without_peers(contest: Contest) -> Contest:
    return replace(
        contest, contenders=[one for one in contest.contenders if one.role != "peer" and not one.needs_peers]
    )


def save(out: Path, heading: str, settings: dict[str, float], results: list[Result]) -> None:
    """After every contest, so that a run that is stopped keeps what it has."""
    out.mkdir(parents=True, exist_ok=True)
    verdicts = list(targets.judge(results))
    tables = [f"# {heading}", *map(report.result_table, results), report.target_table(verdicts)]
    (out / "results.md").write_text("\n".join(tables) + "\n")
    report.write_json(out / "results.json", settings, results, verdicts)
    pictures = [out / "rates.svg", out / "rates.png"]
    for picture in pictures:
        picture.unlink(missing_ok=True)
    if plotted := [result for result in results if plot.is_plotted(result)]:
        plot.plot_rates(plotted, heading, pictures)


if __name__ == "__main__":
    typer.run(main)
