"""Choosing the plan that suits a stream's sources."""

from collections.abc import Mapping, Sequence
from itertools import count

import numpy as np

from raypipe.config import Config, OrderConfig
from raypipe.plan.orders import PiecePlan, Plan, SamplerPlan
from raypipe.plan.samplers import ListedSampler, Sampler
from raypipe.plan.shuffle import Shuffle
from raypipe.plan.streamed import StreamedPlan
from raypipe.sources.catalog import ListedCatalog
from raypipe.sources.shard import Shard
from raypipe.sources.source import Source
from raypipe.util.arrays import offsets_of


def choose_shuffles(config: Config, sources: list[Source], kept: Mapping[int, Shuffle]) -> list[Shuffle]:
    """Gives one for each stream. `kept` has those of the streams, by number, that go on from a state."""
    if not config.is_mixture:
        return [kept.get(0, Shuffle())]
    shuffles = dict(kept)
    for stream, source in enumerate(sources):
        if stream not in shuffles:
            used = {its.salt for other, its in shuffles.items() if sources[other].fingerprint == source.fingerprint}
            shuffles[stream] = Shuffle(salt=next(salt for salt in count(1) if salt not in used))
    return [shuffles[stream] for stream in range(len(sources))]


def choose_plan(
    shards: Sequence[Shard], sources: list[Source], chosen: Sequence[int], order: OrderConfig, salt: str
) -> Plan:
    """`shards` are those of the whole pipeline, and `chosen` has the numbers of those that belong to the stream."""
    if sources[0].config.is_validation:
        plan = SamplerPlan(shards, order.model_copy(update={"sampler": _held_out(sources)}), chosen)
        plan.tail_tokens = 0
        return plan
    if not isinstance(order.sampler, str):
        return SamplerPlan(shards, order, chosen)
    if isinstance(sources[0].catalog, ListedCatalog):
        return StreamedPlan(shards, chosen, order, max(source.config.open_files for source in sources), salt)
    return PiecePlan(shards, chosen, order, salt)


def order_rules(source: Source) -> dict[str, object]:
    """Gives the source's own settings on which its plan rests, so that a state can refuse a change of them."""
    return {"stream": True, "open_files": source.config.open_files} if isinstance(source.catalog, ListedCatalog) else {}


def _held_out(sources: list[Source]) -> Sampler:
    first, samples = 0, []
    for source in sources:
        assert source.held_out
        offsets = first + offsets_of(np.array([shard.num_samples for shard in source.shards]))
        first = int(offsets[-1])
        samples.append(source.held_out.numbered(offsets))
    return ListedSampler(np.concatenate(samples))
