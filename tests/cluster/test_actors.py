"""When the hub and the relays start and end. These tests come first, as they keep no hub warm."""

import itertools
import threading

import pytest
import ray
from ray._private.internal_api import get_memory_info_reply, get_state_from_address

from raypipe.engine.ray_data.relay import Relay
from tests import spy, writers
from tests.cluster.support import brokers, pretend_two_nodes
from tests.support import eventually, pipeline, plain, run

WINDOWS = {"window_bytes": 2000, "seq_len": 16, "global_size": 6}


@pytest.fixture(autouse=True)
def warm_hub(keepers):
    while keepers:
        keepers.popitem()[1].close()


def used_bytes():
    state = get_state_from_address(ray.get_runtime_context().gcs_address)
    return get_memory_info_reply(state).store_stats.object_store_bytes_used


def test_leaving_a_loop_early_or_dying_leaves_no_actor_thread_or_object(tmp_path):
    source = pipeline(writers.llmq(tmp_path / "a.bin", range(2_000_000)), seq_len=512, window_bytes=2**20)

    @ray.remote(num_cpus=0)
    class Rank:
        def read(self):
            self.batches = iter(source.loader())
            return next(self.batches).step

    loader, seen = source.loader(), []
    for _ in range(20):
        for batch in loader:
            seen.append(batch)
            if len(seen) == 2:  # This process has made the hub, so the hub does not simply die with the other rank.
                assert brokers()
                assert used_bytes() > 500_000
                rank = Rank.remote()
                assert ray.get(rank.read.remote()) == 0
                ray.kill(rank)
            if len(seen) % 2 == 0:
                break
    assert list(map(plain, seen)) == list(map(plain, run(source)[:40]))
    eventually(lambda: not brokers() and used_bytes() < 100_000)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("raypipe")]


def test_the_hub_may_die(tmp_path):
    source = pipeline(spy.corpus(tmp_path, 24), **WINDOWS)
    with source.loader(read_ahead=1) as loader:
        seen = list(itertools.islice(batches := iter(loader), 3))
        assert list(brokers()) == ["hub"]
        ray.kill(ray.get_actor(**brokers()["hub"]))
        seen += batches
    assert list(map(plain, seen)) == list(map(plain, run(source)))


def test_a_relay_and_then_the_hub_may_die_while_files_are_open_and_none_is_left(tmp_path, monkeypatch):
    pretend_two_nodes(monkeypatch)
    source, seen = pipeline({"path": spy.corpus(tmp_path), "stream": True}, **WINDOWS), []
    with source.loader(rank=1, world_size=2, read_ahead=1) as loader:
        batches = iter(loader)
        for victim, progress in ("relay", 0.1), ("hub", 0.5):
            while loader.progress < progress:
                seen.append(next(batches))
            assert sorted(brokers()) == ["hub", "relay"]
            ray.kill(ray.get_actor(**brokers()[victim]))
        seen += batches
    assert list(map(plain, seen)) == list(map(plain, run(source, rank=1, world_size=2)))
    eventually(lambda: not brokers())


def test_a_relay_that_finds_its_hub_dead_before_it_is_started_is_lost_like_any_other():
    ray.kill(hub := ray.remote(num_cpus=0)(Relay).remote(None))
    relay = ray.remote(num_cpus=0)(Relay).remote(hub)
    with pytest.raises(ray.exceptions.RayActorError):
        ray.get(relay.metadata.remote("process", "key", None, None))
