"""Taking batches one at a time, with no loop over epochs."""

import pytest

from tests import writers
from tests.support import numbered, pipeline, plain, random_lengths, run


@pytest.fixture
def data(tmp_path):
    return writers.megatron(tmp_path / "a.bin", numbered(random_lengths(21, 8)))


@pytest.mark.parametrize("settings", [{}, {"micro_size": 1}, {"splits": 8, "last": "drop", "global_size": 3}])
def test_next_goes_on_into_the_next_epoch(data, settings):
    source = pipeline(data, **settings)
    expected = run(source, epochs=9)
    with source.loader(engine="local") as loader:
        assert [plain(next(loader)) for _ in expected] == list(map(plain, expected))


def test_next_and_loops_take_turns(data):
    source = pipeline(data, micro_size=1, window_bytes=32)
    expected = run(source, epochs=3)
    with source.loader(engine="local") as loader:
        found = [next(iter(loader)) if number % 3 else next(loader) for number in range(len(expected))]
    assert list(map(plain, found)) == list(map(plain, expected))


def test_next_stops_when_a_mixture_has_run_out(data):
    source = pipeline({"path": data, "weight": 1, "max_passes": 2}, epoch_steps=2, micro_size=2)
    expected = run(source, epochs=20)
    with source.loader(engine="local") as loader:
        assert [plain(next(loader)) for _ in expected] == list(map(plain, expected))
        assert [next(loader, None), next(loader, None)] == [None, None]
