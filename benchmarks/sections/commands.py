"""The commands, and how their work and a loader's spreads over cores."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from benchmarks import writers
from benchmarks.contest import Contender, Contest, Role
from benchmarks.data import Data, Files
from benchmarks.process import named
from benchmarks.shape import GPT2, SMOLLM2, Input

_PEER_SAMPLE, _SHOWS = 4, 3
_LINKS, _SHORT_LINKS = 4, 12


def commands(data: Data) -> Iterator[Contest]:
    chats, text = data.inputs("Plain chats", 4)["small"].folder, data.text(GPT2).folder

    def enter(command: str, *arguments: Any) -> Contender:
        return Contender(command, "raypipe", named("probes.commands.command", command, *arguments))

    contenders = [enter("show", chats, SMOLLM2, _SHOWS)]
    contenders += [enter(command, chats, SMOLLM2) for command in ("inspect", "plan", "check", "report")]
    yield Contest("commands-small", "Commands on a file of 100 chats", contenders, "seconds")

    contenders = [
        Contender("raypipe", "raypipe", named("probes.commands.compiling", data.inputs("Text")["short"].folder))
    ]
    yield Contest("compiling", "What compiling adds to a new machine's first batch of text", contenders, "cpu_seconds")

    contenders = [enter(command, text, GPT2) for command in ("show", "inspect", "plan", "check", "report", "prepare")]
    contenders.append(enter("index", data.jsonl(".jsonl").folder, GPT2))
    yield Contest("commands-large", "Commands on the corpus", contenders, "seconds")


def cores(data: Data) -> Iterator[Contest]:
    """Files are linked under several names, so that they fill enough windows to keep the cores busy.

    `prepare` gets the corpus once, as it would start Ray for more.
    """
    text, chats = data.inputs("Text"), data.inputs("Plain chats")
    few, corpus = text["warm-up"].folder, _measured(data.text(GPT2).folder)
    lines = writers.build_once(data.root / "short-lines", lambda folder: _write_lines(data, folder))
    documents, num_tokens = data.megatron(data.copies)

    def linked(folder: Path, megabytes: float, times: int = _LINKS) -> Input:
        return Input(data.linked(Files(folder, 0), times).folder, times * megabytes)

    works = {
        "Parquet text": ("load", GPT2, few, linked(*corpus[:2])),
        "Short records in JSON Lines": ("load", GPT2, few, linked(lines, text["short"].millions, _SHORT_LINKS)),
        "Short chats": ("load", SMOLLM2, chats["warm-up"].folder, linked(*chats["short"][:2], _SHORT_LINKS)),
        "Megatron documents": ("load", None, data.megatron(1).folder, linked(documents, 2 * num_tokens / 1e6)),
        "check": ("check", GPT2, few, linked(*corpus[:2])),
        "prepare": ("prepare", GPT2, few, corpus),
    }
    for title, (function, tokenizer, warm_up, timed) in works.items():
        contenders = _on_cores(named(f"probes.cores.{function}", tokenizer), warm_up, timed)
        if function == "prepare":
            contenders += _datatrove(_measured(data.text(GPT2, _PEER_SAMPLE).folder))
        yield Contest(f"cores-{title}", f"{title}, on all cores and on one", contenders, "wall_rate")


def _datatrove(sample: Input) -> Iterator[Contender]:
    for name, has_all_cores in ("datatrove", True), ("datatrove, one core", False):
        measure = named("probes.cores.rate", named("loaders.datatrove.prepare"), None, sample, has_all_cores)
        yield Contender(name, "peer", measure, "a task for each core, no shuffle")


def _on_cores(work: Any, warm_up: Path, timed: Input) -> list[Contender]:
    def enter(name: str, role: Role, probe: str, *arguments: Any) -> Contender:
        measure = named(f"probes.cores.{probe}", work, warm_up, *arguments)
        return Contender(name, role, measure, folder=timed.folder, needs_peers=probe == "gil_share")

    return [
        enter("all cores", "raypipe", "rate", timed, True),
        enter("one core", "reference", "rate", timed, False),
        enter("one task, profiled", "reference", "gil_share", timed.folder),
    ]


def _measured(folder: Path) -> Input:
    return Input(folder, sum(len(text.encode()) for text in pq.read_table(folder)["text"].to_pylist()) / 1e6)


def _write_lines(data: Data, folder: Path) -> None:
    writers.write_jsonl(folder / "text.jsonl", "text", data.records()["short"])
