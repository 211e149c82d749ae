"""What one task does. A stage is a function of a `TaskContext` and of the result of the stage before it."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from raypipe.stages.context import TaskContext
from raypipe.stages.packing import pack
from raypipe.stages.reading import read
from raypipe.stages.tokenizing import tokenize

Stage = Callable[[TaskContext, Any], Any]

TO_DOCUMENTS: tuple[Stage, ...] = (read, tokenize)
"""These give each source's whole documents, which is what `prepare` stores."""
TO_BLOCK: tuple[Stage, ...] = (*TO_DOCUMENTS, pack)


def run_stages(context: TaskContext, stages: Sequence[Stage] = TO_BLOCK) -> Any:
    result = None
    for stage in stages:
        result = run_stage(stage, context, result)
    return result


def run_stage(stage: Stage, context: TaskContext, before: Any) -> Any:
    started = time.perf_counter()
    result = stage(context, before)
    context.seconds[stage.__name__] += time.perf_counter() - started
    return result
