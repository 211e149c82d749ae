"""A source's blocklist: which of its files and records the entries name."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property
from itertools import chain, pairwise

import numpy as np
import pyarrow as pa

from raypipe.config import SourceConfig, StorageConfig
from raypipe.config.blocklist import RECORD_BITS
from raypipe.config.section import brief
from raypipe.errors import ConfigError, DataError, StorageError, refuse
from raypipe.sources.blocklist_files import as_table, read_entries
from raypipe.storage.files import File
from raypipe.storage.listing import list_path, matches_glob, shown
from raypipe.util.arrays import Array, offsets_of_equal

_GLOB = re.compile(r"[*?\[]")


@dataclass(frozen=True)
class Blocked:
    """What a blocklist names in a list of files, which are known by their places in that list."""

    files: frozenset[int] = frozenset()
    records: dict[int, Array] = field(default_factory=dict)
    """The numbers are sorted."""
    unmatched: frozenset[str] = frozenset()
    """The entries that name none of these files. Another source with the same blocklist may have them."""


@dataclass(frozen=True)
class Blocklist:
    files: tuple[str, ...] = ()
    records: dict[str, Array] = field(default_factory=dict)
    """For each entry's `file`, the numbers of the records, sorted."""
    version: object = None
    """It changes when the blocklist's own file does."""

    def whole_files(self, files: Sequence[File]) -> set[int]:
        finder = _FileFinder(files)
        return {number for name in self.files for number in finder.find(name)}

    def match(self, files: Sequence[File]) -> Blocked:
        finder, records = _FileFinder(files), dict[int, Array]()
        found = {name: finder.find(name) for name in chain(self.files, self.records)}
        for name, numbers in self.records.items():
            if len(found[name]) > 1 and not _GLOB.search(name):
                raise ConfigError(
                    f"sources.blocklist has records of {brief(name)}, which may be {files[found[name][0]].name!r} or "
                    f"{files[found[name][1]].name!r}. Give the whole relative name."
                )
            for number in found[name]:
                records[number] = np.union1d(records[number], numbers) if number in records else numbers
        whole = frozenset(number for name in self.files for number in found[name])
        return Blocked(whole, records, frozenset(name for name, numbers in found.items() if not numbers))


class _FileFinder:
    """A long blocklist names many files, so all but globs are looked up and not compared with each."""

    def __init__(self, files: Sequence[File]) -> None:
        self._files = files

    def find(self, name: str) -> list[int]:
        plain = name if "://" in name else posixpath.normpath(name)
        if (number := self._exact.get(name, self._exact.get(plain))) is not None:
            return [number]
        if not _GLOB.search(name):
            return self._parts.get(plain.rstrip("/"), []) if name else []
        if name.startswith("/") or "://" in name:
            return [number for number, file in enumerate(self._files) if fnmatchcase(file.url, name)]
        return [number for number, file in enumerate(self._files) if matches_glob(file.name, name)]

    @cached_property
    def _exact(self) -> dict[str, int]:
        return {key: number for number, file in enumerate(self._files) for key in (file.name, file.url)}

    @cached_property
    def _parts(self) -> dict[str, list[int]]:
        """As in `exclude`, a folder stands for its files, and a name without a slash is found at any depth."""
        parts = defaultdict(list)
        for number, file in enumerate(self._files):
            names, root = file.name.split("/"), file.url.removesuffix(file.name)
            folders = ["/".join(names[:depth]) for depth in range(1, len(names))]
            for part in {*names, *folders, *(root + folder for folder in folders)}:
                parts[part].append(number)
        return parts


_latest: list[Blocklist] = []
"""The sources of a mixture often share one long blocklist, which is then read once."""


def read_blocklist(source: SourceConfig, storage: StorageConfig) -> Blocklist:
    if not isinstance(source.blocklist, str):
        return _gather([as_table(source.blocklist)], None) if source.blocklist else Blocklist()
    files = _list(source.blocklist, storage)
    version = [file.version for file in files]
    found = [blocklist for blocklist in _latest if blocklist.version == version]
    _latest[:] = found = found or [_gather(chain.from_iterable(map(read_entries, files)), version)]
    return found[0]


def was_edited(source: SourceConfig, storage: StorageConfig, version: object) -> bool:
    """Tells whether the source's blocklist is a file that has changed since it had this version."""
    return isinstance(source.blocklist, str) and version != [file.version for file in _list(source.blocklist, storage)]


def _list(path: str, storage: StorageConfig) -> list[File]:
    try:
        return list_path(path, storage.uncached(), refuse).files
    except (DataError, OSError) as error:
        if isinstance(error, StorageError):
            raise
        cause = str(error).removesuffix(" Check the source's path.")
        raise ConfigError(f"sources.blocklist is {shown(path)!r}, which cannot be read: {cause}") from None


def _gather(tables: Iterable[pa.Table], version: object) -> Blocklist:
    """Each record becomes one integer with its file's number in the high bits, so one sort groups them all."""
    names, whole, keys = dict[str, int](), dict[str, None](), [np.zeros(0, np.int64)]
    for table in filter(len, tables):
        if table["record"].null_count:
            whole |= dict.fromkeys(table["file"].filter(table["record"].is_null()).to_pylist())
            table = table.drop_null()
        files = table["file"].dictionary_encode().combine_chunks()
        numbers = np.array([names.setdefault(name, len(names)) for name in files.dictionary.to_pylist()], np.int64)
        keys.append(numbers[files.indices.to_numpy()] << RECORD_BITS | table["record"].to_numpy().astype(np.int64))
    (joined := np.concatenate(keys)).sort()
    joined = joined[np.diff(joined, prepend=-1) > 0]
    files, records, listed = joined >> RECORD_BITS, joined & (2**RECORD_BITS - 1), list(names)
    by_file = {
        listed[files[start]]: records[start:stop].astype(np.uint32 if records[stop - 1] < 2**32 else np.int64)
        for start, stop in pairwise(offsets_of_equal(files).tolist() if len(files) else [])
    }
    return Blocklist(tuple(whole), by_file, version)
