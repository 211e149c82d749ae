"""The processes in which contenders run, so that none inherits another's warm caches, threads or memory."""

import multiprocessing
import os
import signal
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, Literal, TypeVar

Returned = TypeVar("Returned")
Process = Literal["forked", "spawned", "ray"]
"""A forked process has made the slow imports already, and a spawned one holds nothing else, so its memory tells.

The contenders that need a Ray share one, in a process that lives on.
"""

_Run = Callable[[Callable[[], Any]], Any]

_QUIET_AND_OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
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


class Processes(ExitStack):
    """Makes calls in processes of each kind. Closing it ends the shared Ray, which the next call would start again."""

    def __init__(self, most_seconds: float | None = None) -> None:
        super().__init__()
        self._open = partial(_open_process, most_seconds=most_seconds)
        self._ray: _Run | None = None

    def run(self, call: Callable[[], Returned], process: Process) -> Returned:
        if process != "ray":
            with self._open(process) as run:
                return run(call)
        if not self._ray:
            run = self.enter_context(self._open("spawned"))
            run(named("loaders.cluster.start_cluster"))  # If this fails, no contender may start a Ray in its own way.
            self._ray = run
            self.callback(setattr, self, "_ray", None)
        return self._ray(call)


def in_fresh_process(call: Callable[[], Returned], process: Process = "forked") -> Returned:
    """The caches on disk are empty too, and nothing calls home, so the tokenizers must have been downloaded."""
    return Processes().run(call, process)


def go_offline() -> None:
    os.environ.update(_QUIET_AND_OFFLINE)


@contextmanager
def on_one_core() -> Iterator[None]:
    """Holds every thread of this process to one core. The threads and processes that it starts inherit that."""

    def allow(cores: set[int]) -> None:
        for thread in Path("/proc/self/task").iterdir():
            with suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread.name), cores)

    allow({min(every := os.sched_getaffinity(0))})
    try:
        yield
    finally:
        allow(every)


def scratch_folder() -> Path:
    """Gives a new folder, which is removed when the contender's process has ended."""
    return Path(tempfile.mkdtemp(dir=os.environ["RAYPIPE_CACHE_DIR"]))


def peak_mib() -> float:
    """This process's peak memory. `getrusage` would include the peak of its parent."""
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


def _call(function: str, *arguments: Any) -> Any:
    module, _, name = function.rpartition(".")
    return getattr(import_module(f"benchmarks.{module}"), name)(*arguments)


@contextmanager
def _open_process(process: Process, most_seconds: float | None) -> Iterator[_Run]:
    context = multiprocessing.get_context("forkserver" if process == "forked" else "spawn")
    context.set_forkserver_preload(["benchmarks.preloaded"])
    with tempfile.TemporaryDirectory() as caches, ProcessPoolExecutor(1, context, _isolate, (caches,)) as pool:
        pid = pool.submit(os.getpid).result()

        def run(call: Callable[[], Any]) -> Any:
            future = pool.submit(call)
            try:
                return future.result(most_seconds)
            finally:
                if not future.done():  # One contender that hangs must not hold up the others.
                    os.kill(pid, signal.SIGKILL)

        yield run


def _isolate(caches: str) -> None:
    go_offline()
    os.environ.update(dict.fromkeys(["RAYPIPE_CACHE_DIR", "HF_DATASETS_CACHE", "LITDATA_CACHE_DIR"], caches))
