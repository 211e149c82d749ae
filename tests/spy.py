"""A file system that reads local files under `spy://`, notes who reads them, and can delay or kill the reader."""

import io
import json
import os
import random
import sys
import time
from pathlib import Path
from typing import NamedTuple

import fsspec
from fsspec.implementations.local import LocalFileSystem

from tests import writers


class SpyFileSystem(LocalFileSystem):
    protocol = "spy"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("spy://"))

    def _open(self, path, *arguments, **options):
        folder, ray = Path(path).parent, sys.modules.get("ray")
        context = ray.get_runtime_context() if ray and ray.is_initialized() else None
        in_task = bool(context and context.worker.mode == ray.WORKER_MODE and not context.get_actor_id())
        note = {"file": Path(path).name, "pid": os.getpid(), "in_task": in_task}
        if in_task:
            threads = [os.environ.get(name) for name in ("RAYON_NUM_THREADS", "FASTOKENS_BPE_THREADS")]
            note |= {
                "node": context.get_node_id(),
                "cpus": context.get_assigned_resources().get("CPU", 0),
                "threads": threads,
            }
        with (folder / "_reads").open("a") as log:
            log.write(json.dumps(note) + "\n")
        if not in_task and (folder / "_slow").exists():
            time.sleep(0.25)
        if in_task and (folder / "_jitter").exists():
            time.sleep(random.random() / 30)
        if in_task and (trap := folder / f"_kill {Path(path).name}").exists():
            trap.unlink()
            os._exit(1)
        if in_task and (folder / f"_kill always {Path(path).name}").exists():
            os._exit(1)
        while in_task and (folder / "_hold").exists():
            time.sleep(0.1)
        if in_task and (folder / f"_break {Path(path).name}").exists():
            raise ZeroDivisionError("a fault that is not raypipe's")
        return super()._open(path, *arguments, **options)


def register():
    fsspec.register_implementation("spy", SpyFileSystem, clobber=True)


register()
RUNTIME_ENV = {
    "env_vars": {"PYTHONPATH": str(Path(__file__).parent.parent)},
    "worker_process_setup_hook": "tests.spy.register",
}


def corpus(folder, files=48):
    """Files of one piece each, so that a window of the shuffle is eight of them."""
    for number in range(files):
        records = [{"input_ids": list(range(100 * number + 10 * n, 100 * number + 10 * n + 1 + n))} for n in range(10)]
        writers.jsonl(folder / f"{number:02}.jsonl", records)
    return f"spy://{folder}"


class Read(NamedTuple):
    file: str
    offset: int
    size: int


def watch(monkeypatch, on_read):
    """Gives each `Read` that this process makes under `spy://` to a function, which may also hold the reader up."""

    class WatchedFile(io.FileIO):
        def read(self, size=-1):
            offset, data = self.tell(), super().read(size)
            on_read(Read(Path(self.name).name, offset, len(data)))
            return data

    monkeypatch.setattr(SpyFileSystem, "_open", lambda self, path, *arguments, **options: WatchedFile(path))


def reads(folder, in_task=True):
    notes = map(json.loads, (folder / "_reads").read_text().splitlines())
    return [note for note in notes if note["in_task"] == in_task]
