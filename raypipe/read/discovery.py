"""Which of the files at a source's paths are its data, in a fixed order."""

import logging
import os
import posixpath
import re
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeVar

import pyarrow as pa

from raypipe.config import SourceConfig, StorageConfig
from raypipe.errors import DataError, OnFault, StorageError, printable, refuse
from raypipe.read.detect import MANIFEST_MAGIC, SUFFIXES, format_by_magic, suffix_of
from raypipe.read.leftovers import find_leftovers, follow_saved_datasets, read_list
from raypipe.read.splits import find_splits, keep_split, splits_of, training_split
from raypipe.read.storage.files import File
from raypipe.read.storage.listing import Listing, below, escape, list_path, matches_glob, shown
from raypipe.read.tokens import megatron
from raypipe.read.tokens.raw import mask_names

logger = logging.getLogger(__name__)

UNFINISHED = "_UNFINISHED"
"""Lies beside prepared shards until the last of them is written."""
_PREPARED = re.compile(r"shard-\d+\.")
_NOTES = re.compile(
    r"(readme|licen[cs]e|notice|copying|(md5|sha\d*|b2)sums?|checksums?)(\.(txt|md|rst))?"
    r"|(dataset_infos?|dataset_dict|state|meta|metadata|manifest|stats|index|config|tokenizer.*|vocab|special_tokens_map)"
    r"\.json|merges\.txt|.*\.(crc|md5|sha\d*|idx|ds\.(index|metadata|loss)|pkl|lock)",
    re.IGNORECASE,
)
"""Files that lie beside data and are not data."""
_DOUBTFUL = [(".json",), SUFFIXES["text"], SUFFIXES["csv"]]
"""Suffixes that notes have too, so they count as data only where there is nothing surer."""


AnyFile = TypeVar("AnyFile", bound=File)


class Doubt(NamedTuple):
    """Files that are read although they probably should not be. Somebody may mean it, so it is not an error."""

    message: str
    globs: list[str]
    """For `exclude`, where that is the remedy."""


class Place(NamedTuple):
    """What was found at one of a source's paths."""

    folder: str
    files: list[File]
    """Named from that folder."""


@dataclass
class DataFiles:
    files: list[File] = field(default_factory=list)
    doubts: list[Doubt] = field(default_factory=list)
    places: list[Place] = field(default_factory=list)


def find_data(source: SourceConfig, storage: StorageConfig, on_fault: OnFault = refuse) -> DataFiles:
    found = DataFiles()
    for path in source.paths:
        try:
            _add_path(found, list_path(path, storage, on_fault), shown(path), source, on_fault)
        except (OSError, pa.ArrowException) as error:
            on_fault(DataError(f"{shown(path)} cannot be listed: {printable(str(error))}"), shown(path))
        except StorageError:
            raise
        except DataError as error:
            on_fault(error, shown(path))
    by_url: dict[str, File] = {}
    for _, files in found.places:
        files[:] = [by_url.setdefault(file.url, file) for file in files if file.url not in by_url]
    return replace(found, files=name_apart(list(by_url.values())))


def name_apart(files: list[AnyFile]) -> list[AnyFile]:
    """Files of one name in several folders need more of their paths, or swapping them would go unnoticed."""
    if len({file.name for file in files}) == len(files):
        return files
    paths = [f"/{file.path.lstrip('/')}" for file in files]
    root = posixpath.commonpath({path.rpartition("/")[0] or "/" for path in paths})
    return [replace(file, name=below(path, root)) for file, path in zip(files, paths)]


def _add_path(found: DataFiles, listing: Listing, where: str, source: SourceConfig, on_fault: OnFault) -> None:
    files = _without_excluded(listing, source, where)
    if not listing.is_one_file:
        files = _without_manifests(files, source)
        _refuse_unfinished(files, on_fault)
        _refuse_lone_indexes(files, listing, on_fault)
        if not suffix_of(listing.pattern):
            _refuse_dataset_dict(files, source)
            files = follow_saved_datasets(files, listing, on_fault)
        files = _choose_data(_without_leftovers(found, files, listing, source, where, on_fault), source, where)
        if not files:
            raise DataError(
                f"{where} holds no data files{' that exclude leaves' * bool(source.exclude)}, only "
                f"{[file.name for file in listing.files[:5]]}. Name the files themselves, or set the source's format."
            )
    if source.split not in (None, "all"):
        kept = keep_split(files, str(source.split), where)
        nameless = {file.name for file, its in zip(files, splits_of(files)) if not its}
        if unnamed := sorted(nameless - {file.name for file in kept}):
            logger.warning(
                "Not reading %d files in %s that name no split, such as %s.", len(unnamed), where, unnamed[:3]
            )
        files = kept
    elif source.split is None and (split := training_split(files)):
        message = (
            f"{where} holds the splits {', '.join(find_splits(files))}, and all of them are read. "
            f"Set `split: {split}` on the source, or `split: all` if that is meant."
        )
        found.doubts.append(Doubt(message, []))
    if source.exclude != () and not listing.is_one_file:
        found.doubts += _doubt_links(files, listing.root, where)
    found.places.append(Place(listing.root, files))


def _without_excluded(listing: Listing, source: SourceConfig, where: str) -> list[File]:
    files = listing.files
    for pattern in source.exclude or ():
        if len(source.paths) == 1 and not any(matches_glob(file.name, pattern) for file in listing.files):
            logger.warning("sources.exclude has %r, which matches no file in %s.", pattern, where)
        files = [file for file in files if not matches_glob(file.name, pattern)]
    return files


