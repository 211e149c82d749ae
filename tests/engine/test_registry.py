"""The hub's bookkeeping, with no Ray: readers join, read, fall behind, leave and are lost, and calls arrive late."""

import itertools
import random

import pytest

from raypipe.engine.ray_data.registry import FIRST_READER_SECONDS, LINGER_SECONDS, Holder, Registry

WINDOWS = 12


class Execution:
    """Has the windows from `first_kept` up to `wanted`, as the real one does."""

    def __init__(self, range_id, first):
        self.range_id, self.first_kept, self.wanted, self.worked, self.is_closed = range_id, first, first, 0, False

    def want(self, windows):
        assert not self.is_closed
        assert self.first_kept <= windows.start
        self.worked += max(windows.stop - self.wanted, 0)
        self.wanted = max(self.wanted, windows.stop)
        return self, windows

    def forget_before(self, window):
        assert self.first_kept <= window <= self.wanted
        self.first_kept = window

    def close(self):
        assert not self.is_closed
        self.is_closed = True


class Hub:
    def __init__(self):
        self.now, self.started = 0.0, []
        self.registry = Registry(lambda: self.now)

    def request(self, reader, window, range_id="a", first=None, count=1):
        first = window if first is None else first

        def start():
            self.started.append(Execution(range_id, first))
            return self.started[-1]

        had_one, before = self.registry.has_execution(range_id, first, window), len(self.started)
        answer = self.registry.request(Holder(reader, 0), range_id, first, range(window, window + count), start)
        assert len(self.started) - before == (answer is not None and not had_one)
        return answer

    def use(self, reader, window):
        execution, _ = self.request(reader, window)
        self.registry.reach(Holder(reader, 0), "a", window)
        return execution

    def wait(self, seconds):
        self.now += seconds
        self.registry.sweep()


@pytest.mark.parametrize("seed", range(200))
def test_under_any_interleaving_readers_get_their_windows_and_nothing_is_left(seed):
    rng, hub = random.Random(seed), Hub()
    registry, places, holding, lost, gone, in_flight = hub.registry, {}, {}, set(), [], []

    def tick():
        hub.wait(0.5)
        if (checked := registry.next_to_check()) and checked[0] in lost:
            registry.leave(checked[0], linger=False)

    for number in range(300):
        event = rng.choices(["join", "read", "deliver", "leave", "lose", "late", "tick"], [2, 14, 8, 1, 1, 1, 2])[0]
        # The first readers are fast, and the last ones slow.
        reader = rng.choices(list(places), [0.5**rank for rank in range(len(places))])[0] if places else None
        if event == "join" or reader is None:
            places[name := f"reader {number}"] = rng.choice("ab"), rng.choice([0, 0, rng.randrange(WINDOWS)])
            registry.join(name, "sign of life")
        elif event == "read":
            range_id, window = places[reader]
            stop = min(window + rng.choice([1, 1, 2, 5]), WINDOWS)
            execution, given = hub.request(reader, window, range_id, count=stop - window)
            assert (execution.range_id, given) == (range_id, range(window, stop))
            in_flight.append((registry.reach, Holder(reader, 0), range_id, window))
            holding[reader], places[reader] = execution, (range_id, stop)
            if stop == WINDOWS:
                in_flight.append((registry.release, Holder(reader, 0), range_id))
                places[reader] = range_id + "+", 0
                del holding[reader]
        elif event == "deliver" and in_flight:
            call, *arguments = in_flight.pop(rng.randrange(len(in_flight)))
            call(*arguments)
        elif event in ("leave", "lose"):
            del places[reader]
            holding.pop(reader, None)
            if event == "lose":
                lost.add(reader)
            else:
                registry.leave(reader, linger=rng.random() < 0.5)
                gone.append(reader)
        elif event == "late" and gone:
            registry.join(reader := rng.choice(gone), "sign of life")
            assert hub.request(reader, rng.randrange(WINDOWS)) is None
        elif event == "tick":
            tick()
        assert not any(execution.is_closed for execution in holding.values())
        assert set(registry.executions) == {execution for execution in hub.started if not execution.is_closed}
        assert not (places and registry.is_idle)

    lost.update(places)
    for _ in range(len(lost) + int(2 * LINGER_SECONDS)):
        tick()
    assert registry.is_idle
    assert all(execution.is_closed for execution in hub.started)


