import itertools
import math
from collections import Counter
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from raypipe import ConfigError, DataError, StateError
from tests import writers
from tests.deal.test_mixture import rows_by_source, sources
from tests.support import pipeline, plain, rows_of, run, stats_after, steps

ROWS = {"strategy": "none", "shape": "fixed", "window_bytes": 100}


def limited(folder, *limits):
    """Each source has 40 rows."""
    return [one | {"max_passes": limit} for one, limit in zip(sources(folder, [1] * len(limits)), limits)]


def test_a_source_drops_out_with_one_warning_and_the_others_share_its_weight(tmp_path, caplog):
    a, b, c = limited(tmp_path, 1.5, None, None)
    found = steps(pipeline([a, b, c | {"weight": 3}], global_size=10, epoch_steps=200, **ROWS), view=rows_of)
    assert [message for message in caplog.messages if "max_passes" in message] == [
        "Source 's0' has reached its max_passes of 1.5, and drops out. The others, if any are left, share its weight."
    ]
    unlimited = steps(pipeline(a | {"max_passes": None}, global_size=60, epoch_steps=1, **ROWS), view=rows_of)
    assert rows_by_source(found)[0] == unlimited[0]
    late = rows_by_source({step: rows for step, rows in found.items() if step >= 100})
    assert sum(map(len, late[2])) / sum(map(len, late[1])) == pytest.approx(3, rel=0.02)
    assert {len(rows) for rows in found.values()} == {10}


@pytest.mark.slow
@given(
    st.lists(st.sampled_from([0.1, 0.33, 1, 1.5, 2]), min_size=1, max_size=3),
    st.integers(1, 13),
    st.sampled_from(["pad", "drop"]),
    st.integers(0, 200),
)
def test_when_none_is_left_the_epoch_ends_and_later_ones_are_empty(folder, limits, size, last, cut):
    source = pipeline(limited(folder(), *limits), global_size=size, last=last, epoch_steps=7, **ROWS)
    allowed = [math.ceil(40 * Fraction(str(limit))) for limit in limits]
    count = math.ceil(sum(allowed) / size) if last == "pad" else sum(allowed) // size
    epochs = count // 7 + 3
    batches = run(source, epochs)
    given_rows = Counter(row[0] // 10_000 for batch in batches for row in rows_of(batch))
    dropped = stats_after(source, epochs)["left_out"]["last_step_rows"]
    assert len(batches) == count
    assert given_rows.total() + dropped == sum(allowed)
    assert all(given_rows[number] <= most for number, most in enumerate(allowed))
    assert [source.num_steps(epoch, exact=True) for epoch in range(epochs)] == [
        sum(batch.epoch == epoch for batch in batches) for epoch in range(epochs)
    ]
    assert abs(sum(map(source.num_steps, range(epochs + 9))) - count) <= 1 + count // 10
    if batches:
        assert batches[-1].ends_epoch
        assert steps(source, 3, view=rows_of, epochs=epochs) == {batch.step: rows_of(batch) for batch in batches}
        with source.loader(engine="local") as loader:
            state = loader.state_dict(after=batches[cut % count])
            with pytest.raises(StateError, match=f"every source has reached max_passes by step {count}"):
                loader.seek(count + 1)
            loader.seek(count - 1)
            assert (loader.has_next(), loader.has_next(2)) == (True, False)
        assert list(map(plain, run(source, epochs, state))) == list(map(plain, batches[cut % count + 1 :]))


def test_it_may_be_raised_or_lowered_on_resume(tmp_path):
    def mixture(limit):
        return pipeline(limited(tmp_path, limit, None), epoch_steps=100, **ROWS)

    whole = rows_by_source(steps(mixture(None), view=rows_of, epochs=2))[0]
    with mixture(0.5).loader(engine="local") as loader:
        before = {batch.step: rows_of(batch) for batch in itertools.islice(loader, 30)}
        state = loader.state_dict()
    for limit, rows in (0.25, 20), (0.5, 20), (2, 80):
        assert rows_by_source(before | steps(mixture(limit), view=rows_of, state=state))[0] == whole[:rows]


def test_a_streamed_source_goes_by_its_bytes(tmp_path):
    path = writers.jsonl(tmp_path / "a.jsonl", [{"input_ids": [1000 + number]} for number in range(200)])
    for limit, rows in (1, 200), (1.5, 300):
        source = {"path": path, "stream": True, "weight": 1, "max_passes": limit}
        found = writers.flat(steps(pipeline(source, epoch_steps=999, **ROWS), view=rows_of).values())
        assert (len(found), len({row[0] for row in found})) == (rows, 200)


def test_bad_limits(tmp_path):
    with pytest.raises(ConfigError, match="max_passes needs sources with weights"):
        pipeline({"path": "a", "max_passes": 2})
    with pytest.raises(ConfigError, match="sources.max_passes is 0"):
        pipeline({"path": "a", "weight": 1, "max_passes": 0}, epoch_steps=1)
    empty = writers.parquet(tmp_path / "e.parquet", input_ids=[[]])
    with pytest.raises(DataError, match="has no rows"):
        run(pipeline({"path": empty, "weight": 1, "max_passes": 1}, epoch_steps=1))
