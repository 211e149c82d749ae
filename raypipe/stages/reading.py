"""The first stage, which reads a task's samples from their files and drops those that the sources leave out."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import groupby, pairwise
from typing import NamedTuple, cast

import numpy as np
import pyarrow as pa

from raypipe.errors import DataError, StorageError
from raypipe.formats.records import Slice, pick
from raypipe.formats.tables.sequential import SequentialReader
from raypipe.formats.tokens.flat import TokenReader
from raypipe.plan.tasks import SampleRange
from raypipe.sources.shard import Shard
from raypipe.stages.context import TaskContext
from raypipe.stages.held_out import COPIES
from raypipe.stages.keeping import read_kept, spread_over_tokens
from raypipe.stages.selecting import apply_transform, apply_where, choose, digest_records
from raypipe.stages.skipping import Faults, checking_advice
from raypipe.stages.stored_ids import check_ids
from raypipe.storage.files import count_threads, unchanged
from raypipe.util.arrays import Array, offsets_of, offsets_of_equal, ranges
from raypipe.util.documents import Columns, Documents, take_columns
from raypipe.util.report import Fault, Report
from raypipe.util.threads import in_parallel

_PARSED_AT_ONCE = 2**16
"""The most records that are parsed at once. As Python objects, short records take ten times their stored size."""
_JOINED_PIECES = 64
"""The most small pieces of one table that are read together. This many are about as large as a row group."""
_JOINED_BYTES = 2**21
"""About how many bytes of separately loaded pieces are parsed, filtered by `where` and converted together."""
_MOST_GAPS = 512
"""The most gaps that reading token files skips. This many extra reads cost about as much as copying a window."""


@dataclass(frozen=True)
class Records:
    """What a task read from one source."""

    content: pa.Table | Documents
    """A table of strings, or documents of token ids if the files store ids."""
    columns: Columns
    """The segment columns that the documents will have."""
    report: Report


def read(context: TaskContext, _: None) -> dict[int, Records]:
    """Reads a task's samples, and gives the records of each source under that source's number.

    Every stage takes the result of the stage before it. This one is the first, so its second argument is None.
    """
    task, pieces = context.task, context.task.pieces
    context.seconds["read"] += task.read_seconds
    selection = task.wanted.resolve(pieces.counts)
    piece_numbers, records = task.locate(selection.samples)
    columns = {"shard": pieces.shards[piece_numbers], "record": records, "key": selection.keys}
    by_source, held_out = {}, context.metadata.held_out
    for number in dict.fromkeys(context.metadata.source_numbers[shard] for shard in pieces.shards.tolist()):
        source, shards = context.metadata.sources[number], context.metadata.shard_ranges[number]
        mine = np.arange(*np.searchsorted(columns["shard"], [shards.start, shards.stop]))
        is_chosen, left_out = choose(
            source, columns["shard"][mine] - shards.start, records[mine], held_out.elsewhere.get(number, ())
        )
        reader = _SourceReader(context, number, columns, piece_numbers, selection.samples)
        by_source[number] = reader.read(mine[is_chosen], left_out)
    return by_source


class _Part(NamedTuple):
    """What one read gave: the items that were kept, their content, and counts of the items that were not."""

    items: Array
    content: pa.Table | Documents | None
    filtered: int = 0
    copies: int = 0
    kept: Columns | None = None


class _SourceReader:
    """Reads one source's part of a task.

    An item is the index of one of the task's samples. It indexes the parallel arrays `columns`, `pieces` and `samples`.
    """

    def __init__(self, context: TaskContext, source: int, columns: Columns, pieces: Array, samples: Array) -> None:
        self._context, self._task, self._columns = context, context.task, columns
        self._source, self._own_shards = context.metadata.sources[source], context.metadata.shard_ranges[source]
        self._number, self._pieces, self._samples = source, pieces, samples
        self._shards = [context.metadata.shards[number] for number in self._task.pieces.shards.tolist()]

    def read(self, items: Array, left_out: Counter[str]) -> Records:
        """Reads these items, and adds the records that it leaves out to the counts in `left_out`."""
        bounds = np.searchsorted(self._pieces[items], np.arange(len(self._shards) + 1))
        needed = np.diff(bounds) > 0
        # A piece with no records marks a damaged file. It is read all the same, so that its fault is reported.
        for piece in np.flatnonzero(self._task.pieces.counts == 0).tolist():
            needed[piece] = self._task.pieces.shards[piece] in self._own_shards

        def read_alone(piece: int, faults: Faults) -> list[_Part]:
            return self._read_piece(piece, items[bounds[piece] : bounds[piece + 1]], faults)

        def read_group(group: list[int]) -> tuple[list[_Part], list[Fault]]:
            if len(group) > 1:
                its = items[bounds[group[0]] : bounds[group[-1] + 1]]
                together = self._parse_together if self._is_read_apart(group[0]) else self._read_together
                with _unless_faulty():
                    if part := together(np.array(group), its):
                        return [part], []
            faults = Faults(self._source.config)
            return [part for piece in group for part in read_alone(piece, faults)], faults.skipped

        pieces = np.flatnonzero(needed).tolist()
        shards = list(dict.fromkeys(() if self._task.slices else (self._shards[piece] for piece in pieces)))
        threads = count_threads([shard.file for shard in shards])
        in_parallel(_open, shards, threads)
        files = [file for shard in shards for file in shard.files]
        with unchanged(files), checking_advice(self._source.config, read_alone, pieces):
            results = in_parallel(read_group, self._group(pieces), threads)
        parts = [part for its, _ in results for part in its]
        left_out["filtered_records"] = sum(part.filtered for part in parts)
        left_out[COPIES] = sum(part.copies for part in parts)
        kept = np.concatenate([items[:0], *(part.items for part in parts)])
        content = _join([part.content for part in parts if part.content is not None])
        columns = take_columns(self._columns, kept)
        for own in self._source.kept:
            columns[own.column] = np.concatenate(
                [part.kept[own.column] for part in parts if part.kept] or [np.zeros(0)]
            )
        return Records(content, columns, Report(+left_out, tuple(one for _, its in results for one in its)))

    def _group(self, pieces: list[int]) -> list[list[int]]:
        """Divides the pieces into lists, each of which is read as one.

        Pieces of token files are read together if the files are stored alike. A table with no groups has equally small
        pieces, so up to `_JOINED_PIECES` of one file are read together. Neither is done for a user's sampler, which may
        want so little of each piece that the whole pieces would not fit in memory.

        Other small pieces are loaded one by one, and those that are stored alike are then parsed together.
        """
        if self._source.config.transform:
            return [[piece] for piece in pieces]
        is_dense, shards = isinstance(self._task.wanted, SampleRange), self._task.pieces.shards.tolist()
        batches = (offsets_of(self._task.pieces.sizes) // _JOINED_BYTES).tolist()
        parts = [piece // _JOINED_PIECES for piece in range(len(shards))]
        alone, whole = range(len(shards)), [0] * len(shards)

        def rule(piece: int) -> tuple[object, Sequence[int]]:
            """Gives the rule for the file whose first piece this is: a value, and a list with an entry for each piece.

            Neighbouring pieces are read as one if they have equal values and equal entries.
            """
            contents = self._task.slices[piece].contents if self._task.slices else self._shards[piece].reader
            # Pieces of a partitioned source are not joined, as a partition's value comes from each file's path.
            if contents and self._is_read_apart(piece):
                likeness = None if self._source.partitions else contents.likeness
                return (likeness, batches) if likeness else (piece, alone)
            if is_dense and isinstance(contents, TokenReader):
                return contents.storage, whole
            is_seekable = is_dense and contents and self._shards[piece].groups is None
            return piece, parts if is_seekable else alone

        firsts = {shards[piece]: piece for piece in reversed(pieces)}
        rules = {shard: rule(piece) for shard, piece in firsts.items()}
        keys = {piece: (rules[shards[piece]][1][piece], rules[shards[piece]][0]) for piece in pieces}
        return [list(group) for _, group in groupby(pieces, keys.get)]

    def _is_read_apart(self, piece: int) -> bool:
        """Tells whether a piece must be loaded alone, as it is a slice of an open piece or lies in a text format."""
        return bool(self._task.slices) or isinstance(self._shards[piece].reader, SequentialReader)

    def _load(self, piece: int) -> Slice:
        if self._task.slices:
            return self._task.slices[piece]
        start = int(self._task.pieces.starts[piece])
        return self._shards[piece].load(start, start + int(self._task.pieces.counts[piece]))

    def _parse_together(self, group: Array, items: Array) -> _Part | None:
        """Parses several pieces as one slice, unless one is damaged or they have different types."""
        bounds, records = offsets_of_equal(self._pieces[items]).tolist(), self._columns["record"][items]
        if len(items) > _PARSED_AT_ONCE or len(bounds) <= len(group):
            return None
        tables: list[pa.Table] = []
        for piece, count, (start, stop) in zip(group.tolist(), self._task.pieces.counts[group], pairwise(bounds)):
            self._context.check_cancelled()
            if (loaded := self._load(piece)).damage or loaded.count < count or not isinstance(loaded.loaded, pa.Table):
                return None
            tables.append(loaded.pick(records[start:stop]))
        try:
            joined = Slice(loaded.contents, 0, len(items), pa.concat_tables(tables))
        except pa.ArrowInvalid:
            return None
        return self._convert(joined, items, np.arange(len(items)))

    def _read_together(self, group: Array, items: Array) -> _Part:
        """Reads several pieces of token files, or of one table that has no groups, in one call.

        If few samples of token files are left out, only the runs between them are read. If many are, it is quicker to
        read the whole pieces and copy the wanted samples.
        """
        pieces, samples = self._task.pieces, self._samples[items]
        if (reader := self._shards[group[0]].reader) and not isinstance(reader, TokenReader):
            self._context.check_cancelled()
            return self._convert(reader.load_runs(np.unique(ranges(pieces.starts[group], pieces.counts[group]))), items)
        runs = offsets_of_equal(samples - np.arange(len(items)) + self._pieces[items])
        if reads_around := len(runs) <= len(group) + _MOST_GAPS:
            firsts = items[runs[:-1]]
            group, starts, counts = self._pieces[firsts], self._columns["record"][firsts], np.diff(runs)
        else:
            starts, counts = pieces.starts[group], pieces.counts[group]
        readers = cast(list[TokenReader], [self._shards[piece].reader for piece in group])
        documents = readers[0].read_pieces(readers, starts, starts + counts)
        if not reads_around:
            documents = documents.take(np.searchsorted(ranges(offsets_of(pieces.counts)[group], counts), samples))
        return _Part(items, self._checked(documents, items))

    def _read_piece(self, piece: int, items: Array, faults: Faults) -> list[_Part]:
        """Reads the items of one piece, and hands any fault to `faults`, which raises or skips it."""
        self._context.check_cancelled()
        pieces = self._task.pieces
        shard, start, count = (int(column[piece]) for column in (pieces.shards, pieces.starts, pieces.counts))
        try:
            loaded = self._load(piece)
            if loaded.is_lost and loaded.damage:
                raise loaded.damage
        except DataError as error:
            faults.meet(error, shard, len(items))
            return []
        # The records past `loaded.count` lie in a damaged frame, and are lost with the rest of the file.
        if loaded.count < count:
            items = items[self._columns["record"][items] < start + loaded.count]
        makes_objects = isinstance(loaded.loaded, list) or isinstance(loaded.contents, SequentialReader)
        at_once = _PARSED_AT_ONCE if makes_objects else len(items) + 1
        parts = [
            part
            for first in range(0, len(items), at_once)
            for part in faults.around(partial(self._convert, loaded), items[first : first + at_once], lambda _: shard)
        ]
        # A counted piece may span two epochs. Damage after its last record is reported only in the epoch that has that
        # record, so that it counts once.
        if loaded.damage and (not count or pieces.counts[: piece + 1].sum() - 1 in self._samples):
            faults.meet(loaded.damage, shard)
        return parts

    def _convert(self, loaded: Slice, items: Array, records: Array | None = None) -> _Part:
        """Parses these items of a slice, applies `where` and `transform`, and converts what remains.

        `records` gives the items' numbers in the slice. It is needed only if those differ from their numbers in their
        files.
        """
        source, records, copies = self._source, self._columns["record"][items] if records is None else records, 0
        kept, parsed = apply_where(source, loaded, records, needs_all=False)
        held = self._context.metadata.held_out
        # Copies of held-out samples are usually found after tokenizing, by their ids. Stored records are compared here
        # only if a transform may give equal records different ids, or if there are no ids to compare.
        is_transformed = source.config.transform and self._number in held.compared
        if (held_out := held.stored_digests) and (is_transformed or not held.compared):
            with loaded.naming_records(records[kept]):
                others = np.flatnonzero([digest not in held_out for digest in digest_records(source, loaded, parsed)])
            copies, kept, parsed = len(kept) - len(others), kept[others], pick(parsed, others)
        returned, parsed = apply_transform(source, loaded, records[kept], parsed, self._task.pass_seed)
        kept, filtered = kept[returned], len(items) - copies - len(returned)
        if not len(kept):
            return _Part(items[:0], None, filtered, copies)
        with loaded.naming_records(records[kept]):
            content = (self._source.output or loaded.contents).convert(parsed)
            columns = read_kept(self._source, loaded, parsed)
            if isinstance(content, Documents) and columns:
                content = spread_over_tokens(content, columns, self._source)
        return _Part(items[kept], self._checked(content, items[kept]), filtered, copies, columns)

    def _checked(self, content: pa.Table | Documents, items: Array) -> pa.Table | Documents:
        if isinstance(content, Documents):
            return check_ids(content, self._context, self._columns["shard"][items], self._columns["record"][items])
        return content


def _open(shard: Shard) -> None:
    with _unless_faulty():
        shard.opened()


@contextmanager
def _unless_faulty() -> Iterator[None]:
    """Swallows a fault in the data, but not one of storage.

    The caller then reads each piece alone, which finds the fault again and either reports it in detail or skips it.
    """
    try:
        yield
    except StorageError:
        raise
    except DataError:
        pass


def _join(contents: list[pa.Table | Documents]) -> pa.Table | Documents:
    if contents and isinstance(contents[0], pa.Table):
        return pa.concat_tables(contents)
    return Documents.join(contents)
