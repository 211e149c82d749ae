"""Refusing a table whose column `split` marks some records for training and others as held out."""

import json
from collections.abc import Iterator
from dataclasses import replace

import pyarrow as pa

from raypipe.config.condition import paths_of
from raypipe.errors import DoubtError, UnclearError
from raypipe.formats.records import Parsed, Slice
from raypipe.formats.tables.columns import SPLIT_COLUMN, Table
from raypipe.sources.source import Source
from raypipe.sources.splits import is_held_out, is_training
from raypipe.stages.columns import column_values


def is_in_question(source: Source, contents: object) -> bool:
    """Whether a file has the column, and the source does not say what to do with it."""
    is_answered = source.config.where and (SPLIT_COLUMN,) in paths_of(source.config.where)
    return isinstance(contents, Table) and contents.has_split_column and not is_answered


def read_splits(source: Source, slice_: Slice, parsed: Parsed) -> list[object]:
    """Gives each record's split, or nothing where the column is not in question."""
    if not is_in_question(source, slice_.contents):
        return []
    values = column_values(source, slice_, parsed, SPLIT_COLUMN)
    return values.to_pylist() if isinstance(values, pa.ChunkedArray) else values


def doubt_other_splits(source: Source, splits: list[object]) -> None:
    """Raises a doubt about the first record that is not of the same kind of split as the source's first records."""
    is_other = is_held_out if source.has_training_rows else is_training
    for name in filter(is_other, _names(splits)):
        reason = (
            f"is in the split {name!r:.60}, and training and held-out records must not be read together. To read "
            "every record, set `split: all` on the source. Otherwise choose one split."
        )
        raise DoubtError(splits.index(name), reason, where=_condition("train", source.config.where))


def settle_splits(source: Source, splits: list[object]) -> Source:
    """From the splits of some records that are spread over the source, refuses it or notes which kind it holds."""
    training, held_out = (list(filter(is_kind, _names(splits))) for is_kind in (is_training, is_held_out))
    if training and held_out and not source.config.transform:  # A transform may leave one kind out.
        where = _condition(training[0], source.config.where)
        raise UnclearError(
            f"The column 'split' of source {source.name!r} holds {[*training, *held_out]!s:.500}, so held-out records "
            f"would be trained on. On the source, set `where: {json.dumps(where)}`, or `split: all` to read them all.",
            where=where,
        )
    return replace(source, has_training_rows=bool(training or not held_out))


def _names(splits: list[object]) -> Iterator[str]:
    return iter(dict.fromkeys(split for split in splits if isinstance(split, str)))


def _condition(split: str, other: str | None = None) -> str:
    quoted = split.replace("'", "''")
    return f"split = '{quoted}'" + (f" AND ({other})" if other else "")
