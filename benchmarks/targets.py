"""What raypipe must reach on two cores, judged from the medians."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Final, Literal, NamedTuple

from benchmarks.contest import Entry, Result
from benchmarks.sections.engines import TOKENIZERS
from benchmarks.sections.interfaces import CHAT_LAYOUTS
from benchmarks.shape import OBJECTIVE_SHAPES

Results = Mapping[str, Result]


class NotMeasuredError(Exception):
    """A section was left out, or a contender that the figure depends on was left out or failed."""


class Verdict(NamedTuple):
    work: str
    must_reach: str
    measured: str
    met: bool


@dataclass(frozen=True)
class Target:
    work: str
    find: Callable[[Results], float]
    bound: Literal["at least", "above", "at most"]
    limit: float
    form: str = "{:.2f} x"

    def judge(self, results: Results) -> Verdict:
        found = self.find(results)
        met = {"at least": found >= self.limit, "above": found > self.limit, "at most": found <= self.limit}
        return Verdict(
            self.work, f"{self.bound} {self.form.format(self.limit)}", self.form.format(found), met[self.bound]
        )


def _entries(results: Results, key: str, who: str) -> list[Entry]:
    """By role or by name. A failure among them leaves the best one unknown."""
    entries = [entry for entry in results[key].entries if who in (entry.role, entry.name)] if key in results else []
    if not entries or any(entry.error for entry in entries):
        raise NotMeasuredError
    return entries


def _ratio(key: str, other: str, figure: str = "rate") -> Callable[[Results], float]:
    """raypipe over the best of the others."""

    def find(results: Results) -> float:
        ours, theirs = (max(e.median(figure) for e in _entries(results, key, who)) for who in ("raypipe", other))
        return ours / theirs

    return find


def _worst(worst: Callable[[list[float]], float], figure: str, *keys: str) -> Callable[[Results], float]:
    """Of all raypipe's entries in these contests."""
    return lambda results: worst([entry.median(figure) for key in keys for entry in _entries(results, key, "raypipe")])


def _change(figure: str) -> Callable[[Results], float]:
    return lambda results: abs(_ratio("growth", "reference", figure)(results) - 1)


def _over_parquet(form: str, figure: str = "short") -> Callable[[Results], float]:
    return lambda results: _median(results, "formats", form, figure) / _median(results, "formats", "Parquet", figure)


def _over_exact_engines(key: str, figure: str) -> Callable[[Results], float]:
    """An engine that gave other ids than the reference is passed over."""

    def find(results: Results) -> float:
        engines = _entries(results, key, "peer") + _entries(results, key, "reference")
        exact = (engine.median(figure) for engine in engines if not any(engine.values("differing")))
        return _median(results, key, "raypipe", figure) / max(exact)

    return find


def _of(key: str, who: str, figure: str) -> Callable[[Results], float]:
    return lambda results: _median(results, key, who, figure)


def _median(results: Results, key: str, who: str, figure: str) -> float:
    if not (entry := _entries(results, key, who)[0]).values(figure):
        raise NotMeasuredError
    return entry.median(figure)


def _streamed_growth(who: str) -> Callable[[Results], float]:
    return lambda results: abs(1 / _ratio("streaming-growth", who, "peak_mib")(results) - 1)


def _streamed_resume(results: Results) -> float:
    """What it takes beyond a new run, over decoding the open files."""
    resumed, new = (_median(results, "streaming-resume", who, "seconds") for who in ("raypipe", "reference"))
    return (resumed - new) / _median(results, "streaming-resume", "raypipe", "decoding_seconds")


def _streamed_rate(results: Results) -> float:
    streamed = _median(results, "streaming-rate", "raypipe", "rate_less_decoding")
    return streamed / _median(results, "streaming-rate", "reference", "rate")


def _most(figure: str) -> Callable[[Results], float]:
    """In any one of raypipe's runs that have this figure. Too many tokens are as wrong as too few."""

    def find(results: Results) -> float:
        entries = [entry for result in results.values() for entry in result.entries if entry.role == "raypipe"]
        if not (counts := [abs(count) for entry in entries for count in entry.values(figure)]):
            raise NotMeasuredError
        return max(counts)

    return find


