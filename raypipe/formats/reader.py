"""The interface that every format implements."""

from abc import ABC, abstractmethod
from collections.abc import Container, Iterator
from itertools import pairwise
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
import pyarrow as pa
from pydantic import TypeAdapter

from raypipe.config import SourceConfig
from raypipe.config.hub import Commits
from raypipe.errors import DataError, OnFault, SampleError, StateError
from raypipe.formats.records import Contents, ReadSettings, Slice, record_fault
from raypipe.formats.scans import Scanner, through_cache
from raypipe.formats.slices import BatchSliceReader, Place, SliceReader, StoredBatch
from raypipe.formats.strings import to_values
from raypipe.storage.files import File
from raypipe.storage.listing import Listing
from raypipe.util.arrays import Array, offsets_of_equal
from raypipe.util.threads import Check

_PEEK_BYTES = 2**16


class Totals(NamedTuple):
    """What counting a file tells."""

    samples: int | None
    """The number of samples. It is None for a file that is cut into chunks, whose number depends on `seq_len`."""
    num_bytes: int
    """The decoded size, as far as metadata tells it."""
    tokens: int | None = None
    extreme_id: int | None = None
    """The file's least id if that is negative, and else its largest. It is None where metadata does not tell."""
    groups: Array | None = None
    """The samples and bytes of each group. It is None if the file has no groups, so that any run can be read."""

    @staticmethod
    def of_groups(groups: list[tuple[int, int]]) -> "Totals":
        array = np.array(groups, np.int64).reshape(-1, 2)
        samples, num_bytes = array.sum(axis=0).tolist()
        return Totals(samples, num_bytes, groups=array)


