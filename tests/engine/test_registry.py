"""A broker's bookkeeping, with no Ray: clients join, read, fall behind, leave and are lost, and calls arrive late."""

import random
from collections import Counter, defaultdict

import pytest

from raypipe.engine.ray_data.registry import FIRST_CLIENT_SECONDS, LINGER_SECONDS, Registry, Request, Wanted


class Work:
    def __init__(self, wanted, before):
        self.key, self.before, self.is_closed = wanted.key, before, False

    def close(self):
        assert not self.is_closed
        self.is_closed = True


class Hub:
    """A registry on a clock of its own. A window's key is its number."""

    def __init__(self):
        self.now, self.started, self.tickets = 0.0, [], Counter()
        self.registry = Registry(lambda: self.now)

    def write(self, client, windows, released=()):
        first = self.tickets[client]
        self.tickets[client] += len(windows)
        wanted = [Wanted(key, n, first + n - 1 if first + n else None) for n, key in enumerate(windows)]
        return Request(client, first, wanted, None, list(released))

    def deliver(self, request):
        assert not self.registry.is_early(request)
        return self.registry.request(request, lambda *given: self.started.append(Work(*given)) or self.started[-1])

    def use(self, client, window):
        """Ask for a window, and give back the one before it."""
        ticket = self.tickets[client]
        (work,) = self.deliver(self.write(client, [window], [ticket - 1] if ticket else []))
        return work

    def wait(self, seconds):
        self.now += seconds
        self.registry.sweep()


@pytest.mark.parametrize("seed", range(50))
def test_under_any_interleaving_clients_get_their_windows_and_nothing_is_left(seed):
    rng, hub = random.Random(seed), Hub()
    registry, places, kept, held, lost, in_flight = hub.registry, {}, {}, defaultdict(dict), set(), []

    def tick():
        hub.wait(0.5)
        if (checked := registry.next_to_check()) and checked[0] in lost:
            registry.leave(checked[0], linger=False)
            held.pop(checked[0], None)

    for number in range(300):
        event = rng.choices(["join", "ask", "deliver", "leave", "lose", "retire", "tick"], [2, 9, 16, 1, 1, 1, 2])[0]
        client = rng.choice(list(places)) if places else None
        if event == "join" or client is None:
            places[name := f"client {number}"], kept[name] = rng.choice([0, 0, 5]), 0
            registry.join(name, "sign of life")
        elif event == "ask":
            windows = range(places[client], places[client] + rng.choice([0, 1, 1, 3]))
            released = range(kept[client], rng.randint(kept[client], max(hub.tickets[client] - 1, kept[client])))
            in_flight.append(hub.write(client, windows, released))
            places[client], kept[client] = windows.stop, released.stop
        elif event == "deliver" and in_flight and not registry.is_early(request := rng.choice(in_flight)):
            in_flight.remove(request)
            if (works := hub.deliver(request)) is None:
                assert request.client not in places
                continue
            assert [work.key for work in works] == [wanted.key for wanted in request.windows]
            held[request.client] |= dict(enumerate(works, request.first_ticket))
            for ticket in request.released:
                del held[request.client][ticket]
        elif event == "leave":
            registry.leave(client, linger=rng.random() < 0.5)
            del places[client]
            held.pop(client, None)
        elif event == "lose":
            lost.add(client)
            del places[client]
        elif event == "retire":
            registry.retire(client)
        elif event == "tick":
            tick()
        assert not any(work.is_closed for its in held.values() for work in its.values())
        assert not (places and registry.is_idle)

    assert all(work.before is None or work.before.key == work.key - 1 for work in hub.started)
    lost.update(places)
    for _ in range(len(lost) + int(2 * LINGER_SECONDS)):
        tick()
    assert registry.is_idle
    assert all(work.is_closed for work in hub.started)


def test_ranks_that_keep_in_step_share_all_work_and_old_windows_go():
    rng, hub = random.Random(0), Hub()
    for window in range(12):
        (work,) = {hub.use(rank, window) for rank in rng.sample("abcde", 5)}
        assert [one for one in hub.started if not one.is_closed] == [work]
    assert len(hub.started) == 12


def test_a_request_that_overtakes_another_waits_for_it_unless_its_client_has_left():
    hub = Hub()
    first, second, third = (hub.write("client", [window]) for window in range(3))
    assert hub.registry.is_early(second)
    assert hub.deliver(first) == [hub.deliver(second)[0].before]
    hub.registry.leave("client", linger=False)
    assert hub.deliver(third) is None
    assert [work.is_closed for work in hub.started] == [True, True]


def test_a_slow_client_has_its_windows_made_again_until_it_catches_up():
    hub = Hub()
    hub.use("slow", 0)
    fast = [hub.use("fast", window) for window in range(4)]
    slow = [hub.use("slow", window) for window in range(1, 4)]
    assert [work in fast for work in slow] == [False, False, True]
    assert hub.use("slow", 4) is hub.use("fast", 4)


def test_a_broker_waits_longer_for_its_first_client_than_after_its_last():
    hub = Hub()
    hub.wait(FIRST_CLIENT_SECONDS)
    assert not hub.registry.is_idle
    hub.wait(LINGER_SECONDS)
    assert hub.registry.is_idle


def test_work_lingers_for_a_loop_that_is_entered_again():
    hub = Hub()
    work = hub.use("first", 0)
    hub.registry.leave("first", linger=True)
    hub.wait(LINGER_SECONDS / 2)
    assert hub.use("second", 0) is work
    hub.registry.leave("second", linger=True)
    hub.wait(LINGER_SECONDS / 2)
    assert not work.is_closed
    hub.wait(LINGER_SECONDS)
    assert work.is_closed


def test_a_window_in_which_a_client_met_an_error_is_not_shared_again():
    hub = Hub()
    failed, other = hub.use("first", 0), hub.use("third", 7)
    assert hub.use("second", 0) is failed
    hub.registry.retire("first")
    hub.registry.leave("first", linger=False)
    assert not failed.is_closed
    again = hub.use("first again", 0)
    assert again is not failed
    hub.use("second", 1)
    assert failed.is_closed
    assert (hub.use("fourth", 0), hub.use("fifth", 7)) == (again, other)
