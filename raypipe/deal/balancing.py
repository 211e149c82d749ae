"""The rule of `balance`: costliest row first, each to the rank with the least work among those that have room."""

import heapq

import numpy as np

from raypipe.pack.strategies import stable_order
from raypipe.plan.permutation import slice_start
from raypipe.util.arrays import Array
from raypipe.util.compiled import compiled


def balanced_rows(costs: Array, rank: int, world_size: int) -> Array:
    """A rank's rows of one step. Every row costs something."""
    rooms = np.diff(slice_start(len(costs), world_size, np.arange(world_size + 1)))
    idle = stable_order(rooms)[np.count_nonzero(rooms == 0) :]  # Those with fewer rows to take get the costliest.
    order = stable_order(costs.max() - costs)
    return np.sort(order[_assign(costs[order], rooms, idle) == rank])


@compiled
def _assign(costs: Array, rooms: Array, idle: Array) -> Array:
    """The rank of each row."""
    ranks = np.empty(len(costs), np.int64)
    ranks[: len(idle)] = idle
    loads = [(costs[row], rooms[rank] - 1, rank) for row, rank in enumerate(idle) if rooms[rank] > 1]
    heapq.heapify(loads)
    for row in range(len(idle), len(costs)):
        load, room, rank = loads[0]
        ranks[row] = rank
        if room > 1:
            heapq.heapreplace(loads, (load + costs[row], room - 1, rank))
        else:
            heapq.heappop(loads)
    return ranks
