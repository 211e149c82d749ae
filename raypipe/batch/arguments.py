"""A mapping of tensors whose attributes outlast the copies that trainers make of it."""

import weakref
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

_described: dict[int, tuple[dict[str, Any], object]] = {}
"""By the id of a batch's first tensor: the batch's attributes, and the weak reference that removes the entry."""


class ModelArguments(MutableMapping[str, Any]):
    """Trainers rebuild a batch as `type(batch)(mapping)`, which finds the attributes through the first tensor."""

    __slots__ = "__dict__", "__weakref__", "_arguments"  # The attributes must not keep that tensor alive.
    _arguments: dict[str, Any]

    def __init__(self, arguments: Mapping[str, Any] | Iterable[tuple[str, Any]]) -> None:
        """Has the attributes of the batch whose first tensor is among the arguments, and without one has none."""
        self._arguments = dict(arguments)
        if known := next(filter(None, map(_described.get, map(id, self._arguments.values()))), None):
            vars(self).update(known[0])

    def __getitem__(self, key: str) -> Any:
        return self._arguments[key]

    def __setitem__(self, key: str, value: Any) -> None:
        self._arguments[key] = value

    def __delitem__(self, key: str) -> None:
        del self._arguments[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._arguments)

    def __len__(self) -> int:
        return len(self._arguments)

    def __getstate__(self) -> tuple[dict[str, Any], dict[str, Any]]:
        return vars(self), self._arguments

    def __setstate__(self, state: tuple[dict[str, Any], dict[str, Any]]) -> None:
        vars(self).update(state[0])
        self._hold(dict(state[1]))

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if vars(self):
                raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
            raise AttributeError(
                "This batch was rebuilt from copies of its tensors, so it has keys but no attributes. Move a batch "
                "with `batch.to(device)`, or give the loader the model's device."
            )

    def numpy(self) -> dict[str, Any]:
        """The same keys in a plain dict, with NumPy arrays for the tensors. On the CPU they share its memory."""
        return {key: value.numpy(force=True) if torch.is_tensor(value) else value for key, value in self.items()}

    @property
    def _first(self) -> torch.Tensor:
        return next(iter(self._arguments.values()))

    def _hold(self, arguments: dict[str, Any]) -> None:
        """Takes these arguments, and lets any mapping that is rebuilt from them find this one's attributes."""
        self._arguments = arguments
        first = next(iter(arguments.values()), None)
        if (key := id(first)) not in _described and isinstance(first, torch.Tensor):
            _described[key] = vars(self), weakref.ref(first, partial(_described.pop, key))
