"""Which of the files at a source's paths are its data, in a fixed order."""

import json
import logging
import posixpath
import re
from dataclasses import replace

import pyarrow as pa

from raypipe.config import SourceConfig
from raypipe.errors import DataError, OnFault, printable, refuse
from raypipe.read.detect import SUFFIXES, format_by_magic, suffix_of
from raypipe.read.storage.files import File
from raypipe.read.storage.listing import list_path, shown
from raypipe.read.tokens import megatron
from raypipe.read.tokens.raw import mask_names

logger = logging.getLogger(__name__)

UNFINISHED = "_UNFINISHED"
"""Lies beside prepared shards until the last of them is written."""
_PREPARED = re.compile(r"shard-\d+\.")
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
            for file in _data_at(path, source, on_fault):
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


def _data_at(url: str, source: SourceConfig, on_fault: OnFault) -> list[File]:
    listing = list_path(url, on_fault)
    if listing.is_one_file:
        return listing.files
    _refuse_unfinished(listing.files, on_fault)
    _refuse_lone_indexes(listing.files, on_fault)
    kept = listing.files if suffix_of(listing.pattern) else _follow_datasets(listing.files, on_fault)
    files = _choose_data(kept, source, shown(url))
    if not files:
        raise DataError(
            f"{shown(url)} holds no data files, only {[file.name for file in listing.files[:5]]}. "
            "Name the files themselves, or set the source's format."
        )
    return files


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
