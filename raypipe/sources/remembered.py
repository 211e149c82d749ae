"""The catalogs that a source without a manifest has had, in the local cache.

A blocked file keeps its place in the order, so its size and counts are needed after it is damaged or gone.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from pyarrow import fs

from raypipe.config import SourceConfig
from raypipe.sources.blocklist import Blocklist
from raypipe.sources.catalog import Catalog
from raypipe.sources.counted import Count, sidecars_of
from raypipe.storage.files import File
from raypipe.util import cache

_MOST_CATALOGS = 8


class Known(NamedTuple):
    """A file as an earlier catalog described it. Its `file` has only a name and a size, and cannot be read."""

    file: File
    counted: Count | None
    is_blocked: bool = False
    is_borrowed: bool = False
    """Whether the file was counted with other columns than the source reads now, as before it gained a transform."""

    @property
    def urls(self) -> list[str]:
        return [file.url for file in (self.file, *(sidecars_of(self.file, self.counted) if self.counted else ()))]


class RememberedCatalogs:
    """The catalogs that one source has had on this machine."""

    def __init__(self, source: SourceConfig, key: object, wider_key: object) -> None:
        """Takes two keys of the cache, under each of which a list of catalogs is kept.

        `key` holds all the settings that must agree for two catalogs to be comparable. `wider_key` leaves out the
        columns, and so also finds the same files as they were counted with other columns.
        """
        self._source, self._key, self._wider_key = source, key, wider_key

    def add(self, files: Sequence[File], catalog: Catalog) -> None:
        """Remembers a catalog. Earlier ones stay preferred, as this may come from a restart after a file's damage."""

        def append(fingerprints: list[str] | None) -> list[str]:
            if catalog.fingerprint in (fingerprints := fingerprints or []):
                return fingerprints
            counts, rows = {shard.file.url: shard.portable_count for shard in catalog.shards}, []
            for file in files:
                count = counts.get(file.url, catalog.count_of_empty)
                stored = count and [value.hex() if isinstance(value, bytes) else value for value in count]
                rows.append([file.scheme, file.path, file.name, file.size, stored])
            cache.remember(["catalog", self._source.paths, catalog.fingerprint], rows)
            return _with_fingerprint(catalog.fingerprint, fingerprints)

        # Objects and commits never change, and a signed link must not be written down.
        if not (self._source.data or any(file.commit for file in files) or self._source.has_signed_link):
            cache.update(self._key, append)
            cache.update(self._wider_key, partial(_with_fingerprint, catalog.fingerprint))

    def prefer(self, fingerprint: str) -> None:
        """Puts a catalog ahead of the others, because a state was saved with it."""
        for key in self._key, self._wider_key:
            if (cache.recall(key) or [fingerprint])[0] != fingerprint:
                cache.update(key, lambda known: sorted(known or [], key=fingerprint.__ne__))

    def had_file(self, url: str) -> bool:
        return any(one.file.url == url and not one.is_borrowed for known in self._recall_all() for one in known)

    def with_blocked_files(self, blocklist: Blocklist) -> list[list[Known]]:
        """Gives the catalogs that have a file which is blocked now, the preferred one first."""
        found = []
        for known in self._recall_all() if blocklist.files else ():
            if blocked := blocklist.whole_files([one.file for one in known]):
                found.append([one._replace(is_blocked=number in blocked) for number, one in enumerate(known)])
        return found

    def _recall_all(self) -> Iterator[list[Known]]:
        own, wider = (cache.update(key, lambda known: known) or [] for key in (self._key, self._wider_key))
        for fingerprint in dict.fromkeys([*wider, *own]):
            yield [one._replace(is_borrowed=fingerprint not in own) for one in _recall(self._source, fingerprint)]


def _with_fingerprint(fingerprint: str, known: list[str] | None) -> list[str]:
    return known if known and fingerprint in known else [*(known or [])[: _MOST_CATALOGS - 1], fingerprint]


def as_they_were(files: list[File], earlier: list[list[Known]]) -> tuple[list[File], list[Count | None]]:
    """Gives the files of the first earlier catalog that differs only in blocked files, and the blocked files' counts.

    If there is no such catalog, it gives the files as they are, and no counts. A borrowed catalog serves only if a
    blocked file is gone or has another size, and so cannot be counted anew.
    """
    listed = {file.url: file for file in files} if earlier else {}
    now = {url: file.size for url, file in listed.items()}
    for known in earlier:
        blocked = {one.file.url for one in known if one.is_blocked}
        sizes = {one.file.url: one.file.size for one in known if not one.is_blocked}
        if all(one.is_borrowed and one.file.size == now.get(one.file.url) for one in known):
            continue
        if sizes == {url: size for url, size in now.items() if url not in blocked}:
            files = [replace(listed.get(then.url, then), name=then.name, size=then.size) for then, *_ in known]
            return files, [one.counted if one.is_blocked else None for one in known]
    return files, []


def describe_changes(source: SourceConfig, fingerprint: str, catalog: Catalog) -> str | None:
    """Tells how a catalog differs from the one that had this fingerprint, if that is remembered."""
    known = {one.file.name: one for one in _recall(source, fingerprint) if not one.counted or one.counted.layout}
    shards = {shard.file.name: shard for shard in catalog.shards}
    changes = [f"{name!r} is gone or left out" for name in known if name not in shards]
    for name, shard in shards.items() if known else ():
        if name not in known:
            changes.append(f"{name!r} is new")
        elif (size := known[name].file.size) != shard.file.size:
            changes.append(f"{name!r} had {size} bytes, and has {shard.file.size}")
        elif (count := known[name].counted) and (columns := json.loads(count.layout)["columns"]) != shard.columns:
            changes.append(f"{name!r} was read by the columns {columns}, and is by {shard.columns}")
    more = f", and {len(changes) - 1:,} more files differ" if len(changes) > 1 else ""
    return f"{changes[0]:.400}{more}" if changes else None


def _recall(source: SourceConfig, fingerprint: str) -> list[Known]:
    known, nowhere = [], fs.LocalFileSystem()
    for scheme, path, name, size, stored in cache.recall(["catalog", source.paths, fingerprint]) or ():
        count = Count(*stored) if stored else None
        if count and count.groups is not None:
            count = count._replace(groups=bytes.fromhex(str(count.groups)))
        known.append(Known(File(nowhere, scheme, path, name, size, None, tag="remembered"), count))
    return known
