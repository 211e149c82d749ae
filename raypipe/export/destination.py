"""The folder that prepared shards or a manifest go into, on any file system."""

import json
import posixpath
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pyarrow import fs

from raypipe.errors import ConfigError, RaypipeError
from raypipe.read.storage.listing import open_filesystem, shown

_MANIFEST = "_prepared.json"
_PARTIAL = ".partial"


class Destination:
    def __init__(self, url: str) -> None:
        self.url = url if "://" in url else str(Path(url).expanduser().absolute())
        self._filesystem, _, self._root = open_filesystem(self.url)

    @staticmethod
    def holding(url: str) -> tuple["Destination", str]:
        """The folder of a file, and the file's name."""
        destination = Destination(url)
        destination._root, name = posixpath.split(destination._root)
        return destination, name

    def claim(self, manifest: dict[str, object]) -> set[str]:
        """Take an empty folder, or one that the same job left behind. Gives the names of the files in it."""
        with self._explaining():
            if self._filesystem.get_file_info(self._root).is_file:
                raise ConfigError(f"{shown(self.url)} is a file. Name a new folder.")
            infos = self._filesystem.get_file_info(fs.FileSelector(self._root, allow_not_found=True, recursive=True))
            names = {posixpath.relpath(info.path, self._root) for info in infos if info.is_file}
            partials = {name for name in names if name.endswith(_PARTIAL) and posixpath.basename(name).startswith(".")}
            content = json.dumps(manifest, indent=2).encode()
            if _MANIFEST in names:
                with self._filesystem.open_input_stream(f"{self._root}/{_MANIFEST}") as stream:
                    if stream.read() != content:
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
        partial = f"{posixpath.dirname(path)}/.{uuid.uuid4().hex}{_PARTIAL}"
        with self._explaining():
            try:
                self._filesystem.create_dir(posixpath.dirname(path))
                with self._filesystem.open_output_stream(partial) as stream:
                    stream.write(content)
                self._filesystem.move(partial, path)
            except OSError:
                with suppress(OSError):
                    self._filesystem.delete_file(partial)
                raise

    def read(self, name: str) -> bytes:
        with self._explaining(), self._filesystem.open_input_stream(f"{self._root}/{name}") as stream:
            return bytes(stream.read())

    def names_in(self, folder: str) -> list[str]:
        with self._explaining():
            infos = self._filesystem.get_file_info(fs.FileSelector(f"{self._root}/{folder}", allow_not_found=True))
        return [f"{folder}/{info.base_name}" for info in infos if info.is_file]

    def exists(self, name: str) -> bool:
        with self._explaining():
            return self._filesystem.get_file_info(f"{self._root}/{name}").is_file

    def delete(self, name: str) -> None:
        with self._explaining():
            self._filesystem.delete_file(f"{self._root}/{name}")

    def delete_folder(self, folder: str) -> None:
        """If there is one."""
        with self._explaining():
            if self._filesystem.get_file_info(path := f"{self._root}/{folder}").type == fs.FileType.Directory:
                self._filesystem.delete_dir(path)

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RaypipeError(
                f"Cannot write to {shown(self.url)}: {error}. Finished work is kept; run again to go on."
            ) from error
