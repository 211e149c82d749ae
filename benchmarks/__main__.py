"""raypipe beside its peers, on the same data in the same run. `make bench` installs the peers and calls this."""

import tempfile
import time
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import typer

import raypipe
from benchmarks import plot, report, targets
from benchmarks.contest import Contest, Entry, Result, hold
from benchmarks.data import Data, parquet_files
from benchmarks.process import Processes, named
from benchmarks.sections import DEFAULT, SECTIONS
from benchmarks.shape import GPT2, OBJECTIVE_SHAPES, ROWS, SEQ_LEN

_PEERS = "datasets", "datatrove", "grain", "litdata", "torchdata", "trl", "zephon"
_MOST_SECONDS = 180
"""In the default run, a contender that takes longer is taken to hang."""
_SECTIONS_HELP = (
    f"Some of these, with commas: {', '.join(DEFAULT)}. "
    f"These run only when they are named: {', '.join(name for name in SECTIONS if name not in DEFAULT)}."
)


def main(
    corpus: Annotated[Path, typer.Argument(help="A folder of Parquet text. Its first 128 MB are used.")],
    sections: Annotated[str | None, typer.Option(help=_SECTIONS_HELP)] = None,
    peers: Annotated[bool, typer.Option(help="Without them, only raypipe and the references run.")] = True,
    turns: Annotated[int | None, typer.Option(min=1, help="Runs of each contender. By default one to three.")] = None,
    minutes: Annotated[float | None, typer.Option(help="No section starts after so long.")] = None,
    scale: Annotated[float, typer.Option(min=0.01, help="Shrinks or grows all the data. Targets are set for 1.")] = 1,
    data: Annotated[Path | None, typer.Option(help="Keep the built data here, and use what is here already.")] = None,
    out: Annotated[Path, typer.Option(help="The folder for the tables, the JSON and the plot.")] = Path("runs/bench"),
) -> None:
    """Time raypipe beside other loaders."""
    chosen = choose_sections(sections)
    if not parquet_files(corpus):
        raise typer.BadParameter(f"{corpus} is no folder with .parquet files in it.", param_hint="CORPUS")
    if peers and (missing := [name for name in _PEERS if not find_spec(name)]):
        raise typer.BadParameter(f"Not installed: {', '.join(missing)}. Use `make bench`, or pass --no-peers.")
    for name in {GPT2, *(name for name, _ in OBJECTIVE_SHAPES.values())}:
        raypipe.load_tokenizer(name)  # Downloads it: the contenders run offline.

    results: list[Result] = []
    seconds: dict[str, int] = {}
    print(heading := f"Batches of {ROWS} x {SEQ_LEN} on {report.describe_machine()}", flush=True)
    processes = Processes(None if sections else _MOST_SECONDS)
    with nullcontext(data) if data else tempfile.TemporaryDirectory() as scratch, processes:
        forms = Data(corpus, Path(scratch), scale)
        processes.run(named("loaders.ours.compile_loops", corpus), "forked")
        for name in chosen:
            if minutes is not None and sum(seconds.values()) > 60 * minutes:
                print(f"The section {name} is left out, as the time is up.")
                continue
            started = time.perf_counter()
            for result in run_section(name, forms, processes, peers, turns):
                results.append(result)
                print(report.result_table(result), flush=True)
                save(out, heading, {"scale": scale, "turns": turns, "section_seconds": seconds}, results)
            seconds[name] = round(time.perf_counter() - started)
            print(f"\nThe section {name} took {seconds[name]} s, of {sum(seconds.values()) / 60:.1f} minutes so far.")
    save(out, heading, {"scale": scale, "turns": turns, "section_seconds": seconds}, results)
    print(report.target_table(list(targets.judge(results))))
    print(f"\nThe results are in {out}.")
    if any(entry.error for result in results for entry in result.entries):
        raise typer.Exit(1)


def choose_sections(names: str | None) -> list[str]:
    chosen = [name.strip() for name in names.split(",")] if names else DEFAULT
    if unknown := [name for name in chosen if name not in SECTIONS]:
        raise typer.BadParameter(f"There is no section {unknown[0]!r}. There are {', '.join(SECTIONS)}.")
    return chosen


def run_section(name: str, data: Data, processes: Processes, peers: bool, turns: int | None) -> Iterator[Result]:
    """A section whose data cannot be built is reported as a failure, so that the later ones still run."""
    try:
        for contest in SECTIONS[name](data):
            if all(contender.process != "ray" for contender in contest.contenders):
                processes.close()  # Even an idle Ray takes some of the cores' time.
            entered = contest if peers else without_peers(contest)
            yield hold(replace(entered, turns=turns or contest.turns), processes.run)
    except Exception as error:
        yield Result(name, name, "rate", [Entry("The data", "raypipe", error=f"{type(error).__name__}: {error}")])


def without_peers(contest: Contest) -> Contest:
    return replace(
        contest, contenders=[one for one in contest.contenders if one.role != "peer" and not one.needs_peers]
    )


def save(out: Path, heading: str, settings: dict[str, Any], results: list[Result]) -> None:
    """After every contest, so that a run that is stopped keeps what it has."""
    out.mkdir(parents=True, exist_ok=True)
    verdicts = list(targets.judge(results))
    tables = [f"# {heading}", *map(report.result_table, results), report.target_table(verdicts)]
    (out / "results.md").write_text("\n".join(tables) + "\n")
    report.write_json(out / "results.json", settings, results, verdicts)
    pictures = [out / "rates.svg", out / "rates.png"]
    if not (plotted := [result for result in results if plot.is_plotted(result)]):
        for picture in pictures:
            picture.unlink(missing_ok=True)
    elif plotted[-1] is results[-1]:
        plot.plot_rates(plotted, heading, pictures)


if __name__ == "__main__":
    typer.run(main)
