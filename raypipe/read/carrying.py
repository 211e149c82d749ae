"""Carrying what an earlier manifest knows over to a new listing, for the files that are still the same."""

import logging
import posixpath
from typing import Any, cast

from raypipe.config import SourceConfig
from raypipe.errors import DataError, StorageError, printable
from raypipe.read.counted import as_json, sidecars_of
from raypipe.read.manifest import CHOOSING, READING, Entry, Manifest
from raypipe.read.storage.files import File
from raypipe.read.storage.listing import shown
from raypipe.read.storage.pinned import REMEDY, PinnedFile
from raypipe.util.threads import in_parallel

logger = logging.getLogger(__name__)

_MOST_NAMED = 5


class Listed:
    """A source's files as they are now: a manifest with no counts and no history."""

    def __init__(self, source: SourceConfig, manifest: Manifest, files: list[File]) -> None:
        self.source, self.manifest, self.files = source, manifest, files
        self._by_url = {file.url: number for number, file in enumerate(files)}
        self._by_name = {entry[:2]: number for number, entry in enumerate(manifest.entries)}

    def carry(self, old: Manifest) -> tuple[dict[int, Entry], list[str]]:
        """Its entries by their numbers here, and what is wrong with the others."""
        changed = self.changes(old)
        is_alike = len(old.folders) == len(self.manifest.folders)
        pairs, lost = [], []
        for entry in old.entries:
            url = posixpath.join(old.folders[entry.path], entry.name)
            if (number := self._by_url.get(url)) is not None:
                pairs.append((number, entry, old.host))
            elif is_alike and (number := self._by_name.get(entry[:2])) is not None:
                pairs.append((number, entry, ""))
            else:
                lost.append(
                    printable(posixpath.join(self.manifest.folders[entry.path], entry.name) if is_alike else url)
                )
        faults = [f"{url} is in the source's manifest, but is gone or is no longer data. {REMEDY}" for url in lost]
        if lost and changed & set(CHOOSING):
            faults = []
            logger.warning(
                "With the new settings, %s loses %d files, such as %s. States that had them will be refused.",
                *(shown(self.source.manifest or ""), len(lost), lost[0]),
            )
        kept = {}
        for (number, _, _), found in zip(pairs, in_parallel(self._confirm, pairs)):
            if isinstance(found, str):
                faults.append(found)
            else:
                kept[number] = found._replace(counted=None) if changed & set(READING) else found
        return kept, faults

    def changes(self, old: Manifest) -> set[str]:
        before, now = old.settings, self.manifest.settings
        return {name for name in before | now if before.get(name) != now.get(name)}

    def _confirm(self, pair: tuple[int, Entry, str]) -> Entry | str:
        """The entry with the place and the times that its files have now, or else their fault."""
        number, entry, host = pair
        now, count = self.files[number], entry.counted
        then: dict[str, Any] = {
            "size": entry.size,
            "mtime_ns": entry.mtime_ns,
            "listed_on": host,
            "sample": count and count.sample,
        }
        pinned = PinnedFile(**vars(now) | then)
        try:
            pinned.compare(now)
            if count and count.sidecars:
                sidecars = cast(list[PinnedFile], sidecars_of(pinned, count))
                rows = [[each.basename, each.size, each.current().mtime_ns, each.sample] for each in sidecars]
                count = count._replace(sidecars=as_json(rows))
        except StorageError:
            raise
        except DataError as error:
            return str(error)
        return self.manifest.entries[number]._replace(generation=entry.generation, counted=count)


def refuse_faults(faults: list[str], manifest: str) -> None:
    if faults:
        named = [fault.removesuffix(REMEDY).rstrip() for fault in faults[:_MOST_NAMED]]
        more = [f"So it is with {len(faults) - len(named):,} more files."] * (len(faults) > len(named))
        raise DataError("\n".join([*named, *more, f"{shown(manifest)} is left as it is. {REMEDY}"]))
