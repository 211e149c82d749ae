"""One Ray with two CPUs serves all these tests, and so does one hub, as each takes seconds to start."""

import os

import pytest
import ray

import raypipe
from tests import spy, writers
from tests.support import pipeline


@pytest.fixture(autouse=True, scope="package")
def local_ray():
    """Its idle workers are kept, and run at the tests' own priority. Ray Train looks at its workers more often."""
    os.environ |= {"RAY_worker_niceness": "0", "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.2"}
    raypipe.init_ray(
        num_cpus=2,
        include_dashboard=False,
        log_to_driver=False,
        runtime_env=spy.RUNTIME_ENV,
        _system_config={"idle_worker_killing_time_threshold_ms": 600_000},
    )
    yield
    ray.shutdown()


@pytest.fixture(scope="package")
def keepers(local_ray):
    """Idle loaders, which keep their hub or relay alive."""
    loaders = {}
    yield loaders
    while loaders:
        loaders.popitem()[1].close()


@pytest.fixture
def keep_warm(keepers, folder):
    """Gives a function that keeps the actor alive with which a rank of two now talks."""

    def keep(name):
        if name not in keepers:
            keepers[name] = pipeline(writers.llmq(folder() / "a.bin", range(9))).loader(rank=0, world_size=2)

    return keep


@pytest.fixture(autouse=True)
def warm_hub(keep_warm):
    keep_warm("hub")
