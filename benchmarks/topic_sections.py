"""The sections on text that is stored by topic: how well each order mixes it, and what a model learns from that."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from benchmarks.contest import Contender, Contest, Role
from benchmarks.data import Data
from benchmarks.process import named
from benchmarks.shape import SEQ_LEN
from benchmarks.topics import NUM_TOPICS, SHRINKING, STEP_ROWS
from raypipe.config import OrderConfig


def topics(data: Data) -> Iterator[Contest]:
    folder = data.text_by_topic()

    def judged(name: str, role: Role, setting: str, function: str, *arguments: Any) -> Contender:
        order = partial(named(f"probes.topics.{function}"), *arguments)
        return Contender(name, role, named("probes.topics.variation", order, folder), setting, folder)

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
