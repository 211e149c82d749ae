"""A user's function from one record to another, as a setting."""

import pickle
import pkgutil
import re
import sys
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

from raypipe.errors import ConfigError

Function = Callable[[dict[str, Any], int], Any]


class Transform(str):
    """As text, a transform is the function's qualified name. It pickles with the function, also one from a notebook."""

    folder: str | None = None
    """The folder of the function's module, for a process that does not have that on its path."""

    @classmethod
    def of(cls, value: object) -> "Transform":
        if isinstance(value, Transform):
            return value
        if isinstance(value, str) and re.fullmatch(r"[\w.]+:[\w.]+", value):
            return cls(value)
        if not callable(value):
            raise ValueError("it should be a function, or its name as in my_package.data:fill_in_middle")
        named: Any = value
        while isinstance(named, partial):
            named = named.func
        named = named if hasattr(named, "__qualname__") else type(named)
        transform = cls(f"{named.__module__}:{named.__qualname__}")
        transform.function = value
        if file := getattr(sys.modules.get(named.__module__), "__file__", None):
            depth = named.__module__.count(".") + (Path(file).stem == "__init__")
            transform.folder = str(Path(file).absolute().parents[min(depth, len(Path(file).parents) - 1)])
        return transform

    def found(self, base: Path) -> "Transform":
        """Gives the transform with its function imported, from Python's path or else from the config's folder."""
        if vars(self).keys() & {"function", "pickled"}:
            return self
        try:
            return Transform.of(_importing(partial(pkgutil.resolve_name, self), str(base)))
        except Exception as error:
            cause = "it is no function" if type(error) is ValueError else f"{type(error).__name__}: {error}"
            raise ConfigError(f"sources.transform is {self!r}, but that cannot be imported ({cause}).") from error

    @cached_property
    def function(self) -> Function:
        try:
            return _importing(partial(pickle.loads, self.pickled), self.folder)
        except (ImportError, AttributeError) as error:
            raise ConfigError(
                f"sources.transform {self} cannot be imported on this node ({error}). Put its module in the job's "
                "working directory, or install it on every node."
            ) from error

    @cached_property
    def pickled(self) -> bytes:
        from ray import cloudpickle

        try:
            return cloudpickle.dumps(self.function)
        except Exception as error:
            raise ConfigError(f"sources.transform {self} cannot be sent to other processes: {error}") from error

    def __reduce__(self) -> tuple[Any, ...]:
        return Transform, (str(self),), {"pickled": self.pickled, "folder": self.folder}

    def __deepcopy__(self, memo: object) -> Self:
        return self


def _importing(load: Callable[[], Any], folder: str | None) -> Any:
    try:
        return load()
    except ModuleNotFoundError:
        if folder is None or folder in sys.path:
            raise
        sys.path.append(folder)
        return load()
