"""Fresh processes, so that no measurement inherits another's warm caches, threads or memory."""

import multiprocessing
import os
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar

Result = TypeVar("Result")

_QUIET_AND_OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
    "TRANSFORMERS_VERBOSITY": "error",
    "LITDATA_DISABLE_VERSION_CHECK": "1",
    "ENABLE_PYGRAIN_PROMETHEUS_TELEMETRY": "false",
    "AWS_EC2_METADATA_DISABLED": "true",
    "RAY_DATA_DISABLE_PROGRESS_BARS": "1",
}


def named(function: str, *arguments: Any) -> "partial[Any]":
    """A call to a function of this package, whose module only the process that makes the call has to import."""
    return partial(_call, function, *arguments)


def in_fresh_process(call: Callable[[], Result]) -> Result:
    """With empty caches on disk too, and with no call home. The tokenizers must have been downloaded."""
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as caches, ProcessPoolExecutor(1, context, _isolate, (caches,)) as pool:
        return pool.submit(call).result()


def peak_mib() -> float:
    """This process's peak memory. `getrusage` would include the peak of its parent."""
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


def _call(function: str, *arguments: Any) -> Any:
    module, _, name = function.rpartition(".")
    return getattr(import_module(f"benchmarks.{module}"), name)(*arguments)


def _isolate(caches: str) -> None:
    os.environ.update(_QUIET_AND_OFFLINE)
    os.environ.update(dict.fromkeys(["RAYPIPE_CACHE_DIR", "HF_DATASETS_CACHE", "LITDATA_CACHE_DIR"], caches))
