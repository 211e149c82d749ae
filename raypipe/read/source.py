"""A source: its shards, and the checks that need metadata only."""

import logging
import posixpath
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property, partial
from statistics import mode

from raypipe.config import SourceConfig
from raypipe.errors import ConfigError, DataError, OnFault, RaypipeError, RecordError, refuse
from raypipe.read.detect import open_shard
from raypipe.read.discovery import Doubt, find_data
from raypipe.read.shard import KIND_NAMES, Kind, ReadSettings, Shard, explain_other_kind
from raypipe.read.storage.files import File
from raypipe.read.storage.listing import shown
from raypipe.read.streamed import list_streamed
from raypipe.read.tables.roles import NAMED_ROLES
from raypipe.util import order_constants
from raypipe.util.digest import digest, digest_bytes

logger = logging.getLogger(__name__)

READ_THREADS = 16
"""Requests in flight, where most of the time goes to waiting for storage."""

_SAMPLES, _SAMPLE_BYTES = 4, 4096
"""States store a digest of these samples, so they must never change."""

_LARGE_PART_BYTES = 2**25
"""A window holds at least eight parts, so with larger ones it is many times its default size."""


@dataclass(frozen=True)
class Source:
    config: SourceConfig
    shards: list[Shard]
    contents: str
    """A digest of a few samples of the files' bytes. Token shards of other data often have the same names and sizes."""
    doubts: list[Doubt]
    former_lists: list[str]

    @property
    def name(self) -> str:
        return source_name(self.config)

    @cached_property
    def kind(self) -> Kind:
        return next(shard.kind for shard in self.shards if not shard.is_empty)

    @property
    def num_samples(self) -> int | None:
        return None if self.config.stream else sum(shard.num_samples for shard in self.shards)

    @property
    def large_parts(self) -> list[Shard]:
        """The shards that can only be read in parts which are too large to mix well, if those hold much data."""
        parted = [(shard, shard.groups) for shard in self.shards if shard.groups is not None and shard.num_samples > 1]
        large = [shard for shard, groups in parted if shard.num_bytes > _LARGE_PART_BYTES * len(groups)]
        return large if sum(shard.num_bytes for shard in large) > order_constants.UNCUT_BYTES else []

    @cached_property
    def fingerprint(self) -> str:
        """Of names, sizes, counts and columns, wherever the data is mounted. A mixture's shuffle rests on it."""
        return digest(
            [
                [
                    shard.file.name,
                    shard.num_samples,
                    shard.columns,
                    [file.size for file in (shard.file, *shard.sidecars)],
                ]
                for shard in self.shards
                if not shard.is_empty
            ]
        )


def source_name(config: SourceConfig) -> str:
    """The given name, or the last part of the path before any glob, without suffixes."""
    fixed = [part for part in shown(config.paths[0]).split("/") if part and not re.search(r"[*?\[]", part)]
    return config.name or posixpath.basename(fixed[-1] if fixed else "").partition(".")[0] or "data"


def open_source(settings: ReadSettings, on_fault: OnFault = refuse) -> Source:
    def open_file(file: File) -> Shard | None:
        try:
            try:
                return open_shard(file, settings)
            except RecordError as error:
                # Only JSON and CSV have records read this early. Reading it whole will tell of the other bad ones.
                on_fault(error, file.url)
                return open_shard(file, replace(settings, is_lenient=True))
        except RaypipeError as error:
            on_fault(error, file.url)
            return None

    config = settings.source
    data = find_data(config, on_fault)
    if on_fault is refuse:  # A caller that collects faults also reports the doubts.
        for doubt in data.doubts:
            logger.warning("%s", doubt.message)
    if cache_bytes := settings.storage.cache_bytes:
        data.files = [replace(file, cache_bytes=cache_bytes) for file in data.files]
    pool = ThreadPoolExecutor(READ_THREADS, "raypipe-open")
    try:
        if config.stream:
            shards = list_streamed(data.files, settings)
        else:
            shards = list(_keep_alike([shard for shard in pool.map(open_file, data.files) if shard], on_fault))
        filled = [shard for shard in shards if not shard.is_empty]
        samples = pool.map(partial(_sample_bytes, filled), range(_SAMPLES if filled else 0))
        source = Source(config, shards, digest_bytes(b"".join(samples))[:8], data.doubts, data.former_lists)
    finally:
        pool.shutdown(cancel_futures=True)
    if not filled:
        tails = " No file fills one row, and tail is drop." if any(shard.tail_tokens for shard in source.shards) else ""
        raise DataError(f"Source {source.name!r} ({shown(config.paths[0])}) holds no samples.{tails}")
    _check_settings_apply(source, filled[0])
    if large := [shard for shard in filled if shard.is_cut] or source.large_parts:
        logger.warning(
            "%d files, such as %s, have large parts that cannot be read in pieces, so they mix poorly and take much "
            "memory.%s Set `stream: true` on the source, or run `raypipe prepare` once.",
            *(len(large), large[0].file, " Each is decoded several times, which is slow." * large[0].is_cut),
        )
    return source


def _sample_bytes(shards: list[Shard], number: int) -> bytes:
    """Samples are spread evenly over the files, and over the places in a file."""
    file = shards[(2 * number + 1) * len(shards) // (2 * _SAMPLES)].file
    size = min(_SAMPLE_BYTES, file.size)
    with file.open() as opened:
        return opened.array((file.size - size) * (2 * number + 1) // (2 * _SAMPLES), size, "u1").tobytes()


def _keep_alike(shards: list[Shard], on_fault: OnFault) -> Iterator[Shard]:
    """The files of the commonest kind, so that the odd one out is blamed even if it comes first."""
    filled = [shard for shard in shards if shard.num_samples]
    kind = mode([shard.kind for shard in filled] or [None])
    usual = next((shard for shard in filled if shard.kind == kind), None)
    for shard in shards:
        if usual and shard.num_samples and shard.kind != usual.kind:
            on_fault(shard.file.fault(explain_other_kind(shard.kind, usual.kind, usual.file)), shard.file.url)
        else:
            yield shard


def _check_settings_apply(source: Source, example: Shard) -> None:
    """A setting that would be ignored is a misunderstanding, so it is refused."""
    columns = set(NAMED_ROLES)
    idle = set() if source.kind == "chunks" else {"eos_id", "bos_id", "tail"}
    if not any(shard.columns for shard in source.shards):
        idle |= columns
    if given := idle & source.config.model_dump(exclude_defaults=True).keys():
        needs = "a table with columns" if min(given) in columns else "token files with no document index"
        raise ConfigError(
            f"sources.{min(given)} applies to {needs}, but {example.file} is a {example.format} file of "
            f"{KIND_NAMES[source.kind]}. Remove the setting."
        )
