"""Files that hold the same records as others in their folder. Each record is read once, or the folder is refused."""

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from itertools import accumulate

from raypipe.errors import DataError, UnclearError
from raypipe.formats.registry import indexed_reader, peek
from raypipe.storage.compression import find_codec, open_stream
from raypipe.storage.files import File
from raypipe.storage.listing import escape
from raypipe.storage.names import stem_of, suffix_of

_COMPARED_BYTES = 2**28
"""So much of a folder is compared to make sure that files are copies. With more, the user is asked."""
_BLOCK_BYTES, _SAMPLE_BYTES = 2**20, 2**12
_PEEKED_RECORDS, _PEEKED_GROUPS, _MOST_NAMED = 100, 3, 20
_SERIES = re.compile(r"(?P<prefix>.*?)(?P<number>\d+)(?P<total>[-_]of[-_]\d+)(?P<hash>-[0-9a-f]{8,})?(?P<rest>.*)")
_PARTITION = re.compile(r"(.*)_\d+(_[^/]+_(?:document|sentence)\.bin)")
"""Megatron's `preprocess_data.py --partitions` leaves such files beside their merge, whose name has no number."""


def real_paths(files: Iterable[File]) -> dict[File, str]:
    """Gives each file's URL with its symbolic links followed. A hard link is a file of its own."""
    files = list(files)
    folders = {posixpath.dirname(file.path) for file in files if not file.scheme}
    real = {folder: os.path.realpath(folder) for folder in folders}
    links = {entry.path for folder in folders for entry in os.scandir(folder) if entry.is_symlink()}

    def follow(file: File) -> str:
        folder, _, name = file.path.rpartition("/")
        return os.path.realpath(file.path) if file.path in links else posixpath.join(real[folder or "/"], name)

    return {file: file.url if file.scheme else follow(file) for file in files}


def without_links(files: list[File]) -> list[File]:
    """Of several names for one file, keeps the one that leads through the fewest links, or else the first."""

    def count_links(file: File) -> int:
        return sum(map(os.path.islink, accumulate(file.path.split("/"), lambda path, name: f"{path}/{name}")))

    links = set[File]()
    for names in _groups(files, real_paths(files).__getitem__):
        links.update(sorted(names, key=count_links)[1:])
    return [file for file in files if file not in links]


def without_copies(files: list[File], where: str) -> list[File]:
    _refuse_several_series(files, where)
    _refuse_converted_folders(files, where)
    copies = {*_compressed_copies(files, where), *_merged_partitions(files, where)}
    files = [file for file in files if file not in copies]
    _refuse_conversions(files, where)
    return files


def _refuse_several_series(files: list[File], where: str) -> None:
    """A data set that was saved again in another number of shards, or under another hash, leaves its old ones."""
    numbered = {file: found for file in files if (found := _SERIES.fullmatch(file.basename))}
    for series in _groups(numbered, lambda file: (posixpath.dirname(file.name), numbered[file]["prefix"])):
        first = numbered[series[0]]
        if others := [file for file in series if numbered[file]["total"] != first["total"]]:
            stale = posixpath.join(posixpath.dirname(series[0].name), first["prefix"])
            totals = list(dict.fromkeys(numbered[file]["total"] for file in series))
            globs = [f"{escape(stale)}*{total}*" for total in totals[:-1]]
            raise _refusal(where, series[0], others[0], "shards of two series", globs)
        for same in _groups(series, lambda file: numbered[file].group("number", "rest")):
            raise _refusal(where, same[0], same[1], "two versions of one shard", [escape(same[0].name)])


def _refuse_converted_folders(files: list[File], where: str) -> None:
    """A Lance table or MDS shards beside other data were most likely made from it, although no name shows that."""
    firsts = {indexed_reader(file): file for file in reversed(files)}
    if len(firsts) > 1:
        reader, other = next(filter(None, firsts)), firsts.get(None)
        other = other or next(file for its, file in firsts.items() if its is not reader)
        raise UnclearError(
            f"{where} holds data in the format {reader.names[0]}, such as {firsts[reader].name!r}, and also "
            f"{other.name!r}. One may be a conversion of the other, so that records would be read twice. Choose one "
            f"format, as with `format: {reader.names[0]}` on the source. To read both, set `read_copies: true`.",
            format=reader.names[0],
        )


