"""A source: its shards, and the checks that need metadata only."""

import copy
import logging
import posixpath
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import mode
from typing import Any, NamedTuple

from raypipe.config import SourceConfig
from raypipe.errors import ConfigError, DataError, OnFault, RaypipeError, UnavailableError, refuse
from raypipe.formats.records import KIND_NAMES, Contents, Kind, ReadSettings, explain_other_kind
from raypipe.formats.tables.roles import NAMED_ROLES
from raypipe.sources.counted import CountedShard
from raypipe.sources.counting import Counting
from raypipe.sources.discovery import find_data, name_apart
from raypipe.sources.holdout import HeldOut
from raypipe.sources.manifest import Manifest, read_manifest
from raypipe.sources.shard import Shard
from raypipe.sources.streamed import Example, StreamedShard, list_streamed, may_have_records
from raypipe.sources.where import Condition
from raypipe.storage.files import File
from raypipe.storage.listing import shown
from raypipe.util import order_constants
from raypipe.util.collector import collector_paused
from raypipe.util.digest import digest, digest_bytes
from raypipe.util.documents import Kept
from raypipe.util.threads import in_parallel

logger = logging.getLogger(__name__)

_SAMPLES, _SAMPLE_BYTES = 4, 4096
"""States store a digest of these samples, so they must never change."""

LARGE_PART_BYTES = 2**25
"""A window holds at least eight parts, so with larger ones it is many times its default size."""


class History(NamedTuple):
    """What a manifest tells of the files that a source had before."""

    generations: list[int]
    """For each shard, the one in which it joined."""
    names: list[str] | None
    """For each shard, its name below its own path, if the generations before `named_since` had other names."""
    named_since: int
    examples: list[Any]
    contents: dict[str, str]


class Generation(NamedTuple):
    """A source as it was before it gained files."""

    shards: list[int]
    fingerprint: str
    contents: str


@dataclass(frozen=True)
class Source:
    config: SourceConfig
    shards: list[Shard]
    contents: str
    """A digest of a few samples of the files' bytes. Token shards of other data often have the same names and sizes."""
    history: History | None = None
    held_out: HeldOut | None = None
    condition: Condition | None = None
    output: Contents | None = None
    """What its transform's results hold."""
    kept: tuple[Kept, ...] = ()
    partitions: Mapping[str, str] = field(default_factory=dict)
    """The type of each column that its Hive partitions give."""
    has_training_rows: bool = True
    """False where its column `split` marks all of its first records as held out, as in a set for evaluation."""

    @property
    def name(self) -> str:
        return source_name(self.config)

    @cached_property
    def kind(self) -> Kind:
        return self.output.kind if self.output else next(shard.kind for shard in self.shards if not shard.is_empty)

    @property
    def num_samples(self) -> int | None:
        if self.config.is_validation and self.held_out:
            return len(self.held_out)
        return None if self.config.stream else sum(shard.num_samples for shard in self.shards)

    @property
    def large_parts(self) -> list[Shard]:
        """The shards that can only be read in parts which are too large to mix well, if those hold much data."""
        large = [
            shard
            for shard in self.shards
            if shard.groups is not None
            and shard.num_bytes > LARGE_PART_BYTES * len(shard.groups)
            and shard.num_samples > 1
        ]
        return large if sum(shard.num_bytes for shard in large) > order_constants.UNCUT_BYTES else []

    @cached_property
    def fingerprint(self) -> str:
        """Of names, sizes, counts and columns, wherever the data is mounted. A mixture's shuffle rests on it."""
        return _fingerprint(self.shards)

    def find_earlier(self, fingerprint: str, samples: int | None) -> Generation | None:
        """The generation of its manifest that had this fingerprint. The samples only spare hashing the others."""
        if not (history := self.history):
            return None
        for generation in sorted(set(history.generations), reverse=True)[1:]:
            numbers = [number for number, joined in enumerate(history.generations) if joined <= generation]
            if self.config.stream or samples == sum(self.shards[number].num_samples for number in numbers):
                shards = self._as_they_were(history, generation, numbers)
                if _fingerprint(shards) == fingerprint:
                    return Generation(numbers, fingerprint, _sample_contents(shards, history.contents))
        return None

    def _as_they_were(self, history: History, generation: int, numbers: list[int]) -> list[Shard]:
        """A later file may be a streamed source's example, or have renamed the others in a manifest of version 1."""
        shards = [self.shards[number] for number in numbers]
        if history.names or self.config.stream:
            shards = list(map(copy.copy, shards))
        if history.names and generation < history.named_since:
            files = [replace(shard.file, name=history.names[number]) for shard, number in zip(shards, numbers)]
            for shard, file in zip(shards, name_apart(files)):
                shard.file = file
        if self.config.stream and (example := history.examples[generation]):
            for shard in shards:
                shard.columns = Example(*example).columns
        return shards


