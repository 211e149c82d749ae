"""Loops that NumPy cannot express. Importing this loads Numba, which takes about a second."""

from collections.abc import Callable
from typing import Any

import numba


def compiled(function: Callable[..., object]) -> Any:
    """Compiles a function without fast-math, so that floats are rounded exactly as in Python."""
    try:
        return numba.njit(cache=True, nogil=True, error_model="numpy")(function)
    except RuntimeError:  # Neither the package's folder nor the user's cache folder can be written.
        return numba.njit(nogil=True, error_model="numpy")(function)
