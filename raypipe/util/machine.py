"""How many cores and how much memory this process can count on."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

_RANK_VARIABLES = "LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_NTASKS_PER_NODE"
_USUAL_RANKS = 8
"""The most ranks that a machine is assumed to run, if their launcher does not give the number."""

_sharing: list[None] = []
"""This list has an entry for each thread that is inside `sharing_cores`."""


def count_local_ranks(world_size: int = 1) -> int:
    """Gives the number of ranks on this machine, from the launcher's variables or else from the world size."""
    told = (int(value) for name in _RANK_VARIABLES if (value := os.environ.get(name, "")).isdecimal())
    return next(told, min(world_size, _USUAL_RANKS)) or 1


def count_cores(ranks: int = 1) -> int:
    """Gives the cores for one of a machine's `ranks`.

    The ranks divide the machine's cores, or a container's quota. A rank gets no more than its CPU affinity allows.
    """
    shared = min(os.cpu_count() or 1, own_limits()[0])
    bound = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else shared
    return math.ceil(min(bound, shared / ranks))


def count_memory(ranks: int = 1) -> float:
    """Gives the bytes of memory for one of a machine's `ranks`."""
    return min(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), own_limits()[1]) / ranks


@contextmanager
def sharing_cores() -> Iterator[None]:
    """Counts the caller among the tasks between which `spare_cores` divides the cores."""
    _sharing.append(None)
    try:
        yield
    finally:
        _sharing.pop()


def spare_cores() -> int:
    """Gives the caller's share of the cores, so that tasks that run side by side do not each start a thread for all."""
    return max(count_cores(count_local_ranks()) // max(len(_sharing), 1), 1)


def read_limits(membership: Path, root: Path) -> tuple[float, float]:
    """Gives the cores and the bytes that control groups of version 1 or 2 allow. A parent's limit holds too."""
    cores = memory = math.inf
    for controllers, group in (entry.split(":", 2)[1:] for entry in _words(membership) if entry.count(":") > 1):
        own = Path(group.lstrip("/"))
        for folder in (root / controllers / part for part in (own, *own.parents)):
            quota = _words(folder / "cpu.max") or _words(folder / "cpu.cfs_quota_us", folder / "cpu.cfs_period_us")
            if len(quota) == 2 and quota[0].isdecimal():
                cores = min(cores, int(quota[0]) / int(quota[1]))
            for limit in filter(str.isdecimal, _words(folder / "memory.max", folder / "memory.limit_in_bytes")):
                memory = min(memory, int(limit))
    return cores, memory


@cache
def own_limits() -> tuple[float, float]:
    return read_limits(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))


def _words(*files: Path) -> list[str]:
    words = []
    for file in files:
        with suppress(OSError):
            words += file.read_text(errors="replace").split()
    return words
