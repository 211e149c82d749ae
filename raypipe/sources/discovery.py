"""Which of the files at a source's paths are its data, in a fixed order."""

import posixpath
import re
from dataclasses import replace
from typing import NamedTuple, TypeVar

import pyarrow as pa

from raypipe.config import SourceConfig, StorageConfig
from raypipe.config.condition import paths_of
from raypipe.errors import ConfigError, DataError, OnFault, StorageError, UnclearError, printable, refuse
from raypipe.formats.objects import ObjectFile
from raypipe.formats.other_files import MANIFEST_MAGIC
from raypipe.formats.registry import READERS, likely_reader, reader_by_suffix
from raypipe.sources.candidates import choose_data
from raypipe.sources.cards import choose_configs
from raypipe.sources.copies import real_paths, without_copies, without_links
from raypipe.sources.leftovers import find_leftovers, follow_saved_datasets, read_list
from raypipe.sources.repositories import choose_in_repository
from raypipe.sources.splits import (
    Splits,
    is_held_out,
    is_named_for_split,
    is_training,
    keep_split,
    keep_training_split,
    name_splits,
)
from raypipe.storage.files import File
from raypipe.storage.listing import Listing, below, list_path, matches_glob, shown
from raypipe.storage.names import suffix_of

UNFINISHED = "_UNFINISHED"
"""A file of this name lies beside prepared shards until the last of them is written."""
EVERY_FILE = "`split: all`, `config: all` and `read_copies: true`"
"""The settings with which a source reads other splits, other configs, links and copies too."""
_PREPARED = re.compile(r"shard-\d+\.")

AnyFile = TypeVar("AnyFile", bound=File)


class PathFiles(NamedTuple):
    """What was found at one of a source's paths."""

    folder: str
    files: list[File]
    """Their names start from that folder."""


class DataFiles(NamedTuple):
    files: list[File]
    places: list[PathFiles]


def source_name(config: SourceConfig) -> str:
    """Gives the name that is set, or else the last part of the path before any glob, without suffixes."""
    if config.data:
        return config.name or "data"
    fixed = [part for part in shown(config.given_paths[0]).split("/") if part and not re.search(r"[*?\[]", part)]
    return config.name or posixpath.basename(fixed[-1] if fixed else "").partition(".")[0] or "data"


def find_data(source: SourceConfig, storage: StorageConfig, on_fault: OnFault = refuse) -> DataFiles:
    if data := source.data:
        return DataFiles([ObjectFile.of(data, split, source_name(source)) for split in data.splits], [])
    places, listed = [], list[File]()
    for path in source.paths:
        try:
            listed += (listing := list_path(path, storage, on_fault)).files
            places.append(PathFiles(listing.root, _find_in(listing, shown(path), source, on_fault)))
        except UnclearError as error:
            if not (source.exclude and isinstance(added := error.settings.get("exclude"), list)):
                raise
            both = [*source.exclude, *added]  # The remedy is pasted in place of the setting.
            raise UnclearError(str(error).replace(repr(added), repr(both)), exclude=both) from None
        except (OSError, pa.ArrowException) as error:
            on_fault(DataError(f"{shown(path)} cannot be listed: {printable(str(error))}"), shown(path))
        except StorageError:
            raise
        except DataError as error:
            on_fault(error, shown(path))
    for pattern in source.exclude or ():
        if listed and not any(matches_glob(file.name, pattern) for file in listed):
            raise ConfigError(
                f"sources.exclude has {pattern!r}, which matches no file in {shown(source.paths[0])}, so it leaves "
                f"nothing out. Correct it or remove it. It is matched against names such as {listed[0].name!r}."
            )
    by_url: dict[str, File] = {}
    for _, files in places:
        files[:] = [by_url.setdefault(file.url, file) for file in files if file.url not in by_url]
    kept = list(by_url.values())
    kept = kept if _reads_copies(source) or len(places) == 1 else without_links(kept)
    if len(kept) < len(by_url):
        urls = {file.url for file in kept}
        places = [PathFiles(folder, [file for file in files if file.url in urls]) for folder, files in places]
    return DataFiles(name_apart(kept), places)


