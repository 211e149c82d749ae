"""How work spreads over cores: its rate on one and on all of them, and how much of a task's time holds the GIL."""

import os
import re
import shutil
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable
from contextlib import nullcontext, redirect_stdout
from io import StringIO
from pathlib import Path

from benchmarks.loaders import ours
from benchmarks.probes.commands import write_config
from benchmarks.process import on_one_core, scratch_folder
from benchmarks.shape import Figures, Input
from raypipe.cli.main import main

Work = Callable[[Path, int | None], object]
"""It takes a folder and the most tasks at once."""

_IN_A_TASK = re.compile(r"\brun_stages \(|util/pool\.py|futures/thread\.py")
_SAMPLES_A_SECOND, _ATTACHING_SECONDS = 400, 1


def load(tokenizer: str | None, folder: Path, parallelism: int | None) -> None:
    with ours.pipeline(folder, tokenizer).loader(parallelism=parallelism) as loader:
        deque(map(ours.take, loader), 0)


def check(tokenizer: str, folder: Path, parallelism: int | None) -> None:
    options = ["--parallelism", str(parallelism)] if parallelism else []
    with redirect_stdout(StringIO()):
        try:
            main(["check", str(write_config(folder, tokenizer)), *options])
        except SystemExit as ending:
            if ending.code:
                raise RuntimeError(f"raypipe check failed: {ending.code}") from None


def prepare(tokenizer: str, folder: Path, parallelism: int | None) -> None:
    ours.pipeline(folder, tokenizer).prepare(scratch_folder() / "shards", parallelism=parallelism)


def rate(work: Work, warm_up: Path | None, timed: Input, has_all_cores: bool) -> Figures:
    """Gives the input's millions for each second on the wall clock."""
    with nullcontext() if has_all_cores else on_one_core():
        parallelism = None if has_all_cores else 1
        if warm_up:
            work(warm_up, parallelism)
        started = time.perf_counter()
        work(timed.folder, parallelism)
        return {"wall_rate": timed.millions / (time.perf_counter() - started)}


def gil_share(work: Work, warm_up: Path, folder: Path) -> Figures:
    """Two profilers sample one task at a time, and one of them keeps only the samples that hold the GIL."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    work(warm_up, 1)
    program = shutil.which("py-spy", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}") or "py-spy"
    command = [
        program,
        "record",
        f"--pid={os.getpid()}",
        "--format=raw",
        "--nonblocking",
        f"--rate={_SAMPLES_A_SECOND}",
    ]
    files = {options: scratch_folder() / "stacks" for options in (("--gil",), ())}
    profilers = [
        subprocess.Popen([*command, *options, f"--output={file}"], stdout=subprocess.PIPE)
        for options, file in files.items()
    ]
    try:
        if not all(profiler.stdout and profiler.stdout.readline() for profiler in profilers):
            raise RuntimeError("py-spy did not start. It needs permission to trace this process.")
        time.sleep(_ATTACHING_SECONDS)
        work(folder, 1)
    finally:
        for profiler in profilers:
            profiler.send_signal(signal.SIGINT)
            profiler.communicate()
    holding, samples = map(_count_in_tasks, files.values())
    return {"samples": samples} | ({"gil": holding / samples} if samples else {})


def _count_in_tasks(file: Path) -> int:
    return sum(int(line.rpartition(" ")[2]) for line in file.read_text().splitlines() if _IN_A_TASK.search(line))
