"""Opening a source's catalog, from a listing or from a manifest.

A streamed source's files are listed, and not counted. Outside `plan/`, only this module acts on `sources.stream`.
"""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from statistics import mode
from typing import Any

import numpy as np

from raypipe.config import SourceConfig, StorageConfig
from raypipe.config.source import NAMED_ROLES
from raypipe.config.transform import Transform
from raypipe.errors import (
    ConfigError,
    DataError,
    OnFault,
    RaypipeError,
    UnavailableError,
    excusing,
    refuse,
)
from raypipe.formats.records import ReadSettings, explain_other_kind
from raypipe.formats.registry import reader_by_suffix
from raypipe.formats.slices import Place
from raypipe.sources.blocklist import Blocked, read_blocklist
from raypipe.sources.catalog import Catalog, CountedCatalog, History, ListedCatalog, sample_contents
from raypipe.sources.counted import Count
from raypipe.sources.counting import Counting
from raypipe.sources.discovery import find_data, source_name
from raypipe.sources.holdout import HeldOut
from raypipe.sources.manifest import OF_COLUMNS, Entry, Manifest, read_bytes, read_manifest, settings_of
from raypipe.sources.remembered import RememberedCatalogs, as_they_were
from raypipe.sources.shard import Example, Shard, open_slices
from raypipe.storage.files import File
from raypipe.storage.listing import shown
from raypipe.storage.pinned import is_lost
from raypipe.util.digest import digest

logger = logging.getLogger(__name__)

_ANY_TRANSFORM = Transform.of(len)
"""A stand-in for a transform. Counting asks only whether a source has a transform, and never calls it."""


def files_to_count(source: SourceConfig, storage: StorageConfig) -> list[File]:
    """Lists the files that a run counts at its start."""
    return [] if source.stream or source.manifest else find_data(source, storage).files


def entries_to_count(source: SourceConfig, entries: Sequence[Entry]) -> list[int]:
    """Gives the numbers of a manifest's entries that lack a count which the source needs."""
    return [] if source.stream else [number for number, entry in enumerate(entries) if not entry.counted]


def is_as_in_a_run(catalog: Catalog, source: SourceConfig) -> bool:
    """Tells whether a run would open this catalog. With `count_all`, a streamed source gets a different one."""
    return isinstance(catalog, ListedCatalog) == source.stream


def skips_files(source: SourceConfig) -> bool:
    """Tells whether a run skips a file that cannot be opened. A counted source refuses such a file at the start."""
    return source.stream and source.on_error == "skip"


def digest_of_listing(source: SourceConfig) -> str:
    """Gives a digest of the settings that decide which files a source has, and whether a run counts them."""
    settings = settings_of(source, list(map(shown, source.paths)))
    return digest({key: value for key, value in settings.items() if key not in OF_COLUMNS}, source.stream)


def pinned_name(source: SourceConfig) -> str:
    """Names the manifest that `Pipeline.pinned` writes. The first part is the same whatever columns are read."""
    return f"{digest_of_listing(source)}-{digest(settings_of(source, list(map(shown, source.paths))))}.manifest"


def remembered_catalogs(source: SourceConfig) -> RememberedCatalogs:
    """Gives the catalogs that this machine has opened with the source's present settings."""
    key = ["catalogs", source.stream, settings_of(source, list(source.paths))]
    return RememberedCatalogs(source, key, ["catalogs", source.paths, digest_of_listing(source)])


def open_catalog(
    settings: ReadSettings, on_fault: OnFault = refuse, counting: Counting | None = None, count_all: bool = False
) -> Catalog:
    """Opens a source's catalog, from its manifest if it has one, and else by listing its files.

    With `count_all` the files of a streamed source are counted too, for work that reads all data in any order.
    """
    source = settings.source
    is_counted = not source.stream or (count_all and not source.is_validation)
    if source.manifest:
        manifest = read_manifest(source, settings.storage)
        return _catalog(manifest.files(source, settings.storage), manifest, settings, is_counted, on_fault, counting)
    earlier = remembered_catalogs(source).with_blocked_files(read_blocklist(source, settings.storage))
    excused = {url for known in earlier for one in known if one.is_blocked for url in one.urls}
    files, counts = as_they_were(find_data(source, settings.storage, excusing(on_fault, excused)).files, earlier)
    catalog = _catalog(files, None, settings, is_counted, on_fault, counting, counts)
    if on_fault is refuse and is_as_in_a_run(catalog, source):
        remembered_catalogs(source).add(files, catalog)
    return catalog


def complete_manifest(manifest: Manifest, settings: ReadSettings) -> Catalog:
    """Checks a new manifest by opening it both counted and streamed, as far as loaders may do each.

    It also notes in the manifest the format and the columns that a streamed source would read.
    """
    files = manifest.files(settings.source, settings.storage)
    counted = None if settings.source.stream else _catalog(files, manifest, settings, True)
    if counted and any(shard.reader_class.holds == "ids" for shard in counted.shards):
        return counted
    blocked = read_blocklist(settings.source, settings.storage).whole_files(files)
    manifest.examples[-1] = _find_example(files, settings, blocked)
    before, now = (example and Example(*example) for example in [None, *manifest.examples][-2:])
    if before and now and now.kind != before.kind:
        raise DataError(f"{now.name!r} {explain_other_kind(now.kind, before.kind, repr(before.name))}")
    listed = _catalog(files, manifest, settings, False)
    return counted or listed


