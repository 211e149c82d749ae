"""The interface that every format implements."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

import numpy as np
import pyarrow as pa

from raypipe.config import Config, SourceConfig, StorageConfig
from raypipe.errors import DataError, RecordError, SampleError
from raypipe.storage.files import File, unchanged
from raypipe.util.arrays import Array, take_rows
from raypipe.util.documents import Documents

Kind = Literal["text", "messages", "completions", "alpaca", "pairs", "chat_pairs", "tokens", "chunks"]
PAIR_KINDS = ("pairs", "chat_pairs")
KIND_NAMES: dict[Kind, str] = {
    "text": "text",
    "messages": "chats",
    "completions": "prompts with completions",
    "alpaca": "instructions with outputs",
    "pairs": "preference pairs of text",
    "chat_pairs": "preference pairs of chats",
    "tokens": "documents of token ids",
    "chunks": "token ids with no document index",
}

Parsed: TypeAlias = pa.Table | list[Any] | Documents
"""Records with all the columns that were read: typed, as dicts, or those of a token file."""

RECORD_LIMIT = 2**26
"""The most bytes of text, or tokens, in one record."""


@dataclass(frozen=True)
class ReadSettings:
    source: SourceConfig
    seq_len: int
    ignore_index: int
    storage: StorageConfig = field(default_factory=StorageConfig)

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

    def parse(self, loaded: Any) -> Parsed:
        return loaded

    def convert(self, parsed: Any) -> pa.Table | Documents:
        """Token ids as documents, and anything else as a table of strings with a column for each role."""
        return parsed

    def line_of(self, loaded: Any, index: int) -> int | None:
        return None


@dataclass(frozen=True)
class Slice:
    """Neighbouring records of one file, decompressed but not yet parsed or checked."""

    contents: Contents
    first: int
    count: int
    loaded: Any
    size: int = 0
    """What it counts as in a streamed window."""
    damage: DataError | None = None
    """Why the rest of the file cannot be read."""

    def read(self) -> pa.Table | Documents:
        with self.naming_records(range(self.first, self.first + self.count)):
            return self.contents.convert(self.contents.parse(self.loaded))

    @contextmanager
    def naming_records(self, records: Array | range) -> Iterator[None]:
        """Give a `SampleError` its file and record. Its index counts through these."""
        try:
            with self.contents.file.naming_errors():
                yield
        except SampleError as error:
            raise self.fault(int(records[error.index]), error.reason) from error.__cause__

    def fault(self, record: int, reason: str) -> DataError:
        return record_fault(self.contents.file, record, self.contents.line_of(self.loaded, record - self.first), reason)


class Shard(Contents, ABC):
    """One file as a numbered list of samples. Making one reads metadata only."""

    num_samples: int
    num_bytes: int
    """Decoded, as far as metadata tells."""
    num_tokens: int | None = None
    tail_tokens = 0
    """Tokens that belong to no sample, because of `tail: drop`."""
    vocab_size: int | None = None
    extreme_id: int | None = None
    """Its least id if that is negative, and else its largest. None where metadata does not tell."""
    groups: Array | None = None
    """The samples and bytes of each part that can only be read whole. None where any run of samples can be read."""
    is_cut = False
    """Whether a part was too large, so that reading its later groups decodes the earlier ones again."""

    def __init__(self, file: File, format_name: str) -> None:
        self.file = file
        self.format = format_name
        self.sidecars: list[File] = []
        self.columns = {}

    @property
    def is_empty(self) -> bool:
        return self.num_samples == 0

    @property
    def files(self) -> list[File]:
        return [self.file, *self.sidecars]

    @property
    def sizes(self) -> list[int]:
        return [file.size for file in self.files]

    def opened(self) -> "Shard":
        """The shard of the file's own format, which this one may only stand for."""
        return self

    def read(self, start: int, stop: int) -> pa.Table | Documents:
        return self.slice(start, stop).read()

    def slice(self, start: int, stop: int) -> Slice:
        with unchanged(self.opened().files):
            return self.load(start, stop)

    def load(self, start: int, stop: int) -> Slice:
        """As `slice`, for a caller that checks the files itself."""
        try:
            with self.file.naming_errors():
                return Slice(self, start, stop - start, self._read(start, stop))
        except SampleError as error:
            raise self.fault(start + error.index, error.reason) from None

    def check_unchanged(self) -> None:
        for file in self.files:
            file.check_unchanged()

    @abstractmethod
    def _read(self, start: int, stop: int) -> Any:
        """What `parse` takes."""

    def fault(self, record: int, reason: str) -> DataError:
        return record_fault(self.file, record, None, reason)

    def set_groups(self, groups: list[tuple[int, int]]) -> None:
        self.groups = np.array(groups, np.int64).reshape(-1, 2)
        self.num_samples, self.num_bytes = self.groups.sum(axis=0).tolist()


OVER_LIMIT = f"beyond the limit of {RECORD_LIMIT:,} bytes or tokens in one record. Split it into several records."


def record_fault(file: File, record: int, line: int | None, reason: str) -> DataError:
    return RecordError(f"{file}, record {record}{f' (line {line})' if line else ''}, {reason}", record)


def pick(records: Parsed, indices: Array) -> Any:
    """Some of them, loaded or parsed."""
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
