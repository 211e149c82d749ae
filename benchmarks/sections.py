"""What is compared: each section builds the data that it needs, and names its contenders."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from benchmarks.contest import Contender, Contest, Role
from benchmarks.data import NUM_SOURCES, Data, Files
from benchmarks.encoder_sections import encoders, vocabulary
from benchmarks.entrants import ENTRANTS
from benchmarks.mixing_sections import pieces
from benchmarks.objective_sections import objectives
from benchmarks.process import in_fresh_process, named
from benchmarks.scale_sections import scale
from benchmarks.shape import GPT2, SMOLLM2
from benchmarks.source_sections import sources
from benchmarks.text_sections import chat, jsonl
from benchmarks.topic_sections import learning, topics

Section = Callable[[Data], Iterator[Contest]]

# Where a whole pass would take a minute, the data is every nth document, or one copy of the corpus and not several.
_TEXT_SAMPLE, _SHORT_SAMPLE, _PAIR_SAMPLE = 4, 32, 8
_PLANNED_SHARDS = 100_000
_SOUGHT_STEP = 100_000
_HELD_OUT, _HOLDOUT_TURNS = 10_000, 12
_BLOCKED = 10_000_000
_MANY = 100
"""So many times the files that nearly every piece of a window has its own."""
_STREAMED_BATCHES = 4000
"""About ten windows, after which memory has stopped growing."""


def gpt2(data: Data) -> Iterator[Contest]:
    yield Contest("gpt2", "Raw text to packed batches, GPT-2", _text_contenders(data, GPT2))


def smollm2(data: Data) -> Iterator[Contest]:
    yield Contest("smollm2", "Raw text to packed batches, SmolLM2", _text_contenders(data, SMOLLM2))


def packed(data: Data) -> Iterator[Contest]:
    one_copy = data.megatron(1)
    contenders = [
        _timed("ours.on_local", data.megatron(data.copies)),
        _timed("trl.best_fit", one_copy),
        _timed("grain.first_fit", one_copy),
        _timed("memmap.chunks", data.flat()),
    ]
    yield Contest("packed", "Megatron documents, shuffled and packed", contenders)


def chunks(data: Data) -> Iterator[Contest]:
    loaders = "ours.on_local", "torchdata.chunks", "litdata.chunks", "grain.chunks", "memmap.chunks"
    yield Contest("chunks", "Fixed chunks of a flat token file", [_timed(loader, data.flat()) for loader in loaders])


def parquet(data: Data) -> Iterator[Contest]:
    ids, one_copy = data.parquet_ids(data.copies), data.parquet_ids(1)
    contenders = [
        # An untimed pass comes first, in which all of Ray's workers start and make their imports.
        _timed("ours.on_ray", ids, ids.folder),
        _timed("ray_data.ids", ids, ids.folder),
        _timed("ray_data.ids_as_usual", ids, ids.folder),
        _timed("streaming.ids", one_copy),
        _timed("zephon.ids", one_copy),
    ]
    yield Contest("parquet", "Parquet token ids, with Ray started already", contenders)


def train(data: Data) -> Iterator[Contest]:
    # The last two are the epochs to warm up on and to time. Text is repeated, so both sides' caches are warm.
    # Ray's object store takes a few seconds at this rate before it reuses its pages.
    kinds = {
        "text": (data.text(GPT2).folder, GPT2, 2, 5),
        "documents": (data.megatron(data.copies).folder, None, 6, 10),
    }
    for kind, work in kinds.items():
        contenders = [
            Contender("raypipe", "raypipe", named("probes.steady.on_train", *work), "Ray engine, both workers' sum"),
            Contender("local engine", "reference", named("probes.steady.on_local", *work), "one process"),
        ]
        yield Contest(f"train-{kind}", f"Two Ray Train workers in the steady state, {kind}", contenders)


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
        Contender(form, "raypipe", named("probes.planning.plan", form, shards))
        for form in ("flat", "megatron", "parquet")
    ]
    title = f"Planning {shards / 10**4:g} trillion tokens in {shards:,} shards, to a window at 99%"
    yield Contest("planning", title, contenders, "seconds")


def growth(data: Data) -> Iterator[Contest]:
    usual = data.megatron(data.copies)
    contenders = [
        _timed("ours.on_local", data.linked(usual, 10), name="ten times"),
        _timed("ours.on_local", usual, name="once", role="reference"),
    ]
    yield Contest("growth", "Ten times the Megatron documents", contenders)


def short(data: Data) -> Iterator[Contest]:
    sample = data.short_sample(_SHORT_SAMPLE)
    contenders = [
        _timed("ours.on_local", data.short_megatron(data.copies)),
        _timed("trl.best_fit", sample),
        _timed("grain.first_fit", sample),
        _timed("memmap.chunks", data.flat()),
    ]
    yield Contest("short", "Documents of 30 tokens, shuffled and packed", contenders)


def giants(data: Data) -> Iterator[Contest]:
    contenders = [
        _timed("ours.on_local", data.text_with_giants(), GPT2),
        _timed("ours.on_local", data.text(GPT2), GPT2, name="without them", role="reference"),
    ]
    yield Contest("giants", "Twenty 2 MB documents among the text, GPT-2", contenders)


def selection(data: Data) -> Iterator[Contest]:
    text = data.scored_text()
    contenders = [
        _timed("ours.on_local", text, GPT2, name="neither", role="raypipe"),
        *(_timed("ours.selecting", text, GPT2, name, name=name, role="reference") for name in ("where", "transform")),
    ]
    yield Contest("selection", "A where that keeps all, and a transform that changes nothing, GPT-2", contenders)


def holdout(data: Data) -> Iterator[Contest]:
    held_out = max(round(_HELD_OUT * data.scale), 1)

    def probe(name: str, role: Role, folder: Path, tokenizer: str | None = None) -> Contender:
        measure = named("probes.holdout.check_for_copies", folder, tokenizer, held_out, _HOLDOUT_TURNS)
        return Contender(name, role, measure, folder=folder)

    contenders = [
        probe("text, GPT-2", "raypipe", data.distinct_text(), GPT2),
        probe("Megatron documents", "raypipe", data.recut_megatron(shortest=200)),
        probe("the same, with copies to remove", "reference", data.recut_megatron(shortest=1)),
    ]
    yield Contest("holdout", f"The check for copies of {held_out:,} held-out samples", contenders, "cost")


def blocklist(data: Data) -> Iterator[Contest]:
    def probe(name: str, role: Role, folder: Path, share: float, tokenizer: str | None = None) -> Contender:
        return Contender(name, role, named("probes.blocklist.block", folder, tokenizer, share, _HOLDOUT_TURNS))

    documents = data.recut_megatron(shortest=200)
    contenders = [
        probe("text, GPT-2, 1% blocked", "raypipe", data.distinct_text(), 0.01, GPT2),
        probe("Megatron documents, 0.1% blocked", "raypipe", documents, 0.001),
        probe("the same, 1% blocked", "reference", documents, 0.01),
    ]
    yield Contest("blocklist", "What a blocklist costs for each token", contenders, "cost")
    records = max(round(_BLOCKED * data.scale), 1000)
    loads = [Contender(form, "raypipe", named("probes.blocklist.load", form, records)) for form in ("parquet", "jsonl")]
    yield Contest("blocklist-start", f"Loading a blocklist of {records:,} records", loads, "seconds")


def pairs(data: Data) -> Iterator[Contest]:
    sample = data.pairs(_PAIR_SAMPLE)
    contenders = [_timed(loader, sample, GPT2) for loader in ("ours.on_local", "trl_pairs.preferences")]
    yield Contest("pairs", "Preference pairs of plain text, GPT-2", contenders)


def columns(data: Data) -> Iterator[Contest]:
    text = data.named_text()
    contenders = [
        _timed("ours.on_local", text, GPT2, name="none", role="raypipe"),
        _timed("ours.keeping", text, GPT2, name="keep", role="reference"),
    ]
    yield Contest("columns", "Keeping a string and a number of each record, GPT-2", contenders)


def shuffle(data: Data) -> Iterator[Contest]:
    flat, megatron, table = data.sorted_flat(), data.sorted_megatron(), data.sorted_parquet()
    of_chunks = [
        *(_judged(loader, flat) for loader in ("ours.on_local", "torchdata.chunks", "litdata.chunks", "grain.chunks")),
        _judged("memmap.chunks", flat, name="uniform shuffle"),
    ]
    of_documents = [
        _judged("ours.on_local", megatron, name="raypipe, Megatron"),
        _judged("ours.on_local", table, name="raypipe, Parquet"),
        _judged("trl.best_fit", megatron),
        _judged("grain.first_fit", megatron),
        _judged("ray_data.ids", table, None),
        _judged("streaming.ids", table),
        _judged("zephon.ids", table),
        _judged("memmap.documents", megatron),
    ]
    for kind, contenders in ("chunks", of_chunks), ("documents", of_documents):
        title = f"The shuffle of {NUM_SOURCES} sources stored one after another, {kind}"
        yield Contest(f"shuffle-{kind}", title, contenders, "sources")


def streaming(data: Data) -> Iterator[Contest]:
    shards = data.zstd_shards()
    sizes = {"raypipe": shards, "ten times the files": data.zstd_shards(files=10)}
    sizes["ten times the size"] = data.zstd_shards(sizes=10)

    def start(loader: str, folder: Path, batches: int, name: str = "", role: Role | None = None) -> Contender:
        measure = named("probes.streaming.start", named(f"loaders.{loader}", folder, GPT2), batches)
        return ENTRANTS[loader].enter(measure, folder, name, role)

    batches = round(_STREAMED_BATCHES * data.scale)
    contenders = [
        start("ours.on_local_cold", its, batches, name, "raypipe" if its == shards else "reference")
        for name, its in sizes.items()
    ]
    contenders.append(start("streaming.text_as_usual", shards, batches // _TEXT_SAMPLE**2))
    title = f"The first batch of {len(list(shards.iterdir())):,} zstd files of {250 * data.scale:g} MB of text, GPT-2"
    yield Contest("streaming-start", title, contenders, "seconds")

    late = in_fresh_process(named("probes.streaming.state_at", shards, GPT2, 0.99))
    contenders = [
        Contender("resumed at 99%", "raypipe", named("probes.streaming.resume", shards, GPT2, late), folder=shards),
        Contender("new run", "reference", named("probes.startup.first_batch", shards, GPT2, None), folder=shards),
    ]
    yield Contest("streaming-resume", "A resume on the same files", contenders, "seconds")

    plain, zstd = data.jsonl(".jsonl").folder, data.jsonl(".jsonl.zst").folder
    contenders = [
        Contender("zstd, streamed", "raypipe", named("probes.streaming.steady", zstd, GPT2), folder=zstd),
        Contender("plain, counted", "reference", named("probes.steady.on_local", plain, GPT2, 1, 2), folder=plain),
    ]
    yield Contest("streaming-rate", "JSON Lines in the steady state, GPT-2", contenders)

    loaders = "ours.on_local", "streaming.ids_as_usual", "zephon.ids_as_usual"
    title = f"The shuffle of {NUM_SOURCES} streamed zstd files, each a source"
    yield Contest("streaming-shuffle", title, [_judged(loader, data.sorted_jsonl()) for loader in loaders], "sources")


def mixtures(data: Data) -> Iterator[Contest]:
    kinds = {"documents": data.megatron(data.copies).folder, "chunks": data.flat().folder}

    def probe(name: str, role: Role, function: str, kind: str, *arguments: Any) -> Contender:
        return Contender(name, role, named(f"probes.mixtures.{function}", kinds[kind], *arguments), folder=kinds[kind])

    for ranks in 512, 4096:
        contenders = [
            probe("20 sources", "raypipe", "step", "documents", 20, ranks),
            probe("one source", "reference", "step", "documents", 0, ranks),
        ]
        yield Contest(f"mixture-step-{ranks}", f"A step of 4,096 rows on one of {ranks:,} ranks", contenders, "ms")
    contenders = [probe(kind, "raypipe", "memory", kind, 30) for kind in kinds]
    yield Contest("mixture-memory", "Thirty sources of token files", contenders, "peak_mib")
    steps = round(_SOUGHT_STEP * data.scale)
    contenders = [probe(kind, "raypipe", "seek", kind, 20, steps) for kind in kinds]
    yield Contest(
        "mixture-seek", f"Seeking to step {steps:,} of 20 sources, with nothing cached", contenders, "seconds"
    )


def requests(data: Data) -> Iterator[Contest]:
    megatron = data.megatron(data.copies)
    folders = {
        "Chunks of one file": data.flat().folder,
        f"Megatron, {data.copies} files": megatron.folder,
        f"Megatron, {_MANY * data.copies} files": data.linked(megatron, _MANY).folder,
        "Parquet ids": data.parquet_ids(data.copies).folder,
        "Parquet text": data.text(GPT2).folder,
        "Arrow text beside a column as large": data.wide_arrow(),
        "JSON Lines": data.jsonl(".jsonl").folder,
        "zstd JSON Lines, streamed": data.jsonl(".jsonl.zst").folder,
    }
    contenders = [Contender(name, "raypipe", named("probes.requests.count", its)) for name, its in folders.items()]
    yield Contest("requests", "Requests to S3 for each window", contenders, "requests")


SECTIONS: dict[str, Section] = {
    section.__name__: section
    for section in (
        gpt2,
        smollm2,
        encoders,
        vocabulary,
        packed,
        chunks,
        parquet,
        train,
        resume,
        planning,
        growth,
        short,
        chat,
        jsonl,
        sources,
        giants,
        selection,
        holdout,
        blocklist,
        pairs,
        objectives,
        columns,
        shuffle,
        pieces,
        topics,
        learning,
        streaming,
        mixtures,
        requests,
        scale,
    )
}


def _text_contenders(data: Data, tokenizer: str) -> list[Contender]:
    whole, sample = data.text(tokenizer), data.text(tokenizer, _TEXT_SAMPLE)
    return [
        _timed("ours.on_local", whole, tokenizer),
        _timed("streaming.text", sample, tokenizer),
        _timed("zephon.text", sample, tokenizer),
        _timed("streaming.text_with_fastokens", whole if tokenizer == GPT2 else sample, tokenizer),
    ]


def _timed(loader: str, files: Files, *arguments: Any, name: str = "", role: Role | None = None) -> Contender:
    measure = named("probes.passes.speed", named(f"loaders.{loader}", files.folder, *arguments), files.num_tokens)
    return ENTRANTS[loader].enter(measure, files.folder, name, role)


def _judged(loader: str, folder: Path, *arguments: Any, name: str = "") -> Contender:
    measure = named("probes.passes.mixing", named(f"loaders.{loader}", folder, *arguments))
    return ENTRANTS[loader].enter(measure, folder, name, None)
