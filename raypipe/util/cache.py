"""A disposable cache on local disk, for what is slow to learn. Deleting it costs time and nothing else."""

import json
import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from raypipe.util.digest import digest

_VERSION = 3


def recall(key: object) -> Any:
    """What was remembered under a key, or None."""
    try:
        check, value = json.loads(_path(key).read_bytes())
    except (OSError, ValueError, TypeError):
        return None
    return value if check == digest(value) else None


def remember(key: object, value: object) -> None:
    """A write that fails or is cut short is harmless, as `recall` checks what it reads."""
    with suppress(OSError):
        _path(key).parent.mkdir(parents=True, exist_ok=True)
        _path(key).write_text(json.dumps([digest(value), value]))


def cached(key: object, compute: Callable[[], Any]) -> Any:
    """`compute()`, which must give JSON values. Ranks that share a machine wait for whichever started first."""
    return update(key, lambda known: compute() if known is None else known)


def update(key: object, change: Callable[[Any], Any]) -> Any:
    """Remembers and gives what `change` makes of the value under a key, or of None. Processes take turns at it."""
    with ExitStack() as stack:
        with suppress(OSError):
            stack.enter_context(FileLock(_path(key).with_suffix(".lock")))
        if (value := change(known := recall(key))) != known:
            remember(key, value)
        return value


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "raypipe"
    return Path(os.environ.get("RAYPIPE_CACHE_DIR") or default).expanduser()


def _path(key: object) -> Path:
    return cache_folder() / f"{digest(_VERSION, key)}.json"
