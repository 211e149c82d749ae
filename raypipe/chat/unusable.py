"""Why one record cannot be encoded, found by code that does not know which record it is."""

from collections.abc import Iterator
from contextlib import contextmanager

from raypipe.config import SourceConfig
from raypipe.errors import DoubtError, SampleError


class UnusableError(Exception):
    """A fault in a record. The message goes on from "record 7"."""


class UnclearError(UnusableError):
    """A doubt about a record's meaning, with the source settings that answer it."""

    def __init__(self, reason: str, **remedy: object) -> None:
        super().__init__(reason)
        self.remedy = remedy


def refuse_unless_ignored(source: SourceConfig, reason: str, *names: str) -> None:
    """Raise a doubt, unless the source's `ignore` has one of these names. The first name is the one to suggest."""
    if not any(name in source.ignore for name in names):
        raise UnclearError(reason, ignore=[names[0]])


@contextmanager
def naming_sample(index: int) -> Iterator[None]:
    try:
        yield
    except UnclearError as error:
        raise DoubtError(index, str(error), **error.remedy) from None
    except UnusableError as error:
        raise SampleError(index, str(error)) from None