def count_otherwise(catalog: Catalog, settings: ReadSettings, named: Mapping[str, Any]) -> Catalog:
    """Opens a catalog's files as they would be counted if the source gained a transform, or lost the one it has.

    In the second case, `named` gives the columns to read.
    """
    update = dict.fromkeys(NAMED_ROLES) | {"manifest": None}
    update |= {**named, "transform": None} if settings.source.transform else {"transform": _ANY_TRANSFORM}
    source = settings.source.model_copy(update=update)
    earlier = remembered_catalogs(source).with_blocked_files(read_blocklist(source, settings.storage))
    files, counts = as_they_were([shard.file for shard in catalog.shards], earlier)
    counts = counts or _counts_of_lost(catalog, settings, source)
    return _catalog(files, None, replace(settings, source=source), not source.stream, counts=counts)


def _counts_of_lost(catalog: Catalog, settings: ReadSettings, earlier: SourceConfig) -> list[Count | None]:
    """Gives the counts that a manifest's blocked files had under earlier settings, for those that are lost by now.

    A pinned source still has the manifest of the earlier settings, beside its present one. Any other manifest has kept
    the count only if the file was lost before the settings changed.
    """
    lost = {
        shard.file.url: shard.portable_count for shard in catalog.shards if shard.is_blocked and is_lost(shard.file)
    }
    url = (settings.source.manifest or "").replace(pinned_name(settings.source), pinned_name(earlier))
    if lost and url and (stored := read_bytes(url, settings.storage)):
        then = Manifest.decode(stored, shown(url))
        entries = zip(then.files(earlier, settings.storage), then.entries)
        lost |= {file.url: entry.counted for file, entry in entries if file.url in lost}
    return [lost.get(shard.file.url) for shard in catalog.shards]


def choose_holdout(catalog: Catalog, settings: ReadSettings) -> HeldOut:
    """Chooses the records that a source holds out.

    If a streamed source was opened with `count_all`, its catalog may lack damaged files. The choice is then made in the
    catalog that a run would open, so that it is the same.
    """
    source = settings.source
    usual = catalog if is_as_in_a_run(catalog, source) else open_catalog(settings, lambda error, file: None)
    held = usual.hold_out(source_name(source), source.holdout)
    if usual is catalog:
        return held
    numbers = {shard.file.url: number for number, shard in enumerate(catalog.shards)}
    return held.moved(np.array([numbers.get(usual.shards[number].file.url, -1) for number in held.shards.tolist()]))


def warn_of_large_parts(catalog: Catalog, source: SourceConfig) -> None:
    """Warns of files that will be slow to shuffle, unless they are streamed."""
    if source.stream:
        return
    if large := [shard for shard in catalog.shards if shard.is_cut and not shard.is_empty] or catalog.large_parts:
        logger.warning(
            "%d files, such as %s, have large parts that cannot be read in pieces, so they mix poorly and take "
            "much memory.%s %s `raypipe prepare` once.",
            *(len(large), large[0].file, " Each is decoded several times, which is slow." * large[0].is_cut),
            "Run" if large[0].reader_class.streams_whole_groups else "Set `stream: true` on the source, or run",
        )


def _catalog(
    files: Sequence[File],
    manifest: Manifest | None,
    settings: ReadSettings,
    is_counted: bool,
    on_fault: OnFault = refuse,
    counting: Counting | None = None,
    counts: Sequence[Count | None] = (),
) -> Catalog:
    """Makes a catalog of these files. If there is no manifest, `counts` has the cached counts of blocked files."""
    source, blocklist = settings.source, read_blocklist(settings.source, settings.storage)
    blocked = blocklist.match(files)
    if is_counted:
        on_fault = _leave_out if on_fault is refuse and skips_files(source) else on_fault
        counts = [entry.counted for entry in manifest.entries] if manifest else counts or [None] * len(files)
        if source.stream:  # These counts give no order, so a blocked file needs none.
            counts = [Count("") if number in blocked.files else count for number, count in enumerate(counts)]
        on_fault = partial(_advise_blocking, on_fault, source, {files[number].url for number in blocked.files})
        found = _counted(files, counts, settings, on_fault, counting or Counting())
    else:
        found = _listed(files, manifest, settings, blocked.files)
    _block(found, blocked)
    found = _keep_alike(found, on_fault) if is_counted else found
    shards = list(filter(None, found))
    if all(shard.is_empty for shard in shards):
        tails = " No file fills one row, and tail is drop." if any(shard.tail_tokens for shard in shards) else ""
        where = source.data or shown(source.paths[0])
        raise DataError(f"Source {source_name(source)!r} ({where}) holds no samples.{tails}")
    history = None
    if manifest and len(manifest.examples) > 1:
        kept = [entry for entry, shard in zip(manifest.entries, found) if shard]
        names = [entry.name for entry in kept] if len(source.paths) > 1 and manifest.named_since else None
        generations = [entry.generation for entry in kept]
        history = History(generations, names, manifest.named_since, manifest.examples, manifest.contents)
    kind = CountedCatalog if is_counted else ListedCatalog
    contents = sample_contents(shards, manifest.contents if manifest else {})
    return kind(shards, contents, history, blocked.unmatched, blocklist.version)