def _without_manifests(files: list[File], source: SourceConfig) -> list[File]:
    """Other tools' data has this suffix too, so the first bytes decide."""
    endings = (".manifest", *([f"/{posixpath.basename(shown(source.manifest))}"] if source.manifest else []))
    size = len(MANIFEST_MAGIC)
    return [file for file in files if not (file.path.endswith(endings) and file.head(size) == MANIFEST_MAGIC)]


def _without_leftovers(
    found: DataFiles, files: list[File], listing: Listing, source: SourceConfig, where: str, on_fault: OnFault
) -> list[File]:
    """A glob with a suffix says which files it wants, so there they stay, and are doubted."""
    paths = find_leftovers(listing, {file.path for file in files}, on_fault)
    leftovers = [file for file in files if file.path in paths and not _NOTES.fullmatch(file.basename)]
    if not suffix_of(listing.pattern):
        return [file for file in files if file.path not in paths]
    if leftovers and source.exclude != ():
        message = (
            f"{where} matches {len(leftovers)} files that are caches or were removed from their table, such as "
            f"{leftovers[0].name!r}. Name the folder instead, or exclude them. To read them, set `exclude: []`."
        )
        found.doubts.append(Doubt(message, [escape(file.name) for file in leftovers]))
    return files


def _doubt_links(files: list[File], root: str, where: str) -> list[Doubt]:
    """Local files that are listed twice: once as themselves or through one link, and once more through another."""
    local = [file for file in files if not file.scheme]
    folders = {folder: os.path.realpath(folder) for folder in {posixpath.dirname(file.path) for file in local}}
    linked = [entry for folder in folders for entry in os.scandir(folder or ".") if entry.is_symlink()]
    if not linked and len(set(folders.values())) == len(folders):
        return []
    places = {file: posixpath.join(folders[posixpath.dirname(file.path)], file.basename) for file in local}
    real_root, firsts, links = os.path.realpath(root), dict[str, File](), dict[str, None]()
    for file in sorted(local, key=lambda file: places[file] != posixpath.join(real_root, file.name)):
        if firsts.setdefault(places[file], file) is not file:
            names = file.name.split("/")
            folders_on_way = ("/".join(names[:depth]) for depth in range(1, len(names)))
            links[f"{escape(next(name for name in folders_on_way if os.path.islink(f'{root}/{name}')))}/**"] = None
    for file in firsts.values():
        if os.path.islink(file.path) and os.path.realpath(file.path) in firsts:
            links[escape(file.name)] = None
    message = (
        f"{where} has links to data that it also holds, so that data is read twice. "
        f"Set `exclude: {list(links)[:5]}` on the source, or `exclude: []` if that is meant."
    )
    return [Doubt(message, list(links))] if links else []


def _refuse_unfinished(files: list[File], on_fault: OnFault) -> None:
    for file in {posixpath.dirname(file.path): file for file in files if _PREPARED.match(file.basename)}.values():
        if marker := file.sibling(UNFINISHED):
            reason = "shows that `raypipe prepare` has not finished this folder. Run it again to go on."
            on_fault(marker.fault(reason), marker.url)


def _refuse_lone_indexes(files: list[File], listing: Listing, on_fault: OnFault) -> None:
    """An index without its tokens is a lost shard, which would otherwise be passed over as a sidecar."""
    paths = {file.path.lower() for file in listing.files}
    for file in files:
        stem, suffix = posixpath.splitext(file.path.lower())
        data = f"{stem}.bin" if suffix == ".idx" else stem if suffix == ".index" and stem.endswith(".ds") else None
        if data and data not in paths and (suffix == ".index" or file.head(len(megatron.MAGIC)) == megatron.MAGIC):
            reason = f"has no {suffix_of(data)} file with it. Include or restore that file, or remove the index."
            on_fault(file.fault(reason), file.url)


def _refuse_dataset_dict(files: list[File], source: SourceConfig) -> None:
    for file in files if source.split is None else ():
        if file.basename == "dataset_dict.json" and len(splits := read_list(file, "splits")) > 1:
            raise DataError(f"{file} lists the splits {splits}. Name the folder of one, or set the source's split.")


def _choose_data(listing: list[File], source: SourceConfig, where: str) -> list[File]:
    sidecars = {
        posixpath.join(posixpath.dirname(file.path), name)
        for file in listing
        for name in [
            *mask_names(file.basename),
            *([f"{file.basename[:-4]}.csv.gz"] if file.basename.endswith(".npy") else []),
        ]
    }
    candidates = [file for file in listing if not _NOTES.fullmatch(file.basename) and file.path not in sidecars]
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

    chosen = [file for file in candidates if is_sure(file)]
    for suffixes in _DOUBTFUL:
        if source.format == "auto" or (source.format != "text" and suffixes[0] in SUFFIXES[source.format]):
            chosen = chosen or [file for file in candidates if suffix_of(file.basename) in suffixes]
    if source.format != "auto" or source.dtype:
        chosen = chosen or candidates
    if chosen and (others := sorted({file.name for file in candidates} - {file.name for file in chosen})):
        logger.warning("Not reading %d other files in %s, such as %s.", len(others), where, others[:3])
    return chosen
