"""Loops that NumPy cannot express. Importing this loads Numba, which takes about a second."""

import pickle
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba.core.caching import CompileResultCacheImpl, NullCache
from numba.core.registry import CPUDispatcher
from numba.core.serialize import dumps

from raypipe.util.digest import digest, digest_bytes

signed: Any = np.int64
unsigned: Any = np.uint64
"""Numba tests every signed index for being negative, so the busiest loops cast theirs."""
_OPTIONS = {"nopython": True, "nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}


def compiled(function: Callable[..., object]) -> Any:
    """Compiles a function without fast-math, so that floats are rounded exactly as in Python."""
    if numba.config.DISABLE_JIT:  # type: ignore[attr-defined]
        return function
    return _Loop(function, targetoptions=_OPTIONS)


def compiled_step(function: Callable[..., object]) -> Any:
    """Compiles a function that only compiled loops call, which takes less time. It must be in their module."""
    if numba.config.DISABLE_JIT:  # type: ignore[attr-defined]
        return function
    return CPUDispatcher(function, targetoptions=_OPTIONS | {"no_cpython_wrapper": True})


def is_compiled(loop: Any) -> bool:
    """Whether some version of a loop is loaded or in the cache. That is a good guess that a call will not compile."""
    if not isinstance(loop, _Loop) or loop.signatures:
        return True
    return isinstance(loop._cache, _LoopCache) and loop._cache.has_any()


class _Loop(CPUDispatcher):
    def __init__(self, function: Callable[..., object], **options: Any) -> None:
        super().__init__(function, **options)
        with suppress(RuntimeError):  # Neither the package's folder nor the user's cache folder can be written.
            self._cache = _LoopCache(function)  # Numba has no public way to choose a cache.

    def __call__(self, *arguments: Any) -> Any:
        try:
            return super().__call__(*arguments)
        except SystemError as error:
            # Numba runs Python code to hand back an array. What a signal handler raises there comes out wrapped.
            cause: BaseException = error
            while isinstance(cause, SystemError) and cause.__cause__:
                cause = cause.__cause__
            raise cause from None


class _LoopCache(NullCache):
    """Keeps each compiled version of a loop in a file of its own, with a checksum. A bad file only costs a compilation.

    Numba's own cache numbers the versions in an index, so two processes that save at once can swap them for good. It
    also raises if a file cannot be written or is cut short.
    """

    def __init__(self, function: Callable[..., object]) -> None:
        self._format: Any = CompileResultCacheImpl(function)  # type: ignore[no-untyped-call]
        self._source = self._format.locator.get_source_stamp()

    def load_overload(self, signature: Any, context: Any) -> Any:
        context.refresh()
        path = self._path(signature, context.codegen())
        try:
            check, _, code = path.read_bytes().partition(b"\n")
        except OSError:
            return None
        return self._format.rebuild(context, pickle.loads(code)) if check == self._check(path, code) else None

    def save_overload(self, signature: Any, result: Any) -> None:
        if self._format.check_cachable(result):
            path = self._path(signature, result.codegen)
            code = dumps(self._format.reduce(result))  # type: ignore[no-untyped-call]
            with suppress(OSError):
                path.write_bytes(self._check(path, code) + b"\n" + code)

    def has_any(self) -> bool:
        return any(Path(self._format.locator.get_cache_path()).glob(f"{self._format.filename_base}.*.nbc"))

    def _path(self, signature: Any, codegen: Any) -> Path:
        """Machines that share the folder may have different processors, so the name tells those apart too."""
        name = f"{self._format.filename_base}.{digest(str(signature), codegen.magic_tuple())}.nbc"
        return Path(self._format.locator.get_cache_path(), name)

    def _check(self, path: Path, code: bytes) -> bytes:
        source = self._source, numba.__version__, path.name
        return digest_bytes(repr(source).encode() + code).encode()
