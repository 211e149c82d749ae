"""The interface that every format implements."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import pyarrow as pa

from raypipe.config import Config, SourceConfig, StorageConfig
from raypipe.errors import DataError, RecordError, SampleError
from raypipe.read.storage.files import File
from raypipe.util.arrays import Array
from raypipe.util.documents import Documents

Kind = Literal["text", "messages", "completions", "alpaca", "tokens", "chunks"]
KIND_NAMES: dict[Kind, str] = {
    "text": "text",
    "messages": "chats",
    "completions": "prompts with completions",
    "alpaca": "instructions with outputs",
    "tokens": "documents of token ids",
    "chunks": "token ids with no document index",
}

RECORD_LIMIT = 2**26
"""The most bytes of text, or tokens, in one record."""


@dataclass(frozen=True)
class ReadSettings:
    source: SourceConfig
    seq_len: int
    ignore_index: int
    storage: StorageConfig = field(default_factory=StorageConfig)
    is_lenient: bool = False
    """Whether bad records among a file's first are left to be found when they are read."""

    @staticmethod
    def of(config: Config, source: SourceConfig) -> "ReadSettings":
        return ReadSettings(source, config.packing.seq_len, config.batch.ignore_index, config.storage)


class Shard(ABC):
    """One file as a numbered list of samples. Making one reads metadata only."""

    kind: Kind
    num_samples: int
    num_bytes: int
    """Decoded, as far as metadata tells."""
    num_tokens: int | None = None
    has_labels = False
    """Whether some tokens may not be their own targets."""
    tail_tokens = 0
    """Tokens that belong to no sample, because of `tail: drop`."""
    vocab_size: int | None = None
    largest_id: int | None = None
    groups: Array | None = None
    """The samples and bytes of each part that can only be read whole. None where any run of samples can be read."""
    is_cut = False
    """Whether a part was too large, so that reading its later groups decodes the earlier ones again."""

    def __init__(self, file: File, format_name: str) -> None:
        self.file = file
        self.format = format_name
        self.sidecars: list[File] = []
        self.columns: dict[str, str] = {}
        """For tables, the main columns: the one that serves as `text`, as `tokens`, and so on."""

    @property
    def is_empty(self) -> bool:
        return self.num_samples == 0

    @property
    def sizes(self) -> list[int]:
        """Of its file and its sidecars."""
        return [file.size for file in (self.file, *self.sidecars)]

    def opened(self) -> "Shard":
        """The shard of the file's own format, which this one may only stand for."""
        return self

    def read(self, start: int, stop: int) -> pa.Table | Documents:
        """Samples `start` to `stop`: token ids as documents, anything else as a table of strings."""
        try:
            return self._read(start, stop)
        except SampleError as error:
            raise self.fault(start + error.index, error.reason) from None
        finally:
            self.check_unchanged()  # Its error replaces any other, since a changed file is then the likely cause.

    def check_unchanged(self) -> None:
        for file in self.file, *self.sidecars:
            file.check_unchanged()

    @abstractmethod
    def _read(self, start: int, stop: int) -> pa.Table | Documents: ...

    def fault(self, record: int, reason: str) -> DataError:
        return RecordError(f"{self.file}, record {record}, {reason}", record)

    def set_groups(self, groups: list[tuple[int, int]]) -> None:
        self.groups = np.array(groups, np.int64).reshape(-1, 2)
        self.num_samples, self.num_bytes = self.groups.sum(axis=0).tolist()


OVER_LIMIT = f"beyond the limit of {RECORD_LIMIT:,} bytes or tokens in one record. Split it into several records."


def explain_other_kind(kind: Kind, usual: Kind, example: object) -> str:
    return (
        f"holds {KIND_NAMES[kind]}, but {example} holds {KIND_NAMES[usual]}. "
        "Name the column to read, or give each kind a source of its own."
    )


def check_record_sizes(sizes: Array) -> None:
    if sizes.max(initial=0) > RECORD_LIMIT:
        raise SampleError(int(sizes.argmax()), f"has size {sizes.max():,}, {OVER_LIMIT}")
