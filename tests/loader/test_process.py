"""The loader inside a real process: with signals, forks and other threads."""

import os
import sys
import threading
import warnings

import pytest
import torch

import raypipe
from tests import writers
from tests.support import numbered, pipeline, plain, python, random_lengths, run


@pytest.fixture(scope="module")
def data(folder):
    return writers.parquet(folder() / "a.parquet", 10, input_ids=numbered(random_lengths(600, 8)))


def finishes(scenario, *arguments):
    """Runs a scenario of `tests/interrupts.py` in a process of its own, which must also exit."""
    return python("-m", "tests.interrupts", scenario, *arguments, timeout=280)


@pytest.mark.slow
def test_an_interrupt_at_any_point_arrives_as_itself_and_costs_no_batch(tmp_path):
    assert int(finishes("everywhere", tmp_path)) > 1000


@pytest.mark.slow
def test_real_signals_arrive_as_themselves_and_a_handler_can_save_a_state(tmp_path):
    assert int(finishes("signals", tmp_path)) == 200


class Batches(torch.utils.data.IterableDataset):
    def __init__(self, make_loader):
        self.make_loader = make_loader

    def __iter__(self):
        return iter(self.make_loader())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("is_made_in_worker", [True, False])
def test_a_dataloaders_workers_are_refused(data, is_made_in_worker):
    source = pipeline(data)
    loader = source.loader(engine="local")
    batches = Batches(lambda: source.loader(engine="local") if is_made_in_worker else loader)
    workers = iter(torch.utils.data.DataLoader(batches, batch_size=None, num_workers=2, timeout=120))
    for _ in range(2):
        with pytest.raises(raypipe.ConfigError, match="needs no workers"):
            next(workers)
    assert not list(workers)
    assert len(list(torch.utils.data.DataLoader(batches, batch_size=None))) == len(run(source))


def passes_in_a_fork(check):
    with warnings.catch_warnings(action="ignore"):
        child = torch.multiprocessing.get_context("fork").Process(target=check)
        child.start()
    child.join(120)
    child.kill()
    return child.exitcode == os.EX_OK


def test_a_forked_child_is_refused_a_loader_that_is_in_use_and_the_parent_goes_on(data):
    source = pipeline(data, window_bytes=400)
    expected = list(map(plain, run(source)))
    with source.loader(engine="local") as loader:
        first = next(batches := iter(loader))

        def check():
            for use in lambda: next(batches), lambda: list(loader), lambda: loader.seek(10**4):
                with pytest.raises(raypipe.ConfigError, match="forked"):
                    use()
            assert loader.state_dict()["position"]["step"] == 1
            loader.close()

        assert passes_in_a_fork(check)
        assert list(map(plain, [first, *batches])) == expected


def test_a_forked_child_may_use_a_loader_that_has_not_started(data):
    source = pipeline(data, window_bytes=400)
    expected, loader = list(map(plain, run(source))), source.loader(engine="local")

    def check():
        assert list(map(plain, loader)) == expected

    assert passes_in_a_fork(check)


@pytest.mark.parametrize("is_mixture", [False, True])
def test_metrics_and_stats_may_be_read_at_any_point_of_a_step(data, is_mixture):
    sources = [{"path": data, "name": name, "weight": 1} for name in "ab"] if is_mixture else data
    source = pipeline(sources, window_bytes=400, global_size=16, **{"epoch_steps": 50} if is_mixture else {})
    with source.loader(engine="local") as loader:
        batches = iter(loader)
        next(batches)

        def step_in_between(frame, event, argument):
            """Does what a switch of threads could do after each line of the reading."""
            if frame.f_globals["__name__"].startswith("raypipe"):
                (thread := threading.Thread(target=lambda: next(batches, None) or loader.close())).start()
                thread.join()
                return step_in_between
            return None

        for _ in range(4):
            batches, before = iter(loader), loader.step
            sys.settrace(step_in_between)
            try:
                metrics, stats = loader.metrics(), loader.stats()
            finally:
                sys.settrace(None)
            assert before <= metrics["step"] <= stats["batches"] <= loader.step > before
