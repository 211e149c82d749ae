"""How well each order mixes the data, and what a model learns from that."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.contest import Contender, Contest, Role
from benchmarks.data import LINKED_FORMS, NUM_SOURCES, Data
from benchmarks.entrants import ENTRANTS
from benchmarks.process import named
from benchmarks.shape import SEQ_LEN
from benchmarks.topics import NUM_TOPICS, SHRINKING, STEP_ROWS
from raypipe.config import OrderConfig


def shuffle(data: Data) -> Iterator[Contest]:
    flat, megatron, table = data.sorted_flat(), data.sorted_megatron(), data.sorted_parquet()
    of_chunks = [
        *(_judged(loader, flat) for loader in ("ours.on_local", "litdata.chunks")),
        _judged("memmap.chunks", flat, "uniform shuffle"),
    ]
    of_documents = [
        _judged("ours.on_local", megatron, "raypipe, Megatron"),
        _judged("ours.on_local", table, "raypipe, Parquet"),
        _judged("streaming.ids", table),
        _judged("zephon.ids", table),
        _judged("memmap.documents", megatron),
    ]
    for kind, contenders in ("chunks", of_chunks), ("documents", of_documents):
        title = f"The shuffle of {NUM_SOURCES} sources stored one after another, {kind}"
        yield Contest(f"shuffle-{kind}", title, contenders, "sources")


def streamed(data: Data) -> Iterator[Contest]:
    loaders = "ours.on_local", "streaming.ids_as_usual", "zephon.ids_as_usual"
    title = f"The shuffle of {NUM_SOURCES} streamed zstd files, each a source"
    yield Contest("streaming-shuffle", title, [_judged(loader, data.sorted_jsonl()) for loader in loaders], "sources")


def pieces(data: Data) -> Iterator[Contest]:
    runs, resumes = [], []
    for form in LINKED_FORMS:
        folder, state = data.linked_form(form), data.root / f"state-{form}.json"
        runs.append(
            Contender(form, "raypipe", named("probes.pieces.run", folder, state), "", folder, process="spawned")
        )
        resumes.append(Contender(form, "raypipe", named("probes.pieces.resume", folder, state), "", folder))
    yield Contest("pieces", "Pieces in eight steps of 512 rows, and the wait for the first batch", runs, "pieces")
    yield Contest("pieces-resume", "The first batch after a resume of those runs", resumes, "seconds")


def topics(data: Data) -> Iterator[Contest]:
    folder = data.text_by_topic()

    def judged(name: str, role: Role, setting: str, function: str, *arguments: Any) -> Contender:
        order = partial(named(f"probes.topics.{function}"), *arguments)
        measure = named("probes.topics.variation", order, folder)
        return Contender(name, role, measure, setting, folder, process="spawned")

    contenders = [
        judged("raypipe", "raypipe", "defaults", "with_raypipe", {}),
        # All the steps draw on one set of open pieces, so the figure depends on the luck of that one draw.
        *(judged(f"raypipe, seed {seed}", "raypipe", "defaults", "with_raypipe", {"seed": seed}) for seed in (1, 2)),
        judged("raypipe, one window at a time", "reference", "shuffle_bytes: 0", "with_raypipe", {"shuffle_bytes": 0}),
        judged("datasets streaming", "peer", "a buffer of 10,000 records", "with_datasets"),
        judged("Zephon", "peer", "shuffle_within_shard, automatic blocks", "with_zephon"),
        judged("Ray Data", "peer", "files shuffled, and a buffer of 10,000 records", "with_ray_data"),
        judged("uniform shuffle", "reference", "of all records", "uniformly"),
    ]
    title = f"The shares of {NUM_TOPICS} topics that are stored one after another, in steps of {STEP_ROWS} x {SEQ_LEN}"
    yield Contest("topics", title, contenders, "variation")


def learning(data: Data) -> Iterator[Contest]:
    sorted_text, shuffled_text, validation = data.small_groups_by_topic()
    order = {name: getattr(OrderConfig(), name) // SHRINKING for name in ("window_bytes", "shuffle_bytes")}
    loss = partial(named, "probes.learning.validation_loss")
    contenders = [
        Contender("raypipe", "raypipe", loss(sorted_text, validation, order)),
        Contender(
            "raypipe, one window at a time", "reference", loss(sorted_text, validation, order | {"shuffle_bytes": 0})
        ),
        Contender("a copy that was shuffled before", "reference", loss(shuffled_text, validation, order)),
    ]
    yield Contest("learning", "A tiny model after one pass over text that is stored by topic", contenders, "loss")


def _judged(loader: str, folder: Path, name: str = "") -> Contender:
    return ENTRANTS[loader].enter(named("probes.passes.mixing", named(f"loaders.{loader}", folder)), folder, name)