def check_pinned(files: list[File], source: SourceConfig) -> None:
    """Refuses a manifest that lists files which the source leaves out. They are those of one of the source's paths."""
    where = f"The manifest {shown(source.manifest or '')}"
    root = files[0].path.removesuffix(files[0].name).rstrip("/")
    listing = Listing(files, root, pattern="*" if any("*" in path for path in source.paths) else "")
    if len(files) > 1 and (others := set(files).difference(_narrow(files, listing, where, source))):
        raise ConfigError(
            f"{where} lists files that are of another split or config, or are copies, such as "
            f"{min(file.name for file in others)!r}. Run `raypipe index` again to leave them out. To go on with them, "
            f"set {EVERY_FILE} on the source."
        )


def name_apart(files: list[AnyFile]) -> list[AnyFile]:
    """Files of one name in several folders need more of their paths, or swapping them would go unnoticed."""
    if len({file.name for file in files}) == len(files):
        return files
    paths = [f"/{file.path.lstrip('/')}" for file in files]
    root = posixpath.commonpath({path.rpartition("/")[0] or "/" for path in paths})
    return [replace(file, name=below(path, root)) for file, path in zip(files, paths)]


def _find_in(listing: Listing, where: str, source: SourceConfig, on_fault: OnFault) -> list[File]:
    files = [file for file in listing.files if not any(matches_glob(file.name, glob) for glob in source.exclude or ())]
    if listing.is_one_file:
        return _narrow(files, listing, where, source) if files and (source.split or source.config) else files
    files = _without_blocklist(_without_manifests(files, source), source)
    _refuse_hub_cache(files, where)
    _refuse_unfinished(files, on_fault)
    _refuse_lone_indexes(files, listing, on_fault)
    for reader in [reader for reader in READERS if source.format in ("auto", *reader.names)]:
        files = reader.follow_index(files, listing, source, on_fault)
    # A glob with a suffix says which files it wants, but it cannot tell data from the caches that lie beside it.
    if not (suffix_of(listing.pattern) and _reads_copies(source)):
        if not suffix_of(listing.pattern):
            files = follow_saved_datasets(files, listing, on_fault)
        leftovers = find_leftovers(listing, {file.path for file in files}, on_fault)
        files = [file for file in files if file.path not in leftovers]
    settled = choose_in_repository(files, listing, source, where)
    if not (files := choose_data(files, source, where) if settled is None else settled):
        raise DataError(
            f"{where} holds no data files{' that exclude leaves' * bool(source.exclude)}, only "
            f"{[file.name for file in listing.files[:5]]}. Name the files themselves, or set the source's format."
        )
    return _each_once(files, where, source) if settled else _narrow(files, listing, where, source)


def _narrow(files: list[File], listing: Listing, where: str, source: SourceConfig) -> list[File]:
    """Of a folder's data files, keeps those of one config and one split, and each record once."""
    declared = choose_configs(files, listing, source, where)
    declared |= _saved_splits(list(declared), listing)
    if source.split is None and not _chooses_by_partition(source, files):
        files = _default_split(declared, where, source)
    else:
        files = list(declared) if source.split in (None, "all") else keep_split(declared, str(source.split), where)
    return _each_once(files, where, source)


def _each_once(files: list[File], where: str, source: SourceConfig) -> list[File]:
    return files if _reads_copies(source) else without_copies(without_links(files), where)


def _reads_copies(source: SourceConfig) -> bool:
    """An empty `exclude` says that nothing is to be left out."""
    return source.read_copies or source.exclude == ()


