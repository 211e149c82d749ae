"""Tokenizing once, into shards. Each task of the sequential order is one shard, whatever the parallelism."""

import logging
import re
import tempfile
from collections import Counter
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from raypipe.arguments import check_choice, check_integer
from raypipe.config import OrderConfig
from raypipe.digest import digest
from raypipe.engine import reading, stages
from raypipe.engine.ray_data.dataset import Parcel, SharedSurvey, build_dataset
from raypipe.engine.ray_data.start import init_ray
from raypipe.engine.survey import Survey
from raypipe.errors import ConfigError
from raypipe.export.destination import Destination
from raypipe.export.writers import SUFFIXES, ShardFormat, encode_shard
from raypipe.pack.packer import Samples
from raypipe.plan.orders import PiecePlan
from raypipe.plan.tasks import Task
from raypipe.progress import progress_bar
from raypipe.read.listing import UNFINISHED
from raypipe.read.source import Source

logger = logging.getLogger(__name__)

_TASKS_AT_ONCE = 1000
"""Ray Data plans all of an execution's tasks before it runs the first."""


@dataclass(frozen=True)
class Prepared:
    sources: list[dict[str, Any]]
    """The `sources` of a config that trains on the shards."""
    num_shards: int
    written: dict[str, int]
    """What this run did: its `shards`, `documents` and `tokens`, and the records that it left out."""


def prepare_shards(
    survey: Survey, shard_bytes: int, out: str, shard_format: ShardFormat | None, parallelism: int | None
) -> Prepared:
    shard_format = _choose_format(survey, shard_format)
    if parallelism is not None:
        check_integer("parallelism", parallelism, least=1)
    folders = _name_folders(survey.sources)
    order = OrderConfig(sampler="sequential", window_bytes=shard_bytes)
    tasks: dict[str, Task] = {}
    for folder, shards in zip(folders, survey.shard_ranges):
        own = [task for window in PiecePlan(survey.shards, shards, order).windows(0) for task in window.tasks]
        tasks |= {f"{folder}shard-{number:0{max(len(str(len(own))), 5)}}": task for number, task in enumerate(own)}

    destination = Destination(out)
    present = destination.claim(_manifest(survey, shard_format, shard_bytes))
    missing = [name for name in tasks if name + SUFFIXES[shard_format] not in present]
    for folder in folders:
        destination.write(folder + UNFINISHED, b"")
    _save_tokenizer(survey, destination)
    written: Counter[str] = Counter()
    if missing:
        init_ray(include_dashboard=False)
        shared = SharedSurvey.of(survey)
        with progress_bar("Preparing shards", len(tasks)) as report:
            report(len(tasks) - len(missing))
            for first in range(0, len(missing), _TASKS_AT_ONCE):
                names = missing[first : first + _TASKS_AT_ONCE]
                store = partial(write, destination=destination, names=names, shard_format=shard_format)
                dataset = build_dataset(
                    shared, [tasks[name] for name in names], [tokenize, store], 1, parallelism or len(names)
                )
                tables: Any = iter(dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0))
                with closing(tables):  # Or the execution would run on after an error.
                    for table in tables:
                        written += Parcel.unwrap(table).result()
                        report(len(tasks) - len(missing) + written["shards"])
        if absent := [name for name in missing[-1:] if not destination.exists(name + SUFFIXES[shard_format])]:
            raise ConfigError(f"{absent[0]} was written on another node and is not seen here. Use shared storage.")
    for folder in folders:
        destination.delete(folder + UNFINISHED)
    root, _, options = destination.url.partition("?")
    paths = [f"{root}/{folder}{'?' + options if options else ''}" for folder in folders]
    sources = [_describe(survey, source, path, shard_format) for source, path in zip(survey.sources, paths)]
    return Prepared(sources, len(tasks), dict(written))


def tokenize(table: pa.Table, survey: SharedSurvey) -> pa.Table:
    def whole_documents(_: Task, read: list[reading.Records]) -> Samples:
        (records,) = read
        source = survey.get().sources[records.source]
        return stages.without_untrained(stages.tokenize_records(survey.get(), records), source)

    return Parcel.unwrap(table).then(whole_documents).wrap()


def write(
    table: pa.Table, survey: SharedSurvey, destination: Destination, names: list[str], shard_format: ShardFormat
) -> pa.Table:
    def write_shard(_: Task, samples: Samples) -> Counter[str]:
        with reading.naming_records(survey.get(), samples.origins):
            files = encode_shard(samples.segments, shard_format, survey.get().vocab_size)
        for suffix, content in files.items():
            destination.write(names[parcel.number] + suffix, content)
        documents = samples.segments
        return samples.left_out + Counter(shards=1, documents=len(documents), tokens=len(documents.tokens))

    parcel = Parcel.unwrap(table)
    return parcel.then(write_shard).wrap()


def _choose_format(survey: Survey, wanted: ShardFormat | None) -> ShardFormat:
    labelled = next((shard for shard in survey.shards if shard.has_labels and shard.num_samples), None)
    shard_format = wanted or ("parquet" if labelled else "megatron")
    check_choice("format", shard_format, ShardFormat)
    if labelled and shard_format == "megatron":
        raise ConfigError(f"{labelled.file} has loss masks, which the megatron format would lose. Use parquet or llmq.")
    for source in survey.sources:
        if source.kind == "chunks":
            raise ConfigError(f"Source {source.name!r} is flat token files already. Train on it as it is.")
    return shard_format


def _name_folders(sources: list[Source]) -> list[str]:
    if len(sources) == 1:
        return [""]
    return [f"{number}-{re.sub(r'[^0-9A-Za-z_-]+', '-', source.name)}/" for number, source in enumerate(sources)]


def _manifest(survey: Survey, shard_format: ShardFormat, shard_bytes: int) -> dict[str, object]:
    """All that the shards depend on."""
    data = [[source.fingerprint, [shard.file.mtime_ns for shard in source.shards]] for source in survey.sources]
    tokenizer = digest(survey.tokenizer_name, survey.vocab_size, survey.chat and survey.chat.fingerprint)
    return {
        "version": 1,
        "format": shard_format,
        "window_bytes": shard_bytes,
        "data": digest(data),
        "tokenizer": tokenizer,
    }


def _save_tokenizer(survey: Survey, destination: Destination) -> None:
    """Beside the shards, because one that a submitted job fitted would vanish with the job's folder."""
    if survey.tokenizer:
        with tempfile.TemporaryDirectory() as folder:
            survey.tokenizer.save(folder)
            for file in Path(folder).iterdir():
                destination.write(f"_tokenizer/{file.name}", file.read_bytes())


def _describe(survey: Survey, source: Source, path: str, shard_format: ShardFormat) -> dict[str, Any]:
    described = {"path": path} | source.config.model_dump(include={"name", "weight"}, exclude_none=True)
    if shard_format == "llmq":
        # It has no document index. In a chat, EOS ends every turn and so cannot stand for the end.
        adds_eos = (
            source.kind in ("text", "completions") and survey.config.tokenizer and survey.config.tokenizer.add_eos
        )
        if adds_eos and survey.tokenizer and survey.tokenizer.eos_id is not None:
            return described | {"eos_id": survey.tokenizer.eos_id}
        logger.warning(
            "llmq shards do not show where the records of %r end. Use parquet to keep them apart.", source.name
        )
        return described
    overlong = survey.overlong(source)
    return described | ({"overlong": overlong} if overlong != "split" else {})
