"""Refusing one record, in code that does not know which record of a batch it is. `naming_sample` tells that."""

from collections.abc import Iterator
from contextlib import contextmanager

from raypipe.config import SourceConfig
from raypipe.errors import DoubtError, SampleError


def unusable(reason: str) -> SampleError:
    """Makes the error for a fault in a record. The reason goes on from words such as "record 7"."""
    return SampleError(0, reason)


def unclear(reason: str, **remedy: object) -> DoubtError:
    """Makes the error for a doubt about a record's meaning. `remedy` has the source settings that answer it."""
    return DoubtError(0, reason, **remedy)


def refuse_unless_ignored(source: SourceConfig, reason: str, *names: str) -> None:
    """Raises a doubt, unless the source's `ignore` has one of these names. The first name is the one to suggest."""
    if not any(name in source.ignore for name in names):
        raise unclear(reason, ignore=[names[0]])


@contextmanager
def naming_sample(index: int) -> Iterator[None]:
    """Gives an error that is raised inside the place of its record in the batch."""
    try:
        yield
    except SampleError as error:
        error.index = index
        raise