def _block(shards: list[Shard | None], blocked: Blocked) -> None:
    for number in blocked.files | blocked.records.keys() if shards else ():
        if shard := shards[number]:
            shard.is_blocked, shard.blocked_records = number in blocked.files, blocked.records.get(number)
            last = -1 if shard.blocked_records is None else shard.blocked_records[-1]
            if shard.num_samples is not None and last >= shard.num_samples:
                raise ConfigError(
                    f"sources.blocklist has record {last} of {shard.file}, which has {shard.num_samples} records, "
                    "counted from 0. Correct the entry, or remove it."
                )


def _advise_blocking(
    on_fault: OnFault, source: SourceConfig, blocked: set[str], error: RaypipeError, file: str
) -> None:
    """Adds advice on how to go on to the error of a file that cannot be counted."""
    if file in blocked:
        advice = (
            "It is on the blocklist, but it keeps its place in the order, and neither a manifest nor this machine's "
            "cache has its counts. Restore it for one start, or for a new run leave it out with `exclude`. If the "
            "source has gained or lost a transform since, move the file away, and its earlier counts will serve."
        )
    elif not source.manifest and remembered_catalogs(source).had_file(file):
        advice = "It was sound before. To go on without it, put it on the source's `blocklist`."
    else:
        return on_fault(error, file)
    error.args = f"{str(error).removesuffix('.')}. {advice}", *error.args[1:]
    return on_fault(error, file)


def _counted(
    files: Sequence[File], counts: Sequence[Count | None], settings: ReadSettings, on_fault: OnFault, counting: Counting
) -> list[Shard | None]:
    shards = [Shard(file, settings, count) if count and count.layout else None for file, count in zip(files, counts)]
    uncounted = {number: files[number] for number, count in enumerate(counts) if not count}
    if settings.source.manifest and uncounted and not settings.source.stream:
        raise ConfigError(
            f"The manifest {shown(settings.source.manifest or '')} was written for a streamed source, so it has no "
            f"counts for {len(uncounted)} files. Run `raypipe index` again, or set `stream: true`."
        )
    if uncounted:
        # The warning of a slow start advises `stream: true`, which a streamed source has already.
        counting = replace(counting, may_warn=False) if settings.source.stream else counting
        for number, shard in counting.count(uncounted, settings, on_fault).items():
            shards[number] = shard
    return shards


def _listed(
    files: Sequence[File], manifest: Manifest | None, settings: ReadSettings, blocked: frozenset[int]
) -> list[Shard | None]:
    stored = manifest and manifest.examples[-1]
    if not (example := Example(*stored) if stored else _find_example(files, settings, blocked)):
        return []
    return [Shard(file, settings, None, example) if _may_have_records(file) else None for file in files]


def _find_example(files: Sequence[File], settings: ReadSettings, blocked: Collection[int]) -> Example | None:
    """Opens the files up to the first that has a record. It gives None if no file has one."""
    damage = None
    for file in filter(_may_have_records, [file for n, file in enumerate(files) if n not in blocked] or files):
        slices = open_slices(file, settings, Place())
        if first := slices.take(1):
            table = first.contents
            return Example(file.name, table.format, table.kind, table.columns, table.has_labels)
        if slices.damage and not settings.skips:
            raise slices.damage
        damage = damage or slices.damage
    if damage:
        raise damage
    return None


def _may_have_records(file: File) -> bool:
    return bool(file.size or ((named := reader_by_suffix(file.name)) and named.holds == "text"))


def _leave_out(error: RaypipeError, file: str) -> None:
    if isinstance(error, UnavailableError):
        raise error
    logger.warning("Left out: %s", error)


def _keep_alike(shards: list[Shard | None], on_fault: OnFault) -> list[Shard | None]:
    """Keeps the files of the commonest kind, so that the odd one out is blamed even if it comes first.

    A blocked file of the usual format may be of any kind, as its count may date from before a transform.
    """
    filled = [shard for shard in shards if shard and shard.num_samples]
    readable = [shard for shard in filled if not shard.is_blocked] or filled
    kind = mode([shard.kind for shard in readable] or [None])
    odd = set()
    for shard in [shard for shard in filled if shard.kind != kind]:
        usual = next(shard for shard in readable if shard.kind == kind)
        if not (shard.is_blocked and shard.format == usual.format):
            on_fault(shard.file.fault(explain_other_kind(shard.kind, usual.kind, usual.file)), shard.file.url)
            odd.add(shard)
    return [None if shard in odd else shard for shard in shards]
