"""Each rank of a mesh is visited in turn, in a process group that sends nothing."""

from contextlib import contextmanager

import pytest
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from raypipe import ConfigError
from tests import writers
from tests.support import numbered, pipeline


@contextmanager
def as_rank(rank, world_size):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=rank, world_size=world_size, store=FakeStore())
    try:
        yield
    finally:
        dist.destroy_process_group()


@pytest.fixture
def source(tmp_path):
    return pipeline(writers.megatron(tmp_path / "a.bin", numbered([5] * 9)))


@pytest.mark.parametrize(
    ("sizes", "ranks"),
    [
        ({"dp": 2, "tp": 3}, [0, 0, 0, 1, 1, 1]),
        ({"pp": 2, "DP": 3}, [0, 1, 2, 0, 1, 2]),
        ({"dp_replicate": 2, "cp": 2, "dp_shard": 2, "ep": 1}, [0, 1, 0, 1, 2, 3, 2, 3]),
        ({"tp": 2}, [0, 0]),
    ],
)
def test_the_data_parallel_dimensions_give_the_rank(source, sizes, ranks):
    for process, rank in enumerate(ranks):
        with as_rank(process, len(ranks)):
            mesh = init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))
            with source.loader(mesh=mesh, engine="local") as loader:
                assert (loader.rank, loader.world_size) == (rank, max(ranks) + 1)


def test_a_mesh_that_does_not_tell_is_refused(source):
    with as_rank(3, 4):
        for message, options in {
            "without a name": {"mesh": init_device_mesh("cpu", (4,))},
            "called 'ep'": {"mesh": init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "ep"))},
            "not in the mesh": {"mesh": DeviceMesh("cpu", [0, 1], mesh_dim_names=("dp",))},
            "either": {"mesh": init_device_mesh("cpu", (4,), mesh_dim_names=("dp",)), "rank": 0},
            "not a tuple": {"mesh": (2, 2)},
        }.items():
            with pytest.raises(ConfigError, match=message):
                source.loader(**options)
