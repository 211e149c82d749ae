"""What a cluster pays: for tasks, mixtures and requests, and as its nodes and ranks grow."""

from collections.abc import Iterator
from typing import Any

from benchmarks.contest import Contender, Contest, Role
from benchmarks.data import Data
from benchmarks.process import Process, named
from benchmarks.shape import GPT2

_NODES, _RANKS, _SOUGHT_STEP, _HUB_FILES = 2048, 4096, 100_000, 20_000
_MANY = 100
"""So many times the files that nearly every piece of a window has its own."""
_WARM_EPOCHS, _EPOCHS = 2, 5


def costs(data: Data) -> Iterator[Contest]:
    documents = data.megatron(data.copies).folder
    sources = {"text, GPT-2": (data.text(GPT2).folder, GPT2), "Megatron documents": (documents, None)}
    contenders = [
        Contender(name, "raypipe", named("probes.costs.tasks", *its), "", its[0]) for name, its in sources.items()
    ]
    yield Contest("tasks", "The tasks of one pass", contenders, "cpu_rate")

    contenders = [
        Contender(
            f"{seq_len:,}{', balance' * balance}",
            "raypipe",
            named("probes.costs.imbalance", documents, seq_len, balance),
        )
        for seq_len in (8192, 32768)
        for balance in (False, True)
    ]
    yield Contest("balance", "The attention cost of the slowest of 8 ranks, by seq_len", contenders, "imbalance")


def mixtures(data: Data) -> Iterator[Contest]:
    folder = data.megatron(data.copies).folder

    def probe(name: str, role: Role, function: str, *arguments: Any) -> Contender:
        process: Process = "spawned" if function == "memory" else "forked"
        return Contender(
            name,
            role,
            named(f"probes.mixtures.{function}", folder, *arguments),
            folder=folder,
            process=process,
        )

    contenders = [
        probe("20 sources", "raypipe", "step", 20, _RANKS),
        probe("one source", "reference", "step", 0, _RANKS),
        probe("one source with balance", "reference", "step", 0, _RANKS, True),
    ]
    yield Contest("mixture-step", f"A step of 4,096 rows on one of {_RANKS:,} ranks", contenders, "ms")
    contenders = [probe("documents", "raypipe", "memory", 30)]
    yield Contest("mixture-memory", "Thirty sources of token files", contenders, "peak_mib")
    steps = round(_SOUGHT_STEP * data.scale)
    contenders = [probe("documents", "raypipe", "seek", 20, steps)]
    yield Contest(
        "mixture-seek", f"Seeking to step {steps:,} of 20 sources, with nothing cached", contenders, "seconds"
    )


def requests(data: Data) -> Iterator[Contest]:
    megatron = data.megatron(data.copies)
    folders = {
        "Chunks of one file": data.flat().folder,
        f"Megatron, {data.copies} files": megatron.folder,
        f"Megatron, {_MANY * data.copies} files": data.linked(megatron, _MANY).folder,
        "Parquet text": data.text(GPT2).folder,
        "JSON Lines": data.jsonl(".jsonl").folder,
    }
    contenders = [Contender(name, "raypipe", named("probes.requests.count", its)) for name, its in folders.items()]
    yield Contest("requests", "Requests to S3 for each window", contenders, "requests")

    text, links = data.text(GPT2).folder, max(round(_HUB_FILES * data.scale), 1)
    cases = {
        "A pass": (False, 1, None),
        "A second pass, from the disk cache": (False, 2, None),
        "A streamed pass": (True, 1, None),
        f"The first batch of {links:,} streamed files": (True, 1, links),
    }
    contenders = [Contender(name, "raypipe", named("probes.hub.count", text, *its)) for name, its in cases.items()]
    yield Contest("hub", "Requests to a hub for eight Parquet files of text", contenders, "requests")


def train(data: Data) -> Iterator[Contest]:
    """The text is repeated, so both sides' caches are warm."""
    work = data.text(GPT2).folder, GPT2, _WARM_EPOCHS, _EPOCHS
    contenders = [
        Contender("raypipe", "raypipe", named("probes.steady.on_train", *work), "both workers' sum", process="ray"),
        Contender("local engine", "reference", named("probes.steady.on_local", *work), "one process"),
    ]
    yield Contest("train", "Two Ray Train workers in the steady state, on text", contenders)


def scale(data: Data) -> Iterator[Contest]:
    contenders = [Contender(f"{_NODES:,} readers", "raypipe", named("probes.bookkeeping.cores", _NODES))]
    yield Contest("scale-bookkeeping", f"The bookkeeping for {_NODES:,} nodes of 8 ranks", contenders, "cores")

    contenders = [_on_nodes(data, "seven windows", "raypipe", "call_cost", 7)]
    yield Contest("scale-call", "A call to the real hub", contenders, "ms")

    contenders = [_on_nodes(data, "one source", "raypipe", "share", "one source")]
    yield Contest("scale-share", "What reaches each of four nodes, with steps of 1,024 rows", contenders, "share")


def ranks(data: Data) -> Iterator[Contest]:
    contenders = [_on_nodes(data, case, "raypipe", "share", case) for case in ("mixture", "large windows", "balance")]
    yield Contest("scale-shares", "What reaches each of four nodes, with other settings", contenders, "share")

    contenders = [
        _on_nodes(data, "8 ranks a node", "raypipe", "hub_calls", 8),
        _on_nodes(data, "1 rank a node", "reference", "hub_calls", 1),
    ]
    yield Contest("scale-calls", "Calls that the hub takes in 128 steps", contenders, "calls")

    contenders = [
        _on_nodes(data, "one source", "raypipe", "rank_step", 0, False),
        _on_nodes(data, "with balance", "reference", "rank_step", 0, True),
        _on_nodes(data, "five sources", "reference", "rank_step", 5, False),
    ]
    yield Contest("scale-step", "A rank's own work for a step of 16,384 rows", contenders, "ms")


def _on_nodes(data: Data, name: str, role: Role, function: str, *arguments: Any) -> Contender:
    """Each of these starts several Ray nodes of its own."""
    folder = data.linked(data.megatron(data.copies), 10).folder
    return Contender(name, role, named(f"probes.scale.{function}", folder, *arguments), "", folder, process="spawned")
