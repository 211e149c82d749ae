"""From a source's paths (files, folders and globs, local or remote) to its data files, in a fixed order."""

import json
import logging
import os
import posixpath
import re
from dataclasses import replace
from fnmatch import fnmatchcase

import pyarrow as pa
from pyarrow import fs

from raypipe.config import SourceConfig
from raypipe.errors import ConfigError, DataError, OnFault, printable, refuse
from raypipe.read.detect import SUFFIXES, format_by_magic, suffix_of
from raypipe.read.files import File
from raypipe.read.formats import megatron
from raypipe.read.formats.raw import mask_names

logger = logging.getLogger(__name__)

UNFINISHED = "_UNFINISHED"
"""Lies beside prepared shards until the last of them is written."""
_PREPARED = re.compile(r"shard-\d+\.")
_GLOB = re.compile(r"[*?\[]")
_NOTES = re.compile(
    r"(readme|licen[cs]e|notice|copying|(md5|sha\d*|b2)sums?|checksums?)(\.(txt|md|rst))?"
    r"|(dataset_infos?|dataset_dict|state|meta|metadata|manifest|stats|index|config|tokenizer.*|vocab|special_tokens_map)"
    r"\.json|merges\.txt|.*\.(crc|md5|sha\d*|idx|ds\.(index|metadata|loss)|csv\.gz|pkl|lock)",
    re.IGNORECASE,
)
"""Files that lie beside data and are not data."""
_DOUBTFUL = [(".json",), SUFFIXES["text"]]
"""Suffixes that notes have too, so they count as data only where there is nothing surer."""


def list_files(source: SourceConfig, on_fault: OnFault = refuse) -> list[File]:
    files: dict[str, File] = {}
    for path in source.paths:
        try:
            for file in _list_path(path, source, on_fault):
                files.setdefault(file.url, file)
        except (OSError, pa.ArrowException) as error:
            on_fault(DataError(f"{shown(path)} cannot be listed: {printable(str(error))}"), shown(path))
        except DataError as error:
            on_fault(error, shown(path))
    if len({file.name for file in files.values()}) == len(files):
        return list(files.values())
    # Files of one name in several folders need more of their paths, or swapping them would go unnoticed.
    root = posixpath.commonpath([posixpath.join("/", file.path) for file in files.values()])
    return [replace(file, name=posixpath.relpath(posixpath.join("/", file.path), root)) for file in files.values()]


def shown(path: str) -> str:
    """A path for messages, without the credentials that a URL may hold."""
    return printable(re.sub(r"(?<=://)[^/@]*@|\?\w+=.*", "", path))


def _list_path(url: str, source: SourceConfig, on_fault: OnFault) -> list[File]:
    filesystem, scheme, path = open_filesystem(url)

    def describe(info: fs.FileInfo, root: str) -> File:
        return File(filesystem, scheme, info.path, posixpath.relpath(info.path, root), info.size, info.mtime_ns)

    # Megatron's own tools name a pair of files by their common prefix.
    for info in filesystem.get_file_info([path, f"{path}.bin"]):
        if info.is_file:
            return [describe(info, posixpath.dirname(path))]
        if info.type == fs.FileType.Directory:
            root, patterns = path, list[str]()
            break
    else:
        root, patterns = _split_glob(filesystem, path)
        if not patterns:
            raise DataError(f"{shown(url)} does not exist. Check the source's path.")

    listing = []
    for info in _walk(filesystem, root, patterns):
        if info.is_file:
            listing.append(describe(info, root))
        else:
            reason = "is a link to a file that does not exist, or is no ordinary file."
            on_fault(DataError(f"{printable(info.path)} {reason}"), scheme + info.path)
    if not listing:
        raise DataError(f"{shown(url)} {'matches' if patterns else 'holds'} no files. Check the source's path.")
    _refuse_unfinished(listing, on_fault)
    _refuse_lone_indexes(listing, on_fault)
    listing.sort(key=lambda file: file.name)
    kept = listing if patterns and suffix_of(path) else _follow_datasets(listing, on_fault)
    files = _choose_data(kept, source, shown(url))
    if not files:
        raise DataError(
            f"{shown(url)} holds no data files, only {[file.name for file in listing[:5]]}. "
            "Name the files themselves, or set the source's format."
        )
    return files


def open_filesystem(url: str) -> tuple[fs.FileSystem, str, str]:
    """The file system of a path or URL, its scheme, and the path within it."""
    if "://" not in url:
        return fs.LocalFileSystem(), "", posixpath.normpath(url)
    parts = re.fullmatch(r"(.*?://)([^/]*)(.*?)(\?\w+=.*)?", url, re.DOTALL)
    assert parts
    scheme, bucket, below, options = parts.groups("")
    if scheme == "file://":
        return open_filesystem(below)
    if scheme in ("s3://", "gs://", "gcs://", "abfs://", "abfss://", "hdfs://"):
        # Only the bucket is parsed as a URL, so that spaces and glob characters below it need no escapes.
        filesystem, root = fs.FileSystem.from_uri(f"{scheme}{bucket}/{options}")
        return filesystem, scheme, (root.rstrip("/") + below).rstrip("/")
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


def _walk(filesystem: fs.FileSystem, folder: str, patterns: list[str]) -> list[fs.FileInfo]:
    """The files that match, and all files in the folders that match."""
    if not patterns or patterns[0] == "**":
        infos = _list_folder(filesystem, folder, recursive=True)
        found = [(info, posixpath.relpath(info.path, folder).split("/")) for info in infos]
        found = [
            (info, names) for info, names in found if _matches(names, patterns) and not any(map(_is_hidden, names))
        ]
        return [info for info, _ in found if info.type != fs.FileType.Directory]
    files = []
    for info in _list_folder(filesystem, folder, recursive=False):
        if fnmatchcase(info.base_name, patterns[0]) and (_is_hidden(patterns[0]) or not _is_hidden(info.base_name)):
            if info.type == fs.FileType.Directory:
                files += _walk(filesystem, info.path, patterns[1:])
            elif len(patterns) == 1:
                files.append(info)
    return files