def _compressed_copies(files: list[File], where: str) -> list[File]:
    """Finds files that differ only in compression, such as `a.jsonl` and `a.jsonl.gz`, and gives all but one."""
    pairs = []
    for group in _groups(files, lambda file: (stem_of(file.name), suffix_of(file.name))):
        largest, *others = sorted(group, key=lambda file: (file.name.count("."), -file.size))
        pairs += [(largest, other) for other in others if len(other.name) != len(largest.name)]
    is_small = sum(file.size for pair in pairs for file in pair) <= _COMPARED_BYTES
    for kept, other in pairs:
        if not (is_small and _decode_alike(kept, other)):
            raise _refusal(where, kept, other, "one shard in two encodings", _globs([copy for _, copy in pairs], files))
    return [copy for _, copy in pairs]


def _decode_alike(first: File, second: File) -> bool:
    with open_stream(first, find_codec(first)) as one, open_stream(second, find_codec(second)) as other:
        while (block := one.read(_BLOCK_BYTES)) == other.read(_BLOCK_BYTES):
            if not block:
                return True
    return False


def _refuse_conversions(files: list[File], where: str) -> None:
    """Files of one name in two formats, in any folders, are refused if their first records overlap."""
    pairs = []
    for group in _groups(files, lambda file: stem_of(file.basename)):
        by_ending = {file.basename.removeprefix(stem_of(file.basename)): file for file in reversed(group)}
        first, *others = sorted(by_ending.values(), key=lambda file: (suffix_of(file.name) != ".parquet", file.name))
        pairs += [(first, other) for other in others]
    for first, other in pairs[:_PEEKED_GROUPS]:
        ours, theirs = _first_values(first), _first_values(other)
        if 2 * len(set(ours) & set(theirs)) > min(len(ours), len(theirs)):
            copies = [copy for _, copy in pairs if suffix_of(copy.name) == suffix_of(other.name)]
            raise _refusal(where, first, other, "one shard in two formats", _globs(copies, files))


def _first_values(file: File) -> list[str]:
    """The longest value of each of its first records, as text, which is the same in any format."""
    with suppress(DataError):  # Opening the file as a shard tells what is wrong with it.
        records = peek(file, _PEEKED_RECORDS)
        return [max(map(str, record.values()), key=len) for record in records if record]
    return []


def _merged_partitions(files: list[File], where: str) -> list[File]:
    """Gives the token files whose bytes lie end to end in another file of their folder."""
    bins = {file.name: file for file in files if file.name.endswith(".bin") and file.size}
    merged: list[File] = []
    partitions = defaultdict[str, list[File]](list)
    for name, file in bins.items():
        if (found := _PARTITION.fullmatch(name)) and found[1] + found[2] in bins:
            partitions[found[1] + found[2]].append(file)
    for name, parts in partitions.items():
        if not _is_merge(bins[name], parts):
            raise _refusal(where, bins[name], parts[0], "a merge and one of its partitions", _globs(parts, files))
        merged += parts
    for folder in _groups(set(bins.values()).difference(merged), lambda file: posixpath.dirname(file.name)):
        *parts, largest = sorted(folder, key=lambda file: (file.size, file.name))
        merged += parts if len(parts) > 1 and _is_merge(largest, parts) else []
    return merged


def _is_merge(whole: File, parts: list[File]) -> bool:
    """Whether the sizes add up, and each part starts at its place. Tools order parts by name or by number."""
    if whole.size != sum(part.size for part in parts):
        return False
    by_name = sorted(parts, key=lambda file: file.name)
    with whole.open() as opened:
        for order in by_name, sorted(by_name, key=lambda file: len(file.name)):
            offsets = accumulate((part.size for part in order), initial=0)
            heads = (part.head(_SAMPLE_BYTES) for part in order)
            if all(opened.view(offset, len(head)) == head for offset, head in zip(offsets, heads)):
                return True
    return False


def _groups(files: Iterable[File], key: Callable[[File], Hashable]) -> list[list[File]]:
    """The groups of two or more files that have the same key."""
    groups = defaultdict[Hashable, list[File]](list)
    for file in files:
        groups[key(file)].append(file)
    return [group for group in groups.values() if len(group) > 1]


def _globs(unwanted: list[File], files: list[File]) -> list[str]:
    """Gives globs for `exclude`: the files' endings if no other file has those, and otherwise their names."""
    endings = tuple(sorted({file.name.removeprefix(stem_of(file.name)) for file in unwanted}))
    if sum(file.name.endswith(endings) for file in files) == len(unwanted):
        return [f"*{ending}" for ending in endings]
    return [escape(file.name) for file in unwanted[:_MOST_NAMED]]


def _refusal(where: str, first: File, second: File, what: str, globs: list[str]) -> UnclearError:
    return UnclearError(
        f"{where} holds {first.name!r} and {second.name!r}, which seem to be {what}, so records would be read twice. "
        f"Leave one out, as with `exclude: {globs}` on the source. To read both, set `read_copies: true`.",
        exclude=globs,
    )
