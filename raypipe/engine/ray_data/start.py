"""Connecting to Ray, or starting one that talks to this machine only."""

import os
import pickle
import secrets
import socket
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import ray
from ray._private import ray_constants

from raypipe.engine.ray_data import machine
from raypipe.util.process_group import agree, in_process_group

_PRIVATE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "off",
    "RAY_DATA_USAGE_DISABLED": "1",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Off means: listen on loopback, on any system.
}
_DRIVER_OPTIONS = {
    *("configure_logging", "log_to_driver", "logging_config", "logging_format", "logging_level"),
    *("ignore_reinit_error", "job_config", "namespace", "runtime_env"),
}
"""The options of `ray.init` that are for the process that connects. The others are for the Ray that it starts."""
_job_names: dict[str, str] = {}
"""The names by worker id. Under torchrun each rank is a Ray job of its own, so they need a common one."""


def init_ray(**options: Any) -> None:
    """Make Ray ready, unless it is. `options` go to `ray.init`.

    With `RAY_ADDRESS` set, as under `ray job submit`, this connects to that cluster. Otherwise it starts a Ray that
    listens on loopback and contacts nothing outside the machine. The ranks of a `torch.distributed` process group
    share one for each machine, and their loaders share their work.
    """
    if ray.is_initialized():
        return
    if (address := options.pop("address", None) or os.environ.get("RAY_ADDRESS") or "local") != "local":
        ray.init(address, **options)
    elif in_process_group():
        _join_machine(options)
    else:
        _init_private("local", options)
    if in_process_group():
        _job_names[ray.get_runtime_context().get_worker_id()] = agree("job", secrets.token_hex(8))


def job_name() -> str:
    """Give a name that is equal for the processes whose loaders share their work."""
    context = ray.get_runtime_context()
    return _job_names.get(context.get_worker_id()) or context.get_job_id()


def keep_ray() -> None:
    """This is all that the keeper of `machine.py` does."""
    folder, options = pickle.load(sys.stdin.buffer)
    _init_private("local", options | {"log_to_driver": False})
    try:
        machine.serve(folder, str(ray.get_runtime_context().gcs_address), os.environ["RAY_AUTH_TOKEN"])
    finally:
        ray.shutdown()
        with suppress(ChildProcessError):  # Ray's processes are the keeper's only children, and must have ended.
            while True:
                os.wait()


def _join_machine(options: dict[str, Any]) -> None:
    own = tempfile.mkdtemp(prefix="raypipe-ranks-")  # Only this user can read the token in it.
    place = os.stat(tempfile.gettempdir())  # Containers may share a host name, and not this folder.
    if (folder := agree(f"folder {socket.gethostname()} {place.st_dev} {place.st_ino}", own)) != own:
        os.rmdir(own)
    for_ray = {name: value for name, value in options.items() if name not in _DRIVER_OPTIONS}
    address, os.environ["RAY_AUTH_TOKEN"] = machine.find_or_start(Path(folder), for_ray)
    _init_private(address, {name: options[name] for name in options.keys() - for_ray})


def _init_private(address: str, options: dict[str, Any]) -> None:
    options = dict(options)
    runtime_env = options["runtime_env"] = dict(options.get("runtime_env") or {})
    runtime_env["env_vars"] = {"HOME": str(Path.home())} | runtime_env.get("env_vars", {})
    runtime_env.setdefault("worker_process_setup_hook", f"{__name__}.{name_own_ray.__name__}")
    with private_start():
        ray.init(address, **options)


def name_own_ray() -> None:
    """Each worker calls this as it starts, unless the user has a `worker_process_setup_hook` of their own.

    Ray Train asks whether its controller is alive without saying which Ray it means. With another Ray on the machine,
    that would fail, or the other one would answer.
    """
    os.environ["RAY_ADDRESS"] = str(ray.get_runtime_context().gcs_address)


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
