"""The second stage: records to whole documents of ids, without the empty ones and copies of held-out samples."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa

from raypipe.chat.encoder import RECORD_INDEX
from raypipe.chat.messages import check_speakers
from raypipe.chat.records import as_turns, columns_to_encode, plain_prompts, read_chat
from raypipe.chat.sides import encode_chat_pairs, encode_text_pairs
from raypipe.chat.unusable import naming_sample
from raypipe.formats.records import PAIR_KINDS, pick
from raypipe.formats.tables.outlines import with_messages
from raypipe.sources.source import Source
from raypipe.stages.context import TaskContext
from raypipe.stages.keeping import segment_columns, spread_over_tokens
from raypipe.stages.metadata import Metadata
from raypipe.stages.reading import Records
from raypipe.stages.skipping import Faults
from raypipe.tokenize.texts import TextEncoder
from raypipe.util.arrays import Array
from raypipe.util.documents import Documents, take_columns

_JOINED_BYTES = 2**22
_NEEDED_COLUMNS = {
    "messages": ("messages",),
    "completions": ("prompt", "completion"),
    "alpaca": ("instruction", "output"),
    **dict.fromkeys(PAIR_KINDS, ("prompt", "chosen", "rejected")),
}
"""The encoders are given these even where they hold only nulls."""


def tokenize(context: TaskContext, by_source: dict[int, Records]) -> dict[int, Documents]:
    sources, held_out = context.metadata.sources, context.metadata.held_out
    with context.all_cores():
        return {
            number: held_out.without_copies(number, _to_documents(context, sources[number], records))
            for number, records in by_source.items()
        }


def _to_documents(context: TaskContext, source: Source, records: Records) -> Documents:
    faults, columns = Faults(source.config, list(records.skipped), context.task), records.columns
    if isinstance(records.content, Documents):
        documents = records.content
    else:
        parts, first = [], 0

        def encode(batch: pa.RecordBatch, first: int, items: Array) -> tuple[Array, Documents]:
            """The documents, and the item that each came from. A chat may give several."""
            with context.naming_records(columns, items):
                encoded = encode_records(context.metadata, source, pick(batch, items - first))
            others = dict(encoded.segment_columns)
            items = items[others.pop(RECORD_INDEX)] if RECORD_INDEX in others else items
            encoded = replace(encoded, segment_columns=others)
            if source.config.keep_per_token:
                with context.naming_records(columns, items):
                    encoded = spread_over_tokens(encoded, take_columns(columns, items), source)
            return items, encoded

        for batch in _batches(records.content):
            context.check_cancelled()
            items = np.arange(first, first + len(batch))
            parts += faults.around(partial(encode, batch, first), items, columns["shard"].item)
            first += len(batch)
        documents = Documents.join([encoded for _, encoded in parts])
        columns = take_columns(columns, np.concatenate([np.arange(0), *(items for items, _ in parts)]))
    columns = segment_columns(columns, context.metadata.kept, len(documents))
    documents = replace(documents, left_out=documents.left_out + records.left_out).with_segment_columns(**columns)
    return faults.added_to(documents.without(documents.lengths == 0, "empty"))


def _batches(table: pa.Table) -> Iterator[pa.RecordBatch]:
    """Small ones are joined, such as the pieces of JSON Lines, as each costs some hundred calls."""
    group, size = list[pa.RecordBatch](), 0
    for batch in table.to_batches():
        if group and size + batch.nbytes > _JOINED_BYTES:
            yield pa.concat_batches(group) if group[1:] else group[0]
            group, size = [], 0
        group.append(batch)
        size += batch.nbytes
    yield from [pa.concat_batches(group)] if group[1:] else group


def encode_records(metadata: Metadata, source: Source, batch: pa.RecordBatch) -> Documents:
    config = source.config
    if source.kind != "text":
        batch = columns_to_encode(batch, _NEEDED_COLUMNS[source.kind], config)
    if metadata.chat and metadata.is_chat(source):
        batch = as_turns(batch) if source.kind in ("completions", "pairs") else batch
        if source.kind in PAIR_KINDS:
            return encode_chat_pairs(metadata.chat, batch, config)
        return metadata.chat.encode(batch, config)
    assert metadata.tokenizer
    assert metadata.config.tokenizer
    encoder = TextEncoder(metadata.tokenizer, metadata.config.tokenizer, config)
    if source.kind == "text":
        return encoder.encode_texts(batch["text"])
    if source.kind == "pairs":
        return encode_text_pairs(encoder, batch, config)
    completions = batch["output" if source.kind == "alpaca" else "completion"]
    return encoder.encode_completions(plain_prompts(batch, config), completions)


def check_records(source: Source, batch: pa.RecordBatch) -> None:
    """Raise those doubts of `encode_records` that do not depend on a tokenizer."""
    batch = columns_to_encode(batch, _NEEDED_COLUMNS[source.kind], source.config)
    if source.kind in ("completions", "pairs") and not source.config.chat:
        plain_prompts(batch, source.config)
        return
    for index, record in enumerate((as_turns(batch) if source.kind in ("completions", "pairs") else batch).to_pylist()):
        with naming_sample(index):
            chat = read_chat({"completion": record.get("chosen"), **with_messages(record)}, source.config)
            check_speakers(chat.messages, "")