def _list_folder(filesystem: fs.FileSystem, folder: str, recursive: bool) -> list[fs.FileInfo]:
    infos = filesystem.get_file_info(fs.FileSelector(folder, allow_not_found=True, recursive=recursive))
    if isinstance(filesystem, fs.LocalFileSystem) and os.path.isdir(folder):
        # Arrow passes over broken links, and each may be a shard that was never downloaded.
        folders = [folder, *(info.path for info in infos if recursive and info.type == fs.FileType.Directory)]
        links = [entry.path for path in folders for entry in os.scandir(path) if entry.is_symlink()]
        infos += [fs.FileInfo(link, fs.FileType.NotFound) for link in links if not os.path.exists(link)]
    return infos


def _matches(names: list[str], patterns: list[str]) -> bool:
    if not patterns:
        return True
    if patterns[0] == "**":
        return any(_matches(names[skip:], patterns[1:]) for skip in range(len(names)))
    return bool(names) and fnmatchcase(names[0], patterns[0]) and _matches(names[1:], patterns[1:])


def _refuse_unfinished(listing: list[File], on_fault: OnFault) -> None:
    for file in {posixpath.dirname(file.path): file for file in listing if _PREPARED.match(file.basename)}.values():
        if marker := file.sibling(UNFINISHED):
            reason = "shows that `raypipe prepare` has not finished this folder. Run it again to go on."
            on_fault(marker.fault(reason), marker.url)


def _refuse_lone_indexes(listing: list[File], on_fault: OnFault) -> None:
    """An index without its tokens is a lost shard, which would otherwise be passed over as a sidecar."""
    paths = {file.path.lower() for file in listing}
    for file in listing:
        stem, suffix = posixpath.splitext(file.path.lower())
        data = f"{stem}.bin" if suffix == ".idx" else stem if suffix == ".index" and stem.endswith(".ds") else None
        if data and data not in paths and (suffix == ".index" or file.head(len(megatron.MAGIC)) == megatron.MAGIC):
            reason = f"has no {suffix_of(data)} file with it. Include or restore that file, or remove the index."
            on_fault(file.fault(reason), file.url)


def _is_hidden(name: str) -> bool:
    """As Spark and Hive have it: `_SUCCESS` and `_temporary` are hidden, the partition `_lang=en` is not."""
    return name.startswith(".") or (name.startswith("_") and "=" not in name)


def _follow_datasets(listing: list[File], on_fault: OnFault) -> list[File]:
    """In a Hugging Face `save_to_disk` folder, keep the shards that it lists and not the caches beside them."""
    kept = {file.path: file for file in listing}
    for file in listing:
        folder = posixpath.dirname(file.path)
        if file.basename == "dataset_dict.json" and len(splits := _read_list(file, "splits")) > 1:
            raise DataError(f"{file} lists the splits {splits}. Name the folder of one, so that they are not mixed.")
        if file.basename == "state.json" and file.sibling("dataset_info.json"):
            names = [
                entry.get("filename") if isinstance(entry, dict) else entry for entry in _read_list(file, "_data_files")
            ]
            shards = [posixpath.join(folder, str(name)) for name in names]
            for path in shards:
                if path not in kept:
                    on_fault(file.fault(f"lists {printable(path)}, which does not exist."), file.scheme + path)
            kept = {path: f for path, f in kept.items() if posixpath.dirname(path) != folder} | {
                p: kept[p] for p in shards if p in kept
            }
    return list(kept.values())


def _read_list(file: File, key: str) -> list[object]:
    try:
        return list(json.loads(file.head(file.size))[key])
    except (ValueError, KeyError, TypeError):
        raise file.fault(f"is damaged: it should be a JSON object with a list under {key!r}.") from None


def _choose_data(listing: list[File], source: SourceConfig, where: str) -> list[File]:
    masks = {
        posixpath.join(posixpath.dirname(file.path), name) for file in listing for name in mask_names(file.basename)
    }
    candidates = [file for file in listing if not _NOTES.fullmatch(file.basename) and file.path not in masks]
    if source.format == "auto":
        known = {suffix for suffixes in SUFFIXES.values() for suffix in suffixes}.difference(*_DOUBTFUL)
    else:
        known = set(SUFFIXES[source.format]).difference(*_DOUBTFUL)

    def is_sure(file: File) -> bool:
        suffix = suffix_of(file.basename)
        if suffix == ".json" and ".jsonl" in known:
            return not file.basename.lower().endswith(suffix)  # Compressed, as C4 is.
        # Hive writes Parquet with no suffix.
        return suffix in known or (
            not suffix and source.format in ("auto", "parquet") and bool(format_by_magic(file.head(8)))
        )

    choices = [[file for file in candidates if is_sure(file)]]
    for suffixes in _DOUBTFUL:
        if source.format == "auto" or (source.format == "jsonl" and ".json" in suffixes):
            choices.append([file for file in candidates if suffix_of(file.basename) in suffixes])
    if source.format != "auto" or source.dtype:
        choices.append(candidates)
    chosen = next(filter(None, choices), [])
    if chosen and (others := sorted({file.name for file in candidates} - {file.name for file in chosen})):
        logger.warning("Not reading %d other files in %s, such as %s.", len(others), where, others[:3])
    return chosen