class Reader(Contents, ABC):
    """A subclass is a format, and an instance is one file of that format.

    A format declares its `names` and `suffixes`, and implements `count` and `read`. All else has a default. A file is
    either counted and then read in any order, or streamed from front to back.

    A group is a run of records that is stored as a unit, such as a row group of Parquet. A scan is work that reads a
    whole file, for example to find where its records start. Its result is saved in the cache and in manifests.
    """

    names: ClassVar[tuple[str, ...]]
    """The values of a source's `format` that choose this format."""
    suffixes: ClassVar[tuple[str, ...]]
    magics: ClassVar[tuple[bytes, ...]] = ()
    """The bytes that the format's files may start with."""
    holds: ClassVar[Literal["columns", "text", "ids"]] = "columns"
    """What the format's files hold. Files of ids are counted from their headers, and so are never streamed."""
    sidecar_suffixes: ClassVar[tuple[str, ...]] = ()
    """The endings of the files that belong to a data file, such as its index."""
    may_lack_suffix: ClassVar[bool] = False
    """Whether the format's files often have no suffix. Such files are recognised by `magics`."""
    is_headerless: ClassVar[bool] = False
    """Whether any bytes can pass for this format. A file that starts with another format's header is then refused."""
    has_index: ClassVar[bool] = False
    """Whether the format's metadata lists which of a folder's files are data. `claims` must then use only the path."""
    has_versions: ClassVar[bool] = False
    """Whether a source's `revision` may choose among versions of its data."""
    has_footer: ClassVar[bool] = False
    """Whether one small read tells a file's counts, and the statistics of its columns."""
    streams_whole_groups: ClassVar[bool] = False
    """Whether streaming a file keeps a whole group in memory. If so, `stream: true` does not help with large groups."""
    record_overhead: ClassVar[int] = 0
    """The memory that each record of a slice takes beyond its own bytes."""
    reads_runs: ClassVar[bool] = False
    """Whether `read` also takes a part of a group. It may have to decode the records before that part."""
    scan_shape: ClassVar[TypeAdapter[Any]] = TypeAdapter(Any)
    """Validates the saved result of a file's scan, when that result comes from a manifest."""

    vocab_size: int | None = None
    is_cut = False
    """Whether a stored unit of the file was so large that it was cut into several groups.

    Reading a later one of those groups may have to decode the earlier ones again.
    """

    def __init__(self, file: File, settings: ReadSettings) -> None:
        self.file, self.format, self.settings = file, self.names[0], settings
        self.sidecars: list[File] = []
        self.columns = {}

    @classmethod
    def open(cls, file: File, settings: ReadSettings) -> "Reader":
        """Opens a file, and reads no more than its header. A format with several layouts chooses a class here."""
        return cls(file, settings)

    @abstractmethod
    def count(self, scanner: Scanner) -> Totals:
        """Counts the file and chooses its columns. Work that reads all of the file goes through the scanner."""

    @abstractmethod
    def read(self, start: int, stop: int) -> Any:
        """Reads the records from `start` to `stop` of a counted file, in the form that `parse` takes.

        They are one whole group, or any run of records if the file has no groups.
        """

    def stream(self, place: Place, check_cancelled: Check) -> SliceReader:
        """Opens the file at a place, to be read from there to its end."""
        return BatchSliceReader(self, self.batches(place.record), place, check_cancelled)

    def batches(self, record: int) -> Iterator[StoredBatch]:
        """Yields the file's stored batches, starting with the batch that holds this record.

        The boundaries of the batches must not depend on where reading starts. By default the batches are the file's
        groups. A format that is slow to count overrides this method, or `stream`.
        """
        with self.file.naming_errors():
            totals, first = self.count(through_cache(self.file, self.settings)), 0
        assert totals.groups is not None
        assert totals.samples is not None
        self.check_place(record, totals.samples)
        for count, size in totals.groups.tolist():
            if count and first + count > record:
                start, stop = (self.file.size * at // totals.samples for at in (first, first + count))
                yield StoredBatch(first, self.load(first, first + count).loaded, size // count, (start, stop))
            first += count

    def load(self, start: int, stop: int) -> Slice:
        """Calls `read`, and names the file and the record in its errors."""
        try:
            with self.file.naming_errors():
                return Slice(self, start, stop - start, self.read(start, stop))
        except SampleError as error:
            raise self.fault(start + error.index, error.reason) from None

    def read_runs(self, runs: list[range]) -> Any:
        """Reads several runs of a table that has no groups, and joins them. This default needs `read` to give lists."""
        return [record for run in runs for record in self.read(run.start, run.stop)]

    def load_runs(self, numbers: Array) -> Slice:
        """Loads the records with these numbers, which must be sorted, from a table that has no groups."""
        bounds = offsets_of_equal(numbers - np.arange(len(numbers))).tolist()
        runs = [range(int(numbers[start]), int(numbers[stop - 1]) + 1) for start, stop in pairwise(bounds)]
        with self.file.naming_errors():
            return Slice(self, runs[0].start, len(numbers), self.read_runs(runs), numbers=numbers)

    def run_bytes(self) -> int:
        """Gives the size of the least part of a group that is worth reading alone, or 0 if groups are read whole."""
        return 0

    def peek(self, count: int) -> list[dict[str, Any]]:
        """Gives the first records of a file that was opened with `is_peek`."""
        slices, records = self.stream(Place(), lambda: None), list[dict[str, Any]]()
        while len(records) < count and (taken := slices.take(_PEEK_BYTES)):
            parsed = self.parse(taken.loaded[: count - len(records)])
            if isinstance(parsed, pa.Table):
                parsed.validate(full=True)
                parsed = [dict(zip(parsed.column_names, values)) for values in zip(*map(to_values, parsed.columns))]
            records += parsed  # type: ignore[arg-type]
        return records

    def fault(self, record: int, reason: str) -> DataError:
        """Makes the error for a bad record of this file."""
        return record_fault(self.file, record, None, reason)

    def check_place(self, record: int, records: int) -> None:
        """Refuses a state that points beyond the end of this file, which has `records` records."""
        if record > records:
            raise StateError(f"The state points at record {record} of {self.file}, which has only {records}.")

    def shows_nulls(self, column: str) -> bool:
        """Tells whether the file's statistics count a null in a column of single values."""
        return False

    # The methods below judge a file that is not open.

    @classmethod
    def claims(cls, file: File) -> bool:
        """Tells whether a file is of this format, whatever its first bytes are."""
        return False

    @classmethod
    def follow_index(cls, files: list[File], listing: Listing, source: SourceConfig, on_fault: OnFault) -> list[File]:
        """Replaces this format's files among `files` with the data files that the format's own metadata lists."""
        return files

    @classmethod
    def commits_of(cls, file: File, source: SourceConfig) -> Commits:
        """Tells which version of the data a file belongs to. A state keeps that, and a resume reads the same one."""
        return {file.repository: file.commit} if file.commit and file.repository else {}

    @classmethod
    def is_implied_by(cls, source: SourceConfig) -> bool:
        """Tells whether a source's settings choose this format for a file that nothing else identifies."""
        return False

    @classmethod
    def reads_empty(cls, file: File) -> bool:
        """Tells whether an empty file has a meaning in this format. If it has none, the file is ignored."""
        return False

    @classmethod
    def is_surely_data(cls, basename: str) -> bool:
        """Tells whether a file of this name is certainly data, and not a note or metadata with the same suffix."""
        return True

    @classmethod
    def sidecar_names(cls, basename: str) -> list[str]:
        """Gives the names of the files that would belong to a data file, where a suffix does not show that."""
        return []

    @classmethod
    def lost_suffix(cls, sidecar: File, paths: Container[str]) -> str | None:
        """Gives the suffix of a sidecar's data file if that file is missing from `paths`, which are in lower case."""
        return None

    @classmethod
    def scanned_bytes(cls, file: File, source: SourceConfig) -> int:
        """Gives the stored bytes that counting a file has to read, beyond its header or footer."""
        return 0

    @classmethod
    def open_bytes(cls, file: File) -> int:
        """Estimates the memory that a file takes while it is streamed."""
        return 2**23
