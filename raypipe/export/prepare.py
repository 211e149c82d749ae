"""Tokenizing once, into shards. Each task of the sequential order is one shard, whatever the parallelism."""

import logging
import os
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from raypipe.config import OrderConfig
from raypipe.errors import ConfigError
from raypipe.export.destination import Destination
from raypipe.export.writers import SUFFIXES, ShardFormat, encode_shard
from raypipe.formats.tables.roles import EXTRA_COLUMNS
from raypipe.loader.notices import NoticeLog
from raypipe.pack.fitting import split_packed
from raypipe.plan.tasks import Task
from raypipe.sources.discovery import UNFINISHED
from raypipe.sources.source import Source
from raypipe.stages import TO_DOCUMENTS, Stage, run_stages
from raypipe.stages.context import TaskContext
from raypipe.stages.metadata import Metadata
from raypipe.stages.skipping import limit_skipping
from raypipe.util.arguments import check_choice, check_integer
from raypipe.util.digest import digest
from raypipe.util.documents import NO_TARGET, Documents
from raypipe.util.machine import count_cores
from raypipe.util.pool import Latch, Pool
from raypipe.util.progress import progress_bar
from raypipe.util.report import Report
from raypipe.util.threads import cancellable, check_unset

logger = logging.getLogger(__name__)

_TASKS_AT_ONCE = 1000
"""The most tasks in one Ray Data execution, which plans all of its tasks before it runs the first."""
_WORTH_RAY_BYTES = 2**28
"""The size above which Ray is started. Threads prepare this much in about the time that Ray takes to start."""

_StagedTask = tuple[Task, tuple[Stage, ...]]


@dataclass(frozen=True)
class Prepared:
    """The result of `Pipeline.prepare`."""

    sources: list[dict[str, Any]]
    """The `sources` of a config that trains on the shards."""
    num_shards: int
    written: dict[str, int]
    """What this run did: its `shards`, `documents` and `tokens`, and the records that it left out."""


def prepare_shards(
    metadata: Metadata, order: OrderConfig, out: str, shard_format: ShardFormat | None, parallelism: int | None
) -> Prepared:
    """Writes the shards that `out` still lacks, on threads or on Ray."""
    shard_format = _choose_format(metadata, shard_format)
    if parallelism is not None:
        check_integer("parallelism", parallelism, least=1)
    folders = _name_folders(metadata.sources)
    tasks: dict[str, Task] = {}
    for source, folder in enumerate(folders):
        own = [task for window in metadata.stored_order(source, order).windows(0) for task in window.tasks]
        tasks |= {f"{folder}shard-{number:0{max(len(str(len(own))), 5)}}": task for number, task in enumerate(own)}

    destination = Destination(out, metadata.config.storage)
    present = destination.claim(_manifest(metadata, shard_format, order))
    missing = [name for name in tasks if name + SUFFIXES[shard_format] not in present]
    for folder in folders:
        destination.write(folder + UNFINISHED, b"")
    _save_tokenizer(metadata, destination)
    written: Counter[str] = Counter()
    if missing:
        log = NoticeLog()
        jobs = [(tasks[name], (*TO_DOCUMENTS, _writing(destination, name, shard_format))) for name in missing]
        run = _run_on_ray if _is_for_ray(jobs) else _run_here
        with (
            progress_bar("Preparing shards", len(tasks)) as report,
            closing(run(metadata, jobs, parallelism)) as results,
        ):
            report(len(tasks) - len(missing))
            for done in results:
                written += done.left_out
                log.tell_faults(done.faults)
                report(len(tasks) - len(missing) + written["shards"])
        if absent := [name for name in missing[-1:] if not destination.exists(name + SUFFIXES[shard_format])]:
            raise ConfigError(f"{absent[0]} was written on another node and is not seen here. Use shared storage.")
    for folder in folders:
        destination.delete(folder + UNFINISHED)
    root, _, options = destination.url.partition("?")
    paths = [f"{root}/{folder}{'?' + options if options else ''}" for folder in folders]
    sources = [_describe(metadata, source, path, shard_format) for source, path in zip(metadata.sources, paths)]
    return Prepared(sources, len(tasks), dict(written))


def _is_for_ray(jobs: list[_StagedTask]) -> bool:
    has_ray = os.environ.get("RAY_ADDRESS") or ("ray" in sys.modules and sys.modules["ray"].is_initialized())
    return bool(has_ray) or sum(int(task.pieces.sizes.sum()) for task, _ in jobs) > _WORTH_RAY_BYTES


def _run_here(metadata: Metadata, jobs: list[_StagedTask], parallelism: int | None) -> Generator[Report, None, None]:
    over = Latch()
    check = partial(check_unset, over)
    run = cancellable(run_stages, check)
    with closing(Pool(parallelism or count_cores(), "raypipe-prepare")) as pool:
        try:
            calls = [
                pool.submit(partial(run, TaskContext(metadata, task, check_cancelled=check), its)) for task, its in jobs
            ]
            yield from (call.result() for call in calls)
        finally:
            over.set()