def _saved_splits(files: list[File], listing: Listing) -> dict[File, str | None]:
    """The splits that a Hugging Face `DatasetDict` was saved with. Each has a folder beside their list."""
    found: dict[File, str | None] = {}
    for listed in [file for file in listing.files if file.basename == "dataset_dict.json"]:
        for split in map(str, read_list(listed, "splits")):
            folder = posixpath.join(posixpath.dirname(listed.path), split)
            found |= {file: split for file in files if posixpath.dirname(file.path) == folder}
    return found


def _chooses_by_partition(source: SourceConfig, files: list[File]) -> bool:
    """Whether `where` reads the Hive partition in whose names the splits' words are."""
    if not source.where:
        return False
    folders = {name for file in files for name in file.name.split("/")[:-1] if "=" in name}
    columns = {name.partition("=")[0] for name in folders if is_training(name) or is_held_out(name)}
    return any(path[0] in columns for path in paths_of(source.where))


def _default_split(declared: Splits, where: str, source: SourceConfig) -> list[File]:
    splits = name_splits(declared)
    named, first = [file for file, split in splits.items() if split], next(iter(splits))
    are_documents = not source.separator and any(
        reader and reader.holds == "text" for reader in (likely_reader(first, source), reader_by_suffix(first.name))
    )
    # In a folder with a document in each file, a few names are bound to hold words such as "test".
    is_meant = 2 * len(named) >= len(splits) or any(declared.values()) or any(map(is_named_for_split, named))
    if are_documents and not is_meant:
        return list(splits)
    if 0 < len(named) < len(splits):  # A file that a split links to is in that split, whatever it is called.
        real = real_paths(splits)
        in_splits = {real[file] for file in named}
        splits = {file: split for file, split in splits.items() if split or real[file] not in in_splits}
    return keep_training_split(splits, where)


def _without_manifests(files: list[File], source: SourceConfig) -> list[File]:
    """Other tools' data has this suffix too, so the first bytes decide."""
    endings = (".manifest", *([f"/{posixpath.basename(shown(source.manifest))}"] if source.manifest else []))
    size = len(MANIFEST_MAGIC)
    return [file for file in files if not (file.path.endswith(endings) and file.head(size) == MANIFEST_MAGIC)]


def _without_blocklist(files: list[File], source: SourceConfig) -> list[File]:
    """A blocklist may lie beside the data, and is a table too."""
    if not isinstance(source.blocklist, str):
        return files
    url = shown(source.blocklist).removeprefix("file://")
    url = url.rstrip("/") if "://" in url else posixpath.normpath(url)
    return [file for file in files if not f"{file.url}/".startswith(f"{url}/")]


def _refuse_hub_cache(files: list[File], where: str) -> None:
    """A repository in the hub's cache has every revision that was fetched, and its files once more without names."""
    blobs = {file.path.rpartition("/blobs/")[0] for file in files if "blobs/" in file.name}
    for file in files if blobs else ():
        if (found := re.match(r"(.*)/snapshots/[^/]+", file.path)) and found[1] in blobs:
            raise DataError(f"{where} holds the hub's cache. Name one snapshot, such as {printable(found[0])}.")


def _refuse_unfinished(files: list[File], on_fault: OnFault) -> None:
    for file in {posixpath.dirname(file.path): file for file in files if _PREPARED.match(file.basename)}.values():
        if marker := file.sibling(UNFINISHED):
            reason = "shows that `raypipe prepare` has not finished this folder. Run it again to go on."
            on_fault(marker.fault(reason), marker.url)


def _refuse_lone_indexes(files: list[File], listing: Listing, on_fault: OnFault) -> None:
    """An index without its tokens is a lost shard, which would otherwise be passed over as a sidecar."""
    paths = {file.path.lower() for file in listing.files}
    for reader in [reader for reader in READERS if reader.sidecar_suffixes]:
        for file in files:
            if file.path.lower().endswith(reader.sidecar_suffixes) and (suffix := reader.lost_suffix(file, paths)):
                reason = f"has no {suffix} file with it. Include or restore that file, or remove the index."
                on_fault(file.fault(reason), file.url)