_LEAST_PIECES = {"chunks": 512, "megatron": 512, "jsonl": 512, "parquet": 200, "jsonl.zst": 128}
_LEAST_CALLS = {"encode_batch": 3, "encode": 2, "decode": 1, "collate": 1.5}
_LEAST_FORMS = {
    **dict.fromkeys(["CSV", "JSON array", "JSON Lines with where"], 0.7),
    **dict.fromkeys(["Parquet with where", "Parquet with keep"], 0.9),
}
_ON_CORES = "Parquet text", "Short records in JSON Lines", "Short chats", "Megatron documents", "check", "prepare"
_TOKEN_FILES, _SECONDS, _PERCENT = ("resume-chunks", "resume-documents"), "{:.3f} s", "{:.3f}%"
_LITTLE: Final = "at most", 0.15, "{:.1%}"

TARGETS = [
    Target("Text, GPT-2: over the best peer", _ratio("gpt2", "peer"), "at least", 20),
    Target("Text, SmolLM2: over the best peer", _ratio("smollm2", "peer"), "at least", 3),
    *(
        Target(f"{work}: over transformers", _ratio(key, "peer"), "at least", 8)
        for key, work in {"chat": "Chats of 3 replies", "chat-50": "Chats of 50 short replies"}.items()
    ),
    *(
        Target(
            f"{layout}: over apply_chat_template",
            _ratio(f"layout-{layout}", "peer", "short"),
            "at least",
            8 if layout == "Plain chats" else 5,
        )
        for layout in CHAT_LAYOUTS
    ),
    *(Target(f"{form}: over Parquet", _over_parquet(form), "at least", least) for form, least in _LEAST_FORMS.items()),
    Target("JSON Lines, long records: over Parquet", _over_parquet("JSON Lines", "long"), "at least", 0.8),
    Target("A transform, long records: over none", _over_parquet("Parquet with transform", "long"), "at least", 0.75),
    *(
        Target(f"{call}: over its counterpart", _ratio(f"call-{call}", "peer", "short"), "at least", least)
        for call, least in _LEAST_CALLS.items()
    ),
    *(
        Target(
            f"Encoding {kind} records, {name}: over the fastest exact engine",
            _over_exact_engines(f"tokenizer-{name}", kind),
            "at least",
            1,
        )
        for name in TOKENIZERS
        for kind in ("short", "long")
    ),
    Target("Batches with other ids than the reference's", _most("differing"), "at most", 0, "{:,.0f}"),
    Target("raypipe show on a small chat file", _of("commands-small", "show", "cpu_seconds"), "at most", 2, _SECONDS),
    Target("Compiling on a new machine", _of("compiling", "raypipe", "cpu_seconds"), "at most", 3, _SECONDS),
    *(
        Target(
            f"{work}: a task holds the GIL",
            _of(f"cores-{work}", "one task, profiled", "gil"),
            "at most",
            0.05,
            "{:.1%}",
        )
        for work in _ON_CORES
    ),
    Target("prepare: over datatrove", _ratio("cores-prepare", "peer", "wall_rate"), "above", 1),
    Target("A large vocabulary in a worker: time", _worst(max, "seconds", "vocabulary"), "at most", 3, _SECONDS),
    Target("The same: memory", _worst(max, "added_mib", "vocabulary"), "at most", 350, "{:,.0f} MiB"),
    Target("Packed documents: over the best peer", _ratio("packed", "peer"), "at least", 15),
    Target("Short documents: over the best peer", _ratio("short", "peer"), "above", 1),
    Target("Chunks: over the best peer", _ratio("chunks", "peer"), "above", 1),
    Target("Parquet ids: over stock Ray Data", _ratio("parquet", "Ray Data, stock"), "at least", 3),
    Target("Parquet ids: over tuned Ray Data", _ratio("parquet", "Ray Data, tuned"), "at least", 2),
    Target("Train workers, text: over the local engine", _ratio("train", "reference"), "at least", 0.8),
    Target("What reaches each of four nodes", _worst(max, "share", "scale-share"), "at most", 0.4),
    Target("The hub's calls: 8 ranks a node over 1", _ratio("scale-calls", "reference", "calls"), "at most", 1.2),
    Target("Bookkeeping for 2,048 nodes", _worst(max, "cores", "scale-bookkeeping"), "at most", 0.5, "{:.2f} cores"),
    Target("Fill: text, GPT-2", _worst(min, "fill", "gpt2"), "at least", 99.95, _PERCENT),
    Target("Fill: text, SmolLM2", _worst(min, "fill", "smollm2"), "at least", 99.95, _PERCENT),
    Target("Fill: packed documents", _worst(min, "fill", "packed"), "at least", 99.95, _PERCENT),
    Target("Tokens lost", _most("lost"), "at most", 0, "{:,.0f}"),
    Target("Slowest start or resume: token files", _worst(max, "seconds", *_TOKEN_FILES), "at most", 0.3, _SECONDS),
    Target("Slowest start or resume: text", _worst(max, "seconds", "resume-text"), "at most", 2, _SECONDS),
    Target("Planning: time", _worst(max, "seconds", "planning"), "at most", 10, _SECONDS),
    Target("Planning: peak memory", _worst(max, "peak_mib", "planning"), "at most", 1024, "{:,.0f} MiB"),
    Target("Ten times the data: change in rate", _change("rate"), *_LITTLE),
    Target("Ten times the data: change in peak memory", _change("peak_mib"), *_LITTLE),
    Target("The check for held-out copies: its cost", _worst(max, "cost", "holdout"), "at most", 0.03, "{:.1%}"),
    Target("A blocklist: its cost", _worst(max, "cost", "blocklist"), "at most", 0.05, "{:.1%}"),
    Target("A long blocklist: time to load", _worst(max, "seconds", "blocklist-start"), "at most", 5, _SECONDS),
    Target("Packed pairs: over TRL", _ratio("pairs", "peer"), "at least", 3),
    *(
        Target(f"Objective {name}: over datasets", _ratio(f"objective-{name}", "peer", "short"), "at least", 5)
        for name in OBJECTIVE_SHAPES
    ),
    Target("A step from 20 sources: over one", _ratio("mixture-step", "one source", "ms"), "at most", 3),
    Target("Thirty sources: peak memory", _worst(max, "peak_mib", "mixture-memory"), "at most", 1536, "{:,.0f} MiB"),
    *(
        Target(f"Pieces in eight steps: {form}", _of("pieces", form, "pieces"), "at least", least, "{:.0f}")
        for form, least in _LEAST_PIECES.items()
    ),
    Target("Streamed: first batch", _worst(max, "seconds", "streaming-start"), "at most", 3, _SECONDS),
    Target("Streamed: read by then", _worst(max, "read_mb", "streaming-start"), "at most", 400, "{:,.0f} MB"),
    Target("Streamed: peak memory", _worst(max, "peak_mib", "streaming-start"), "at most", 2384, "{:,.0f} MiB"),
    Target("Streamed: its change with ten times the files", _streamed_growth("ten times the files"), *_LITTLE),
    Target("Streamed: a resume's extra time, over decoding the open files", _streamed_resume, "at most", 1),
    Target("Streamed: rate less the decoder's time, over plain and counted", _streamed_rate, "at least", 0.9),
    Target(
        "Streamed: files in a batch, over the best peer", _ratio("streaming-shuffle", "peer", "sources"), "at least", 1
    ),
    Target("Streamed: files in ten", _ratio("streaming-shuffle", "peer", "sources_in_ten"), "at least", 1),
]


def judge(results: Sequence[Result]) -> Iterator[Verdict]:
    """Only the targets that these results can decide."""
    for target in TARGETS:
        try:
            yield target.judge({result.key: result for result in results})
        except NotMeasuredError:
            continue
