"""Asking any file system about its files, so that a failure is never taken for a missing file."""

import os
import posixpath
import re
from collections.abc import Iterator
from contextlib import contextmanager
from email.utils import mktime_tz, parsedate_tz
from typing import Any

from pyarrow import fs

from raypipe.storage.clients import UrlFileSystem, latest_client
from raypipe.storage.retrying import is_passing, status_of
from raypipe.util.digest import digest
from raypipe.util.threads import in_parallel

_CONTENT_TAGS = ("ETag", "etag", "xet_hash", "blob_id")
_SECRETS = re.compile("secret|token|password|credential|Authorization")


class TaggedInfo(fs.FileInfo):  # type: ignore[misc]
    """Arrow's description of a file, with the value of `File.tag`."""

    tag = ""


def look_up(filesystem: fs.FileSystem, target: str | fs.FileSelector) -> Any:
    """Works as `get_file_info` does, but asks a handler directly, as Arrow would drop the tags from its answer."""
    if not isinstance(filesystem, fs.PyFileSystem):
        return latest_client(filesystem).get_file_info(target)
    if isinstance(target, fs.FileSelector):
        return filesystem.handler.get_file_info_selector(target)
    return filesystem.handler.get_file_info([target])[0]


def tag_of(info: fs.FileInfo, scheme: str) -> str:
    """Gives what tells a file from another one that has the same size and modification time."""
    if scheme:
        return info.tag if isinstance(info, TaggedInfo) else ""
    # A program can set the modification time, but not the time of the last change. Where the two are equal, the former
    # is enough. That is so on mounted buckets, whose inode numbers change with each mount.
    status = os.stat(info.path)
    return f"{status.st_ctime_ns} {status.st_ino}" if status.st_ctime_ns != status.st_mtime_ns else ""


def store_of(filesystem: fs.FileSystem) -> str:
    """A digest of a file system's options, such as its endpoint, since one URL may name a file in several stores."""
    if isinstance(filesystem, fs.LocalFileSystem):
        return ""
    if isinstance(filesystem, fs.PyFileSystem):
        inner = filesystem.handler.fs
        arguments = [*inner.storage_args, inner.storage_options, getattr(inner, "endpoint", None)]
    else:
        arguments = (filesystem.base_fs if isinstance(filesystem, UrlFileSystem) else filesystem).__reduce__()[1]
    return digest(repr(list(map(_without_secrets, arguments))))


def _without_secrets(options: object) -> object:
    if not isinstance(options, dict):
        return options
    return {name: _without_secrets(value) for name, value in options.items() if value and not _SECRETS.search(name)}


class FsspecHandler(fs.FSSpecHandler):  # type: ignore[misc]
    """Arrow's own handler calls `isdir`, `exists` and `find`, which take a failed request for a missing file."""

    commit: str | None = None
    """Set if the files are those of one commit of a repository, and so can never change."""

    @property
    def _is_http(self) -> bool:
        return "http" in self.fs.protocol

    def get_file_info(self, paths: list[str]) -> list[fs.FileInfo]:
        return list(map(self.describe, paths))

    def get_file_info_selector(self, selector: fs.FileSelector) -> list[fs.FileInfo]:
        try:
            return self.list_folder(selector.base_dir, selector.recursive)
        except FileNotFoundError:
            if selector.allow_not_found:
                return []
            raise

    def describe(self, path: str) -> fs.FileInfo:
        self.fs.invalidate_cache(path)  # Some file systems would answer from an earlier listing.
        try:
            with self.naming_failures():
                return self._convert(path, self.fs.info(path))
        except FileNotFoundError:
            return fs.FileInfo(path, fs.FileType.NotFound)

    def list_folder(self, folder: str, recursive: bool) -> list[fs.FileInfo]:
        """Raises a `FileNotFoundError` only if the folder itself is missing."""
        found = level = self._children(folder)
        while recursive and (folders := [info.path for info in level if info.type == fs.FileType.Directory]):
            try:
                level = [info for infos in in_parallel(self._children, folders) for info in infos]
            except FileNotFoundError as error:
                raise OSError(f"the folder {error} is listed, but cannot be found") from None
            found = found + level
        return found

    @contextmanager
    def naming_failures(self) -> Iterator[None]:
        """Inside this, a failed request is an `OSError`, and only a missing file is a `FileNotFoundError`."""
        try:
            yield
        except FileNotFoundError as error:
            cause = error.__cause__
            if (
                cause
                and status_of(cause) not in (404, 410)
                and (self._is_http or status_of(cause) or is_passing(cause))
            ):
                raise OSError(str(cause) or type(cause).__name__) from cause
            raise
        except Exception as error:
            if self._is_http and not isinstance(error, OSError):
                raise OSError(str(error)) from error
            raise

    def _children(self, folder: str) -> list[fs.FileInfo]:
        self.fs.invalidate_cache(folder)
        with self.naming_failures():
            entries = self.fs.ls(folder, detail=True)
        if not self._is_http:
            inside = [entry for entry in entries if entry["name"].strip("/") != folder.strip("/")]
            return [self._convert(entry["name"].rstrip("/"), entry) for entry in inside]
        # An index page gives links without sizes. Some of them sort the page, or lead out of the folder.
        names = {posixpath.normpath(entry["name"].removeprefix(f"{folder}/")) for entry in entries}
        paths = [f"{folder}/{name}" for name in sorted(names) if name.strip(".") and not re.search("[/?#:]", name)]
        return in_parallel(self.describe, paths)

    def _convert(self, path: str, details: dict[str, Any]) -> fs.FileInfo:
        is_index_page = details.get("mimetype") == "text/html" and details.get("url", "").endswith("/")
        if details["type"] == "directory" or is_index_page:
            return fs.FileInfo(path, fs.FileType.Directory)
        if details["type"] != "file":
            return fs.FileInfo(path, fs.FileType.Unknown)
        if details["size"] is None:
            raise OSError(f"the server does not tell the size of {posixpath.basename(path)}")
        tag = next(
            (str(details[name]).removeprefix("W/").strip('"') for name in _CONTENT_TAGS if details.get(name)), ""
        )
        mtime = details.get("mtime")
        if not tag and (date := parsedate_tz(details.get("Last-Modified"))):
            mtime = mktime_tz(date)
        info = TaggedInfo(path, fs.FileType.File, size=details["size"], mtime=mtime)
        info.tag = f"{details.get('created')} {details['ino']}" if "ino" in details else tag
        return info
