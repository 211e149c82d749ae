"""A column that no later code knows by name still follows its tokens and segments."""

import numpy as np
import pytest

from raypipe import stages
from raypipe.pack.block import interleave
from raypipe.stages.context import TaskContext
from raypipe.util.arrays import ranges
from tests import writers
from tests.support import numbered, pipeline, random_lengths


def annotate(context, by_source):
    """A stage that gives only the first source two more columns."""
    first = by_source[0].with_token_columns(double=2 * by_source[0].tokens.astype(int))
    return by_source | {0: first.with_segment_columns(score=first.segment_columns["record"] + 0.5)}


@pytest.mark.parametrize("overlong", ["split", "truncate", "drop"])
@pytest.mark.parametrize("strategy", ["best_fit", "concat", "none"])
def test_new_columns_survive_fitting_packing_and_merging(tmp_path, strategy, overlong):
    files = [writers.megatron(tmp_path / f"{n}.bin", numbered(random_lengths(40, 12, n), 1 + 1000 * n)) for n in (0, 1)]
    metadata, (plan,) = pipeline(files, strategy=strategy, overlong=overlong)._plan()
    (task,) = next(plan.windows(0)).tasks
    packed = stages.run_stages(TaskContext(metadata, task), [*stages.TO_DOCUMENTS, annotate, stages.pack])
    block = interleave([packed.take] * 2, np.arange(len(packed)) % 2, np.arange(len(packed))[::-1])

    ids, double = (block.token_columns[name][ranges(block.starts, block.lengths)] for name in ("input_ids", "double"))
    shard, record, score = (block.segment_columns[name] for name in ("shard", "record", "score"))
    assert set(shard) == {0, 1}
    assert double.tolist() == np.where(ids < 1000, 2 * ids, 0).tolist()
    assert score.tolist() == np.where(shard == 0, record + 0.5, 0).tolist()
