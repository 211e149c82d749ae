"""A process's place among the ranks of a `DeviceMesh` that get different rows."""

from typing import TYPE_CHECKING

from raypipe.errors import ConfigError

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

_DATA_PARALLEL = "dp", "dp_replicate", "dp_shard", "ddp", "fsdp", "replicate", "shard", "data", "batch"
_MODEL_PARALLEL = "tp", "pp", "cp", "sp", "tensor", "pipeline", "context", "sequence", "model"


def rank_in_mesh(mesh: "DeviceMesh") -> tuple[int, int]:
    """Gives the rank and the world size over the data-parallel dimensions, which are known by their names."""
    from torch.distributed.device_mesh import DeviceMesh

    if not isinstance(mesh, DeviceMesh):
        raise ConfigError(f"mesh takes a DeviceMesh, not a {type(mesh).__name__}.")
    if (coordinate := mesh.get_coordinate()) is None:
        raise ConfigError("This process is not in the mesh. Pass the mesh that it trains in.")
    rank, world_size = 0, 1
    for name, place, size in zip(mesh.mesh_dim_names or [""] * mesh.ndim, coordinate, mesh.shape):
        if name.lower() in _DATA_PARALLEL:
            rank, world_size = rank * size + place, world_size * size
        elif name.lower() not in _MODEL_PARALLEL and size > 1:
            raise ConfigError(
                f"The mesh has a dimension {f'called {name!r}' if name else 'without a name'}, whose ranks may or may "
                f"not need the same rows. In mesh_dim_names, call it one of {', '.join(_DATA_PARALLEL)} for different "
                f"rows, or one of {', '.join(_MODEL_PARALLEL)} for the same. Or pass rank and world_size instead."
            )
    return rank, world_size
