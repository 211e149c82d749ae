from contextlib import ExitStack, contextmanager

import pytest
import ray
from ray.cluster_utils import Cluster

from raypipe.engine.ray_data.start import private_start
from tests import spy

QUICK_RAY = {
    # Ray takes a node for dead after five failed checks, which are otherwise three seconds apart.
    "RAY_health_check_initial_delay_ms": "1000",
    "RAY_health_check_period_ms": "500",
    # A worker takes seconds to start, so none is started in vain or ended for being idle.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_idle_worker_killing_time_threshold_ms": "600000",
}


def pytest_itemcollected(item):
    item.add_marker(pytest.mark.drill)


@contextmanager
def running_cluster(head, *others):
    """Runs Ray nodes on this machine. Each is given as the options of one node, and the head comes first."""
    from huggingface_hub.constants import HF_HOME

    with ExitStack() as stack:
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        for name, value in (QUICK_RAY | {"HF_HOME": HF_HOME}).items():  # The nodes get another home.
            patch.setenv(name, value)
        with private_start():
            cluster = Cluster(initialize_head=True, head_node_args={"include_dashboard": False} | head)
            stack.callback(cluster.shutdown)
            cluster.nodes = [cluster.add_node(**options) for options in others]
        stack.callback(ray.shutdown)
        yield cluster


@pytest.fixture
def start_cluster():
    """Gives a function that starts a cluster for one test. It takes the arguments of `running_cluster`."""

    def start(head, *others, connect=True):
        cluster = stack.enter_context(running_cluster(head, *others))
        if connect:
            ray.init(cluster.address, runtime_env=spy.RUNTIME_ENV, log_to_driver=False)
        return cluster

    with ExitStack() as stack:
        yield start
