"""Writing manifests. Counts are saved in parts as they come, so that a job which was killed goes on."""

import platform
import posixpath
import uuid
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import cache, partial

from raypipe.config import Config, SourceConfig, StorageConfig
from raypipe.config.source import TABLE_FORMATS
from raypipe.errors import ConfigError, DataError
from raypipe.export.destination import Destination
from raypipe.formats.records import ReadSettings, explain_other_kind
from raypipe.sources.carrying import Listed, refuse_faults
from raypipe.sources.counted import count_file
from raypipe.sources.counting import Workers, count_batch, in_batches
from raypipe.sources.discovery import find_data
from raypipe.sources.manifest import READING, Entry, Manifest, read_bytes, settings_of
from raypipe.sources.source import Source, open_pinned, source_name
from raypipe.sources.streamed import Example, StreamedShard, list_streamed
from raypipe.storage.listing import open_filesystem, shown
from raypipe.util.progress import progress_bar
from raypipe.util.threads import in_parallel


@dataclass(frozen=True)
class IndexedSource:
    name: str
    manifest: str
    files: int
    samples: int | None
    """None in a streamed source."""
    added: int
    """The files that the manifest did not have."""
    counted: int
    """The files that this run counted."""


@dataclass(frozen=True)
class Indexed:
    sources: list[IndexedSource]
    """Those that name a manifest."""


def index_sources(config: Config, start_workers: Callable[[], Workers]) -> Indexed:
    """The workers are started only if there is something to count."""
    sources = [source for source in config.sources if source.manifest]
    if not sources:
        raise ConfigError("No source names a manifest to write. Set one, as in `manifest: data.manifest`.")
    manifests = [shown(source.manifest or "") for source in sources]
    if shared := [manifest for manifest in manifests if manifests.count(manifest) > 1]:
        raise ConfigError(f"Two sources name the manifest {shared[0]}. Give each a manifest of its own.")
    start_once = cache(start_workers)
    return Indexed([_Indexer(ReadSettings.of(config, source)).run(start_once) for source in sources])


class _Indexer:
    def __init__(self, settings: ReadSettings) -> None:
        assert settings.source.manifest
        self._settings, self._source, self._url = settings, settings.source, settings.source.manifest
        self._destination, self._name = Destination.holding(self._url, settings.storage)
        self._parts = f".{self._name}.parts"
        """Hidden, as it may lie among the data."""

    def run(self, start_workers: Callable[[], Workers]) -> IndexedSource:
        stored = read_bytes(self._url, self._settings.storage)
        old = None if stored is None else Manifest.decode(stored, shown(self._url))
        listed = _list(self._source, self._settings.storage)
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
        counted = 0 if self._source.stream else self._count(listed, entries, start_workers)

        examples = [*(old.examples if old else []), *[None] * generation][:generation]
        contents = dict(old.contents) if old and is_grown else {}
        manifest = replace(listed.manifest, entries=entries, examples=[*examples, None], contents=contents)
        manifest = replace(manifest, named_since=old.named_since if old and is_grown else 0)
        source = self._complete(manifest)
        if (content := manifest.encode()) != stored:
            self._destination.write(self._name, content)
        if not self._source.stream:
            self._destination.delete_folder(self._parts)
        return IndexedSource(source.name, shown(self._url), len(entries), source.num_samples, added, counted)

    def _count(self, listed: Listed, entries: list[Entry], start_workers: Callable[[], Workers]) -> int:
        """Fills in the entries that have no count. Gives the number of files that it had to open for that."""
        for number, done in self._recover(listed).items():
            entries[number] = entries[number]._replace(counted=entries[number].counted or done.counted)
        missing = {number: listed.files[number] for number, entry in enumerate(entries) if not entry.counted}
        if not missing:
            return 0
        workers, settings = start_workers(), self._settings
        count = partial(count_batch, settings=settings, take_samples=True)
        with (
            progress_bar(f"Indexing the files of {source_name(self._source)!r}", len(entries)) as report,
            closing(workers.map(count, in_batches(missing, settings, workers.size))) as results,
        ):
            report(finished := len(entries) - len(missing))
            for counts in results:
                sound = [entries[number]._replace(counted=found) for number, found in counts.items() if found]
                if sound:
                    part = replace(listed.manifest, entries=sound).encode()
                    self._destination.write(f"{self._parts}/{uuid.uuid4().hex}", part)
                for number, found in counts.items():
                    found = found or count_file(missing[number], settings, take_samples=True)
                    entries[number] = entries[number]._replace(counted=found)
                report(finished := finished + len(counts))
        return len(missing)

    def _recover(self, listed: Listed) -> dict[int, Entry]:
        """What an unfinished job counted. A part that is damaged or out of date is only work to do again."""

        def read(name: str) -> dict[int, Entry]:
            stored = self._destination.read(name)
            with suppress(DataError):
                part = Manifest.decode(stored, name)
                if not listed.changes(part) & set(READING):
                    return listed.carry(replace(part, settings=listed.manifest.settings))[0]
            return {}

        parts = in_parallel(read, self._destination.names_in(self._parts))
        return {number: entry for part in parts for number, entry in part.items()}

    def _complete(self, manifest: Manifest) -> Source:
        """Open it as loaders will, counted and streamed. That checks it, and notes what they would have to read."""
        settings = self._settings
        counted = None if self._source.stream else open_pinned(manifest, settings)
        if counted and any(shard.format not in TABLE_FORMATS for shard in counted.shards):
            return counted
        first = next(iter(list_streamed(list(manifest.files(self._source, settings.storage)), settings)), None)
        manifest.examples[-1] = first.example if isinstance(first, StreamedShard) else None
        before, now = (example and Example(*example) for example in [None, *manifest.examples][-2:])
        if before and now and now.kind != before.kind:
            raise DataError(f"{now.name!r} {explain_other_kind(now.kind, before.kind, repr(before.name))}")
        streamed = open_pinned(manifest, replace(settings, source=self._source.model_copy(update={"stream": True})))
        return counted or streamed


def _list(source: SourceConfig, storage: StorageConfig) -> Listed:
    data = find_data(source, storage.uncached())  # Counting reads each byte once.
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
