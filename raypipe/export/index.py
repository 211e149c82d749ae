"""Writing manifests. Counts are saved in parts as they come, so that a job which was killed goes on."""

import platform
import posixpath
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache

from raypipe.config import Config, SourceConfig, StorageConfig
from raypipe.errors import ConfigError, DataError, excusing, refuse
from raypipe.export.destination import Destination
from raypipe.formats.records import ReadSettings
from raypipe.sources.blocklist import read_blocklist
from raypipe.sources.carrying import Listed, refuse_faults
from raypipe.sources.cataloguing import complete_manifest, digest_of_listing, entries_to_count, pinned_name
from raypipe.sources.counted import Count
from raypipe.sources.counting import Counting, ThisProcess, Workers
from raypipe.sources.discovery import DataFiles, find_data, name_apart
from raypipe.sources.manifest import READING, Entry, Manifest, read_bytes, settings_of
from raypipe.sources.remembered import Known
from raypipe.sources.source import Source, check_catalog, source_name
from raypipe.storage.listing import open_filesystem, shown
from raypipe.util.progress import progress_bar
from raypipe.util.threads import in_parallel


@dataclass(frozen=True)
class IndexedSource:
    name: str
    manifest: str
    files: int
    samples: int | None
    """This is None for a streamed source."""
    added: int
    """The files that the manifest did not have."""
    counted: int
    """The files that this run counted."""


@dataclass(frozen=True)
class Indexed:
    sources: list[IndexedSource]
    """The sources that name a manifest."""


def index_sources(config: Config, start_workers: Callable[[], Workers]) -> Indexed:
    """The workers are started only if there is something to count."""
    sources = [source for source in config.sources if source.manifest]
    if not sources:
        raise ConfigError("No source names a manifest to write. Set one, as in `manifest: data.manifest`.")
    manifests = [shown(source.manifest or "") for source in sources]
    if shared := [manifest for manifest in manifests if manifests.count(manifest) > 1]:
        raise ConfigError(f"Two sources name the manifest {shared[0]}. Give each a manifest of its own.")
    if signed := [source for source in sources if source.has_signed_link]:
        raise ConfigError(
            f"Source {source_name(signed[0])!r} has a signed link, whose secret a manifest would store. Remove its "
            "`manifest`, or name the files by a URL that needs no signature, such as one with `s3://`."
        )
    start_once = cache(start_workers)
    return Indexed([_Indexer(ReadSettings.of(config, source)).run(start_once) for source in sources])


def pin_sources(config: Config, folder: str, workers: Workers | None) -> Config:
    """Gives the config with a manifest in the folder for each source that needs one, and writes those that are missing.

    A manifest is named after the settings that it rests on, so a source whose files are other ones gets another. One
    that only reads the same files in another way gets another too, but with the files that were pinned before.
    """
    sources = list(config.sources)
    for number, source in enumerate(sources):
        is_on_hub = any(path.startswith("hf://") for path in source.paths)
        if source.manifest or source.data or is_on_hub or source.has_signed_link:
            continue
        before, mark, options = folder.partition("?") if "://" in folder else (folder, "", "")
        url = f"{before.rstrip('/')}/{pinned_name(source)}{mark}{options}"
        sources[number] = source = source.model_copy(update={"manifest": url})
        if read_bytes(url, config.storage) is None:
            _Indexer(ReadSettings.of(config, source)).run(
                lambda: workers or ThisProcess(), f"{digest_of_listing(source)}-"
            )
    return config.model_copy(update={"sources": tuple(sources)})


