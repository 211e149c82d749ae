"""Trying a source's first records before the first step, so that a doubt about their meaning is refused at once."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import groupby, islice
from typing import Any

import numpy as np
import pyarrow as pa

from raypipe.chat.unstated import layout_doubt, source_doubt
from raypipe.errors import DataError, StorageError, UnavailableError, UnclearError
from raypipe.formats.records import Parsed, Slice, pick
from raypipe.formats.registry import peek
from raypipe.formats.tables.columns import Table
from raypipe.objectives.encoders import RecordEncoder, Texts
from raypipe.sources.source import Source
from raypipe.stages.columns import as_dicts
from raypipe.stages.metadata import Metadata
from raypipe.stages.skipping import Faults, merged, with_remedy
from raypipe.stages.trial import lenient, try_records
from raypipe.tokenize.huggingface import HuggingFaceTokenizer
from raypipe.util.arrays import Array

_MOST_RECORDS, _MOST_BYTES, _MOST_FILES = 1000, 2**20, 8
_PEEKED_RECORDS = 64

Tried = tuple[Slice, Array, Parsed]
"""The first records of one file: their slice, their numbers and their values."""


def try_first_records(metadata: Metadata, source: Source) -> None:
    """Refuse a doubt about any of them, and a fault that all of them have. Other faults wait for their step."""
    if not _may_raise_doubts(encoder := metadata.encoder(source)):
        return
    faults = lenient(source)
    try:
        runs = list(_first_runs(metadata, source, faults))
    except StorageError:
        raise
    except UnavailableError:  # A file of a manifest is gone or has changed. The step that needs it says so.
        return
    if encoder.tokenizes and (tables := _try(encoder, runs, lenient(source), encodes=False)):
        _check_meaning(metadata, source, runs[0], pa.concat_tables(tables))
    has_worked = bool(_try(encoder, runs, faults))
    doubts = [one for one in faults.skipped if one.remedy is not None]
    # With `on_error: skip`, the user has agreed to lose some records, but not to a misreading of the whole source.
    if doubts and (source.config.on_error != "skip" or 2 * len(doubts) >= sum(len(run[1]) for run in runs)):
        settings = _all_needed(encoder, runs, faults)
        raise UnclearError(with_remedy(doubts[0].message, settings, source.config), **settings)
    if runs and not has_worked and source.config.on_error != "skip":
        raise DataError(faults.skipped[0].message)


def _check_meaning(metadata: Metadata, source: Source, first: Tried, table: pa.Table) -> None:
    """Refuse a source whose records, taken together, leave open how they are meant."""
    (piece, _, parsed), doubt = first, None
    if isinstance(contents := source.output or piece.contents, Table) and contents.roles.rivals:
        # A columnar table has read only the columns that it needs.
        records = parsed if isinstance(parsed, list) else peek(contents.file, _PEEKED_RECORDS, contents.format)
        doubt = layout_doubt(records, contents.roles)
    if doubt := doubt or source_doubt(table, source.kind, source.config, metadata.tokenizer):
        message = f"Source {source.name!r} {doubt.reason}"
        raise UnclearError(with_remedy(message, doubt.remedy, source.config), **doubt.remedy)


def _may_raise_doubts(encoder: RecordEncoder) -> bool:
    """Other sources are spared the reading, so that a start from a manifest opens none of their files."""
    source = encoder.source
    example = next(shard for shard in source.shards if not shard.is_empty)
    if isinstance(encoder, Texts):
        is_stated = source.config.special_tokens and (source.config.text or source.config.manifest)
        return isinstance(encoder.tokenizer, HuggingFaceTokenizer) and not is_stated
    return example.reader_class.holds != "ids" and (encoder.has_examples or (source.output or example).has_labels)


def _first_runs(metadata: Metadata, source: Source, faults: Faults) -> Iterator[Tried]:
    """Gives the first records of each of the first files. It opens no file that is not needed."""
    count, size = 0, 0
    files = groupby(try_records(source, metadata.config, faults, _MOST_RECORDS), lambda run: run[0].contents.file.url)
    for _, runs in islice(files, _MOST_FILES):
        kept = []
        for piece, records, parsed in runs:
            kept += [(records, parsed)] if len(records) else []
            if len(records) and records[-1] + 1 >= min(piece.count, _MOST_RECORDS):
                break
        if kept and (source.output or piece.contents).kind == source.kind:  # A step refuses a file of another kind.
            records, parts = np.concatenate([its for its, _ in kept]), [its for _, its in kept]
            yield piece, records, _joined(parts)
        count, size = count + piece.count, size + piece.size
        if count >= _MOST_RECORDS or size >= _MOST_BYTES:
            return


def _joined(parts: list[Parsed]) -> Parsed:
    if all(isinstance(part, pa.Table) for part in parts):
        return pa.concat_tables(parts, promote_options="default")
    return [record for part in parts for record in as_dicts(part)]


def _try(encoder: RecordEncoder, runs: list[Tried], faults: Faults, encodes: bool = True) -> list[Any]:
    """Gives the contents of the sound records. Plain text is not tokenized, as that raises no doubts."""

    def work(piece: Slice, records: Array, parsed: Parsed, items: Array) -> Any:
        with piece.naming_records(records[items]):
            content = (encoder.source.output or piece.contents).convert(pick(parsed, items))
            if encodes and encoder.has_examples:
                assert isinstance(content, pa.Table)
                # `raypipe inspect` may have no tokenizer.
                (encoder.encode if encoder.tokenizer else encoder.check)(pa.concat_batches(content.to_batches()))
        return content

    return [one for run in runs for one in faults.around(partial(work, *run), np.arange(len(run[1])), lambda _: 0)]


def _all_needed(encoder: RecordEncoder, runs: list[Tried], faults: Faults) -> dict[str, Any]:
    """One doubt about a record may hide another, so the records are tried again with the settings found so far."""
    source, settings = encoder.source, dict[str, Any]()
    while True:
        before = settings
        for one in faults.skipped:
            settings = merged(one.remedy or {}, settings)
        if settings == before:
            return settings
        config = source.config.model_copy(
            update=merged(settings, source.config.model_dump(include={"ignore", "roles"}))
        )
        _try(replace(encoder, source=replace(source, config=config)), runs, faults := lenient(source))