@collector_paused()
def _fingerprint(shards: list[Shard]) -> str:
    return digest(
        [(each.file.name, each.num_samples, each.columns, each.sizes) for each in shards if not each.is_empty]
    )


def source_name(config: SourceConfig) -> str:
    """The given name, or the last part of the path before any glob, without suffixes."""
    fixed = [part for part in shown(config.paths[0]).split("/") if part and not re.search(r"[*?\[]", part)]
    return config.name or posixpath.basename(fixed[-1] if fixed else "").partition(".")[0] or "data"


def open_source(settings: ReadSettings, on_fault: OnFault = refuse, counting: Counting | None = None) -> Source:
    config, counting = settings.source, counting or Counting()
    if config.manifest:
        manifest = read_manifest(config, settings.storage)
        return open_pinned(manifest, settings, on_fault, counting)
    data = find_data(config, settings.storage, on_fault)
    if config.stream:
        shards = list_streamed(data.files, settings)
    else:
        on_fault = _for_files(settings, on_fault)
        shards = _keep_alike(counting.open_all(source_name(config), data.files, settings, on_fault), on_fault)
    return _checked(Source(config, shards, _sample_contents(shards, {})))


def open_pinned(
    manifest: Manifest, settings: ReadSettings, on_fault: OnFault = refuse, counting: Counting | None = None
) -> Source:
    """What it has to sample of the files, it adds to the manifest's `contents`."""
    config, entries = settings.source, manifest.entries
    files = manifest.files(config, settings.storage)
    if config.stream:
        found = _pinned_streamed(manifest, files, settings)
        shards = list(filter(None, found))
    else:
        on_fault = _for_files(settings, on_fault)
        found = _pinned_counted(manifest, files, settings, on_fault, counting or Counting())
        shards = _keep_alike(found, on_fault)
    history = None
    if len(manifest.examples) > 1:
        alike = set(map(id, shards))
        kept = [entry for entry, shard in zip(entries, found) if id(shard) in alike]
        names = [entry.name for entry in kept] if len(config.paths) > 1 and manifest.named_since else None
        generations = [entry.generation for entry in kept]
        history = History(generations, names, manifest.named_since, manifest.examples, manifest.contents)
    return _checked(Source(config, shards, _sample_contents(shards, manifest.contents), history))


@collector_paused()
def _pinned_streamed(manifest: Manifest, files: Sequence[File], settings: ReadSettings) -> list[Shard | None]:
    if not manifest.examples[-1]:
        list_streamed(list(files), settings)  # It refuses token files, and otherwise none has a record.
        return []
    example = Example(*manifest.examples[-1])
    return [StreamedShard(file, settings, example) if may_have_records(file) else None for file in files]


def _pinned_counted(
    manifest: Manifest, files: Sequence[File], settings: ReadSettings, on_fault: OnFault, counting: Counting
) -> list[Shard | None]:
    config, counts = settings.source, [entry.counted for entry in manifest.entries]
    with collector_paused():
        shards: list[Shard | None] = [
            CountedShard(file, count, settings) if count and count.layout else None
            for file, count in zip(files, counts)
        ]
    if uncounted := [number for number, count in enumerate(counts) if not count]:
        if not config.was_streamed:
            raise ConfigError(
                f"The manifest {shown(config.manifest or '')} was written for a streamed source, so it has no counts "
                f"for {len(uncounted)} files. Run `raypipe index` again, or set `stream: true`."
            )
        opened = counting.open_all(source_name(config), [files[number] for number in uncounted], settings, on_fault)
        for number, shard in zip(uncounted, opened):
            shards[number] = shard
    return shards


