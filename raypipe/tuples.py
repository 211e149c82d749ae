"""Named tuples in bulk."""

from collections.abc import Iterable, Iterator
from itertools import repeat
from typing import Any, TypeVar

Named = TypeVar("Named", bound=tuple[Any, ...])


def from_columns(kind: type[Named], *columns: Iterable[Any]) -> Iterator[Named]:
    """`map(kind, *columns)`, without running Python for each. It stops when the first column does."""
    return map(tuple.__new__, repeat(kind), zip(*columns))
