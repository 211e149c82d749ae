"""Choosing the plan that suits a stream's sources."""

import math
from collections.abc import Mapping, Sequence
from itertools import count

import numpy as np

from raypipe.config import Config, OrderConfig
from raypipe.plan.base import Plan
from raypipe.plan.cohorts import CohortPlan
from raypipe.plan.counted import PiecePlan, SamplerPlan
from raypipe.plan.samplers import ListedSampler, Sampler
from raypipe.plan.shuffle import Shuffle, shuffle_counted, shuffle_streamed
from raypipe.plan.streamed import StreamedPlan
from raypipe.sources.catalog import ListedCatalog
from raypipe.sources.shard import Shard
from raypipe.sources.source import Source
from raypipe.util import order_constants
from raypipe.util.arrays import offsets_of


def choose_shuffles(
    config: Config, order: OrderConfig, sources: list[Source], kept: Mapping[int, Shuffle]
) -> list[Shuffle]:
    """Gives one for each stream. `kept` has those of the streams, by number, that go on from a state."""
    if not config.is_mixture:  # The pieces of one window are in memory with any shuffle.
        return [kept[0] if kept else _fit_shuffle(sources, order, order.shuffle_bytes + order.window_bytes)]
    orders = [stream_order(order, source) for source in sources]
    # Those that can use memory divide it by their weights. Each pays from its part for the window that it holds anyway.
    weights = {
        stream: max(source.config.weight.values())
        if isinstance(source.config.weight, dict)
        else source.config.weight or 0
        for stream, source in enumerate(sources)
        if _fit_shuffle([source], orders[stream], order.shuffle_bytes).memory
    }
    shuffles, total = dict(kept), math.fsum(weights.values()) or 1
    for stream, source in enumerate(sources):
        if stream not in shuffles:
            memory = int(order.shuffle_bytes * (weights.get(stream, 0) / total)) - orders[stream].window_bytes
            used = {its.salt for other, its in shuffles.items() if sources[other].fingerprint == source.fingerprint}
            fitted = _fit_shuffle([source], orders[stream], max(memory, 0), max(len(weights), 1))
            shuffles[stream] = fitted._replace(salt=next(salt for salt in count(1) if salt not in used))
    return [shuffles[stream] for stream in range(len(sources))]


def stream_order(order: OrderConfig, source: Source) -> OrderConfig:
    """Gives the order of one source of a mixture."""
    return order.model_copy(update={"window_bytes": source.config.window_bytes or order.window_bytes})


def _fit_shuffle(sources: list[Source], order: OrderConfig, memory: int, sharers: int = 1) -> Shuffle:
    if order.sampler != "shuffle" or not order.shuffle_bytes or sources[0].config.is_validation:
        return Shuffle()
    if isinstance(sources[0].catalog, ListedCatalog):
        shards = [shard for source in sources for shard in source.shards]
        is_set = any(source.config.open_files for source in sources)
        return Shuffle() if is_set else shuffle_streamed(shards, order.window_bytes, memory, sharers)
    return shuffle_counted(sources, order.window_bytes, memory)


def choose_plan(
    shards: Sequence[Shard],
    sources: list[Source],
    chosen: Sequence[int],
    order: OrderConfig,
    shuffle: Shuffle,
    salt: str,
) -> Plan:
    """`shards` are those of the whole pipeline, and `chosen` has the numbers of those that belong to the stream."""
    if sources[0].config.is_validation:
        plan = SamplerPlan(shards, order.model_copy(update={"sampler": _held_out(sources)}), chosen)
        plan.tail_tokens = 0
        return plan
    if not isinstance(order.sampler, str):
        return SamplerPlan(shards, order, chosen)
    if isinstance(sources[0].catalog, ListedCatalog):
        return StreamedPlan(shards, chosen, order, shuffle, max(map(_open_files, sources)), salt)
    return (CohortPlan if shuffle.pieces and shuffle.memory else PiecePlan)(shards, chosen, order, shuffle, salt)


def order_rules(source: Source) -> dict[str, object]:
    """Gives the source's own settings on which its plan rests, so that a state can refuse a change of them."""
    return {"stream": True, "open_files": _open_files(source)} if isinstance(source.catalog, ListedCatalog) else {}


def _open_files(source: Source) -> int:
    return source.config.open_files or order_constants.DEFAULT_OPEN_FILES


def _held_out(sources: list[Source]) -> Sampler:
    first, samples = 0, []
    for source in sources:
        assert source.held_out
        offsets = first + offsets_of(np.array([shard.num_samples for shard in source.shards]))
        first = int(offsets[-1])
        samples.append(source.held_out.numbered(offsets))
    return ListedSampler(np.concatenate(samples))
