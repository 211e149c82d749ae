"""A source is its settings, its catalog, and what its first records showed."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise

import numpy as np

from raypipe.config import SourceConfig, StorageConfig
from raypipe.config.hub import Commits
from raypipe.config.section import brief
from raypipe.config.source import NAMED_ROLES
from raypipe.errors import ConfigError, DataError, OnFault, UnavailableError, refuse
from raypipe.formats.records import KIND_NAMES, Contents, Kind, ReadSettings, Slice
from raypipe.sources.blocklist import was_edited
from raypipe.sources.catalog import Catalog
from raypipe.sources.catalog import Generation as Generation
from raypipe.sources.cataloguing import open_catalog, warn_of_large_parts
from raypipe.sources.counting import Counting
from raypipe.sources.discovery import source_name as source_name
from raypipe.sources.holdout import HeldOut
from raypipe.sources.shard import Shard
from raypipe.sources.where import Condition
from raypipe.util.arrays import Array, offsets_of_equal, ranges
from raypipe.util.documents import Kept

_LARGE_GROUP_BYTES = 2**24
HEAD_FILES = 8
"""The head of a source starts with about so many files that are spread over it."""
_HEAD_BYTES, _HEAD_DOCUMENTS = 2**20, 64
"""It takes so many bytes of a table, and so many documents of a token file."""


@dataclass(frozen=True)
class Source:
    config: SourceConfig
    catalog: Catalog
    held_out: HeldOut | None = None
    condition: Condition | None = None
    output: Contents | None = None
    """What the results of the source's transform hold."""
    kept: tuple[Kept, ...] = ()
    partitions: Mapping[str, str] = field(default_factory=dict)
    """The type of each column that its Hive partitions give."""
    first_labels: tuple[str, ...] = ()
    """The distinct values that its first records have under `label`, as JSON."""
    class_names: tuple[tuple[str, ...], ...] = ()
    """The distinct lists of names that the schemas of its first files give the numbers under `label`."""
    has_training_rows: bool = True
    """This is False where the column `split` marks all of the first records as held out, as in a set for evaluation."""
    run_bytes: int = 0
    """The least part of a large group that is worth reading alone. It is 0 if the groups are read whole."""

    @property
    def name(self) -> str:
        return source_name(self.config)

    @cached_property
    def kind(self) -> Kind:
        return self.output.kind if self.output else self.catalog.example.kind

    @property
    def num_samples(self) -> int | None:
        if self.config.is_validation and self.held_out:
            held = self.held_out
            return len(held) - int(self.blocks(held.shards.repeat(held.counts), ranges(held.starts, held.counts)).sum())
        return self.catalog.num_samples

    @property
    def shards(self) -> list[Shard]:
        return self.catalog.shards

    @property
    def fingerprint(self) -> str:
        return self.catalog.fingerprint

    @property
    def contents(self) -> str:
        return self.catalog.contents

    @cached_property
    def commits(self) -> Commits:
        """The commits at which its repositories or tables were listed. A source with a manifest leaves them to that."""
        shards = () if self.config.manifest else self.shards
        return dict(item for one in shards for item in one.reader_class.commits_of(one.file, self.config).items())

    def blocks(self, shards: Array, records: Array) -> Array:
        """Tells of each record whether it is blocked. The shards are numbered within the source, and come in runs."""
        is_blocked = np.zeros(len(records), bool)
        for start, stop in (
            pairwise(offsets_of_equal(shards).tolist()) if self.catalog.blocked_digest and len(shards) else ()
        ):
            if (shard := self.shards[shards[start]]).is_blocked:
                is_blocked[start:stop] = True
            elif (listed := shard.blocked_records) is not None and self.config.blocklist:
                own = records[start:stop]
                places = listed.searchsorted(np.minimum(own, listed[-1], dtype=np.int64).astype(listed.dtype))
                is_blocked[start:stop] = listed[places] == own
        return is_blocked

    def find_earlier(self, fingerprint: str, samples: int | None) -> Generation | None:
        return self.catalog.find_earlier(fingerprint, samples)

    def validation(self) -> "Source":
        """Gives the source that reads this one's held-out samples."""
        assert self.held_out
        catalog, held_out = self.catalog.reaching(self.held_out)
        return replace(self, config=self.config.validation(), catalog=catalog, held_out=held_out)


def open_source(
    settings: ReadSettings, on_fault: OnFault = refuse, counting: Counting | None = None, count_all: bool = False
) -> Source:
    source = Source(settings.source, open_catalog(settings, on_fault, counting, count_all))
    return check_catalog(source)


def check_blocklists(sources: Sequence[Source]) -> None:
    """Refuses an entry that names no file. Sources may share a blocklist, and then one of them must have the file."""
    for source in sources:
        # A validation pipeline lacks the sources that hold nothing out.
        if source.catalog.unmatched and not source.config.is_validation:
            sharing = [other for other in sources if other.config.blocklist == source.config.blocklist]
            if unmatched := source.catalog.unmatched.intersection(*(other.catalog.unmatched for other in sharing)):
                file, more = source.catalog.example.file, f" and {len(unmatched) - 1:,} more" * (len(unmatched) > 1)
                raise ConfigError(
                    f"sources.blocklist has {brief(min(unmatched))}{more}, which matches no file of the sources that "
                    f"use it, {[other.name for other in sharing]}, and so blocks nothing. Correct it, remove it, or "
                    f"give the blocklist to the file's source too. It is matched against names such as {file.name!r} "
                    f"and {file.url!r}. If the file was lost, block the whole of it, which needs a manifest or this "
                    "machine's cache to know it."
                )


def has_old_blocklist(source: Source, storage: StorageConfig) -> bool:
    """Validation keeps the blocklist that it began with, as an edit that is under way must not stop a running job."""
    return not source.config.is_validation and was_edited(source.config, storage, source.catalog.blocklist_version)


def head(source: Source, size: int = _HEAD_BYTES, most: int = 8 * HEAD_FILES) -> Iterator[tuple[int, Slice]]:
    """Gives the first records of some files, each with its shard's number. A file is opened only when it is reached.

    Files that are spread over the source come first, and then its first `most` files. A damaged file is left for the
    step that needs it.
    """
    filled = source.catalog.readable
    for number in dict.fromkeys([*filled[:: len(filled) // (HEAD_FILES + 1) + 1], *filled[:most]]):
        if (shard := source.shards[number]).reader_class.holds == "ids":
            try:
                yield number, shard.slice(0, min(shard.num_samples, _HEAD_DOCUMENTS))
            except UnavailableError:
                raise
            except DataError:
                continue
        elif taken := shard.head(size):
            yield number, taken


def check_catalog(source: Source) -> Source:
    """Refuses settings that do not apply to the source's files, and warns of files that will be slow to shuffle."""
    _check_settings_apply(source, source.catalog.example)
    if not (run_bytes := _measure_runs(source.catalog)):
        warn_of_large_parts(source.catalog, source.config)
    return replace(source, run_bytes=run_bytes)


def _measure_runs(catalog: Catalog) -> int:
    """Asks the first file with large groups whether they can be read a run at a time. It speaks for the others."""
    for shard in catalog.shards:
        if (
            shard.groups is not None
            and shard.num_bytes > _LARGE_GROUP_BYTES * len(shard.groups)
            and not shard.is_blocked
        ):
            try:
                return reader.run_bytes() if (reader := shard.opened()) else 0
            except UnavailableError:
                raise
            except DataError:  # The step that needs the file meets its damage.
                continue
    return 0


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
