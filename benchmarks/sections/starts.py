"""The wait for a first batch, in a new run and after a resume, and what a streamed corpus costs."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from benchmarks.contest import Contender, Contest, Role
from benchmarks.data import Data
from benchmarks.entrants import ENTRANTS
from benchmarks.process import in_fresh_process, named
from benchmarks.shape import GPT2

_PLANNED_SHARDS = 100_000
_STREAMED_BATCHES, _PEER_SHARE = 4000, 40
"""The batches are about ten windows, after which memory has stopped growing. The peer gets a share of them."""


def resume(data: Data) -> Iterator[Contest]:
    kinds = {
        "chunks": (data.flat().folder, None),
        "documents": (data.megatron(data.copies).folder, None),
        "text": (data.text(GPT2).folder, GPT2),
    }
    for kind, source in kinds.items():
        early, late = in_fresh_process(named("probes.startup.states_at", *source, [0.01, 0.99]))
        contenders = [
            Contender(name, "raypipe", named("probes.startup.first_batch", *source, state), folder=source[0])
            for name, state in {"new run": None, "resumed at 1%": early, "resumed at 99%": late}.items()
        ]
        yield Contest(f"resume-{kind}", f"Time to the first batch, {kind}", contenders, "seconds")


def planning(data: Data) -> Iterator[Contest]:
    shards = max(round(_PLANNED_SHARDS * data.scale), 1)
    contenders = [
        Contender(form, "raypipe", named("probes.planning.plan", form, shards), process="spawned")
        for form in ("flat", "megatron", "parquet")
    ]
    title = f"Planning {shards / 10**4:g} trillion tokens in {shards:,} shards, to a window at 99%"
    yield Contest("planning", title, contenders, "seconds")


def streaming(data: Data) -> Iterator[Contest]:
    shards, batches = data.zstd_shards(), round(_STREAMED_BATCHES * data.scale)
    contenders = [
        _start("ours.on_local_cold", shards, batches),
        _start("streaming.text_as_usual", shards, batches // _PEER_SHARE),
    ]
    title = f"The first batch of {len(list(shards.iterdir())):,} zstd files of {250 * data.scale:g} MB of text, GPT-2"
    yield Contest("streaming-start", title, contenders, "seconds")

    late = in_fresh_process(named("probes.streaming.state_at", shards, GPT2, 0.99))
    contenders = [
        Contender("resumed at 99%", "raypipe", named("probes.streaming.resume", shards, GPT2, late), folder=shards),
        Contender("new run", "reference", named("probes.startup.first_batch", shards, GPT2, None), folder=shards),
    ]
    yield Contest("streaming-resume", "A resume on the same files", contenders, "seconds")


def steady(data: Data) -> Iterator[Contest]:
    batches = round(_STREAMED_BATCHES * data.scale)
    contenders = [
        _start("ours.on_local_cold", data.zstd_shards(), batches),
        _start("ours.on_local_cold", data.zstd_shards(files=10), batches, "ten times the files", "reference"),
    ]
    yield Contest("streaming-growth", "The memory for streaming ten times the files", contenders, "peak_mib")

    plain, zstd = data.jsonl(".jsonl").folder, data.jsonl(".jsonl.zst").folder
    contenders = [
        Contender("zstd, streamed", "raypipe", named("probes.streaming.steady", zstd, GPT2), folder=zstd),
        Contender("plain, counted", "reference", named("probes.steady.on_local", plain, GPT2, 1, 2), folder=plain),
    ]
    yield Contest("streaming-rate", "JSON Lines in the steady state, GPT-2", contenders)


def _start(loader: str, folder: Path, batches: int, name: str = "", role: Role | None = None) -> Contender:
    measure = named("probes.streaming.start", named(f"loaders.{loader}", folder, GPT2), batches)
    return replace(ENTRANTS[loader].enter(measure, folder, name, role), process="spawned")
