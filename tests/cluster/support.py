import ray

from raypipe.engine.ray_data import link, prefetcher, tree
from tests.support import plain, run


def brokers():
    """The name and namespace of the hub and of any relay, under "hub" and "relay"."""
    named = [actor for actor in ray.util.list_named_actors(all_namespaces=True) if actor["namespace"] == tree.NAMESPACE]
    return {actor["name"].split("-")[0]: actor for actor in named}


def pretend_two_nodes(monkeypatch):
    """Loaders of several ranks then use a relay and slabs, however small."""
    monkeypatch.setattr(link, "live_nodes", lambda: {"this", "another"})
    monkeypatch.setattr(prefetcher, "_LEAST_SLAB_BYTES", 1)


def same_on_both_engines(source, **options):
    expected = list(map(plain, run(source, **options)))
    assert expected
    assert list(map(plain, run(source, engine="ray", **options))) == expected
