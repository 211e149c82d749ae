"""The first stage: a task's samples from their files, with stored ids checked and given a narrow type."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import groupby
from typing import cast

import numpy as np
import pyarrow as pa

from raypipe.plan.tasks import SampleRange, Task
from raypipe.read.source import READ_THREADS
from raypipe.read.tokens.flat import TokenShard
from raypipe.stages.context import TaskContext
from raypipe.stages.metadata import Metadata
from raypipe.util.arrays import Array, as_type, id_dtype, offsets_of, ranges, run_of, to_arrow
from raypipe.util.documents import NO_TARGET, Columns, Documents

_LARGEST_VOCABULARY = 2**21


@dataclass(frozen=True)
class Records:
    """What a task read from one source."""

    content: pa.Table | Documents
    """Strings, or ids where the files hold those."""
    columns: Columns
    """The segment columns that the documents will have."""


def read(context: TaskContext, _: None) -> dict[int, Records]:
    metadata, task, pieces = context.metadata, context.task, context.task.pieces
    selection = task.wanted.resolve(pieces.counts)
    piece_numbers, records = task.locate(selection.samples)
    columns = {"shard": pieces.shards[piece_numbers], "record": records, "key": selection.keys}
    bounds = np.searchsorted(piece_numbers, np.arange(len(pieces) + 1))
    shards, firsts = [metadata.shards[number] for number in pieces.shards.tolist()], offsets_of(pieces.counts)

    def read_together(numbers: Array) -> pa.Table | Documents:
        mine = slice(bounds[numbers[0]], bounds[numbers[-1] + 1])
        shard, starts, counts = shards[numbers[0]], pieces.starts[numbers], pieces.counts[numbers]
        if task.slices:
            content = task.slices[numbers[0]].read()
        elif isinstance(opened := shard.opened(), TokenShard):
            together = cast(list[TokenShard], [shards[number].opened() for number in numbers])
            content = opened.read_pieces(together, starts, starts + counts)
        else:
            content = shard.read(int(starts[0]), int(starts[0] + counts[0]))
        if not np.array_equal(selection.samples[mine], stored := ranges(firsts[numbers], counts)):
            kept = np.searchsorted(stored, selection.samples[mine])
            content = content.take(kept if isinstance(content, Documents) else to_arrow(kept))
        if isinstance(content, Documents):
            return _narrow(content, context, columns["shard"][mine], records[mine])
        return content

    reads = _group_reads(metadata, task, np.flatnonzero(np.diff(bounds)))
    if not task.slices and any(shard.file.scheme for shard in shards):
        with ThreadPoolExecutor(READ_THREADS, "raypipe-read") as pool:
            contents = list(pool.map(read_together, reads))
    else:
        contents = list(map(read_together, reads))

    by_source = {}
    for source, group in groupby(zip(reads, contents), lambda pair: metadata.source_numbers[pieces.shards[pair[0][0]]]):
        numbers, parts = zip(*group)
        mine = slice(bounds[numbers[0][0]], bounds[numbers[-1][-1] + 1])
        joined = Documents.join(parts) if isinstance(parts[0], Documents) else pa.concat_tables(parts)
        by_source[source] = Records(joined, {name: column[mine] for name, column in columns.items()})
    return by_source


def _group_reads(metadata: Metadata, task: Task, needed: Array) -> list[Array]:
    """The pieces of each read. Those of a source's local token files are one read, if the files are stored alike.

    Remote pieces stay apart so that their requests overlap. So do a user's sampler's, which may keep so little of each
    piece that the whole pieces would not fit in memory together.
    """
    numbers = task.pieces.shards.tolist()
    kinds = {
        number: (metadata.source_numbers[number], shard.storage)
        for number in (dict.fromkeys(numbers) if isinstance(task.wanted, SampleRange) else ())
        if not metadata.shards[number].file.scheme and isinstance(shard := metadata.shards[number].opened(), TokenShard)
    }
    groups = groupby(needed.tolist(), lambda piece: kinds.get(numbers[piece], piece))
    return [np.array(list(pieces)) for _, pieces in groups]


def _narrow(documents: Documents, context: TaskContext, shards: Array, records: Array) -> Documents:
    """Check stored ids, and give them the narrowest type that holds them."""
    metadata = context.metadata
    limit = len(metadata.tokenizer) if metadata.tokenizer else 2**63

    def largest_of(values: Array, least: int, lengths: Array, what: str, later: int = 0) -> int:
        low, high = int(values.min(initial=0)) if values.dtype.kind == "i" else 0, int(values.max(initial=0))
        if low < least or high >= limit:
            index = run_of(offsets_of(lengths), values.argmin() if low < least else values.argmax())
            cause = (
                f"the negative {what} {low}" if low < least else f"the {what} {high}, beyond the vocabulary of {limit}"
            )
            shard, record = int(shards[index]), int(records[index])
            advice = "Check the source's dtype, and the tokenizer that made it."
            if record + later == metadata.shards[shard].num_samples:  # A dropped tail is no record.
                raise context.fault(shard, record, f"is followed by {cause}. {advice}")
            raise context.fault(shard, record + later, f"holds {cause}. {advice}")
        return high

    narrow, tokens = {}, documents.tokens
    if tokens.dtype != np.uint16 or limit < 2**16:
        largest = largest_of(tokens, 0, documents.lengths, "token id")
        if largest >= _LARGEST_VOCABULARY and not metadata.tokenizer:
            _refuse_misread(documents, metadata, shards)
        narrow["input_ids"] = as_type(tokens, id_dtype(largest))
    if (next_label := documents.segment_columns.get("next_label")) is not None:
        # What follows a chunk is the first token of the next one.
        largest_of(next_label, NO_TARGET, np.ones(len(documents), np.int64), "token id", later=1)
    if (labels := documents.token_columns.get("labels")) is not None:
        largest = largest_of(labels, NO_TARGET, documents.lengths, "label")
        narrow["labels"] = as_type(labels, np.promote_types(id_dtype(largest), np.int32))
    return documents.with_token_columns(**narrow)


def _refuse_misread(documents: Documents, metadata: Metadata, shards: Array) -> None:
    """Two or four ids that are read as one number are nearly always huge. A few huge ids may be meant."""
    huge = np.diff(offsets_of(documents.tokens >= _LARGEST_VOCABULARY)[documents.offsets])
    for shard in np.flatnonzero(2 * np.bincount(shards, huge) > np.bincount(shards, documents.lengths)):
        raise metadata.shards[shard].file.fault(
            f"holds ids that no vocabulary has: most are over {_LARGEST_VOCABULARY:,}. Check the source's dtype, or "
            "the one that they were converted with. If they are right, set a pretokenized tokenizer and its vocab_size."
        )