def _for_files(settings: ReadSettings, on_fault: OnFault) -> OnFault:
    """A streamed source skips a file that cannot be opened, so it also does when it is counted for once."""

    def skip(error: RaypipeError, file: str) -> None:
        if isinstance(error, UnavailableError):
            raise error
        logger.warning("Left out: %s", error)

    return skip if on_fault is refuse and settings.source.was_streamed and settings.skips else on_fault


def _checked(source: Source) -> Source:
    config, filled = source.config, [shard for shard in source.shards if not shard.is_empty]
    if not filled:
        tails = " No file fills one row, and tail is drop." if any(shard.tail_tokens for shard in source.shards) else ""
        raise DataError(f"Source {source.name!r} ({shown(config.paths[0])}) holds no samples.{tails}")
    _check_settings_apply(source, filled[0])
    if not config.was_streamed and (large := [shard for shard in filled if shard.is_cut] or source.large_parts):
        logger.warning(
            "%d files, such as %s, have large parts that cannot be read in pieces, so they mix poorly and take much "
            "memory.%s %s `raypipe prepare` once.",
            *(len(large), large[0].file, " Each is decoded several times, which is slow." * large[0].is_cut),
            "Run" if large[0].format == "arrow" else "Set `stream: true` on the source, or run",
        )
    return source


def _sample_contents(shards: list[Shard], known: dict[str, str]) -> str:
    """Samples are spread evenly over the files, and over the places in a file. `known` is looked up and added to."""
    filled = [shard.file for shard in shards if not shard.is_empty]
    files = [filled[(2 * number + 1) * len(filled) // (2 * _SAMPLES)] for number in range(_SAMPLES if filled else 0)]
    if (key := digest([(file.name, file.size) for file in files])) not in known:
        samples = in_parallel(lambda number: _sample_bytes(files[number], number), range(len(files)))
        known[key] = digest_bytes(b"".join(samples))[:8]
    return known[key]


def _sample_bytes(file: File, number: int) -> bytes:
    size = min(_SAMPLE_BYTES, file.size)
    with file.open() as opened:
        return opened.array((file.size - size) * (2 * number + 1) // (2 * _SAMPLES), size, "u1").tobytes()


def _keep_alike(opened: list[Shard | None], on_fault: OnFault) -> list[Shard]:
    """The files of the commonest kind, so that the odd one out is blamed even if it comes first."""
    shards = list(filter(None, opened))
    filled = [shard for shard in shards if shard.num_samples]
    kind = mode([shard.kind for shard in filled] or [None])
    for shard in [shard for shard in filled if shard.kind != kind]:
        usual = next(shard for shard in filled if shard.kind == kind)
        on_fault(shard.file.fault(explain_other_kind(shard.kind, usual.kind, usual.file)), shard.file.url)
    return [shard for shard in shards if shard.kind == kind or not shard.num_samples]


def _check_settings_apply(source: Source, example: Shard) -> None:
    """A setting that would be ignored is a misunderstanding, so it is refused."""
    columns = {*NAMED_ROLES, "keep", "keep_per_token"}
    idle = set() if source.kind == "chunks" else {"eos_id", "bos_id", "tail"}
    if not source.config.transform and not any(shard.columns for shard in source.shards):
        idle |= columns
    if given := idle & source.config.model_dump(exclude_defaults=True).keys():
        needs = "a table with columns" if min(given) in columns else "token files with no document index"
        raise ConfigError(
            f"sources.{min(given)} applies to {needs}, but {example.file} is a {example.format} file of "
            f"{KIND_NAMES[source.kind]}. Remove the setting."
        )
