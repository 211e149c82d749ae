"""Which records a `where` condition keeps. DuckDB evaluates it."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

import numpy as np
import pyarrow as pa

from raypipe.config.condition import Path, connect, paths_of
from raypipe.errors import SampleError, printable
from raypipe.util.arrays import Array, single_chunk, to_numpy

Values = Mapping[Path, pa.ChunkedArray | list[Any]]
"""For each column that a condition reads: an Arrow column, or Python values whose types may vary."""

_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?")
_TRUTHS = {"true": True, "false": False}
_FROM_TEXT: dict[str, Callable[[str], Any]] = {
    "number": lambda text: int(text) if text.lstrip("-").isdigit() else float(text),
    "truth value": lambda text: _TRUTHS[text.lower()],
}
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
        """For each record. The answer for one never depends on the others, so neither does its type."""
        if is_csv:
            values = {path: self._from_text(path, texts) for path, texts in values.items()}
        with suppress(_FailedError):
            return self._evaluate(values, count)
        alike: dict[object, list[int]] = {}
        for index in range(count):
            types = tuple(_type_of(column[index]) for column in values.values() if isinstance(column, list))
            alike.setdefault(types, []).append(index)
        kept, faults = np.zeros(count, bool), []
        for indices in alike.values():
            try:
                kept[indices] = self._in_halves(values, indices)
            except SampleError as error:
                faults.append(error)
        if faults:
            raise min(faults, key=lambda fault: fault.index)
        return kept

    def for_csv(self, values: Values, count: int) -> "Condition":
        """Columns whose first values all spell numbers or truth values are taken as those, where it can use them so."""
        guesses = {path: kind for path, texts in values.items() if (kind := _guess_type(texts))}
        for chosen in product([True, False], repeat=min(len(guesses), _MOST_GUESSED)):
            typed = replace(self, csv_types={path: guesses[path] for path, is_in in zip(guesses, chosen) if is_in})
            with suppress(_FailedError):
                typed._evaluate({path: typed._from_text(path, texts) for path, texts in values.items()}, count)
                return typed
        return replace(self, csv_types=guesses)

    def _from_text(self, path: Path, texts: Any) -> list[Any]:
        """An empty field is null."""
        kind, values = self.csv_types.get(path), list[Any]()
        for index, text in enumerate(texts):
            try:
                values.append((_FROM_TEXT[kind](text.strip()) if kind else text) if text and text.strip() else None)
            except (ValueError, KeyError):
                reason = f"has {text!r:.60} under {'.'.join(path)!r}, where the first records have a {kind}."
                raise SampleError(index, reason) from None
        return values

    def _in_halves(self, values: Values, indices: list[int]) -> Array:
        picked = {
            path: [column[index] for index in indices] if isinstance(column, list) else column.take(indices)
            for path, column in values.items()
        }
        try:
            return self._evaluate(picked, len(indices))
        except _FailedError as error:
            if len(indices) == 1:
                raise SampleError(indices[0], f"cannot be judged by sources.where: {error}.") from None
        middle = len(indices) // 2
        return np.concatenate([self._in_halves(values, half) for half in (indices[:middle], indices[middle:])])

    def _evaluate(self, values: Values, count: int) -> Array:
        import duckdb

        try:
            arrays = {path: _to_array(column) for path, column in values.items()}
            with connect() as connection:
                records = connection.from_arrow(pa.table(_nested(arrays) or {"": pa.nulls(count)}))
                kept = pa.table(records.project(f"coalesce(CAST(({self.text}\n) AS BOOLEAN), false)"))
        except (duckdb.OutOfMemoryException, MemoryError):
            raise  # It is no fault of a record.
        except (duckdb.Error, pa.ArrowException, OSError, OverflowError, TypeError, UnicodeError) as error:
            raise _FailedError(printable(str(error).partition("\n")[0].rstrip(".")[:300])) from None
        return to_numpy(single_chunk(kept.column(0))).astype(bool)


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


def _type_of(value: Any) -> object:
    return frozenset(value) if isinstance(value, dict) else type(value)


def _guess_type(texts: Sequence[str | None] | Any) -> str | None:
    filled = [text.strip() for text in texts if text and text.strip()]
    if all(map(_NUMBER.fullmatch, filled)):
        return "number"
    return "truth value" if all(text.lower() in _TRUTHS for text in filled) else None
