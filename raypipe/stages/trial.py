"""Settling a source's selection before the first step: its holdout, and a trial of its other settings."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from numbers import Number
from typing import Any

import numpy as np
import pyarrow as pa

from raypipe.config import Config
from raypipe.errors import (
    ConfigError,
    DataError,
    RecordError,
    SampleError,
    StorageError,
    UnavailableError,
    UnclearError,
)
from raypipe.formats.partitions import find_partition_types
from raypipe.formats.records import KIND_NAMES, Contents, Parsed, ReadSettings, Slice, pick
from raypipe.formats.slices import Place
from raypipe.formats.tables.columnar import TypedReader
from raypipe.formats.tables.columns import unknown_column
from raypipe.formats.tables.dicts import DictTable
from raypipe.formats.tables.kept import Values, find_type
from raypipe.formats.tables.roles import Shape, named_columns, unsettled_grades
from raypipe.plan.tasks import seed_pass
from raypipe.sources.cataloguing import choose_holdout
from raypipe.sources.shard import Shard, open_slices
from raypipe.sources.source import HEAD_FILES, Source, head
from raypipe.sources.where import Condition
from raypipe.stages.columns import as_dicts, column_values
from raypipe.stages.selecting import apply_where, choose, refine, values_for
from raypipe.stages.skipping import Faults, with_remedy
from raypipe.stages.split_column import is_in_question, read_splits, settle_splits
from raypipe.util.arrays import Array, offsets_of
from raypipe.util.digest import shortened
from raypipe.util.documents import Kept

_FILE_RECORDS = 1000
"""So many of a file's records are looked at, at most."""
_RESULTS = 16
"""A transform's columns are chosen from so many of its results."""
_FOOTERS = 64


def try_selection(source: Source, config: Config) -> Source:
    example = source.catalog.example
    if source.config.where and example.reader_class.holds == "ids":
        remedy = "Remove it" if example.kind == "chunks" else "Use a transform instead"
        raise ConfigError(f"sources.where needs columns, but {example.file} is a token file. {remedy}.")
    if source.config.separator and example.reader_class.holds != "text":
        raise ConfigError(f"sources.separator applies to text files, but {example.file} is a {example.format} file.")
    if source.config.transform and example.kind == "chunks":
        raise ConfigError(f"sources.transform needs documents, but {example.file} holds {KIND_NAMES['chunks']}.")
    if source.config.holdout:
        source = replace(source, held_out=choose_holdout(source.catalog, ReadSettings.of(config, source.config)))
    if source.config.where or source.config.keep:
        source = replace(source, partitions=find_partition_types(shard.file for shard in source.shards))
    if source.config.where:
        source = replace(source, condition=_try_condition(source, Condition(source.config.where)))
    if example.reader_class.holds == "columns" and _may_open_files(source, config):
        try:
            contents = _first_contents(source)
            source = settle_splits(source, _sample_splits(source, contents))
            _refuse_passed_over(source, config, contents)
            _refuse_grades(source, config)
        except (
            UnavailableError
        ) as error:  # If a manifest's file is gone or has changed, the step that needs it says so.
            if isinstance(error, StorageError) or not source.config.manifest:
                raise
    if source.config.transform:
        source = replace(source, output=_try_transform(source, config, example))
    if source.config.kept_names:
        source = replace(source, kept=_try_keeping(source, config))
    if source.config.label:
        source = _try_labels(source, config)
    return source.validation() if source.config.is_validation else source


def selection_rules(source: Source) -> dict[str, object]:
    """Gives what a state, which has little room, remembers of the settings that are not at their defaults."""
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


def try_records(
    source: Source, config: Config, faults: Faults, run: int = _RESULTS
) -> Iterator[tuple[Slice, Array, Parsed]]:
    """Gives runs of the records in the source's head, as the first pass keeps them, and what they become."""
    for shard, slice_ in head(source):
        yield from _try_slice(source, config, faults, shard, slice_, run)


