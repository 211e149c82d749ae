"""Connecting to Ray, or starting one that talks to this machine only."""

import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ray
from ray._private import ray_constants

_PRIVATE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "off",
    "RAY_DATA_USAGE_DISABLED": "1",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Off means: listen on loopback, on any system.
}


def init_ray(**options: Any) -> None:
    """Make Ray ready, unless it is. `options` go to `ray.init`.

    With `RAY_ADDRESS` set, as under `ray job submit`, this connects to that cluster. Otherwise it starts a Ray that
    listens on loopback and contacts nothing outside the machine.
    """
    if ray.is_initialized():
        return
    if (address := options.pop("address", None) or os.environ.get("RAY_ADDRESS") or "local") != "local":
        ray.init(address, **options)
        return
    runtime_env = dict(options.pop("runtime_env", None) or {})
    runtime_env["env_vars"] = {"HOME": str(Path.home())} | runtime_env.get("env_vars", {})
    with private_start():
        ray.init("local", runtime_env=runtime_env, **options)


def job_name() -> str:
    return ray.get_runtime_context().get_job_id()


@contextmanager
def private_start() -> Iterator[None]:
    """Ray processes that start inside this stay on loopback.

    Even with usage statistics off, a Ray head asks cloud metadata addresses where it runs, unless its home folder
    holds a cluster config. The real one belongs to the cluster launcher, so the head gets a home of its own.
    """
    home = Path(tempfile.mkdtemp(prefix="raypipe-home-"))  # The head reads it some time after it starts.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    os.environ.update(_PRIVATE)
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    ray_constants.ENABLE_RAY_CLUSTER = False  # Ray read the variable when it was imported.
    real_home, os.environ["HOME"] = str(Path.home()), str(home)
    try:
        yield
    finally:
        os.environ["HOME"] = real_home
