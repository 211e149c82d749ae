"""The folder that prepared shards or a manifest go into, on any file system."""

import json
import posixpath
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from pyarrow import fs

from raypipe.config import StorageConfig
from raypipe.errors import ConfigError, RaypipeError
from raypipe.storage.listing import open_filesystem, read_whole, shown
from raypipe.storage.retrying import with_retries
from raypipe.util.threads import Result

_MANIFEST = "_prepared.json"
_PARTIAL = ".partial"


class Destination:
    def __init__(self, url: str, storage: StorageConfig) -> None:
        self.url = url if "://" in url else str(Path(url).expanduser().absolute())
        self._filesystem, self._scheme, self._root = open_filesystem(self.url, storage)
        self._storage = storage

    @staticmethod
    def holding(url: str, storage: StorageConfig) -> tuple["Destination", str]:
        """The folder of a file, and the file's name."""
        destination = Destination(url, storage)
        destination._root, name = posixpath.split(destination._root)
        return destination, name

    def claim(self, manifest: dict[str, object]) -> set[str]:
        """Take an empty folder, or one that the same job left behind. Gives the names of the files in it."""
        if self._look(self._root).is_file:
            raise ConfigError(f"{shown(self.url)} is a file. Name a new folder.")
        infos = self._look(fs.FileSelector(self._root, allow_not_found=True, recursive=True))
        names = {posixpath.relpath(info.path, self._root) for info in infos if info.is_file}
        partials = {name for name in names if name.endswith(_PARTIAL) and posixpath.basename(name).startswith(".")}
        content = json.dumps(manifest, indent=2).encode()
        if _MANIFEST in names:
            if self.read(_MANIFEST) != content:
                raise ConfigError(
                    f"{shown(self.url)} was prepared from other data or settings, and is left as it is. "
                    "Name a new folder, or delete that one."
                )
        elif names - partials:
            raise ConfigError(f"{shown(self.url)} holds other files, such as {min(names)!r}. Name a new folder.")
        for name in partials:
            self.delete(name)
        self.write(_MANIFEST, content)
        return names - partials

    def write(self, name: str, content: bytes) -> None:
        """The file appears whole or not at all."""
        path = f"{self._root}/{name}"
        unfinished = f"{posixpath.dirname(path)}/.{uuid.uuid4().hex}{_PARTIAL}"

        def write_whole() -> None:
            try:
                self._filesystem.create_dir(posixpath.dirname(path))
                with self._filesystem.open_output_stream(unfinished) as stream:
                    stream.write(content)
                self._filesystem.move(unfinished, path)
            except OSError:
                with suppress(OSError):
                    self._filesystem.delete_file(unfinished)
                raise

        self._request(write_whole)

    def read(self, name: str) -> bytes:
        return read_whole(self._filesystem, self._scheme, f"{self._root}/{name}", self._storage) or b""

    def names_in(self, folder: str) -> list[str]:
        infos = self._look(fs.FileSelector(f"{self._root}/{folder}", allow_not_found=True))
        return [f"{folder}/{info.base_name}" for info in infos if info.is_file]

    def exists(self, name: str) -> bool:
        return self._look(f"{self._root}/{name}").is_file

    def delete(self, name: str) -> None:
        self._request(partial(_unless_gone, self._filesystem.delete_file, f"{self._root}/{name}"))

    def delete_folder(self, folder: str) -> None:
        """If there is one."""
        if self._look(path := f"{self._root}/{folder}").type == fs.FileType.Directory:
            self._request(partial(_unless_gone, self._filesystem.delete_dir, path))

    def _look(self, target: str | fs.FileSelector) -> Any:
        return self._request(partial(self._filesystem.get_file_info, target))

    def _request(self, request: Callable[[], Result]) -> Result:
        failure = f"Cannot write to {shown(self.url)}"
        try:
            return with_retries(request, failure, self._storage.retry_seconds)
        except OSError as error:
            raise RaypipeError(f"{failure}: {error}. Finished work is kept; run again to go on.") from error


def _unless_gone(delete: Callable[[str], None], path: str) -> None:
    """An earlier try may have worked, and lost only its reply."""
    with suppress(FileNotFoundError):
        delete(path)