def _try_slice(
    source: Source, config: Config, faults: Faults, shard: int, slice_: Slice, run: int = _RESULTS
) -> Iterator[tuple[Slice, Array, Parsed]]:
    def work(records: Array) -> tuple[Slice, Array, Parsed]:
        kept, parsed = refine(source, slice_, records, seed_pass(config.order, 0))
        return slice_, records[kept], parsed

    records = np.arange(min(slice_.count, _FILE_RECORDS))
    records = records[choose(source, records * 0 + shard, records)[0]]
    for start in range(0, len(records), run):
        yield from faults.around(work, records[start : start + run], lambda _: 0)


def lenient(source: Source) -> Faults:
    """A bad record in a trial is left for the step that needs it."""
    return Faults(source.config.model_copy(update={"on_error": "skip"}))


def _may_open_files(source: Source, config: Config) -> bool:
    """A start from a manifest opens no file, unless the first records have to be checked against a tokenizer anyway."""
    has_controls = config.tokenizer and config.tokenizer.type == "huggingface" and source.config.special_tokens is None
    is_checked = has_controls if source.kind == "text" else source.catalog.example.has_labels
    return not source.config.manifest or bool(is_checked)


def _first_contents(source: Source) -> Contents | None:
    for number in source.catalog.readable[:1]:
        return source.shards[number].opened() or next((slice_.contents for _, slice_ in head(source, size=1)), None)
    return None


def _refuse_passed_over(source: Source, config: Config, contents: Contents | None) -> None:
    """A table with a schema reads only the guessed columns. First records that lack them are read again with others."""
    if not (isinstance(contents, TypedReader) and contents.passed_over) or source.config.on_error == "skip":
        return
    for shard, slice_ in islice(head(source), HEAD_FILES):
        if isinstance(table := slice_.contents, TypedReader) and table.doubts_guess(slice_.loaded):
            wider = replace(table.settings, source=source.config.model_copy(update={"keep": table.passed_over}))
            if taken := open_slices(table.file, wider, Place()).take(slice_.size):
                for _, records, parsed in _try_slice(source, config, lenient(source), shard, taken):
                    assert isinstance(parsed, pa.Table)
                    with taken.naming_records(records):
                        table.check_passed_over(parsed)


def _sample_splits(source: Source, contents: Contents | None) -> list[object]:
    """Gives the splits of some records. Tables are often sorted by split, so their ends are looked at too."""
    if not is_in_question(source, contents):
        return []
    filled = [source.shards[number] for number in source.catalog.readable]
    firsts = (slice_ for _, slice_ in islice(head(source), HEAD_FILES))
    slices = chain(firsts, *map(_later_slices, dict.fromkeys([filled[0], filled[-1]])))

    def work(slice_: Slice, records: Array) -> list[object]:
        return read_splits(source, slice_, apply_where(source, slice_, records)[1])

    runs = (
        lenient(source).around(partial(work, slice_), slice_.first + np.arange(slice_.count), lambda _: 0)
        for slice_ in slices
    )
    return [split for parts in runs for part in parts for split in part]