class _Indexer:
    def __init__(self, settings: ReadSettings) -> None:
        assert settings.source.manifest
        self._settings, self._source, self._url = settings, settings.source, settings.source.manifest
        self._destination, self._name = Destination.holding(self._url, settings.storage)
        self._parts = f".{self._name}.parts"
        """The folder of parts is hidden, as it may lie among the data."""

    def run(self, start_workers: Callable[[], Workers], like: str = "") -> IndexedSource:
        """If the name of a manifest in the same folder starts with `like`, this one gets exactly that one's files."""
        stored = read_bytes(self._url, self._settings.storage)
        old = None if stored is None else Manifest.decode(stored, shown(self._url))
        names = (name.removeprefix("/") for name in (self._destination.names_in("") if like else ()))
        if model := min((name for name in names if name.startswith(like)), default=None):
            old = Manifest.decode(self._destination.read(model), model)
        listed = _list(self._source, self._settings.storage, old, may_grow=not model)
        kept, faults = listed.carry(old) if old else ({}, [])
        refuse_faults(faults, self._url)
        added = len(listed.files) - len(kept)
        generation = max((entry.generation for entry in kept.values()), default=-1) + bool(added)
        is_grown = old and len(kept) == len(old.entries)
        entries = [
            kept.get(number, new._replace(generation=generation))._replace(known_as=name)
            for number, (new, name) in enumerate(
                zip(listed.manifest.entries, listed.keep_names(kept if is_grown else {}))
            )
        ]
        counted = self._count(listed, entries, start_workers) if entries_to_count(self._source, entries) else 0

        examples = [*(old.examples if old else []), *[None] * generation][:generation]
        contents = dict(old.contents) if old and is_grown else {}
        manifest = replace(listed.manifest, entries=entries, examples=[*examples, None], contents=contents)
        manifest = replace(manifest, named_since=old.named_since if old and is_grown else 0)
        check_catalog(source := Source(self._source, complete_manifest(manifest, self._settings)))
        if (content := manifest.encode()) != stored:
            self._destination.write(self._name, content)
        if all(entry.counted for entry in entries):
            self._destination.delete_folder(self._parts)
        return IndexedSource(source.name, shown(self._url), len(entries), source.num_samples, added, counted)

    def _count(self, listed: Listed, entries: list[Entry], start_workers: Callable[[], Workers]) -> int:
        """Fills in the entries that have no count. Gives the number of files that it had to open for that."""
        for number, done in self._recover(listed).items():
            entries[number] = entries[number]._replace(counted=entries[number].counted or done.counted)
        missing = {number: listed.files[number] for number in entries_to_count(self._source, entries)}
        if not missing:
            return 0
        counting, finished = Counting(workers=start_workers()), len(entries) - len(missing)
        with progress_bar(f"Indexing the files of {source_name(self._source)!r}", len(entries)) as report:

            def save(counts: dict[int, Count]) -> None:
                nonlocal finished
                for number, count in counts.items():
                    entries[number] = entries[number]._replace(counted=count)
                part = replace(listed.manifest, entries=[entries[number] for number in counts]).encode()
                self._destination.write(f"{self._parts}/{uuid.uuid4().hex}", part)
                report(finished := finished + len(counts))

            report(finished)
            counting.count_to_save(missing, self._settings, save)
        return len(missing)

    def _recover(self, listed: Listed) -> dict[int, Entry]:
        """Gives what an unfinished job counted. A part that is damaged or out of date is only work to do again."""

        def read(name: str) -> dict[int, Entry]:
            stored = self._destination.read(name)
            with suppress(DataError):
                part = Manifest.decode(stored, name)
                if not listed.changes(part) & set(READING):
                    return listed.carry(replace(part, settings=listed.manifest.settings))[0]
            return {}

        parts = in_parallel(read, self._destination.names_in(self._parts))
        return {number: entry for part in parts for number, entry in part.items()}


def _find_files(source: SourceConfig, storage: StorageConfig, old: Manifest | None) -> DataFiles:
    """A blocked file stays as the manifest has it, whatever has become of it, as it keeps its place in the order."""
    blocklist = read_blocklist(source, storage)
    if not (old and blocklist.files and old.differences(source).keys() <= set(READING)):
        return find_data(source, storage)
    files = old.files(source, storage)
    blocked = [(old.entries[number], files[number]) for number in blocklist.whole_files(files)]
    excused = {url for entry, file in blocked for url in Known(file, entry.counted).urls}
    places = find_data(source, storage, excusing(refuse, excused)).places
    for number, (_, listed) in enumerate(places):
        kept = {entry.name: replace(file, name=entry.name) for entry, file in blocked if entry.path == number}
        listed[:] = [file for _, file in sorted(({file.name: file for file in listed} | kept).items())]
    return DataFiles(name_apart([file for place in places for file in place.files]), places)


def _without_new_files(data: DataFiles, old: Manifest) -> DataFiles:
    known = {(entry.path, entry.name) for entry in old.entries}
    for number, (_, listed) in enumerate(data.places):
        listed[:] = [file for file in listed if (number, file.name) in known]
    return DataFiles(name_apart([file for place in data.places for file in place.files]), data.places)


def _list(source: SourceConfig, storage: StorageConfig, old: Manifest | None, may_grow: bool) -> Listed:
    data = _find_files(source, storage.uncached(), old)  # Counting reads each byte once.
    if old and not may_grow:
        data = _without_new_files(data, old)
    folders, endings, entries, stores, commits = [], [], [], [], []
    for number, (url, place) in enumerate(zip(source.paths, data.places)):
        _, scheme, path = open_filesystem(url, storage)
        folders.append(scheme + place.folder)
        endings.append(path.removeprefix(posixpath.join(place.folder, "")) if path != place.folder else "")
        entries += [Entry(number, file.name, file.size, file.mtime_ns, 0, file.tag, None, None) for file in place.files]
        stores.append(place.files[0].store if place.files else None)
        commits.append(place.files[0].commit if place.files else None)
    manifest = Manifest(settings_of(source, endings), folders, platform.node(), entries, stores=stores, commits=commits)
    return Listed(source, manifest, data.files)
