"""One private Ray for all of a job's ranks on this machine.

It runs under a process of its own, the keeper, so that any rank may end first. Ranks find it through a folder, and tell
that they are alive by locks on a file in it, which the system releases however a process ends. No rank waits for
another, so it does no harm if only some of them come.
"""

import atexit
import fcntl
import json
import os
import pickle
import subprocess
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import ray

_IN_USE, _RANKS, _KEEPER, _STARTING = range(4)
"""The bytes that are locked. Ranks share the first two: the keeper waits for one, and they count by the other."""
_KEEPER_CODE = "from raypipe.engine.ray_data.start import keep_ray; keep_ray()"
_keepers: list[subprocess.Popen[bytes]] = []
"""Held, or their output would be closed while they run."""


def find_or_start(folder: Path, options: dict[str, Any]) -> tuple[str, str]:
    """Ray's address and token. It runs until this process, and every other that has called this, has ended."""
    for byte in _IN_USE, _RANKS:
        _lock(folder, byte, fcntl.LOCK_SH)
    _lock(folder, _STARTING, fcntl.LOCK_EX)
    try:
        if _is_free(folder, _KEEPER):
            _start_keeper(folder, options)
        address, token = json.loads((folder / "ray.json").read_text())
    finally:
        _lock(folder, _STARTING, fcntl.LOCK_UN)
    atexit.unregister(_leave)
    atexit.register(_leave, folder, os.getpid())
    return address, token


def serve(folder: Path, address: str, token: str) -> None:
    """The keeper's side. It returns once no rank is left."""
    _lock(folder, _KEEPER, fcntl.LOCK_EX)
    (folder / "ray.json").write_text(json.dumps([address, token]))
    try:
        print("started", flush=True)
        _lock(folder, _IN_USE, fcntl.LOCK_EX)
    finally:
        (folder / "ray.json").unlink()


def _start_keeper(folder: Path, options: dict[str, Any]) -> None:
    # In a session of its own, as torchrun ends the whole process group of a rank, while others may still be saving.
    keeper = subprocess.Popen(
        [sys.executable, "-P", "-c", _KEEPER_CODE],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        start_new_session=True,
    )
    assert keeper.stdin
    assert keeper.stdout
    with keeper.stdin:
        pickle.dump((folder, options), keeper.stdin)
    if b"started\n" not in keeper.stdout:
        raise RuntimeError("Ray did not start on this machine. Its own error is printed above.")
    _keepers.append(keeper)


def _leave(folder: Path, process: int) -> None:
    """The last rank waits for the keeper, so that nothing is running once the job has ended."""
    if os.getpid() != process:
        return
    ray.shutdown()
    _lock(folder, _RANKS, fcntl.LOCK_UN)
    is_last = _is_free(folder, _RANKS)
    _lock(folder, _IN_USE, fcntl.LOCK_UN)
    if is_last:
        _lock(folder, _KEEPER, fcntl.LOCK_SH)


def _is_free(folder: Path, byte: int) -> bool:
    with suppress(BlockingIOError, PermissionError):
        _lock(folder, byte, fcntl.LOCK_EX | fcntl.LOCK_NB)
        _lock(folder, byte, fcntl.LOCK_UN)
        return True
    return False


def _lock(folder: Path, byte: int, operation: int) -> None:
    fcntl.lockf(_lock_file(folder), operation, 1, byte)


@cache
def _lock_file(folder: Path) -> int:
    """It is never closed, as that would release all of this process's locks."""
    return os.open(folder / "locks", os.O_RDWR | os.O_CREAT)
