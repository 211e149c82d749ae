"""The files at a path: one file, a folder or a glob, local or remote."""

import glob
import os
import posixpath
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from pyarrow import fs

from raypipe.errors import ConfigError, DataError, OnFault, printable
from raypipe.read.storage.files import File

_GLOB = re.compile(r"[*?\[]")


class Listing(NamedTuple):
    files: list[File]
    """Sorted by name, without hidden ones."""
    root: str
    """The folder that their names start from."""
    hidden: Sequence[str] = ()
    """The paths of the hidden files and folders that were seen."""
    pattern: str = ""
    """The last part of a glob."""
    is_one_file: bool = False


def shown(path: str) -> str:
    """A path for messages, without the credentials that a URL may hold."""
    return printable(re.sub(r"(?<=://)[^/@]*@|\?\w+=.*", "", path))


def list_path(url: str, on_fault: OnFault) -> Listing:
    filesystem, scheme, path = open_filesystem(url)

    def describe(info: fs.FileInfo, root: str) -> File:
        return File(filesystem, scheme, info.path, below(info.path, root), info.size, info.mtime_ns)

    # Megatron's own tools name a pair of files by their common prefix.
    for info in filesystem.get_file_info([path, f"{path}.bin"]):
        if info.is_file:
            return Listing([describe(info, posixpath.dirname(path))], posixpath.dirname(path), is_one_file=True)
        if info.type == fs.FileType.Directory:
            root, patterns = path, list[str]()
            break
    else:
        root, patterns = _split_glob(filesystem, path)
        if not patterns:
            raise DataError(f"{shown(url)} does not exist. Check the source's path.")

    listing, hidden = [], list[str]()
    for info in _walk(filesystem, root, patterns, hidden):
        if info.is_file:
            listing.append(describe(info, root))
        else:
            reason = "is a link to a file that does not exist, or is no ordinary file."
            on_fault(DataError(f"{printable(info.path)} {reason}"), scheme + info.path)
    if not listing:
        raise DataError(f"{shown(url)} {'matches' if patterns else 'holds'} no files. Check the source's path.")
    return Listing(sorted(listing, key=lambda file: file.name), root, hidden, patterns[-1] if patterns else "")


def open_filesystem(url: str) -> tuple[fs.FileSystem, str, str]:
    """The file system of a path or URL, its scheme, and the path within it."""
    if "://" not in url:
        return fs.LocalFileSystem(), "", posixpath.normpath(url)
    parts = re.fullmatch(r"(.*?://)([^/]*)(.*?)(\?\w+=.*)?", url, re.DOTALL)
    assert parts
    scheme, bucket, inner, options = parts.groups("")
    if scheme == "file://":
        return open_filesystem(inner)
    if scheme in ("s3://", "gs://", "gcs://", "abfs://", "abfss://", "hdfs://"):
        # Only the bucket is parsed as a URL, so that spaces and glob characters below it need no escapes.
        filesystem, root = fs.FileSystem.from_uri(f"{scheme}{bucket}/{options}")
        return filesystem, scheme, (root.rstrip("/") + inner).rstrip("/")
    import fsspec

    try:
        handler, path = fsspec.url_to_fs(url)
    except (ImportError, ValueError) as error:
        raise ConfigError(f"{shown(url)} needs a file system that is not installed: {error}") from error
    return fs.PyFileSystem(fs.FSSpecHandler(handler)), scheme, path.rstrip("/")


def _split_glob(filesystem: fs.FileSystem, path: str) -> tuple[str, list[str]]:
    """The folder to search, and a pattern for each level below it. A folder with brackets in its name is no pattern."""
    names = path.split("/")
    for level, name in enumerate(names):
        if _GLOB.search(name) and filesystem.get_file_info("/".join(names[: level + 1])).type != fs.FileType.Directory:
            return "/".join(names[:level]) or "/", names[level:]
    return path, []


def _walk(filesystem: fs.FileSystem, folder: str, patterns: list[str], hidden: list[str]) -> list[fs.FileInfo]:
    """The files that match, and all files in the folders that match. Hidden paths are added to `hidden`."""
    is_recursive, files = not patterns or patterns[0] == "**", []
    for info in _list_folder(filesystem, folder, is_recursive):
        names, is_folder = below(info.path, folder).split("/"), info.type == fs.FileType.Directory
        if any(map(_is_hidden, names)) and (is_recursive or not _is_hidden(patterns[0])):
            hidden.append(info.path)
        elif is_recursive:
            files += [info] if not is_folder and _matches(names, patterns) else []
        elif fnmatchcase(info.base_name, patterns[0]):
            files += _walk(filesystem, info.path, patterns[1:], hidden) if is_folder else [info] * (len(patterns) == 1)
    return files


def below(path: str, folder: str) -> str:
    """As `relpath`, which takes longer than listing the file did."""
    rest = path.removeprefix(f"{folder.rstrip('/')}/")
    is_plain = rest != path and "//" not in f"/{rest}/" and "/." not in f"/{rest}"
    return rest if is_plain else posixpath.relpath(path, folder)


def _list_folder(filesystem: fs.FileSystem, folder: str, recursive: bool) -> list[fs.FileInfo]:
    infos = filesystem.get_file_info(fs.FileSelector(folder, allow_not_found=True, recursive=recursive))
    if isinstance(filesystem, fs.LocalFileSystem) and os.path.isdir(folder):
        # Arrow passes over broken links, and each may be a shard that was never downloaded.
        folders = [folder, *(info.path for info in infos if recursive and info.type == fs.FileType.Directory)]
        links = [entry.path for path in folders for entry in os.scandir(path) if entry.is_symlink()]
        infos += [fs.FileInfo(link, fs.FileType.NotFound) for link in links if not os.path.exists(link)]
    return infos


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
