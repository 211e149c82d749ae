"""Loops that run as plain Python while a process has little for them to do, since Numba takes a second to start."""

import sys
from collections.abc import Callable
from typing import Any

_MOST_INTERPRETED = 2**17
"""Python takes about a microsecond for each turn of a loop."""


class DeferredLoop:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self._turns = function, 0
        self._compiled: Callable[..., Any] | None = None

    def for_turns(self, turns: int) -> Callable[..., Any]:
        """Gives the loop for a call in which it turns about so many times."""
        self._turns += turns
        if self._turns > _MOST_INTERPRETED or "numba" in sys.modules:
            self.compile()
        return self._compiled or self._function

    def compile(self) -> None:
        """Has all later calls go through Numba."""
        if not self._compiled:
            from raypipe.util.compiled import compiled

            self._compiled = compiled(self._function)
