import pickle
import random

import numpy as np
import pytest

from raypipe.loader.anticipation import own_rows
from raypipe.pack.block import Block
from raypipe.pack.packer import pack_rows
from raypipe.pack.slabs import MOST_SLABS, Cut, cut_block
from raypipe.util.arrays import objects
from raypipe.util.documents import Documents


class ListedSlabs(list):
    def __init__(self, slabs):
        super().__init__(slabs)
        self.requested = set()

    def request(self, number):
        self.requested.add(number)

    def get(self, number):
        assert number in self.requested
        return self[number]


def block_of(lengths, seq_len):
    tokens, numbers = np.arange(sum(lengths), dtype=np.int32), np.arange(len(lengths))
    documents = Documents.of(tokens, np.array(lengths, np.int64), labels=tokens % 3 - 1, wide=np.stack([tokens] * 2, 1))
    documents = documents.with_segment_columns(key=numbers, record=numbers, name=objects(list(map(str, numbers))))
    block = pack_rows(documents, seq_len, "best_fit", False, 7)
    block.row_columns["targets"] = block.count_targets("shifted")
    return block


def contents(block):
    copy = Block.join([block])
    columns = copy.token_columns | copy.segment_columns | {"lengths": copy.lengths, "rows": copy.row_offsets}
    return {name: (column.dtype, column.tolist()) for name, column in columns.items()}


@pytest.mark.parametrize("seed", range(40))
def test_any_rows_are_the_same_however_the_block_is_cut(seed):
    rng = random.Random(seed)
    block = block_of([rng.randint(1, 700) for _ in range(rng.choice([0, 1, 5, 90]))], 300)
    cut = Cut(rng.choice([0.3, 1, 7, 12.37, 1000]), rng.randint(2, 40), rng.choice([1, 5000]), is_merged=True)
    slabbed = cut_block(block, cut, ListedSlabs)
    assert sum(map(len, slabbed.slabs)) == len(slabbed) == len(block)
    for count in 0, min(1, len(block)), len(block) // 2:
        rows = np.array(rng.sample(range(len(block)), count), np.int64)
        assert contents(slabbed.take(rows)) == contents(block.take(rows))
    for count in "count_tokens", "count_segments", "count_costs":
        assert getattr(slabbed, count)().tolist() == getattr(block, count)().tolist()
    for name in "key", "targets":
        assert slabbed.row_columns[name].tolist() == block.row_columns[name].tolist()


@pytest.mark.parametrize(("nodes", "step_rows"), [(4, 1024), (4, 100), (2, 64), (8, 341.3), (2048, 16384)])
def test_a_node_fetches_little_more_than_its_share_wherever_the_block_starts(nodes, step_rows):
    block, rng = block_of([8] * 8192, 8), random.Random(0)
    slabbed = cut_block(block, Cut(step_rows, nodes, 1), ListedSlabs)
    for _ in range(50):
        slabbed.slabs.requested.clear()
        node = rng.randrange(nodes)
        slabbed.request(own_rows(rng.randrange(20_000), len(block), step_rows, node / nodes, (node + 1) / nodes))
        fetched = sum(len(slabbed.slabs[number]) for number in slabbed.slabs.requested)
        assert fetched / len(block) <= max(1.55 / nodes, 2 / MOST_SLABS)


def test_a_summary_takes_a_few_bytes_a_row_and_slabs_are_not_tiny():
    block, sizes = block_of([100] * 4096, 100), []
    summary = cut_block(block, Cut(1024, 100, 2**20), lambda slabs: sizes.extend(len(pickle.dumps(s)) for s in slabs))
    assert len(pickle.dumps(summary)) < 7 * len(block)
    assert len(sizes) > 1
    assert min(sizes) >= 2**20


@pytest.mark.parametrize("seed", range(30))
def test_the_rows_that_are_anticipated_are_those_of_the_rank(seed):
    rng = random.Random(seed)
    size, num_rows, ahead = rng.randint(1, 50), rng.randint(0, 200), rng.randint(-100, 100)
    first, last = sorted(rng.sample(range(size + 1), 2))
    expected = [row for row in range(num_rows) if ahead + row >= 0 and first <= (ahead + row) % size < last]
    assert own_rows(ahead, num_rows, size, first / size, last / size).tolist() == expected
