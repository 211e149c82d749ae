"""The compiled rule beside the same rule in plain Python."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from raypipe.deal import mixture
from raypipe.deal.schedule import add_in_order
from tests import writers
from tests.deal.test_mixture import rows_by_source, sources
from tests.support import pipeline, rows_of, run, steps

pytestmark = pytest.mark.slow


def deal_plainly(queues, weights_of_rows):
    credits, queues = [0.0] * len(queues), [iter(queue) for queue in queues]
    ahead = [next(queue, None) for queue in queues]
    for weights in weights_of_rows:
        shares = {source: weight / add_in_order(weights) for source, weight in enumerate(weights) if weight}
        surplus = add_in_order(credits[source] for source in shares)
        _, chosen = min(
            ((len(ahead[source]) - credit) / share, source)
            for source, share in shares.items()
            if (credit := credits[source] - share * surplus) >= -1e-6
        )
        row, ahead[chosen] = ahead[chosen], next(queues[chosen])
        for source, share in shares.items():
            credits[source] += share * len(row)
        credits[chosen] -= len(row)
        yield row, list(credits)


WEIGHT = st.sampled_from([0, 0.001, 0.045, 0.67, 1, 3])


@given(st.lists(st.tuples(WEIGHT, WEIGHT), max_size=8), st.integers(1, 30), st.sampled_from([3, 2**14]))
def test_rows_and_credits_are_the_same_to_the_last_bit(folder, monkeypatch, stages, size, known_rows):
    monkeypatch.setattr(mixture, "_KNOWN_ROWS", known_rows)
    stages, settings = [(0.15, 0.02), *stages], {"strategy": "none", "shape": "fixed", "window_bytes": 200}
    listed = sources(folder(), [{0: early, 7: late} for early, late in stages])
    alone = [pipeline(one | {"weight": 1}, global_size=20 * size + 1, epoch_steps=1, **settings) for one in listed]
    queues = [rows_by_source(steps(one, view=rows_of))[number] for number, one in enumerate(alone)]
    weights = ([stage[step >= 7] for stage in stages] for step in range(20) for _ in range(size))
    rows, credits = zip(*deal_plainly(queues, weights))

    source = pipeline(listed, global_size=size, epoch_steps=20, **settings)
    batches = run(source)
    assert writers.flat(map(rows_of, batches)) == list(rows)
    with source.loader(engine="local") as loader:
        for step in 5, 19, 20:
            loader.seek(step)
            state = loader.state_dict()
            assert state == loader.state_dict(after=batches[step - 1])
            assert [stream[4] for stream in state["position"]["streams"]] == credits[step * size - 1]


def test_thirty_sources_share_one_budget_which_goes_to_the_one_that_is_needed_soonest(tmp_path):
    paths = [writers.llmq(tmp_path / f"{number}.bin", range(8 * 256)) for number in range(30)]
    listed = [{"path": path, "weight": 200 if path.stem == "7" else 1} for path in paths]
    with pipeline(listed, window_bytes=2048, epoch_steps=999).loader(engine="local", read_ahead=2) as loader:
        for _ in itertools.islice(loader, 300):
            ahead = {n: its.under_way for n, its in loader._iterator._read_ahead.prefetchers.items() if its.under_way}
            assert ahead == {7: 2}


def test_windows_that_end_in_one_step_are_not_all_held_beside_the_next(tmp_path):
    listed = [{"path": writers.llmq(tmp_path / f"{number}.bin", range(8 * 128)), "weight": 1} for number in range(6)]
    with pipeline(listed, window_bytes=2048, global_size=18, epoch_steps=50).loader(engine="local") as loader:
        held = [sum(bool(block.token_columns) for rows in set(loader._loaded) for block in rows.blocks) for _ in loader]
    assert max(held) == 6
