"""What it costs to keep records out of a run."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.contest import Contender, Contest
from benchmarks.data import Data
from benchmarks.process import named
from benchmarks.shape import GPT2

_HELD_OUT, _BLOCKED, _PASSES = 10_000, 10_000_000, 3


def holdout(data: Data) -> Iterator[Contest]:
    held_out = max(round(_HELD_OUT * data.scale), 1)
    contenders = [
        Contender(name, "raypipe", named("probes.holdout.check_for_copies", folder, tokenizer, held_out, _PASSES))
        for name, (folder, tokenizer) in _distinct(data).items()
    ]
    yield Contest("holdout", f"The check for copies of {held_out:,} held-out samples", contenders, "cost")


def blocklist(data: Data) -> Iterator[Contest]:
    contenders = [
        Contender(f"{name}, {share:.1%} blocked", "raypipe", named("probes.blocklist.block", *source, share, _PASSES))
        for (name, source), share in zip(_distinct(data).items(), (0.01, 0.001))
    ]
    yield Contest("blocklist", "What a blocklist costs for each token", contenders, "cost")
    records = max(round(_BLOCKED * data.scale), 1000)
    loads = [Contender(form, "raypipe", named("probes.blocklist.load", form, records)) for form in ("parquet", "jsonl")]
    yield Contest("blocklist-start", f"Loading a blocklist of {records:,} records", loads, "seconds")


def _distinct(data: Data) -> dict[str, tuple[Path, str | None]]:
    return {"text": (data.distinct_text(), GPT2), "Megatron documents": (data.recut_megatron(shortest=200), None)}
