"""Where this process stands: its rank, its device and its engine. Ray is looked at only if it is imported already."""

import inspect
import logging
import sys
import traceback
from functools import cache
from typing import Literal

from raypipe.engine.base import Engine
from raypipe.engine.local import LocalEngine
from raypipe.errors import ConfigError, DataError
from raypipe.stages.metadata import Metadata
from raypipe.util.arguments import check_choice, check_integer
from raypipe.util.digest import digest
from raypipe.util.process_group import agree, in_process_group

logger = logging.getLogger(__name__)

EngineName = Literal["auto", "ray", "local"]

_agreed: dict[str, list[str]] = {}
"""For each config, the digests of the files that this process has shared with the other ranks, in order."""


def find_rank() -> tuple[int, int]:
    """Find the rank and world size: from Ray Train, else from `torch.distributed`, else 0 of 1."""
    if _in_train_worker():
        context = sys.modules["ray.train"].get_context()
        return context.get_world_rank(), context.get_world_size()
    if in_process_group():
        distributed = sys.modules["torch.distributed"]
        return distributed.get_rank(), distributed.get_world_size()
    return 0, 1


def find_device() -> str:
    if _in_train_worker():
        from ray.train.torch import get_device

        return str(get_device())
    # `get_backend` would say "undefined" of a group for which torch chose the backend.
    return "cuda" if in_process_group() and "nccl" in sys.modules["torch.distributed"].get_backend_config() else "cpu"


def make_engine(
    name: EngineName, world_size: int, parallelism: int | None = None, read_ahead: int | None = None
) -> Engine:
    check_choice("engine", name, EngineName)
    if parallelism is not None:
        check_integer("parallelism", parallelism, least=1)
    if read_ahead is not None:
        check_integer("read_ahead", read_ahead)
    if name == "ray" or (name == "auto" and "ray" in sys.modules and sys.modules["ray"].is_initialized()):
        from raypipe.engine.ray_data.engine import RayEngine

        return RayEngine(parallelism, read_ahead, world_size)
    return LocalEngine(parallelism, read_ahead, world_size)


def check_outside_workers() -> None:
    """A `DataLoader` gives each of its workers a copy of the data set, and makes new copies for each epoch."""
    if (data := sys.modules.get("torch.utils.data")) and data.get_worker_info():
        raise ConfigError(
            "A loader cannot run in a DataLoader's worker, because each worker would deliver the whole stream. "
            "raypipe needs no workers, as it prepares batches in the background. Iterate the loader itself, or set "
            "num_workers=0."
        )


def check_same_files(engine: Engine, metadata: Metadata, world_size: int) -> None:
    """On the local engine each rank lists the files itself, and on both it may make its own objects.

    With different ones, ranks would repeat and miss rows.
    """
    has_objects = any(source.data for source in metadata.config.sources)
    if not (
        (has_objects or isinstance(engine, LocalEngine)) and in_process_group() and 1 < world_size == find_rank()[1]
    ):
        return
    config = digest(metadata.config.model_dump_json())
    found = [(source.fingerprint, source.catalog.blocked_digest) for source in metadata.sources]
    seen, files = _agreed.setdefault(config, []), digest(found)
    if files in seen[-1:]:
        return
    if agree(f"files {config} after {digest(seen)}", files) != files:
        raise DataError(
            "This rank's object has other rows than another rank's, or has them in another order. Give every rank the "
            "whole of it, as the loader takes each rank's share, and give a seed to whatever shuffles it."
            if has_objects
            else "This rank found other files than another rank did. Either the data, its manifest or its blocklist "
            "changed while the run was starting, or the nodes hold different copies. Start again once all ranks see "
            "the same files."
        )
    seen.append(files)


def advise_sharing(engine: Engine, metadata: Metadata, world_size: int) -> None:
    """Only the first rank gives this advice, and only once."""
    rank, ranks = find_rank() if in_process_group() else (0, 1)
    if isinstance(engine, LocalEngine) and metadata.tokenizer_name and min(world_size, ranks) > 1 and rank == 0:
        _say_what_sharing_saves(ranks)


@cache
def _say_what_sharing_saves(ranks: int) -> None:
    logger.warning(
        "Each of the %d ranks reads and tokenizes all of the text. To have that done once for each machine, call "
        "raypipe.init_ray() on every rank after init_process_group, and leave `engine` at auto.",
        ranks,
    )


def refuse_lightning() -> None:
    """Lightning saves a bare loader's state after it has fetched ahead, and has no hook that would tell the loader."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(inspect.currentframe()))
    callers = [name for name in modules if not name.startswith("raypipe.loader.")]
    if any(name.endswith(".loops.fit_loop") for name in callers) and callers[0].endswith(".utilities.combined_loader"):
        raise ConfigError(
            "Lightning fetches ahead, so with a bare loader it would skip a step on each resume. Pass "
            "datamodule=PipelineDataModule(pipeline, eval_pipeline), from raypipe.integrations.lightning."
        )


def _in_train_worker() -> bool:
    if "ray.train" not in sys.modules:
        return False
    try:
        sys.modules["ray.train"].get_context()
    except RuntimeError:
        return False
    return True
