"""Carrying what an earlier manifest knows over to a new listing, for the files that are still the same."""

import logging
import posixpath
from dataclasses import replace
from typing import Any, cast

from raypipe.config import SourceConfig
from raypipe.errors import DataError, StorageError, printable
from raypipe.sources.counted import as_json, sidecar_row, sidecars_of
from raypipe.sources.discovery import name_apart
from raypipe.sources.manifest import CHOOSING, OF_COLUMNS, READING, Entry, Manifest
from raypipe.storage.files import File
from raypipe.storage.listing import shown
from raypipe.storage.pinned import REMEDY, PinnedFile, is_lost
from raypipe.util.threads import in_parallel

logger = logging.getLogger(__name__)

_MOST_NAMED = 5


class Listed:
    """A source's files as they are now: a manifest with no counts and no history."""

    def __init__(self, source: SourceConfig, manifest: Manifest, files: list[File]) -> None:
        self.source, self.manifest, self.files = source, manifest, files
        self._by_url = {file.scheme + file.path: number for number, file in enumerate(files)}
        self._by_name = {entry[:2]: number for number, entry in enumerate(manifest.entries)}
        self._one_of_each = {manifest.folders[entry.path]: number for number, entry in enumerate(manifest.entries)}

    def carry(self, old: Manifest) -> tuple[dict[int, Entry], list[str]]:
        """Gives the old manifest's entries by their numbers here, and what is wrong with the others."""
        changed = self.changes(old)
        is_alike = len(old.folders) == len(self.manifest.folders)
        pairs, lost = [], []
        for entry in old.entries:
            url = posixpath.join(old.folders[entry.path], entry.name)
            if (number := self._by_url.get(url)) is not None:
                pairs.append((number, entry, old.host * old.has_store(entry.path, self.files[number].store)))
            elif is_alike and (number := self._by_name.get(entry[:2])) is not None:
                pairs.append((number, entry, ""))
            else:
                lost.append(posixpath.join(self.manifest.folders[entry.path], entry.name) if is_alike else url)
        gone = [] if changed & set(CHOOSING) else lost
        if gone and old.version == 1:  # It may list files that exist, and that the defaults now leave out.
            gone = [url for url, exists in zip(gone, in_parallel(self._exists, gone)) if not exists]
        reason = f"is in the source's manifest, but is gone or is no longer data. {REMEDY}"
        faults = [f"{printable(url)} {reason}" for url in gone]
        if lost and not gone:
            logger.warning(
                "%s loses %d files that the source now leaves out, such as %s. States that had them will be refused.",
                *(shown(self.source.manifest or ""), len(lost), printable(lost[0])),
            )
        kept = {}
        for (number, _, _), found in zip(pairs, in_parallel(self._confirm, pairs)):
            if isinstance(found, str):
                faults.append(found)
            elif not (recounted := changed & set(READING)):
                kept[number] = found
            else:  # A blocked file that is lost cannot be counted anew. It only has to keep its place in the order.
                keeps_count = recounted <= set(OF_COLUMNS) and is_lost(self.files[number])
                kept[number] = found if keeps_count else found._replace(counted=None)
        return kept, faults

    def keep_names(self, kept: dict[int, Entry]) -> list[str | None]:
        """The `known_as` of each file, such that the files which `carry` kept have the names that they had."""
        former = name_apart([replace(self.files[number], name=entry.known_as or "") for number, entry in kept.items()])
        names = {number: file.name for number, file in zip(kept, former)}
        if all(self.files[number].name == name for number, name in names.items()):
            return [None] * len(self.files)
        taken = set(names.values())
        for number, (file, entry) in enumerate(zip(self.files, self.manifest.entries)):
            if number not in names:
                name = file.name
                while name in taken:
                    name = f"{entry.path}/{name}"
                taken.add(names.setdefault(number, name))
        return [names[number] for number in range(len(self.files))]

    def _exists(self, url: str) -> bool:
        """Looks through the file system of the path whose folder holds the URL."""
        firsts = (self.files[number] for folder, number in self._one_of_each.items() if url.startswith(folder))
        return any(file.look(url.removeprefix(file.scheme)).is_file for file in firsts)

    def changes(self, old: Manifest) -> set[str]:
        before, now = old.settings, self.manifest.settings
        return {name for name in before | now if before.get(name) != now.get(name)}

    def _confirm(self, pair: tuple[int, Entry, str]) -> Entry | str:
        """Gives the entry with its files' present place and times and its former name, or else the files' fault."""
        number, entry, host = pair
        now, count = self.files[number], entry.counted
        if isinstance(now, PinnedFile):  # It is blocked, and was taken from the old manifest.
            return entry._replace(known_as=entry.known_as or entry.name)
        then: dict[str, Any] = {
            "size": entry.size,
            "mtime_ns": entry.mtime_ns,
            "tag": entry.tag,
            "listed_on": host,
            "sample": count and count.sample,
        }
        pinned = PinnedFile(**vars(now) | then)
        try:
            pinned.compare(now)
            if count and count.sidecars:
                sidecars = cast(list[PinnedFile], sidecars_of(pinned, count))
                count = count._replace(
                    sidecars=as_json([sidecar_row(each.current(), each.sample) for each in sidecars])
                )
        except StorageError:
            raise
        except DataError as error:
            return str(error)
        known_as = entry.known_as or entry.name
        return self.manifest.entries[number]._replace(generation=entry.generation, known_as=known_as, counted=count)


def refuse_faults(faults: list[str], manifest: str) -> None:
    if faults:
        named = [fault.removesuffix(REMEDY).rstrip() for fault in faults[:_MOST_NAMED]]
        more = [f"So it is with {len(faults) - len(named):,} more files."] * (len(faults) > len(named))
        raise DataError("\n".join([*named, *more, f"{shown(manifest)} is left as it is. {REMEDY}"]))
