"""Settling a source's selection before the first step: its holdout, and a trial of its other settings."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import Any, cast

import numpy as np

from raypipe.config import Config
from raypipe.config.source import TABLE_FORMATS
from raypipe.errors import ConfigError, DataError, RecordError, SampleError
from raypipe.formats.parquet.reader import ParquetShard
from raypipe.formats.partitions import find_partition_types
from raypipe.formats.records import KIND_NAMES, Contents, Parsed, ReadSettings, Slice, pick
from raypipe.formats.slices import Place
from raypipe.formats.tables.columnar import ColumnarTable
from raypipe.formats.tables.columns import unknown_column
from raypipe.formats.tables.dicts import DictTable
from raypipe.formats.tables.kept import Values, find_type
from raypipe.formats.tables.roles import Shape, named_columns
from raypipe.plan.tasks import seed_pass
from raypipe.sources.holdout import hold_out
from raypipe.sources.shard import Shard
from raypipe.sources.source import Source, open_source
from raypipe.sources.streamed import HeadShard, StreamedShard, open_reader
from raypipe.sources.where import Condition
from raypipe.stages.columns import as_dicts, column_values
from raypipe.stages.selecting import apply_where, choose, refine, values_for
from raypipe.stages.skipping import Faults
from raypipe.stages.split_column import is_in_question, read_splits, settle_splits
from raypipe.util.arrays import Array, offsets_of
from raypipe.util.digest import shortened
from raypipe.util.documents import Kept

_FILES, _FILE_RECORDS, _FILE_BYTES = 8, 1000, 2**20
"""The most that is looked at."""
_RESULTS = 16
"""Of a transform, from which its columns are chosen."""
_FOOTERS = 64


def try_selection(source: Source, config: Config) -> Source:
    settings, example = ReadSettings.of(config, source.config), next(s for s in source.shards if not s.is_empty)
    if source.config.where and example.format not in TABLE_FORMATS:
        raise ConfigError(f"sources.where needs columns, but {example.file} is a token file. Use a transform instead.")
    if source.config.separator and example.format != "text":
        raise ConfigError(f"sources.separator applies to text files, but {example.file} is a {example.format} file.")
    if source.config.transform and example.kind == "chunks":
        raise ConfigError(f"sources.transform needs documents, but {example.file} holds {KIND_NAMES['chunks']}.")
    if source.config.holdout:
        source = _with_holdout(source, settings)
    if source.config.where or source.config.keep:
        source = replace(source, partitions=find_partition_types(shard.file for shard in source.shards))
    if source.config.where:
        source = replace(source, condition=_try_condition(source, settings, Condition(source.config.where)))
    if example.format in TABLE_FORMATS and not source.config.manifest:  # A start from a manifest opens no file.
        source = settle_splits(source, _sample_splits(source, settings))
    if source.config.transform:
        source = replace(source, output=_try_transform(source, config, example))
    if source.config.kept_names:
        source = replace(source, kept=_try_keeping(source, config))
    return as_validation(source) if source.config.is_validation else source


def selection_rules(source: Source) -> dict[str, object]:
    """What a state remembers of those settings that are not at their defaults. It has little room."""
    config, named = source.config, named_columns(source.config)
    rules = {
        "holdout": source.held_out and source.held_out.basis,
        "separator": config.separator and shortened(config.separator),
        "validation": config.is_validation,
        "fraction": config.fraction < 1 and config.fraction,
        "where": config.where and shortened(config.where),
        "transform": config.transform and shortened(f"{config.transform}{f' to {named}' if named else ''}"),
    }
    return {name: rule for name, rule in rules.items() if rule}


def try_records(source: Source, config: Config, faults: Faults) -> Iterator[tuple[Slice, Array, Parsed]]:
    """Short runs of the first records of some files, as the first pass keeps them, and what they become."""

    def work(piece: Slice, records: Array) -> tuple[Slice, Array, Parsed]:
        kept, parsed = refine(source, piece, records, seed_pass(config.order, 0))
        return piece, records[kept], parsed

    for shard, piece in _first_slices(source, ReadSettings.of(config, source.config)):
        records = np.arange(min(piece.count, _FILE_RECORDS))
        records = records[choose(source, records * 0 + shard, records)[0]]
        for start in range(0, len(records), _RESULTS):
            yield from faults.around(partial(work, piece), records[start : start + _RESULTS], lambda _: 0)


def lenient(source: Source) -> Faults:
    """A bad record in a trial is left for the step that needs it."""
    return Faults(source.config.model_copy(update={"on_error": "skip"}))


def _with_holdout(source: Source, settings: ReadSettings) -> Source:
    if not source.config.was_streamed:
        return replace(source, held_out=hold_out(source.name, source.config.holdout, source.shards, _oldest(source)))
    # It must hold out the same records as when it is streamed, although it may lack files that cannot be opened.
    config = source.config.model_copy(update={"stream": True})
    streamed = open_source(replace(settings, source=config), lambda error, file: None)
    held = hold_out(source.name, config.holdout, streamed.shards, _oldest(streamed))
    numbers = {shard.file.url: number for number, shard in enumerate(source.shards)}
    shards = np.array([numbers.get(streamed.shards[number].file.url, -1) for number in held.shards.tolist()])
    return replace(source, held_out=held.moved(shards))


def _oldest(source: Source) -> list[int]:
    """The shards that its manifest had at first. Files that came later must not change what is settled here."""
    generations = np.array(source.history.generations if source.history else [0] * len(source.shards))
    return np.flatnonzero(generations == generations.min()).tolist()


def as_validation(source: Source) -> Source:
    """The source that reads this one's held-out samples. Of streamed files, those are the first records."""
    source, held = replace(source, config=source.config.validation()), source.held_out
    assert held
    if not source.config.stream:
        return source
    heads: list[Shard] = [
        HeadShard(cast(StreamedShard, source.shards[number]), count, held.sizes[number])
        for number, count in zip(held.shards.tolist(), held.counts.tolist())
    ]
    return replace(source, shards=heads, history=None, held_out=replace(held, shards=np.arange(len(heads))))


