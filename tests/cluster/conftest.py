import pytest
import ray

import raypipe
from tests import spy


@pytest.fixture(autouse=True, scope="package")
def local_ray():
    """One Ray with two CPUs for all these tests. Its idle workers are kept, as starting one takes seconds."""
    raypipe.init_ray(
        num_cpus=2,
        include_dashboard=False,
        log_to_driver=False,
        runtime_env=spy.RUNTIME_ENV,
        _system_config={"idle_worker_killing_time_threshold_ms": 600_000},
    )
    yield
    ray.shutdown()
