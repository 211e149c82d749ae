import pytest
import ray
from ray.cluster_utils import Cluster

from raypipe.engine.ray_data.start import private_start
from tests import spy


def pytest_itemcollected(item):
    item.add_marker(pytest.mark.drill)


@pytest.fixture
def start_cluster(monkeypatch):
    """Starts Ray nodes on this machine, each given as the options of one node, head first. Gives the cluster."""
    from huggingface_hub.constants import HF_HOME

    monkeypatch.setenv("HF_HOME", HF_HOME)  # The nodes get another home folder.
    clusters = []

    def start(head, *others, connect=True):
        with private_start():
            clusters.append(Cluster(initialize_head=True, head_node_args={"include_dashboard": False} | head))
            clusters[-1].nodes = [clusters[-1].add_node(**options) for options in others]
        if connect:
            ray.init(clusters[-1].address, runtime_env=spy.RUNTIME_ENV, log_to_driver=False)
        return clusters[-1]

    yield start
    ray.shutdown()
    for cluster in clusters:
        cluster.shutdown()
