import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from raypipe.deal.balancing import balanced_rows
from tests import writers
from tests.support import numbered, pipeline, random_lengths, rows_of, run, steps


def test_each_rank_gets_one_costly_row_and_one_cheap_one(tmp_path):
    data = writers.megatron(tmp_path / "a.bin", numbered([1024] * 2 + [64] * 32))

    def segments_on_ranks(balance):
        source = pipeline(data, sampler="sequential", seq_len=1024, balance=balance)
        return [run(source, rank=rank, world_size=2)[0].num_examples for rank in (0, 1)]

    assert (segments_on_ranks(False), segments_on_ranks(True)) == ([2, 32], [17, 17])


@given(st.integers(2, 7), st.integers(1, 20), st.sampled_from([None, 2]))
def test_a_step_keeps_its_rows_and_each_rank_its_number_of_them(folder, world_size, size, micro_size):
    data = writers.megatron(folder() / "a.bin", numbered(random_lengths(120, 20, size)))
    even, balanced = (
        pipeline(data, seq_len=16, window_bytes=500, global_size=size, micro_size=micro_size, balance=balance)
        for balance in (False, True)
    )
    expected = steps(even, view=rows_of)
    assert {step: sorted(rows) for step, rows in steps(balanced, world_size, rows_of).items()} == {
        step: sorted(rows) for step, rows in expected.items()
    }
    shapes = [[b["input_ids"].shape for b in run(source, rank=1, world_size=world_size)] for source in (even, balanced)]
    assert shapes[0] == shapes[1]


@pytest.mark.parametrize("seed", range(30))
def test_the_compiled_rule_is_the_plain_one(seed):
    rng = random.Random(seed)
    world_size, costs = (
        rng.randint(2, 9),
        [rng.choice([1, 4, rng.randint(1, 2**40)]) for _ in range(rng.randint(1, 30))],
    )
    rooms = [len(range(rank, len(costs), world_size)) for rank in range(world_size)]
    loads, rows = [0] * world_size, [[] for _ in rooms]
    for row in sorted(range(len(costs)), key=lambda row: -costs[row]):
        _, _, rank = min((loads[rank], room, rank) for rank, room in enumerate(rooms) if room)
        loads[rank], rooms[rank] = loads[rank] + costs[row], rooms[rank] - 1
        rows[rank].append(row)
    found = [balanced_rows(np.array(costs), rank, world_size).tolist() for rank in range(world_size)]
    assert found == list(map(sorted, rows))
