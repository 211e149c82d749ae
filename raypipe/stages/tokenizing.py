"""The second stage: records to whole documents of ids, with the empty ones left out."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raypipe.errors import DoubtError
from raypipe.read.shard import pick
from raypipe.read.source import Source
from raypipe.stages.context import TaskContext
from raypipe.stages.keeping import segment_columns, spread_over_tokens
from raypipe.stages.metadata import Metadata
from raypipe.stages.reading import Records
from raypipe.stages.skipping import Faults
from raypipe.tokenize.messages import decoded, means_no
from raypipe.tokenize.notices import Notices
from raypipe.tokenize.pairs import encode_chat_pairs, encode_text_pairs
from raypipe.tokenize.texts import TextEncoder
from raypipe.util.arrays import Array
from raypipe.util.documents import Documents, take_columns

_JOINED_BYTES = 2**22


def tokenize(context: TaskContext, by_source: dict[int, Records]) -> dict[int, Documents]:
    sources = context.metadata.sources
    with context.all_cores():
        return {number: _to_documents(context, sources[number], records) for number, records in by_source.items()}


def _to_documents(context: TaskContext, source: Source, records: Records) -> Documents:
    faults, columns = Faults(source.config, list(records.skipped), context.task), records.columns
    if isinstance(records.content, Documents):
        documents = records.content
    else:
        parts, first, messages = [], 0, dict[str, str]()

        def encode(batch: pa.RecordBatch, first: int, items: Array) -> tuple[Array, Documents]:
            notices = Notices()
            with context.naming_records(columns, items):
                encoded = encode_records(context.metadata, source, pick(batch, items - first), notices)
                if source.config.keep_per_token:
                    encoded = spread_over_tokens(encoded, take_columns(columns, items), source)
            for topic, (index, message) in notices.found.items():
                if topic not in messages:
                    shard, record = (int(columns[name][items[index]]) for name in ("shard", "record"))
                    messages[topic] = str(context.fault(shard, record, message))
            return items, encoded

        for batch in _batches(records.content):
            context.check_cancelled()
            items = np.arange(first, first + len(batch))
            parts += faults.around(partial(encode, batch, first), items, columns["shard"].item)
            first += len(batch)
        documents = Documents.join([encoded for _, encoded in parts]).with_notices(messages)
        if len(documents) < first:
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


def encode_records(metadata: Metadata, source: Source, batch: pa.RecordBatch, notices: Notices) -> Documents:
    if "label" in batch.column_names and "label" not in source.config.ignore:
        _refuse_bad_label(batch["label"])
    if metadata.chat and source.kind == "chat_pairs":
        return encode_chat_pairs(metadata.chat, batch, source.config, notices)
    if metadata.chat and metadata.is_chat(source):
        return metadata.chat.encode(batch, source.config, notices)
    assert metadata.tokenizer
    assert metadata.config.tokenizer
    encoder = TextEncoder(metadata.tokenizer, metadata.config.tokenizer, source.config)
    if source.kind == "text":
        return encoder.encode_texts(batch["text"])
    if source.kind == "completions":
        _note_encoded_messages(batch["completion"], notices)
        return encoder.encode_completions(batch["prompt"], batch["completion"])
    if source.kind == "pairs":
        _note_encoded_messages(batch["chosen"], notices)
        return encode_text_pairs(encoder, batch, source.config, notices)
    return encoder.encode_alpaca(batch)


def _note_encoded_messages(completions: pa.Array, notices: Notices) -> None:
    looks_like_chat = pc.match_substring_regex(
        completions, r"""(?s)^\[\s*\{.*["'](role|from)["']:\s*["'](assistant|gpt)["']"""
    )
    for index in pc.indices_nonzero(looks_like_chat)[:1].to_pylist():
        message = (
            "has a completion that is a string which spells a list of messages, and is trained as that text. "
            "If it is a chat, store the prompt and the completion as lists, in JSON Lines or Parquet."
        )
        notices.add("messages as text", message, index)


def _refuse_bad_label(labels: pa.Array) -> None:
    for label in labels.unique().to_pylist():
        if means_no(value := decoded(label)):
            reason = (
                f"has the label {value!r}, which marks its completion as bad. Leave such records out with `where`, or "
                "name the column in `ignore` if it means something else."
            )
            where = "label" if isinstance(value, bool) else f"label != {value!r}"
            raise DoubtError(labels.to_pylist().index(label), reason, where=where)
