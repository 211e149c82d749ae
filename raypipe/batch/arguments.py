"""A mapping of tensors whose attributes outlast the copies that trainers make of it."""

import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from itertools import islice
from typing import TYPE_CHECKING, Any, Self

if TYPE_CHECKING:
    import torch

_last_read = threading.local()
"""Its `batch` is a weak reference to the batch whose keys this thread went through last."""


class ModelArguments(MutableMapping[str, Any]):
    """A mapping of a model's arguments that keeps its attributes when a trainer rebuilds it."""

    def __init__(self, arguments: Mapping[str, Any] | Iterable[tuple[str, Any]]) -> None:
        """Trainers go through a batch, and call `type(batch)(mapping)` with what they made of its values.

        That call does not name the old batch. So the new one takes the attributes of the batch that was read last, if
        it holds the same ids, and otherwise has none.
        """
        self._arguments = dict(arguments)
        old = _last_read.batch() if vars(_last_read) else None
        if old is not None and any(_is_same(self.get(key), old[key]) for key in islice(old._arguments, 1)):
            vars(self).update(vars(old), _arguments=self._arguments)

    def __getitem__(self, key: str) -> Any:
        return self._arguments[key]

    def __setitem__(self, key: str, value: Any) -> None:
        self._arguments[key] = value

    def __delitem__(self, key: str) -> None:
        del self._arguments[key]

    def __iter__(self) -> Iterator[str]:
        import torch

        if not torch.compiler.is_compiling():
            _last_read.batch = weakref.ref(self)
        return iter(self._arguments)

    def __len__(self) -> int:
        return len(self._arguments)

    def __copy__(self) -> Self:
        copied = self.__new__(type(self))
        vars(copied).update(vars(self), _arguments=dict(self._arguments))
        return copied

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if len(vars(self)) > 1:
                raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
            raise AttributeError(
                "This batch was rebuilt from other ids than those of the batch that was read last, so it has keys "
                "but no attributes. To change a batch, assign to the keys of `copy.copy(batch)`."
            )

    def numpy(self) -> dict[str, Any]:
        """Returns the batch as a plain dict of NumPy arrays. On the CPU, they share the memory of its tensors."""
        return _as_numpy(self)

    @property
    def _first(self) -> "torch.Tensor":
        return next(iter(self._arguments.values()))


def _is_same(new: Any, old: Any) -> bool:
    import torch

    if new is old:
        return True
    are_readable = all(isinstance(one, torch.Tensor) and not one.is_meta for one in (new, old))
    return are_readable and torch.equal(new.cpu(), old.cpu())


def _as_numpy(value: Any) -> Any:
    import torch

    if isinstance(value, Mapping):
        return {key: _as_numpy(item) for key, item in value.items()}
    return value.numpy(force=True) if torch.is_tensor(value) else value