def _run_on_ray(metadata: Metadata, jobs: list[_StagedTask], parallelism: int | None) -> Generator[Report, None, None]:
    from raypipe.engine.ray_data.dataset import dataset_of, results_of, task_as_read
    from raypipe.engine.ray_data.shared_metadata import SharedMetadata
    from raypipe.engine.ray_data.start import init_ray

    init_ray(include_dashboard=False)
    shared = SharedMetadata.of(metadata)
    for first in range(0, len(jobs), _TASKS_AT_ONCE):
        reads = [task_as_read(shared, *job) for job in jobs[first : first + _TASKS_AT_ONCE]]
        with closing(results_of(dataset_of(reads, 1, parallelism or len(reads)))) as results:
            yield from results


def _writing(destination: Destination, name: str, shard_format: ShardFormat) -> Stage:
    """Gives the last stage of the task that makes the shard of this name."""

    def write_shard(context: TaskContext, by_source: dict[int, Documents]) -> Report:
        ((number, documents),) = by_source.items()
        source = context.metadata.sources[number]
        documents = split_packed(limit_skipping(context.task, documents))
        documents = context.metadata.objective.trainable(documents, context.metadata.encoder(source))
        with context.naming_records(documents.segment_columns):
            files = encode_shard(documents, shard_format, context.metadata.vocab_size, source.kept)
        for suffix, content in files.items():
            destination.write(name + suffix, content)
        return documents.counting(shards=1, documents=len(documents), tokens=len(documents.tokens)).report

    return write_shard


def _choose_format(metadata: Metadata, wanted: ShardFormat | None) -> ShardFormat:
    if held := metadata.objective.holds:
        raise ConfigError(f"Prepared shards cannot hold {held}. Use the records as they are.")
    filled = ([source.output or shard for shard in source.shards if not shard.is_empty] for source in metadata.sources)
    labelled = next((contents for its in filled for contents in its if contents.has_labels), None)
    shard_format = wanted or ("parquet" if labelled or metadata.kept else "megatron")
    check_choice("format", shard_format, ShardFormat)
    for name, *_ in metadata.kept:
        if shard_format != "parquet":
            raise ConfigError(f"The {shard_format} format would lose the kept column {name!r}. Use parquet.")
        if name in ("input_ids", "labels", *EXTRA_COLUMNS["tokens"]):
            raise ConfigError(
                f"In a prepared shard, the kept column {name!r} would decide what is trained. "
                "Rename it with a transform."
            )
    if labelled and shard_format == "megatron":
        raise ConfigError(f"{labelled.file} has loss masks, which the megatron format would lose. Use parquet or llmq.")
    for source in metadata.sources:
        if metadata.encoder(source).is_chunks:
            raise ConfigError(f"Source {source.name!r} is flat token files already. Train on it as it is.")
    return shard_format


def _name_folders(sources: list[Source]) -> list[str]:
    if len(sources) == 1:
        return [""]
    return [f"{number}-{re.sub(r'[^0-9A-Za-z_-]+', '-', source.name)}/" for number, source in enumerate(sources)]


def _manifest(metadata: Metadata, shard_format: ShardFormat, order: OrderConfig) -> dict[str, object]:
    """Describes all that the shards depend on, so that a later run can tell whether it may go on with them."""
    data = [[source.fingerprint, [shard.file.mtime_ns for shard in source.shards]] for source in metadata.sources]
    blocked = [source.catalog.blocked_digest for source in metadata.sources]
    rules = [metadata.encoding_rules(source) for source in metadata.sources]
    tokenizer = digest(
        metadata.tokenizer_name,
        metadata.vocab_size,
        metadata.chat and metadata.chat.fingerprint,
        *(rules if any(rules) else ()),
        *([order.seed] if any(source.config.transform for source in metadata.sources) else []),
        *([source.kept for source in metadata.sources] if metadata.kept else []),
    )
    return {
        "version": 1,
        "format": shard_format,
        "window_bytes": order.window_bytes,
        "data": digest([*data, blocked] if any(blocked) else data),
        "tokenizer": tokenizer,
    }


def _save_tokenizer(metadata: Metadata, destination: Destination) -> None:
    """Saves the tokenizer beside the shards. One that a submitted job fitted would vanish with the job's folder."""
    if metadata.tokenizer:
        with tempfile.TemporaryDirectory() as folder:
            metadata.tokenizer.save(folder)
            for file in Path(folder).iterdir():
                destination.write(f"_tokenizer/{file.name}", file.read_bytes())


def _describe(metadata: Metadata, source: Source, path: str, shard_format: ShardFormat) -> dict[str, Any]:
    described = {"path": path} | source.config.model_dump(include={"name", "weight", "max_passes"}, exclude_none=True)
    described |= source.config.model_dump(mode="json", include={"keep", "keep_per_token"}, exclude_defaults=True)
    if shard_format == "llmq":
        # This format has no document index. In a chat, EOS ends every turn, and so cannot mark the chat's end.
        encoder, config = metadata.encoder(source), metadata.config.tokenizer
        adds_eos = encoder.tokenizes and not encoder.is_chat and config and config.add_eos
        if adds_eos and metadata.tokenizer and metadata.tokenizer.eos_id is not None:
            return described | {"eos_id": metadata.tokenizer.eos_id}
        if encoder.tokenizes and (bos := encoder.ending_bos) != NO_TARGET:
            return described | {"bos_id": bos}
        logger.warning(
            "llmq shards do not show where the records of %r end. Use parquet to keep them apart.", source.name
        )
        return described
    overlong = metadata.overlong(source)
    return described | ({"overlong": overlong} if overlong != "split" else {})
