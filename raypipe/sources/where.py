"""Which records a `where` condition keeps. DuckDB evaluates it."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice, product
from typing import Any

import numpy as np
import pyarrow as pa

from raypipe.config.condition import Path, compared_with_text, connect, keys_of, paths_of
from raypipe.errors import ConfigError, SampleError, printable
from raypipe.formats.records import pick
from raypipe.util.arrays import Array, single_chunk

Values = Mapping[Path, pa.ChunkedArray | list[Any]]
"""For each column that a condition reads: an Arrow column, or Python values whose types may vary."""

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?|[-+]?inf(inity)?", re.ASCII)
_TRUTHS = {"true": True, "false": False}
_MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "none")
"""These words mean null in a column of CSV that is not text."""
_ODD = object()
_MOST_GUESSED = 8


@dataclass(frozen=True)
class Condition:
    text: str
    csv_types: Mapping[Path, str] = field(default_factory=dict)
    """The columns of CSV that are not compared as text."""

    @property
    def paths(self) -> tuple[Path, ...]:
        return paths_of(self.text)

    def holds(self, values: Values, count: int, is_csv: bool) -> Array:
        """Judges each record. Records of other types are judged apart, so that no answer depends on a neighbour."""
        if is_csv:
            values = {path: self._from_text(path, texts) for path, texts in values.items()}
        keys = keys_of(self.text)
        lists = {path: [_filled(v, keys) for v in its] for path, its in values.items() if isinstance(its, list)}
        values, alike = {**values, **lists}, dict[object, list[int]]()
        for index, types in enumerate(zip(*(map(_type_of, column) for column in lists.values()))):
            alike.setdefault(types, []).append(index)
        kept, faults = np.zeros(count, bool), []
        for indices in map(np.array, alike.values()) if lists else [np.arange(count)]:
            try:
                kept[indices] = self._in_halves(values, indices)
            except SampleError as error:
                faults.append(error)
        if faults:
            raise min(faults, key=lambda fault: fault.index)
        return kept

    def for_csv(self, values: Values, count: int) -> "Condition":
        """A column whose first values mostly spell numbers or truth values is taken as those, where that can work."""
        as_text, options = compared_with_text(self.text), dict[Path, list[str | None]]()
        for path, texts in values.items():
            for kind in () if path in as_text else ("truth value", "number"):
                read = [value for text in texts if (value := _read(text, kind)) is not None]
                if 2 * (odd := sum(value is _ODD for value in read)) <= len(read):
                    # With odd values, or none at all, it is text unless the condition needs more.
                    options[path] = [None, kind] if odd or not read else [kind, None]
        for kinds in islice(product(*options.values()), 2**_MOST_GUESSED):
            types = {path: kind for path, kind in zip(options, kinds) if kind}
            columns = {path: [_read(text, types.get(path)) for text in texts] for path, texts in values.items()}
            sound = {path: [None if value is _ODD else value for value in its] for path, its in columns.items()}
            with suppress(_FailedError):
                self._evaluate({path: _typed(its, types.get(path)) for path, its in sound.items()}, count)
                return replace(self, csv_types=types)
        return self

    def _from_text(self, path: Path, texts: Any) -> list[Any]:
        values = [_read(text, kind := self.csv_types.get(path)) for text in texts]
        if _ODD in values:
            text = texts[index := values.index(_ODD)]
            raise SampleError(index, f"has {text!r:.60} under {'.'.join(path)!r}, where sources.where needs a {kind}.")
        return values

    def _in_halves(self, values: Values, indices: Array) -> Array:
        picked = {path: pick(column, indices) for path, column in values.items()}
        failures = []
        for typed in _with_typed_gaps(picked, keys_of(self.text)):
            try:
                return self._evaluate(typed, len(indices))
            except _FailedError as error:
                failures.append(str(error))
        if len(indices) == 1:
            raise SampleError(indices[0], f"cannot be judged by sources.where: {failures[0]}.")
        middle = len(indices) // 2
        return np.concatenate([self._in_halves(values, half) for half in (indices[:middle], indices[middle:])])

    def _evaluate(self, values: Values, count: int) -> Array:
        import duckdb

        try:
            arrays = {path: _to_array(column) for path, column in values.items()}
            with connect() as connection:
                records = connection.from_arrow(pa.table(_nested(arrays) or {"": pa.nulls(count)}))
                kept = pa.table(records.project(f"coalesce(CAST(({self.text}\n) AS BOOLEAN), false)"))
        except (duckdb.OutOfMemoryException, MemoryError) as error:  # It is no fault of a record, so none is skipped.
            raise ConfigError(
                f"sources.where ({printable(self.text):.200}) takes more memory than there is. Write it so that it "
                "builds no large lists or strings."
            ) from error
        except (duckdb.Error, pa.ArrowException, OSError, OverflowError, TypeError, UnicodeError) as error:
            raise _FailedError(printable(str(error).partition("\n")[0].rstrip(".")[:300])) from None
        return kept.column(0).to_numpy()


class _FailedError(Exception):
    """The condition cannot be evaluated on some records together."""


def _to_array(values: pa.ChunkedArray | list[Any]) -> pa.Array:
    if isinstance(values, pa.ChunkedArray):
        return single_chunk(values)
    try:
        return pa.array(values)
    except OverflowError:  # Hashes are often unsigned.
        return pa.array(values, pa.decimal128(38))


def _nested(arrays: Mapping[Path, pa.Array]) -> dict[str, pa.Array]:
    """Columns by name, with those that share a first name as the fields of a struct."""
    columns = {}
    for name in dict.fromkeys(path[0] for path in arrays):
        inner = {path[1:]: array for path, array in arrays.items() if path[0] == name}
        fields = {} if () in inner else _nested(inner)
        columns[name] = pa.StructArray.from_arrays(list(fields.values()), list(fields)) if fields else inner[()]
    return columns


def _filled(value: Any, keys: frozenset[str]) -> Any:
    """Gives the value with a null under each of these keys that an object lacks."""
    if isinstance(value, dict):
        return dict.fromkeys(sorted(keys)) | {key: _filled(item, keys) for key, item in value.items()}
    return [_filled(item, keys) for item in value] if keys and isinstance(value, list) else value


def _with_typed_gaps(values: Values, keys: frozenset[str]) -> Iterator[Values]:
    """Gives the values as they are, and then with empty columns typed as lists of objects, which `turns[1].role`
    needs.
    """
    objects = pa.list_(pa.struct(dict.fromkeys(sorted(keys), pa.null())))
    choices = [
        [its, pa.chunked_array([its], objects)] if keys and isinstance(its, list) and its[0] in (None, []) else [its]
        for its in values.values()
    ]
    return (dict(zip(values, chosen)) for chosen in islice(product(*choices), 2**_MOST_GUESSED))


def _type_of(value: Any) -> object:
    if isinstance(value, dict):
        return tuple((key, _type_of(item)) for key, item in value.items())
    if isinstance(value, list):
        return frozenset(map(_type_of, value))
    return "wide" if isinstance(value, int) and not -(2**63) <= value < 2**63 else type(value)


def _read(text: str | None, kind: str | None) -> Any:
    """A field of CSV. An empty one is null, and one that is not of its kind is `_ODD`."""
    if kind is None:
        return text if text and text.strip() else None
    if (word := (text or "").strip().lower()) in _MISSING:
        return None
    if kind == "truth value":
        return _TRUTHS.get(word, _ODD)
    if not _NUMBER.fullmatch(word):
        return _ODD
    return int(word) if word.lstrip("+-").isdigit() and len(word) < 38 else float(word)


def _typed(values: list[Any], kind: str | None) -> pa.ChunkedArray:
    """Even if all are null, so that a condition is tried with the column's type."""
    if kind == "number":
        return pa.chunked_array([[None if value is None else float(value) for value in values]], pa.float64())
    return pa.chunked_array([values], pa.bool_() if kind else pa.string())
