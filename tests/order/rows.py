"""The rows that a pipeline deals, without torch, so that the order can be tested on a Python that has none."""

from contextlib import closing
from functools import partial
from itertools import starmap

from raypipe.deal.choice import make_dealer
from raypipe.deal.dealer import Position
from raypipe.deal.shares import Share
from raypipe.deal.stream import Stream
from raypipe.deal.windows import WindowRows
from raypipe.engine.local import LocalEngine


def _follow(engine, metadata, plan, cursor):
    return starmap(WindowRows, engine.prefetch(metadata, plan.onwards(cursor)))


def dealt_steps(pipeline):
    """For each step of the first epoch, the file name, record, offset and length of each of its segments."""
    (metadata, plans), config = pipeline._plan(), pipeline.config
    names, start = [shard.file.basename for shard in metadata.shards], Position.first(len(plans))
    with closing(LocalEngine(None, read_ahead=0)) as engine:
        windows = [partial(_follow, engine, metadata, plan) for plan in plans]
        dealer = make_dealer(config, list(map(Stream, plans, windows, start.cursors)), start)
        while not dealer.position.epoch:
            block = Share(dealer.deal(), 0, 1, config.batch).block()
            shards, *others = (block.segment_columns[name].tolist() for name in ("shard", "record", "offset"))
            yield [[names[shard], *rest] for shard, *rest in zip(shards, *others, block.lengths.tolist())]
