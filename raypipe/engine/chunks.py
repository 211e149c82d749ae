"""Chunks are rows already, so each can be read straight to its shuffled place, and is never copied again."""

from itertools import repeat

import numpy as np

from raypipe.arrays import Array, edges_of, edges_of_equal, pooled, split
from raypipe.engine.survey import Survey
from raypipe.plan.pieces import Pieces
from raypipe.read.flat import ChunkShard
from raypipe.segments import Segments


def find_plain_shards(survey: Survey, pieces: Pieces) -> list[ChunkShard]:
    """The pieces' shards, if all are local chunks of one source and one type, with no mask. Else none."""
    numbers = list(dict.fromkeys(pieces.shards.tolist()))
    shards = [survey.shards[number] for number in numbers]
    plain = [shard for shard in shards if isinstance(shard, ChunkShard) and shard.is_plain]
    kinds = {(survey.source_numbers[number], shard.dtype) for number, shard in zip(numbers, plain)}
    return plain if len(plain) == len(shards) and len(kinds) == 1 else []


def read_in_order(shards: list[ChunkShard], pieces: Pieces, chunks: Array, order: Array) -> Segments:
    """`chunks` are the numbers of all the pieces' chunks in their files, and `order` picks from them."""
    edges = edges_of(pieces.counts)[edges_of_equal(pieces.shards)]
    by_shard = list(split(chunks, edges))
    lengths = np.concatenate(list(map(ChunkShard.lengths, shards, by_shard)))[order]
    ends, places = edges_of(lengths), np.empty_like(order)
    places[order], size = ends[:-1], int(ends[-1])
    tokens = pooled(size + len(pieces), shards[0].dtype)
    following = map(ChunkShard.read_into, shards, repeat(tokens), by_shard, split(places, edges), repeat(size))
    return Segments(tokens[:size], lengths, None, np.concatenate(list(following))[order])
