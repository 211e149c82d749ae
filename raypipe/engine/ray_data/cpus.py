"""Whether data tasks should reserve CPUs.

Reserving one sends a task to a node with room, and lets the autoscaler see the demand. But if trainers hold every CPU,
such a task never runs, and Ray says nothing.
"""

import time
from typing import Any

import ray
from ray.util import placement_group_table

_SETTLING_SECONDS = 10.0
"""How long Ray may go on counting the CPU of a finished task as taken."""
_PATIENCE_SECONDS = 30.0
"""How long a task may take to start, since a new worker holds its CPU while it loads."""


class CpuMonitor:
    def __init__(self) -> None:
        self._used_at = -_SETTLING_SECONDS

    def note_use(self) -> None:
        self._used_at = time.monotonic()

    def note_starvation(self) -> None:
        """The CPUs that are taken are not held by our own tasks after all."""
        self._used_at = -_SETTLING_SECONDS

    def has_spare(self) -> bool:
        were_ours = time.monotonic() - self._used_at < _SETTLING_SECONDS
        return _count_free() >= 1 or (were_ours and _count_unreserved() >= 1)

    def is_starved(self, waited: float) -> bool:
        """Tell whether a task that has not started after so many seconds should go without."""
        return waited > 1 and _count_free() < 1 and (waited > _PATIENCE_SECONDS or _count_unreserved() < 1)


monitor = CpuMonitor()
"""All executions of the hub share this one."""


def placement(num_cpus: int) -> dict[str, Any]:
    """Give a data task's options. One that reserves no CPU still keeps off a head that was given none, if it can."""
    nodes = [node for node in ray.nodes() if node["Alive"]] if not num_cpus else []
    closed = [node["NodeID"] for node in nodes if not node["Resources"].get("CPU")]
    if not 0 < len(closed) < len(nodes):
        return {"num_cpus": num_cpus}
    selector = {"ray.io/node-id": f"!in({','.join(sorted(closed))})"}
    return {"num_cpus": num_cpus, "label_selector": selector, "fallback_strategy": [{"label_selector": {}}]}


def _count_free() -> float:
    return ray.available_resources().get("CPU", 0)


def _count_unreserved() -> float:
    """Count the CPUs outside placement groups, which is where trainers live."""
    groups = [group for group in placement_group_table().values() if group["state"] == "CREATED"]
    reserved = sum(bundle.get("CPU", 0) for group in groups for bundle in group["bundles"].values())
    return ray.cluster_resources().get("CPU", 0) - reserved
