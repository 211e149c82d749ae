"""A file's records as a reader gives them, and the kinds of sample that they can hold."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

import numpy as np
import pyarrow as pa

from raypipe.config import Config, SourceConfig, StorageConfig
from raypipe.errors import DataError, RecordError, SampleError
from raypipe.storage.files import File
from raypipe.util.arrays import Array, take_rows
from raypipe.util.documents import Documents

Kind = Literal[
    "text", "messages", "completions", "alpaca", "pairs", "chat_pairs", "texts", "text_lists", "tokens", "chunks"
]
PAIR_KINDS = ("pairs", "chat_pairs")
KIND_NAMES: dict[Kind, str] = {
    "text": "text",
    "messages": "chats",
    "completions": "prompts with completions",
    "alpaca": "instructions with outputs",
    "pairs": "preference pairs of text",
    "chat_pairs": "preference pairs of chats",
    "texts": "texts that belong together",
    "text_lists": "texts that belong together, with lists of further ones",
    "tokens": "documents of token ids",
    "chunks": "token ids with no document index",
}

Parsed: TypeAlias = pa.Table | list[Any] | Documents
"""Parsed records are a table with typed columns, a list of dicts, or the documents of a token file."""

RECORD_LIMIT = 2**26
"""The most bytes of text, or tokens, in one record."""


@dataclass(frozen=True)
class ReadSettings:
    source: SourceConfig
    seq_len: int
    ignore_index: int
    storage: StorageConfig = field(default_factory=StorageConfig)
    is_peek: bool = False
    """Whether the records are only looked at, to learn what the file holds."""

    @property
    def reads_all_columns(self) -> bool:
        """Whether every column is read under its own name, and none has a role. A transform is given records so."""
        return self.is_peek or bool(self.source.transform)

    @property
    def skips(self) -> bool:
        return self.source.on_error == "skip"

    @staticmethod
    def of(config: Config, source: SourceConfig) -> "ReadSettings":
        return ReadSettings(source, config.packing.first_len, config.batch.ignore_index, config.storage)


class Contents:
    """What a file's records hold, and how they become samples once they are loaded."""

    file: File
    format: str
    kind: Kind
    columns: dict[str, str]
    """For tables, the main columns: the one that serves as `text`, as `tokens`, and so on."""
    has_labels = False
    """Whether some tokens may not be their own targets."""
    is_untyped = False
    """Whether every value is text, so that `where` has to work out which columns hold numbers."""

    def parse(self, loaded: Any) -> Parsed:
        """Turns what `Reader.read` gave into records with all the columns that were read."""
        return loaded

    def parse_columns(self, loaded: Any, others: Collection[str]) -> Parsed | None:
        """Gives a table of just the columns that have a role and these others, where that is quicker than `parse`."""
        return None

    @property
    def likeness(self) -> object:
        """The records of contents with equal likenesses can be parsed and converted together. None equals no other."""
        return None

    def convert(self, parsed: Any) -> pa.Table | Documents:
        """Gives token ids as documents, and anything else as a table of strings with a column for each role."""
        return parsed

    def line_of(self, loaded: Any, index: int) -> int | None:
        return None

    def portable(self) -> "Contents":
        """Gives the same without what only reading needs, as it travels with every slice."""
        return self


@dataclass(frozen=True)
class Slice:
    """Neighbouring records of one file, decompressed but not yet parsed or checked."""

    contents: Contents
    first: int
    count: int
    loaded: Any
    size: int = 0
    """The bytes that the slice counts as in a window, if it was taken from an open file."""
    damage: DataError | None = None
    """Why the rest of the file cannot be read."""
    stored: int = 0
    """About how many of the file's bytes a slice from its start takes up."""
    numbers: Array | None = None
    """The numbers of its records, sorted, if it is several runs of them."""

    @property
    def is_lost(self) -> bool:
        """Whether it stands for records that could not be loaded at all. Its damage then tells why."""
        return self.loaded is None

    def pick(self, records: Array) -> Any:
        """Gives the records of these numbers, as they were loaded."""
        return pick(self.loaded, records - self.first if self.numbers is None else self.numbers.searchsorted(records))

    def read(self) -> pa.Table | Documents:
        with self.naming_records(range(self.first, self.first + self.count)):
            return self.contents.convert(self.contents.parse(self.loaded))

    @contextmanager
    def naming_records(self, records: Array | range) -> Iterator[None]:
        """Gives a `SampleError` its file and record. The error's index counts through these records."""
        try:
            with self.contents.file.naming_errors():
                yield
        except SampleError as error:
            raise self.fault(int(records[error.index]), error.reason) from error.__cause__

    def fault(self, record: int, reason: str) -> DataError:
        return record_fault(self.contents.file, record, self.contents.line_of(self.loaded, record - self.first), reason)


OVER_LIMIT = f"beyond the limit of {RECORD_LIMIT:,} bytes or tokens in one record. Split it into several records."


def record_fault(file: File, record: int, line: int | None, reason: str) -> DataError:
    return RecordError(f"{file}, record {record}{f' (line {line})' if line else ''}, {reason}", record)


def pick(records: Parsed, indices: Array) -> Any:
    """Gives the records at these indices, whether they are loaded or parsed."""
    if np.array_equal(indices, np.arange(len(records))):
        return records
    if isinstance(records, list):
        return [records[index] for index in indices.tolist()]
    return records.take(indices) if isinstance(records, Documents) else take_rows(records, indices)


def explain_other_kind(kind: Kind, usual: Kind, example: object) -> str:
    return (
        f"holds {KIND_NAMES[kind]}, but {example} holds {KIND_NAMES[usual]}. "
        "Name the column to read, or give each kind a source of its own."
    )


def check_record_sizes(sizes: Array) -> None:
    if sizes.max(initial=0) > RECORD_LIMIT:
        raise SampleError(int(sizes.argmax()), f"has size {sizes.max():,}, {OVER_LIMIT}")