def _later_slices(shard: Shard) -> Iterator[Slice]:
    """Gives the middle and the last part of a counted table. Damage there is left for the step that needs it."""
    offsets = offsets_of(shard.groups[:, 0]) if shard.groups is not None else np.zeros(1, np.int64)
    for group in sorted({len(offsets) // 2 - 1, len(offsets) - 2} - {-1}):
        with suppress(DataError):
            yield shard.slice(int(offsets[group]), int(offsets[group + 1]))


def _try_condition(source: Source, condition: Condition) -> Condition:
    """Refuses a condition that names a column which the first records lack, or that fails on all of them."""
    names, missing, failures = dict[str, None](), set(map(".".join, condition.paths)), list[SampleError]()
    has_worked, missing = False, missing.difference(source.partitions)
    for _, slice_ in islice(head(source), HEAD_FILES):
        parsed = _parse_sound(source, slice_)
        if isinstance(slice_.contents, TypedReader):  # Its schema was checked as it was opened.
            missing.clear()
        else:
            names |= dict.fromkeys(name for record in as_dicts(parsed) for name in _dotted_names(record))
            missing.difference_update(names)
        if (is_csv := slice_.contents.is_untyped) and not condition.csv_types:
            condition = condition.for_csv(values_for(source, condition, slice_, parsed), len(parsed))
        for index in range(0 if has_worked else min(len(parsed), _RESULTS)):
            try:
                values = values_for(source, condition, slice_, pick(parsed, np.array([index])))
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


def _parse_sound(source: Source, slice_: Slice) -> Parsed:
    """Parses a slice's first records, without those that are not valid."""
    if isinstance(slice_.contents, TypedReader):
        return slice_.loaded
    records = np.arange(min(slice_.count, _FILE_RECORDS))
    parts = lenient(source).around(lambda some: slice_.contents.parse(pick(slice_.loaded, some)), records, lambda _: 0)
    return [record for part in parts for record in as_dicts(part)]


def _dotted_names(record: dict[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in record.items():
        yield prefix + key
        if isinstance(value, dict):
            yield from _dotted_names(value, f"{prefix}{key}.")


def _try_transform(source: Source, config: Config, example: Shard) -> Contents:
    """The transform's first results tell what the source holds, as a file's first records do."""
    plain = source.config.model_copy(update={"transform": None})
    output, present = DictTable(example.file, ReadSettings.of(config, plain)), dict[str, Shape]()
    faults, has_worked = lenient(source), False
    # Where the first records are all left out, they still show what it returns.
    for tried in source, _unselected(source):
        results = 0
        for _, records, parsed in islice(try_records(tried, config, faults), HEAD_FILES * _FILE_RECORDS // _RESULTS):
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
        some = islice(try_records(tried, config, lenient(source)), HEAD_FILES * _FILE_RECORDS // _RESULTS)
        for number, (slice_, _, parsed) in enumerate(some, 1):
            for name, its in runs.items():
                its.append(column_values(source, slice_, parsed, name))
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


def _try_wanted(source: Source, config: Config) -> Iterator[tuple[Slice, Array, Parsed]]:
    """Gives the first records that pass `where`. Held-out ones count too, so that training and validation agree."""
    tried = try_records(replace(_unselected(source), condition=source.condition), config, lenient(source))
    return islice(tried, HEAD_FILES * _FILE_RECORDS // _RESULTS)


def _refuse_grades(source: Source, config: Config) -> None:
    """Every record of `texts` is trained as a match, so labels or scores that differ need a word from the user."""
    seen = {name: set[object]() for name in unsettled_grades(source.config)}
    for slice_, _, parsed in _try_wanted(source, config) if seen else ():
        for name, grades in seen.items():
            values = column_values(source, slice_, parsed, name)
            values = values.to_pylist() if isinstance(values, pa.ChunkedArray) else values
            grades.update(one for one in values if isinstance(one, str | Number) and one == one and one != "")
    if names := [name for name, grades in seen.items() if len(grades) > 1]:
        message = (
            f"Source {source.name!r} has values such as {sorted(seen[names[0]], key=str)[:5]!s:.200} under "
            f"{names[0]!r}, but objective contrastive reads no label or score, and would train every record as a "
            "match. Keep only the matches with a `where` on that column, or ignore it if all of them are matches."
        )
        raise UnclearError(with_remedy(message, {"ignore": names}, source.config), ignore=names)


def _try_labels(source: Source, config: Config) -> Source:
    labels, names = dict[str | None, None](), dict[tuple[str, ...], None]()
    for slice_, _, parsed in _try_wanted(source, config):
        if isinstance(slice_.contents, TypedReader):
            names[slice_.contents.class_names] = None
        with suppress(SampleError):
            if len(parsed) and isinstance(table := (source.output or slice_.contents).convert(parsed), pa.Table):
                labels |= dict.fromkeys(table["label"].to_pylist() if "label" in table.column_names else ())
    return replace(source, first_labels=tuple(filter(None, labels)), class_names=tuple(filter(None, names)))


def _foresees_nulls(source: Source, name: str) -> bool:
    """Tells whether the footers of some files, which are spread over the source, count a null in a column."""
    numbers = source.catalog.readable
    shards = (source.shards[number] for number in numbers[:: len(numbers) // _FOOTERS + 1])
    readers = (shard.opened() for shard in shards if shard.reader_class.has_footer)
    return any(reader and reader.shows_nulls(name) for reader in readers)


def _unselected(source: Source) -> Source:
    return replace(source, config=source.config.model_copy(update={"fraction": 1}), held_out=None, condition=None)
