"""Which windows share an execution. It needs no Ray."""

import random
from collections import deque
from itertools import groupby, islice

import pytest

from raypipe.engine.ray_data import ranges
from raypipe.plan.tasks import Cursor, Repacking
from tests import writers
from tests.support import pipeline


def plan_of(folder, windows, **settings):
    source = writers.llmq(folder / "a.bin", range(64 * windows))
    _, (plan,) = pipeline(source, seq_len=8, window_bytes=128, **settings)._plan()
    return plan


def places_from(plan, cursor, count):
    """By epoch and window: its range's id, and its place there."""
    places = deque()
    windows = list(islice(ranges.in_ranges(plan.onwards(cursor), plan, "metadata", places), count))
    for window, (planned, index) in zip(windows, places, strict=True):
        assert planned.windows[index - planned.skipped] is window
        assert planned.stop <= ranges._RANGE_WINDOWS
    return {(window.epoch, window.index): (planned.id, index) for window, (planned, index) in zip(windows, places)}


@pytest.mark.parametrize("seed", range(20))
def test_ranks_agree_on_the_ranges_wherever_they_start(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(ranges, "_RANGE_WINDOWS", rng.choice([4, 10, 24]))
    settings = {"splits": rng.choice([1, 3]), "sampler": rng.choice(["shuffle", "sequential"])}
    plan, repacking = plan_of(tmp_path, rng.choice([1, 2, 3, 11]), **settings), rng.choice([None, Repacking(16)])
    whole = places_from(plan, Cursor(repacking=repacking), 90)
    assert len(set(whole.values())) == 90
    for start in rng.sample(list(whole)[:60], 10):
        assert places_from(plan, Cursor(*start, repacking=repacking), 30).items() <= whole.items()


def test_short_epochs_share_a_range_but_the_first_is_planned_alone(tmp_path):
    places = places_from(plan_of(tmp_path, 20), Cursor(), 18 * 20)
    epochs = [sorted({epoch for epoch, _ in its}) for _, its in groupby(places, lambda place: places[place][0])]
    assert epochs == [[0], [1], [2, 3], [4, 5], [6, 7, 8, 9, 10, 11], [12, 13, 14, 15, 16, 17]]


def test_a_users_sampler_is_not_asked_for_later_epochs(tmp_path):
    class Noting:
        def indices(self, epoch):
            asked.add(epoch)
            return [0, 1]

    asked = set()
    places_from(plan_of(tmp_path, 1, sampler=Noting()), Cursor(), 9)
    assert asked == set(range(9))
