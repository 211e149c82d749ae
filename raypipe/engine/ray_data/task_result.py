"""A task's result as a Ray Data block: a table of one row, which Ray cannot split."""

import pickle
import traceback
from collections.abc import Callable
from concurrent.futures import CancelledError
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
from ray.exceptions import RayError, RayTaskError

from raypipe.engine.ray_data.protocol import LostError
from raypipe.errors import RaypipeError
from raypipe.util.arrays import single_chunk, string_bytes

_LEAST_COLUMN_BYTES = 2**20
"""Ray takes longer over a column than a smaller array takes to copy."""


@dataclass(frozen=True)
class TaskResult:
    number: int
    """It tells which task this is the result of."""
    value: Any = None
    error: Exception | None = None
    """Raised in the task, it would end the whole execution, and earlier windows with it. So it travels as a result."""

    @staticmethod
    def from_table(table: pa.Table) -> "TaskResult":
        if len(table) != 1:
            raise RuntimeError(f"Ray Data merged or dropped the results of tasks: a block has {len(table)} rows.")
        # The buffers are not taken through a scalar, which would copy them.
        head, *buffers = (string_bytes(single_chunk(column))[0].data for column in table.columns)
        return pickle.loads(head, buffers=buffers)

    def to_table(self) -> pa.Table:
        """Each large array becomes a column, without a copy."""
        large: list[memoryview] = []

        def is_small(buffer: pickle.PickleBuffer) -> bool:
            if buffer.raw().nbytes < _LEAST_COLUMN_BYTES:
                return True
            large.append(buffer.raw())
            return False

        head, columns = pickle.dumps(self, protocol=5, buffer_callback=is_small), {}
        for number, buffer in enumerate(map(pa.py_buffer, [head, *large])):
            offsets = pa.py_buffer(np.array([0, len(buffer)], np.int64))
            columns[str(number)] = pa.Array.from_buffers(pa.large_binary(), 1, [None, offsets, buffer])
        return pa.table(columns)

    def then(self, function: Callable[[Any], Any]) -> "TaskResult":
        """Give the function's result or error. After an error, nothing more is run."""
        try:
            return self if self.error else replace(self, value=function(self.value))
        except Exception as error:
            return replace(self, value=None, error=portable(error))

    def get(self) -> Any:
        if self.error:
            raise self.error
        return self.value


def portable(error: Exception) -> Exception:
    """Give the error as another process will get it. Pickling drops a traceback, so that becomes a note."""
    if isinstance(error, RayError | CancelledError) and not isinstance(error, RayTaskError):
        return LostError(str(error))
    try:
        copy = pickle.loads(pickle.dumps(error))
    except Exception:  # It holds a lock, say, or its constructor does not take its own `args`.
        copy = RuntimeError(f"{type(error).__name__}: {error}")
    if not isinstance(error, RaypipeError | LostError):
        copy.add_note(f"In a Ray task:\n{''.join(traceback.format_exception(error))}")
    return copy
