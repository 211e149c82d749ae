"""The files at a path: one file, a folder or a glob, local or remote."""

import copy
import glob
import os
import platform
import posixpath
import re
from base64 import b64encode
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import unquote

from pyarrow import fs

from raypipe.config import StorageConfig
from raypipe.errors import ConfigError, DataError, OnFault, printable
from raypipe.storage import hub
from raypipe.storage.clients import UrlFileSystem
from raypipe.storage.files import File
from raypipe.storage.handlers import FsspecHandler, look_up, store_of, tag_of
from raypipe.storage.retrying import with_retries

_GLOB = re.compile(r"[*?\[]")
_USER = re.compile(r"(?<=://)([^/?]*|[^/@:[]*:(?!:|\d+[/?])[^@]*)@")
"""A name and a password before a URL's host, even if they have characters that should have been escaped."""

Look = Callable[[Any], Any]
"""A look works as `get_file_info` does, for a path or of a selector."""


class Listing(NamedTuple):
    files: list[File]
    """The files are sorted by name, without hidden ones."""
    root: str
    """The folder that their names start from."""
    hidden: Sequence[str] = ()
    """The paths of the hidden files and folders that were seen."""
    pattern: str = ""
    """The last part of a glob."""
    is_one_file: bool = False

    @property
    def is_repository(self) -> bool:
        """Whether the path names the whole of a repository on the hub."""
        repository = self.files[0].repository
        return bool(repository and repository.root == self.root and not (self.pattern or self.is_one_file))


class _Misnamed(NamedTuple):
    """Stands for Arrow's description of a local file or folder whose path is not UTF-8, which Arrow cannot open."""

    path: str
    type: fs.FileType
    is_file: bool = False

    @property
    def base_name(self) -> str:
        return posixpath.basename(self.path)


def shown(path: str) -> str:
    """A path for messages, without the credentials that a URL may hold."""
    return printable(re.sub(r"\?[\w.-]+=.*", "", _USER.sub("", path)))


def list_path(url: str, storage: StorageConfig, on_fault: OnFault) -> Listing:
    filesystem, scheme, path = open_data(url, storage)
    host, store = platform.node(), store_of(filesystem)

    def look(target: Any) -> Any:
        failure = f"{shown(url)} cannot be listed"
        return with_retries(partial(_look, filesystem, target), failure, storage.retry_seconds)

    def describe(info: fs.FileInfo, root: str) -> File:
        name, tag = below(info.path, root), tag_of(info, scheme)
        return File(filesystem, scheme, info.path, name, info.size, info.mtime_ns, host, storage, store, tag)

    # Megatron's own tools name a pair of files by their common prefix.
    for info in map(look, [path, f"{path}.bin"]):
        if info.is_file:
            return Listing([describe(info, posixpath.dirname(path))], posixpath.dirname(path), is_one_file=True)
        if info.type == fs.FileType.Directory:
            root, patterns = path, list[str]()
            break
    else:
        root, patterns = _split_glob(look, path)
        if not patterns:
            raise DataError(f"{shown(url)} does not exist. Check the source's path.")

    listing, hidden = [], list[str]()
    for info in _walk(look, root, patterns, hidden):
        if info.is_file:
            listing.append(describe(info, root))
        else:
            reason = "is a link to a file that does not exist, or is no ordinary file."
            if isinstance(info, _Misnamed):
                reason = "has a name that is not UTF-8. Rename it, or name the data with a glob that leaves it out."
            on_fault(DataError(f"{printable(info.path)} {reason}"), scheme + info.path)
    if not listing:
        raise DataError(f"{shown(url)} {'matches' if patterns else 'holds'} no files. Check the source's path.")
    return Listing(sorted(listing, key=lambda file: file.name), root, hidden, patterns[-1] if patterns else "")


def read_whole(filesystem: fs.FileSystem, scheme: str, path: str, storage: StorageConfig) -> bytes | None:
    """Gives None if there is no such file. The file is read once, and so not through the disk cache."""
    unseen = File(filesystem, scheme, path, "", 0, None, storage=storage.uncached())
    file = unseen.sibling(unseen.basename)
    return file.head(file.size) if file else None


def open_data(url: str, storage: StorageConfig, commit: str | None = None) -> tuple[fs.FileSystem, str, str]:
    """Opens a file system for reading. A repository on the hub stays at the given commit, or else at its newest."""
    filesystem, scheme, path = open_filesystem(url, storage)
    if scheme == "hf://":
        failure = f"{shown(url)} cannot be listed"
        try:
            filesystem = with_retries(
                partial(hub.pin, filesystem, path, storage, commit), failure, storage.retry_seconds
            )
        except OSError as error:
            raise DataError(f"{failure}: {printable(str(error))}") from error
    return filesystem, scheme, path


