"""The section on scaling out, which starts several Ray nodes on this machine."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.contest import Contender, Contest, Role
from benchmarks.data import Data
from benchmarks.process import named

_NODES = 2048


def scale(data: Data) -> Iterator[Contest]:
    folder: Path = data.linked(data.megatron(data.copies), 10).folder

    def probe(name: str, role: Role, function: str, *arguments: Any) -> Contender:
        return Contender(name, role, named(f"probes.scale.{function}", folder, *arguments), folder=folder)

    contenders = [probe("one source", "raypipe", "share", "one source")]
    contenders += [probe(case, "reference", "share", case) for case in ("mixture", "large windows", "balance")]
    yield Contest("scale-share", "What reaches each of four nodes, with steps of 1,024 rows", contenders, "share")

    contenders = [
        probe("8 ranks a node", "raypipe", "hub_calls", 8),
        probe("1 rank a node", "reference", "hub_calls", 1),
    ]
    yield Contest("scale-calls", "Calls that the hub takes in 128 steps", contenders, "calls")

    contenders = [Contender(f"{_NODES:,} readers", "raypipe", named("probes.bookkeeping.cores", _NODES))]
    yield Contest("scale-bookkeeping", f"The bookkeeping for {_NODES:,} nodes of 8 ranks", contenders, "cores")

    contenders = [probe("one window", "raypipe", "call_cost", 1), probe("seven windows", "raypipe", "call_cost", 7)]
    yield Contest("scale-call", "A call to the real hub", contenders, "ms")

    contenders = [
        probe("one source", "raypipe", "rank_step", 0, False),
        probe("with balance", "reference", "rank_step", 0, True),
        probe("five sources", "reference", "rank_step", 5, False),
    ]
    yield Contest("scale-step", "A rank's own work for a step of 16,384 rows", contenders, "ms")
