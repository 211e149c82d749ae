"""Which of a source's records are kept, and as what: the blocklist, `holdout`, `fraction`, `where`, `transform`."""

import errno
import traceback
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from raypipe.config.transform import Transform
from raypipe.errors import SampleError, UnavailableError, printable
from raypipe.formats.records import Contents, Parsed, Slice, pick
from raypipe.formats.tables.columns import SPLIT_COLUMN
from raypipe.plan.permutation import scramble
from raypipe.sources.holdout import HeldOut
from raypipe.sources.source import Source
from raypipe.sources.where import Condition, Values
from raypipe.stages.columns import as_dicts, column_values
from raypipe.stages.held_out import digest_stored
from raypipe.stages.split_column import doubt_other_splits, is_in_question, read_splits
from raypipe.util.arrays import Array, offsets_of_equal
from raypipe.util.digest import derive_key


def choose(
    source: Source, shards: Array, records: Array, elsewhere: Sequence[HeldOut] = ()
) -> tuple[Array, Counter[str]]:
    """Whether each is kept, as far as its number tells, so that the others need not be read.

    The shards are numbered within the source. `elsewhere` has its records that other sources hold out.
    """
    kept = ~source.blocks(shards, records)
    left_out = Counter(blocked_records=len(kept) - int(np.count_nonzero(kept)))
    if source.config.is_validation:
        return kept, left_out
    for held_out in filter(None, [source.held_out, *elsewhere]):
        is_held = kept & held_out.holds(shards, records)
        left_out["held_out_records"] += int(is_held.sum())
        kept &= ~is_held
    if source.config.fraction < 1:
        hashes, offsets = np.empty(len(records), np.uint64), offsets_of_equal(shards)
        for start, stop in zip(offsets[:-1].tolist(), offsets[1:].tolist()):
            key = derive_key("fraction", source.shards[shards[start]].file.name)
            hashes[start:stop] = scramble(records[start:stop], key)
        is_sampled = hashes < np.uint64(int(source.config.fraction * 2**64))
        left_out["unsampled_records"] = int((kept & ~is_sampled).sum())
        kept &= is_sampled
    return kept, left_out


def refine(source: Source, slice_: Slice, records: Array, pass_seed: int) -> tuple[Array, Parsed]:
    """Gives the slice's records that `where` and `transform` keep, by index, and what they are then."""
    kept, parsed = apply_where(source, slice_, records)
    returned, parsed = apply_transform(source, slice_, records[kept], parsed, pass_seed)
    return kept[returned], parsed


def apply_where(source: Source, slice_: Slice, records: Array, needs_all: bool = True) -> tuple[Array, Parsed]:
    """Parses some of a slice's records. Gives the indices of those that the condition keeps, and their values.

    Unless it `needs_all`, the values may lack the columns that no setting reads.
    """
    with slice_.naming_records(records):
        contents, loaded = slice_.contents, slice_.pick(records)
        if not needs_all and (columns := contents.parse_columns(loaded, _other_columns(source, contents))) is not None:
            with suppress(SampleError):  # Whole records are judged by their own types, and so tell which is at fault.
                return _keep_where(source, slice_, columns, len(records))
        return _keep_where(source, slice_, contents.parse(loaded), len(records))


def _other_columns(source: Source, contents: Contents) -> list[str]:
    """Gives the columns that are read beside those that are trained on."""
    judged = map(".".join, source.condition.paths if source.condition else ())
    return [*judged, *(kept.name for kept in source.kept), *[SPLIT_COLUMN] * is_in_question(source, contents)]


def _keep_where(source: Source, slice_: Slice, parsed: Parsed, count: int) -> tuple[Array, Parsed]:
    if not source.condition:
        return np.arange(count), parsed
    values = values_for(source, source.condition, slice_, parsed)
    kept = np.flatnonzero(source.condition.holds(values, count, slice_.contents.is_untyped))
    return kept, pick(parsed, kept)


def apply_transform(
    source: Source, slice_: Slice, records: Array, parsed: Parsed, pass_seed: int
) -> tuple[Array, Parsed]:
    """Gives the indices of the records for which the transform returns something, and what it returns.

    It is the last word on which records are read, so the splits of those records are checked here.
    """
    returned = np.arange(len(records))
    with slice_.naming_records(records):
        splits = read_splits(source, slice_, parsed)
        if transform := source.config.transform:
            seeds = scramble(records, derive_key(pass_seed, slice_.contents.file.name))
            results = list(_transformed(transform, as_dicts(parsed), seeds.tolist(), source.output))
            returned = np.flatnonzero([result is not None for result in results])
            parsed = pick(results, returned)
    if splits:
        with slice_.naming_records(records[returned]):
            doubt_other_splits(source, pick(splits, returned))
    return returned, parsed


def digest_records(source: Source, slice_: Slice, parsed: Parsed) -> list[int]:
    """Gives a digest of what each record stores in the columns that the source trains on."""
    columns = list((source.output or slice_.contents).columns.values())
    return [digest_stored(record, columns) for record in as_dicts(parsed)]


def values_for(source: Source, condition: Condition, slice_: Slice, parsed: Parsed) -> Values:
    is_csv = slice_.contents.is_untyped
    return {path: column_values(source, slice_, parsed, ".".join(path), as_text=is_csv) for path in condition.paths}


def _transformed(
    transform: Transform, records: list[dict[str, Any]], seeds: list[int], output: Contents | None
) -> Iterator[Any]:
    function, read = transform.function, list(output.columns.values()) if output else []
    needed = {*read, *(name.partition(".")[0] for name in read)}
    for index, (record, seed) in enumerate(zip(records, seeds)):
        given = set(record)
        try:
            result = function(record, seed)
        except MemoryError:
            raise  # It is no fault of the record.
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            cause = printable(f"{type(error).__name__}: {error!s:.500} ({frame.filename}, line {frame.lineno})")
            if isinstance(error, OSError) and error.errno not in (None, errno.ENOENT):  # The next try may pass.
                raise UnavailableError(f"The transform {transform} raised {cause}.") from error
            raise SampleError(index, f"makes the transform {transform} raise {cause}.") from error
        if result is not None and not isinstance(result, Mapping):
            raise SampleError(
                index,
                f"makes the transform {transform} return a {type(result).__name__}. It should be a dict, or None.",
            )
        # A record that came without its text is only empty, as it would be with no transform.
        if result and needed and needed.isdisjoint(result) and result.keys() != given:
            raise SampleError(index, f"makes the transform {transform} return {list(result)!s:.200}, and not {read}.")
        yield None if result is None else {name: _plain(value) for name, value in result.items()}


def _plain(value: Any) -> Any:
    """Gives a value as JSON would, except that arrays of integers stay, as lists of them are slow."""
    if isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind in "iu":
        return value.astype(np.int64, copy=False)
    return value.tolist() if hasattr(value, "tolist") else list(value) if isinstance(value, tuple) else value