def _first_slices(source: Source, settings: ReadSettings) -> Iterator[tuple[int, Slice]]:
    """Of files that are spread over the source, each with its shard's number."""
    filled = [number for number in _oldest(source) if not source.shards[number].is_empty]
    spread = filled[:: len(filled) // (_FILES + 1) + 1]
    for number in dict.fromkeys([*spread, *filled[: 8 * _FILES]]):
        if (shard := source.shards[number]).format not in TABLE_FORMATS:
            try:
                yield number, shard.slice(0, min(shard.num_samples, 4 * _RESULTS))
            except DataError as error:
                lenient(source).meet(error, number)
        elif taken := open_reader(shard.file.current(), settings, Place()).take(_FILE_BYTES):
            yield number, taken


def _sample_splits(source: Source, settings: ReadSettings) -> list[object]:
    """Gives the splits of some records. Tables are often sorted by split, so their ends are looked at too."""
    filled = [source.shards[number] for number in _oldest(source) if not source.shards[number].is_empty]
    pieces: Iterator[Slice] = (piece for _, piece in islice(_first_slices(source, settings), _FILES))
    if source.config.stream:
        if not is_in_question(source, (first := next(pieces, None)) and first.contents):
            return []
        pieces = chain(filter(None, [first]), pieces)
    elif is_in_question(source, filled[0]):
        pieces = chain(pieces, *map(_later_slices, dict.fromkeys([filled[0], filled[-1]])))
    else:
        return []

    def work(piece: Slice, records: Array) -> list[object]:
        return read_splits(source, piece, apply_where(source, piece, records)[1])

    runs = (
        lenient(source).around(partial(work, piece), piece.first + np.arange(piece.count), lambda _: 0)
        for piece in pieces
    )
    return [split for parts in runs for part in parts for split in part]


def _later_slices(shard: Shard) -> Iterator[Slice]:
    """Gives the middle and the last part of a counted table. Damage there is left for the step that needs it."""
    offsets = offsets_of(shard.groups[:, 0]) if shard.groups is not None else np.zeros(1, np.int64)
    for group in sorted({len(offsets) // 2 - 1, len(offsets) - 2} - {-1}):
        with suppress(DataError):
            yield shard.slice(int(offsets[group]), int(offsets[group + 1]))


def _try_condition(source: Source, settings: ReadSettings, condition: Condition) -> Condition:
    """Refuse one that names a column which the first records lack, or that fails on all of them."""
    names, missing, failures = dict[str, None](), set(map(".".join, condition.paths)), list[SampleError]()
    has_worked, missing = False, missing.difference(source.partitions)
    for _, piece in islice(_first_slices(source, settings), _FILES):
        parsed = _parse_sound(source, piece)
        if isinstance(piece.contents, ColumnarTable):  # Its schema was checked as it was opened.
            missing.clear()
        else:
            names |= dict.fromkeys(name for record in as_dicts(parsed) for name in _dotted_names(record))
            missing.difference_update(names)
        if (is_csv := piece.contents.format == "csv") and not condition.csv_types:
            condition = condition.for_csv(values_for(source, condition, piece, parsed), len(parsed))
        for index in range(0 if has_worked else min(len(parsed), _RESULTS)):
            try:
                values = values_for(source, condition, piece, pick(parsed, np.array([index])))
                # Nulls go with any type, and so prove nothing.
                has_worked |= bool(condition.holds(values, 1, is_csv).any()) or not any(map(_is_null, values.values()))
            except SampleError as error:
                failures.append(error)
        if has_worked and not missing:
            break
    if missing and names:
        raise unknown_column("where", min(missing), names, f"the first records of source {source.name!r}")
    if failures and not has_worked:
        raise ConfigError(f"sources.where is {condition.text!r}, but each of the first records {failures[0].reason}")
    return condition


def _is_null(values: Any) -> bool:
    return isinstance(values, list) and values[0] is None


def _parse_sound(source: Source, piece: Slice) -> Parsed:
    """A slice's first records, without those that are not valid."""
    if isinstance(piece.contents, ColumnarTable):
        return piece.loaded
    records = np.arange(min(piece.count, _FILE_RECORDS))
    parts = lenient(source).around(lambda some: piece.contents.parse(pick(piece.loaded, some)), records, lambda _: 0)
    return [record for part in parts for record in as_dicts(part)]


def _dotted_names(record: dict[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in record.items():
        yield prefix + key
        if isinstance(value, dict):
            yield from _dotted_names(value, f"{prefix}{key}.")


def _try_transform(source: Source, config: Config, example: Shard) -> Contents:
    """Its first results tell what the source holds, as a file's first records do."""
    plain = source.config.model_copy(update={"transform": None})
    output, present = DictTable(example.file, "transform", ReadSettings.of(config, plain)), dict[str, Shape]()
    faults, has_worked = lenient(source), False
    # Where the first records are all left out, they still show what it returns.
    for tried in source, _unselected(source):
        results = 0
        for _, records, parsed in islice(try_records(tried, config, faults), _FILES * _FILE_RECORDS // _RESULTS):
            for result in as_dicts(parsed):
                output.note_columns(result, present)
            results, has_worked = results + len(records), True
            if results >= _RESULTS and output.can_read(present):
                break
        if faults.skipped and not has_worked:
            raise RecordError(faults.skipped[0].message, faults.skipped[0].record or 0)
        if results:
            break
    else:  # It leaves out nearly all. Results that then hold something else are refused as they come.
        named = named_columns(plain) or ({"tokens": "input_ids"} if example.kind == "tokens" else {"text": "text"})
        present = dict.fromkeys(named.values(), "scalar")
    if not output.can_read(present):
        raise ConfigError(
            f"sources.transform {source.config.transform} returns {list(present)!s:.2000}, but the source reads "
            f"{list(named_columns(plain).values()) or 'a usual column, such as text'}. Name one, as in `text: body`."
        )
    output.use_columns(present, has_records=True)
    return output


def _try_keeping(source: Source, config: Config) -> tuple[Kept, ...]:
    """The first records settle each column's type, so that all batches agree on it."""
    own, names = source.config, dict.fromkeys(source.partitions)
    runs: dict[str, list[Values]] = {name: [] for name in own.kept_names}
    unknown = set(runs)
    for tried in source, _unselected(source):
        some = islice(try_records(tried, config, lenient(source)), _FILES * _FILE_RECORDS // _RESULTS)
        for number, (piece, _, parsed) in enumerate(some, 1):
            for name, its in runs.items():
                its.append(column_values(source, piece, parsed, name))
            if isinstance(parsed, list):
                names |= dict.fromkeys(name for record in parsed for name in _dotted_names(record))
            else:  # Its schema was checked as it was opened.
                names |= dict.fromkeys(runs)
            unknown = {name for name in unknown if not find_type(name, runs[name][-1:], name in own.keep_per_token)}
            if not unknown and number * _RESULTS >= _FILE_RECORDS:
                break
        if not unknown:
            break
    place = f"the first records of source {source.name!r}"
    for name in sorted(unknown):
        if name not in names:
            raise unknown_column("keep" if name in own.keep else "keep_per_token", name, names, place)
        if name in own.keep_per_token:
            raise ConfigError(f"sources.keep_per_token needs lists of numbers, and {name!r} has none in {place}.")
    for name in own.keep if not own.transform else ():
        runs[name] += [[None]] * _foresees_nulls(source, name)
    return tuple(find_type(name, its, name in own.keep_per_token) or Kept(name, "object") for name, its in runs.items())


def _foresees_nulls(source: Source, name: str) -> bool:
    """Whether the footers of some Parquet files, which are spread over the source, count a null in a column."""
    shards = [source.shards[number] for number in _oldest(source)]
    opened = (shard.opened() for shard in shards[:: len(shards) // _FOOTERS + 1] if shard.format == "parquet")
    return any(isinstance(shard, ParquetShard) and shard.shows_nulls(name) for shard in opened)


def _unselected(source: Source) -> Source:
    return replace(source, config=source.config.model_copy(update={"fraction": 1}), held_out=None, condition=None)
