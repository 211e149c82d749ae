import random
from collections import Counter
from itertools import pairwise

from raypipe.engine.ray_data.tree import path_to_hub


def test_on_2048_nodes_no_actor_has_more_than_a_hundred_relays_below_it():
    rng = random.Random(0)
    paths = [path_to_hub(f"{rng.getrandbits(224):056x}", 16_384, 2048) for _ in range(2048)]
    links = {link for path in paths for link in pairwise(path)}
    assert {path[-1] for path in paths} == {"hub"}
    assert max(Counter(parent for _, parent in links).values()) < 100


def test_only_ranks_on_several_nodes_need_relays():
    assert path_to_hub("a", 8, 1) == path_to_hub("a", 1, 4) == ["hub"]
    assert path_to_hub("a", 8, 2) == ["relay-a", "hub"]