@pytest.mark.parametrize("seed", range(10))
def test_ranks_that_keep_in_step_share_all_work_and_old_windows_go(seed):
    rng, hub, ranks = random.Random(seed), Hub(), list("abcde")
    for window in range(WINDOWS):
        (execution,) = {hub.use(rank, window) for rank in rng.sample(ranks, len(ranks))}
        assert execution.first_kept == window
    assert [execution.worked for execution in hub.started] == [WINDOWS]


@pytest.mark.parametrize("arrivals", list(itertools.permutations([3, 4, 5])))
def test_windows_that_are_asked_for_together_meet_in_one_execution_in_any_order(arrivals):
    hub = Hub()
    (execution,) = {hub.request("reader", window, first=3)[0] for window in arrivals}
    hub.wait(LINGER_SECONDS)
    assert (execution.is_closed, execution.worked) == (False, 3)


def test_a_slow_reader_gets_its_own_execution_and_lets_go_of_the_shared_one():
    hub = Hub()
    shared = hub.use("slow", 0)
    assert [hub.use("fast", window) for window in range(4)] == [shared] * 4
    own = hub.use("slow", 1)
    hub.registry.leave("fast", linger=False)
    assert (own is shared, shared.is_closed, own.is_closed) == (False, True, False)


def test_a_reader_that_catches_up_rejoins_at_once_and_keeps_what_it_had_asked_for():
    hub = Hub()
    (shared,) = {hub.use("fast", window) for window in range(6)}
    (own,) = {hub.request("slow", window, first=3)[0] for window in (3, 4)}
    assert hub.request("slow", 5)[0] is shared is not own
    for window in 3, 4, 5:
        hub.wait(0)
        assert not own.is_closed
        hub.registry.reach(Holder("slow", 0), "a", window)
    hub.wait(0)
    assert (own.is_closed, own.worked) == (True, 2)
    assert hub.use("slow", 6) is hub.use("fast", 6) is shared


def test_a_reader_that_was_overtaken_takes_the_windows_that_are_made_already():
    hub = Hub()
    (first,) = {hub.use("early", window) for window in range(4)}
    (second,) = {hub.request("late", window)[0] for window in range(2, 3)}
    assert [hub.request("late", window, first=2)[0] for window in (5, 4)] == [second] * 2
    assert hub.request("early", 4)[0] is second
    assert first.worked == 4


def test_a_broker_waits_longer_for_its_first_reader_than_after_its_last():
    hub = Hub()
    hub.wait(FIRST_READER_SECONDS)
    assert not hub.registry.is_idle
    hub.wait(LINGER_SECONDS)
    assert hub.registry.is_idle


def test_work_lingers_for_a_loop_that_is_entered_again():
    hub = Hub()
    execution = hub.use("first", 0)
    hub.registry.leave("first", linger=True)
    hub.wait(LINGER_SECONDS / 2)
    assert hub.use("second", 1) is execution
    hub.registry.leave("second", linger=True)
    hub.wait(LINGER_SECONDS)
    assert execution.is_closed


def test_an_execution_in_which_a_reader_met_an_error_is_not_shared_again():
    hub = Hub()
    failed, other = hub.use("first", 0), hub.request("third", 0, "b")[0]
    assert hub.use("second", 0) is failed
    hub.registry.retire("first")
    hub.registry.leave("first", linger=True)
    assert not failed.is_closed
    again = hub.use("first again", 0)
    assert again is not failed
    assert hub.use("second", 1) is again
    assert hub.request("fourth", 0, "b")[0] is other
    hub.wait(LINGER_SECONDS)
    assert failed.is_closed
