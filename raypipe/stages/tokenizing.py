"""The second stage: records to whole documents of ids, without the empty ones and copies of held-out samples."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa

from raypipe.chat.encoder import RECORD_INDEX
from raypipe.errors import SampleError
from raypipe.formats.records import pick
from raypipe.objectives.encoders import RecordEncoder
from raypipe.sources.source import Source
from raypipe.stages.context import TaskContext
from raypipe.stages.keeping import segment_columns, spread_over_tokens
from raypipe.stages.reading import Records
from raypipe.stages.skipping import Faults
from raypipe.tokenize.long_words import LONGEST_WORD, LongWordError
from raypipe.util.arrays import Array
from raypipe.util.documents import Columns, Documents, take_columns
from raypipe.util.machine import sharing_cores

_JOINED_BYTES = 2**22


def tokenize(context: TaskContext, by_source: dict[int, Records]) -> dict[int, Documents]:
    sources, held_out = context.metadata.sources, context.metadata.held_out
    with context.take_turn(), sharing_cores():
        return {
            number: held_out.without_copies(number, _to_documents(context, sources[number], records))
            for number, records in by_source.items()
        }


def _to_documents(context: TaskContext, source: Source, records: Records) -> Documents:
    faults = Faults(source.config, list(records.report.faults), context.task)
    if isinstance(records.content, Documents):
        documents, columns = records.content, records.columns
    else:
        documents, columns = _encode_table(context, context.metadata.encoder(source), records, faults)
    columns = segment_columns(columns, context.metadata.kept, len(documents))
    documents = documents.counting(**records.report.left_out).with_segment_columns(**columns)
    return faults.added_to(documents.without(documents.lengths == 0, "empty"))


def _encode_table(
    context: TaskContext, encoder: RecordEncoder, records: Records, faults: Faults
) -> tuple[Documents, Columns]:
    """Gives the documents of the sound records, and their segment columns. An item is a row of the table."""
    columns, parts, first = records.columns, [], 0

    def encode(batch: pa.RecordBatch, first: int, items: Array) -> tuple[Documents, Array]:
        with context.naming_records(columns, items):
            documents, places = encode_records(context, encoder, pick(batch, items - first))
        if encoder.source.config.keep_per_token:
            with context.naming_records(columns, items[places]):
                documents = spread_over_tokens(documents, take_columns(columns, items[places]), encoder.source)
        return documents, items[places]

    for batch in _batches(records.content):
        items = np.arange(first, first + len(batch))
        parts += faults.around(partial(encode, batch, first), items, columns["shard"].item)
        first += len(batch)
    sound = np.concatenate([np.arange(0), *(items for _, items in parts)])
    return Documents.join([documents for documents, _ in parts]), take_columns(columns, sound)


def _batches(table: pa.Table) -> Iterator[pa.RecordBatch]:
    """Joins small batches, such as the pieces of JSON Lines, because each batch costs some hundred calls."""
    group, size = list[pa.RecordBatch](), 0
    for batch in table.to_batches():
        if group and size + batch.nbytes > _JOINED_BYTES:
            yield pa.concat_batches(group) if group[1:] else group[0]
            group, size = [], 0
        group.append(batch)
        size += batch.nbytes
    yield from [pa.concat_batches(group)] if group[1:] else group


def encode_records(context: TaskContext, encoder: RecordEncoder, batch: pa.RecordBatch) -> tuple[Documents, Array]:
    """Gives the documents of some records, and for each the place of its record. A chat may give several."""
    context.check_cancelled()
    try:
        documents = encoder.encode(batch)
    except LongWordError:
        raise SampleError(_find_long_word(encoder, batch), LongWordError.reason) from None
    columns = dict(documents.segment_columns)
    places = columns.pop(RECORD_INDEX, np.arange(len(batch)))
    return replace(documents, segment_columns=columns), places


def _find_long_word(encoder: RecordEncoder, batch: pa.RecordBatch) -> int:
    """Gives the record with such a word. That is the largest, unless another that is large enough fails alone."""
    sizes = np.array([batch.slice(index, 1).nbytes for index in range(len(batch))])
    for index in np.flatnonzero((sizes >= LONGEST_WORD) & (sizes < sizes.max())).tolist():
        try:
            encoder.encode(batch.slice(index, 1))
        except LongWordError:
            return index
    return int(sizes.argmax())
