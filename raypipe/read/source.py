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
from raypipe.read.shard import Kind, ReadSettings, Shard
from raypipe.read.storage.files import File
from raypipe.read.storage.listing import shown
from raypipe.read.tables.roles import NAMED_ROLES
from raypipe.util.digest import digest, digest_bytes
from raypipe.util.order_constants import UNCUT_BYTES

logger = logging.getLogger(__name__)

READ_THREADS = 16
"""Requests in flight, where most of the time goes to waiting for storage."""

_SAMPLES, _SAMPLE_BYTES = 4, 4096
"""States store a digest of these samples, so they must never change."""

KIND_NAMES: dict[Kind, str] = {
    "text": "text",
    "messages": "chats",
    "completions": "prompts with completions",
    "alpaca": "instructions with outputs",
    "tokens": "documents of token ids",
    "chunks": "token ids with no document index",
}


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
        return next(shard.kind for shard in self.shards if shard.num_samples)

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
                if shard.num_samples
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
        shards = [shard for shard in pool.map(open_file, data.files) if shard]
        shards = list(_keep_alike(shards, on_fault))
        filled = [shard for shard in shards if shard.num_samples]
        samples = pool.map(partial(_sample_bytes, filled), range(_SAMPLES if filled else 0))
        source = Source(config, shards, digest_bytes(b"".join(samples))[:8], data.doubts, data.former_lists)
    finally:
        pool.shutdown(cancel_futures=True)
    if not filled:
        tails = " No file fills one row, and tail is drop." if any(shard.tail_tokens for shard in source.shards) else ""
        raise DataError(f"Source {source.name!r} ({shown(config.paths[0])}) holds no samples.{tails}")
    _check_settings_apply(source, filled[0])
    if cut := [shard for shard in filled if shard.is_cut]:
        logger.warning(
            "%d files, such as %s, have parts of over %d MiB that cannot be read in pieces. Each is decoded several "
            "times, which is slow. Run `raypipe prepare` once to avoid that.",
            *(len(cut), cut[0].file, UNCUT_BYTES // 2**20),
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
            reason = (
                f"holds {KIND_NAMES[shard.kind]}, but {usual.file} holds {KIND_NAMES[usual.kind]}. "
                "Name the column to read, or give each kind a source of its own."
            )
            on_fault(shard.file.fault(reason), shard.file.url)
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
