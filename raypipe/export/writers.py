"""Documents as the bytes of a shard's files, by suffix, in the order in which the files should appear."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from raypipe.errors import ConfigError, SampleError
from raypipe.formats import llmq, megatron
from raypipe.formats.tables.id_lists import USUAL_IGNORE_INDEX
from raypipe.util.arrays import run_of
from raypipe.util.documents import NO_TARGET, Documents, Kept
from raypipe.util.order_constants import PIECE_BYTES

ShardFormat = Literal["megatron", "llmq", "parquet"]
SUFFIXES: dict[ShardFormat, str] = {"megatron": ".bin", "llmq": ".bin", "parquet": ".parquet"}
_MEGATRON_UINT16_BELOW = 65500


def encode_shard(
    documents: Documents, shard_format: ShardFormat, vocab_size: int | None, kept: Sequence[Kept] = ()
) -> dict[str, bytes]:
    if documents.tokens.itemsize > 4:
        index = run_of(documents.offsets, documents.tokens.argmax())
        raise SampleError(index, f"holds the token id {documents.tokens.max()}, and prepared shards store 31 bits.")
    if shard_format != "parquet" and (is_typed := documents.token_column("token_type_ids") != 0).any():
        index = run_of(documents.offsets, is_typed.argmax())
        raise SampleError(index, f"has token_type_ids, which the {shard_format} format would lose. Use parquet.")
    if shard_format == "megatron":
        return _megatron(documents, vocab_size)
    return _llmq(documents, vocab_size) if shard_format == "llmq" else _parquet(documents, kept)


def _megatron(documents: Documents, vocab_size: int | None) -> dict[str, bytes]:
    largest = max(int(documents.tokens.max(initial=0)) + 1, vocab_size or 0)
    dtype = "<u2" if largest < _MEGATRON_UINT16_BELOW else "<i4"
    code = next(code for code, known in megatron.DTYPES.items() if known == dtype)
    index = [
        megatron.HEADER.pack(megatron.MAGIC, 1, code, len(documents), len(documents) + 1),
        documents.lengths.astype("<i4").tobytes(),
        (documents.offsets[:-1] * np.dtype(dtype).itemsize).astype("<i8").tobytes(),
        np.arange(len(documents) + 1, dtype="<i8").tobytes(),
    ]
    # The index first: alone it is no shard, whereas a lone .bin would look like a headerless file.
    return {".idx": b"".join(index), ".bin": documents.tokens.astype(dtype).tobytes()}


def _llmq(documents: Documents, vocab_size: int | None) -> dict[str, bytes]:
    tokens, labels, bits = documents.tokens, documents.token_columns.get("labels"), b""
    if labels is not None:
        if (others := (labels != NO_TARGET) & (labels != tokens)).any():
            index = run_of(documents.offsets, others.argmax())
            raise SampleError(index, "has labels that differ from its ids, and llmq stores only a mask. Use parquet.")
        bits = np.packbits(labels != NO_TARGET, bitorder="little").tobytes()
    header = llmq.HEADER.pack(llmq.MAGIC, 2, 4, len(tokens), vocab_size or 0, labels is not None)
    return {".bin": header.ljust(llmq.HEADER_BYTES - 1, b"*") + b"\n" + tokens.astype("<i4").tobytes() + bits}


def _parquet(documents: Documents, kept: Sequence[Kept]) -> dict[str, bytes]:
    columns = {"input_ids": documents.tokens.astype(np.int32)}
    if (labels := documents.token_columns.get("labels")) is not None:
        columns["labels"] = np.where(labels == NO_TARGET, USUAL_IGNORE_INDEX, labels)
    if (types := documents.token_columns.get("token_type_ids")) is not None:
        columns["token_type_ids"] = types.astype(np.int16)
    offsets = documents.offsets
    table = pa.table({name: pa.LargeListArray.from_arrays(offsets, values) for name, values in columns.items()})
    for own in kept if len(documents) else ():
        table = table.append_column(own.name, _kept_column(documents, own))
    # Small row groups, because they are the pieces that the shuffle permutes.
    group_rows = max(PIECE_BYTES * len(documents) // max(len(documents.tokens), 1), 1)
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, row_group_size=group_rows, compression="zstd", write_page_checksum=True)
    return {".parquet": sink.getvalue().to_pybytes()}


def _kept_column(documents: Documents, kept: Kept) -> pa.Array:
    if kept.shape is not None:
        values = pa.array(documents.token_columns[kept.column].astype(kept.dtype).ravel())
        for size in reversed(kept.shape):
            values = pa.FixedSizeListArray.from_arrays(values, size)
        return pa.LargeListArray.from_arrays(documents.offsets, values)
    values = documents.segment_columns[kept.column]
    try:
        column = pa.array(values.tolist() if kept.dtype == "object" else values)
        pq.write_table(
            pa.table({kept.name: column[:0]}), pa.BufferOutputStream()
        )  # Parquet has fewer types than Arrow.
    except (pa.ArrowException, OverflowError) as error:
        raise ConfigError(
            f"Parquet cannot store the values of {kept.name!r} in one column: {error}. "
            "Have a transform make JSON text of them."
        ) from None
    return column