def open_filesystem(url: str, storage: StorageConfig | None = None) -> tuple[fs.FileSystem, str, str]:
    """The file system of a path or URL, its scheme, and the path within it."""
    if "://" not in url:
        return fs.LocalFileSystem(), "", posixpath.normpath(url)
    if (user := _USER.search(url)) and re.search(r"[/\s?#]", user[1]):
        raise ConfigError(
            f"The credentials in {shown(url)} must be percent-encoded. Write a slash as %2F, for example."
        )
    parts = re.fullmatch(r"(.*?://)([^/]*)(.*?)(\?\w+=.*)?", url, re.DOTALL)
    assert parts
    scheme, bucket, inner, options = parts.groups("")
    if scheme == "file://":
        return open_filesystem(inner, storage)
    if scheme in ("s3://", "gs://", "gcs://", "abfs://", "abfss://", "hdfs://"):
        # Only the bucket is parsed as a URL, so that spaces and glob characters below it need no escapes.
        connect = partial(fs.FileSystem.from_uri, f"{scheme}{bucket}/{options}")  # It may ask for the bucket's region.
        seconds = (storage or StorageConfig()).retry_seconds
        filesystem, root = with_retries(connect, f"{shown(url)} cannot be reached", seconds)
        if scheme.startswith("abfs") and not root:  # The container follows the host, and no slash may come before it.
            inner = inner.lstrip("/")
        if "credential_kind=" in options:
            filesystem = UrlFileSystem(f"{scheme}{bucket}/{options}")
        # One that is made from a URL repeats a request thirty times with no backoff. A copy, as tasks get, does not.
        return copy.copy(filesystem), scheme, (root.rstrip("/") + inner).rstrip("/")
    import fsspec

    settings: dict[str, Any] = {}
    if user and scheme in ("http://", "https://"):  # In the path, they would reach manifests and `segments()`.
        name, _, password = map(unquote, user[1].partition(":"))
        settings = {"headers": {"Authorization": f"Basic {b64encode(f'{name}:{password}'.encode()).decode()}"}}
        url = _USER.sub("", url, count=1)
    if scheme == "hf://":  # The hub's shared instance would carry its listings into every task.
        access = (storage or StorageConfig()).hub_access
        settings = {"endpoint": access.endpoint, "token": access.token, "skip_instance_cache": True}
    try:
        handler, path = fsspec.url_to_fs(url, **settings)
    except (ImportError, ValueError) as error:
        raise ConfigError(f"{shown(url)} needs a file system that is not installed: {error}") from error
    return fs.PyFileSystem(FsspecHandler(handler)), scheme, path.rstrip("/")


def _split_glob(look: Look, path: str) -> tuple[str, list[str]]:
    """The folder to search, and a pattern for each level below it. A folder with brackets in its name is no pattern."""
    names = path.split("/")
    for level, name in enumerate(names):
        if _GLOB.search(name) and look("/".join(names[: level + 1])).type != fs.FileType.Directory:
            return "/".join(names[:level]) or "/", names[level:]
    return path, []


def _walk(look: Look, folder: str, patterns: list[str], hidden: list[str]) -> list[fs.FileInfo]:
    """The files that match, and all files in the folders that match. Hidden paths are added to `hidden`."""
    is_recursive, files = not patterns or patterns[0] == "**", []
    for info in look(fs.FileSelector(folder, allow_not_found=True, recursive=is_recursive)):
        names, is_folder = below(info.path, folder).split("/"), info.type == fs.FileType.Directory
        if any(map(_is_hidden, names)) and (is_recursive or not _is_hidden(patterns[0])):
            hidden.append(info.path)
        elif is_recursive:
            files += [info] if not is_folder and _matches(names, patterns) else []
        elif fnmatchcase(info.base_name, patterns[0]):
            if is_folder and not isinstance(info, _Misnamed):
                files += _walk(look, info.path, patterns[1:], hidden)
            elif is_folder or len(patterns) == 1:
                files.append(info)
    return files


def below(path: str, folder: str) -> str:
    """Replaces `relpath`, which takes longer than listing the file did."""
    rest = path.removeprefix(f"{folder.rstrip('/')}/")
    is_plain = rest != path and "//" not in f"/{rest}/" and "/." not in f"/{rest}"
    return rest if is_plain else posixpath.relpath(path, folder)


def _look(filesystem: fs.FileSystem, target: str | fs.FileSelector) -> Any:
    if isinstance(target, fs.FileSelector):
        return _list_folder(filesystem, target)
    try:
        return look_up(filesystem, target)
    except OSError as error:
        if "(HTTP status 400)" in str(error):  # That reply has no body. A listing's tells the cause, and if it lasts.
            filesystem.get_file_info(fs.FileSelector(target, allow_not_found=True))
        raise


def _list_folder(filesystem: fs.FileSystem, selector: fs.FileSelector) -> list[fs.FileInfo]:
    infos, folder, recursive = look_up(filesystem, selector), selector.base_dir, selector.recursive
    if isinstance(filesystem, fs.LocalFileSystem) and os.path.isdir(folder):
        infos = list(map(_with_readable_path, infos))
        # Arrow passes over broken links, and each may be a shard that was never downloaded.
        folders = [folder, *(info.path for info in infos if recursive and info.type == fs.FileType.Directory)]
        links = [entry.path for path in folders for entry in os.scandir(path) if entry.is_symlink()]
        broken = [fs.FileInfo(os.fsencode(link), fs.FileType.NotFound) for link in links if not os.path.exists(link)]
        infos += map(_with_readable_path, broken)
    return infos


def _with_readable_path(info: fs.FileInfo) -> Any:
    try:
        return info.path and info
    except UnicodeDecodeError as error:
        return _Misnamed(os.fsdecode(error.object), info.type)


def matches_glob(name: str, pattern: str) -> bool:
    """Whether it matches a relative name, or a folder above it. One with no slash does so at any depth."""
    patterns = pattern.removeprefix("./").strip("/").split("/")
    return _matches(name.split("/"), patterns if "/" in pattern.rstrip("/") else ["**", *patterns])


def escape(name: str) -> str:
    """A glob that matches this relative name alone."""
    return glob.escape(name if "/" in name else f"./{name}")


def _matches(names: list[str], patterns: list[str]) -> bool:
    if not patterns:
        return True
    if patterns[0] == "**":
        return any(_matches(names[skip:], patterns[1:]) for skip in range(len(names)))
    return bool(names) and fnmatchcase(names[0], patterns[0]) and _matches(names[1:], patterns[1:])


def _is_hidden(name: str) -> bool:
    """As Spark and Hive have it: `_SUCCESS` and `_temporary` are hidden, the partition `_lang=en` is not."""
    return name.startswith(".") or (name.startswith("_") and "=" not in name)
