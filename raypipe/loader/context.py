"""Where this process stands: its rank, its device and its engine. Ray is looked at only if it is imported already."""

import sys
from typing import Literal

from raypipe.engine.base import Engine
from raypipe.engine.local import LocalEngine
from raypipe.util.arguments import check_choice, check_integer

EngineName = Literal["auto", "ray", "local"]


def find_rank() -> tuple[int, int]:
    """The rank and world size: from Ray Train, else from `torch.distributed`, else 0 of 1."""
    if _in_train_worker():
        context = sys.modules["ray.train"].get_context()
        return context.get_world_rank(), context.get_world_size()
    if _in_process_group():
        distributed = sys.modules["torch.distributed"]
        return distributed.get_rank(), distributed.get_world_size()
    return 0, 1


def find_device() -> str:
    if _in_train_worker():
        from ray.train.torch import get_device

        return str(get_device())
    return "cuda" if _in_process_group() and "nccl" in sys.modules["torch.distributed"].get_backend() else "cpu"


def make_engine(
    name: EngineName, world_size: int, parallelism: int | None = None, read_ahead: int | None = None
) -> Engine:
    check_choice("engine", name, EngineName)
    if parallelism is not None:
        check_integer("parallelism", parallelism, least=1)
    if read_ahead is not None:
        check_integer("read_ahead", read_ahead)
    if name == "ray" or (name == "auto" and "ray" in sys.modules and sys.modules["ray"].is_initialized()):
        from raypipe.engine.ray_data.reader import RayEngine

        return RayEngine(parallelism, read_ahead, world_size)
    return LocalEngine(parallelism, read_ahead)


def _in_train_worker() -> bool:
    if "ray.train" not in sys.modules:
        return False
    try:
        sys.modules["ray.train"].get_context()
    except RuntimeError:
        return False
    return True


def _in_process_group() -> bool:
    distributed = sys.modules.get("torch.distributed")
    return distributed is not None and distributed.is_available() and distributed.is_initialized()
