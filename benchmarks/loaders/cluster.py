"""The one way in which the benchmark starts Ray, for raypipe and for stock Ray Data alike."""

import logging

import ray.data

import raypipe


def start_cluster() -> None:
    """Starts a Ray that talks to this machine only."""
    raypipe.init_ray(
        address="local",
        include_dashboard=False,
        log_to_driver=False,
        logging_level=logging.ERROR,
        _system_config={"idle_worker_killing_time_threshold_ms": 600_000},
    )
    context = ray.data.DataContext.get_current()
    context.print_on_execution_start = context.enable_progress_bars = False
    for name in "ray.data", "ray.train":
        logging.getLogger(name).setLevel(logging.ERROR)
