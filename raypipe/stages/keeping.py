"""A record's own columns on their way to a batch: `keep` and `keep_per_token`.

Until a record is encoded, its values for each token are one entry of a segment column.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from raypipe.errors import ConfigError, SampleError
from raypipe.formats.records import Parsed, Slice
from raypipe.formats.tables.id_lists import UNPADDED
from raypipe.formats.tables.kept import to_array
from raypipe.sources.source import Source
from raypipe.stages.columns import column_values
from raypipe.util.documents import Columns, Documents, Kept


def read_kept(source: Source, slice_: Slice, parsed: Parsed) -> Columns:
    return {kept.column: to_array(kept, column_values(source, slice_, parsed, kept.name)) for kept in source.kept}


def spread_over_tokens(documents: Documents, columns: Columns, source: Source) -> Documents:
    """Adds a token column for each of the source's `keep_per_token`, from the records' entries in `columns`."""
    others = dict(documents.segment_columns)
    unpadded, spread = others.pop(UNPADDED, None), {}
    for kept in source.kept:
        if kept.shape is None:
            continue
        parts = []
        for index, (values, length) in enumerate(zip(columns[kept.column], documents.lengths.tolist())):
            if unpadded is not None and len(values) == len(unpadded[index]):
                values = values[unpadded[index]]
            if length and len(values) != length:
                advice = "" if source.kind == "tokens" else " BOS, EOS and a chat template's tokens count too."
                raise SampleError(index, f"has {length} tokens but {len(values)} entries in {kept.name!r}.{advice}")
            parts += [values] if length else []
        spread[kept.column] = np.concatenate(parts) if parts else kept.blank(0)
    return replace(documents, segment_columns=others).with_token_columns(**spread) if spread else documents


def segment_columns(columns: Columns, all_kept: Sequence[Kept], count: int) -> Columns:
    """Drops what is spread over tokens, and adds blanks for what only other sources keep."""
    spread = {kept.column for kept in all_kept if kept.shape is not None}
    blanks = {kept.column: kept.blank(count) for kept in all_kept if kept.column not in {*spread, *columns}}
    return {name: column for name, column in columns.items() if name not in spread} | blanks


def merge_kept(sources: Sequence[Source]) -> tuple[Kept, ...]:
    """The columns of every batch, each with a type that serves all sources."""
    found: dict[str, tuple[Source, Kept]] = {}
    for source in sources:
        for kept in source.kept:
            first, before = found.setdefault(kept.name, (source, kept))
            if kept.shape != before.shape or (kept.dtype == "object") != (before.dtype == "object"):
                raise ConfigError(
                    f"Source {first.name!r} keeps {kept.name!r} as {_describe(before)}, but {source.name!r} as "
                    f"{_describe(kept)}. Make them alike with a transform, or keep only one."
                )
            found[kept.name] = first, kept._replace(dtype=np.result_type(before.dtype, kept.dtype).name)
    return tuple(kept for _, kept in found.values())


def _describe(kept: Kept) -> str:
    if kept.shape is None:
        return f"a {'value that may be no number' if kept.dtype == 'object' else 'number'} for each record"
    return f"{f'numbers shaped {list(kept.shape)}' if kept.shape else 'a number'} for each token"
