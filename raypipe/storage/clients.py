"""The clients of object stores: keeping their options on the way to a task, and replacing one that is denied."""

import copy
import weakref
from collections.abc import Callable
from typing import Any

from pyarrow import fs

from raypipe.util.threads import Result

_MOST_DENIALS = 7
"""With the usual pauses, so many tries take about six seconds."""
_renewed: dict[int, fs.FileSystem] = {}
"""The latest client for each file system that was denied, by its id. Arrow's file systems cannot be hashed."""


class UrlFileSystem(fs.SubTreeFileSystem):  # type: ignore[misc]
    """A file system that travels as its URL. A copy of Arrow's own for Azure would lose its `credential_kind`."""

    def __init__(self, url: str) -> None:
        super().__init__("", fs.FileSystem.from_uri(url)[0])
        self._url = url

    def __reduce__(self) -> tuple[Any, ...]:
        return UrlFileSystem, (self._url,)


def latest_client(filesystem: fs.FileSystem) -> fs.FileSystem:
    return _renewed.get(id(filesystem), filesystem)


def renewing(request: Callable[[], Result], filesystem: fs.FileSystem) -> Callable[[], Result]:
    """Gives the same request about a listed file, whose first few denials by S3 are passing failures.

    When an instance's credentials cannot be fetched for a moment, Arrow asks without any, and reports the denial that
    follows. The request must use `latest_client`, which is then a new one that fetches them again.
    """
    denials = 0

    def attempt() -> Result:
        nonlocal denials
        try:
            return request()
        except OSError as error:
            if "AWS Error ACCESS_DENIED" not in str(error) or (denials := denials + 1) == _MOST_DENIALS:
                raise
            if id(filesystem) not in _renewed:
                weakref.finalize(filesystem, _renewed.pop, id(filesystem), None)
            _renewed[id(filesystem)] = copy.copy(filesystem)
            raise ConnectionError(str(error)) from None

    return attempt
