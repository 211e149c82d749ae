"""Mosaic's MDS shards, plain or compressed.

A shard is its number of samples, the offset of each sample and of their end, a JSON description of the columns, and the
samples. A sample is the sizes of its values that vary in size, and then all of its values. Those numbers are uint32.
"""

import json
import posixpath
import re
import struct
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from functools import partial
from io import BufferedReader
from itertools import pairwise
from pathlib import PurePosixPath
from typing import Any

import numpy as np
from pydantic import BaseModel, NonNegativeInt, ValidationError

from raypipe.config import SourceConfig
from raypipe.errors import OnFault, SampleError, UnclearError, printable
from raypipe.formats.reader import Reader, Totals
from raypipe.formats.scans import Scanner
from raypipe.formats.slices import StoredBatch
from raypipe.formats.tables.dicts import DictTable
from raypipe.formats.tables.expansion import inflation_limit
from raypipe.formats.tables.finder import COLUMN_RECORDS
from raypipe.formats.tables.roles import Shape, choose_roles, named_columns
from raypipe.storage.compression import SUFFIXES, find_codec, open_stream
from raypipe.storage.files import File
from raypipe.storage.listing import Listing
from raypipe.storage.names import is_compressed, suffix_of
from raypipe.util import order_constants
from raypipe.util.arrays import Array

_INDEX_NAME = "index.json"
_SHARD_NAME = re.compile(rf"\.mds({SUFFIXES}|\.br|\.snappy)?$", re.IGNORECASE)
_UNREAD_CODEC = "is compressed in a way that is not read. Write the shards again with zstd"
_HEADER_BYTES, _BATCH_BYTES = 2**16, 2**20
_DTYPES = {8: "uint8", 9: "int8", 16: "uint16", 17: "int16", 18: "float16", 32: "uint32", 33: "int32", 34: "float32"}
_DTYPES |= {64: "uint64", 65: "int64", 66: "float64"}
"""The types of numbers, by the code with which an array starts if its encoding names none."""
_DECODERS: dict[str, Callable[[bytes], Any]] = {
    "str": bytes.decode,
    "json": json.loads,
    "str_int": int,
    "str_float": float,
    "str_decimal": float,
}


class _Columns(BaseModel):
    column_names: list[str]
    column_encodings: list[str]
    column_sizes: list[NonNegativeInt | None]


class _IndexedFile(BaseModel):
    basename: str


class _IndexedShard(BaseModel):
    raw_data: _IndexedFile
    zip_data: _IndexedFile | None = None


class _Index(BaseModel):
    shards: list[_IndexedShard]


class MdsReader(Reader, DictTable):
    names = ("mds",)
    suffixes = (".mds",)
    has_index = reads_runs = True

    @classmethod
    def claims(cls, file: File) -> bool:
        """A shard starts with a count, which may be another format's magic."""
        return suffix_of(file.name) in cls.suffixes

    @classmethod
    def follow_index(cls, files: list[File], listing: Listing, source: SourceConfig, on_fault: OnFault) -> list[File]:
        """Keeps the shards that an index lists, and each in one form. A glob with a suffix chooses its own."""
        wanted = {file.path: file for file in files if _SHARD_NAME.search(file.path)}
        if not wanted or suffix_of(listing.pattern):
            return files
        stored, listed, covered = {file.path: file for file in listing.files}, set[str](), set[str]()
        for index, forms in _read_indexes(listing.files, set(map(posixpath.dirname, wanted))):
            covered.add(posixpath.dirname(forms[0]))
            if readable := [path for path in forms if path in stored and cls.claims(stored[path])]:
                listed.update([path for path in readable if path in wanted][:1])
            else:
                lack = _UNREAD_CODEC if forms[0] in stored else "does not exist"
                on_fault(index.fault(f"lists {printable(forms[0])}, which {lack}."), index.scheme + forms[0])
        if bare := [file for path, file in wanted.items() if posixpath.dirname(path) not in covered]:
            raise bare[0].fault(
                f"has no {_INDEX_NAME} beside it, so its writer may not have finished. To read the shards that are "
                "there, name them with a glob that ends in their suffix, such as *.mds or *.mds.zstd."
            )
        return [file for file in files if file.path in listed or file.path not in wanted]

    def count(self, scanner: Scanner) -> Totals:
        """Any run of a plain shard can be read. A compressed one is decoded from its start."""
        offsets = self._read_header()
        samples, size = len(offsets) - 1, int(offsets[-1] - offsets[0])
        if not self._codec:
            return Totals(samples, size)
        self.is_cut = size > order_constants.UNCUT_BYTES
        cuts = _cut(offsets, order_constants.CUT_PIECE_BYTES) if self.is_cut else [0, samples]
        return Totals.of_groups([(stop - start, int(offsets[stop] - offsets[start])) for start, stop in pairwise(cuts)])

    def read(self, start: int, stop: int) -> list[bytes]:
        if self._codec:
            with self._open() as stream:
                offsets = self._read_offsets(stream)[start : stop + 1]
            with self._open(int(offsets[0]), _BATCH_BYTES) as stream:
                return self._read_samples(stream, offsets)
        offsets = np.frombuffer(self.file.read_at(4 + 4 * start, 4 * (stop - start + 1)), "<u4").tolist()
        data = self.file.read_at(offsets[0], offsets[-1] - offsets[0])
        return [data[first - offsets[0] : last - offsets[0]] for first, last in pairwise(offsets)]

    def batches(self, record: int) -> Iterator[StoredBatch]:
        offsets = self._read_header()
        samples, end = len(offsets) - 1, int(offsets[-1])
        self.check_place(record, samples)
        record_bytes, offsets = int(end - offsets[0]) // max(samples, 1), offsets[record:]
        with self._open(int(offsets[0]), _BATCH_BYTES) as stream:
            for start, stop in pairwise(_cut(offsets, _BATCH_BYTES)):
                first, last = (self.file.size * int(offsets[at]) // end for at in (start, stop))
                records = self._read_samples(stream, offsets[start : stop + 1])
                yield StoredBatch(record + start, records, record_bytes, (first, last))

    def parse(self, samples: list[bytes]) -> list[dict[str, Any]]:
        read = self.roles.columns.values() if self.kind == "tokens" else ()
        decoders = [
            _find_decoder(encoding, self.settings.source.dtype if name in read else None)
            for name, encoding in zip(self._columns.column_names, self._columns.column_encodings)
        ]
        return self._decode(samples, decoders)

    def _decode(self, samples: list[bytes], decoders: list[Callable[[bytes], Any]]) -> list[dict[str, Any]]:
        names, fixed = self._columns.column_names, self._columns.column_sizes
        head, records = struct.Struct(f"<{fixed.count(None)}I"), list[dict[str, Any]]()
        try:
            for sample in samples:
                sizes, at, record = iter(head.unpack_from(sample)), head.size, {}
                for name, size, decode in zip(names, fixed, decoders):
                    record[name] = decode(sample[at : (at := at + (next(sizes) if size is None else size))])
                if at != len(sample):
                    raise ValueError(f"its values should take {at} bytes, but it has {len(sample)}")
                records.append(record)
        except (ValueError, LookupError, RecursionError, struct.error) as error:
            raise SampleError(len(records), f"cannot be decoded: {printable(str(error))}.") from None
        return records

    def _open(self, offset: int = 0, buffer_bytes: int = _HEADER_BYTES) -> AbstractContextManager[BufferedReader]:
        return open_stream(self.file, self._codec, offset, buffer_bytes)

    def _read_header(self) -> Array:
        """Chooses the columns, and gives the samples' offsets."""
        # A plain shard of 35,615 samples starts with gzip's magic, so the name has the first word.
        self._codec = find_codec(self.file) if is_compressed(self.file.name) else None
        with self._open() as stream:
            offsets = self._read_offsets(stream)
            try:
                self._columns = _Columns.model_validate_json(stream.read(offsets[0] - 4 - 4 * len(offsets)))
            except ValidationError:
                raise self.file.fault("is damaged, or is no MDS shard: it does not describe its columns.") from None
            if len(set(map(len, dict(self._columns).values()))) > 1:
                raise self.file.fault("is damaged: it has not one encoding and one size for each of its columns.")
            has_json = "json" in self._columns.column_encodings
            count = min(COLUMN_RECORDS, *_cut(offsets, _BATCH_BYTES)[1:2], len(offsets) - 1) if has_json else 0
            self._choose_columns(self._read_samples(stream, offsets[: count + 1]), has_records=len(offsets) > 1)
        return offsets

    def _read_offsets(self, stream: BufferedReader) -> Array:
        most = inflation_limit(self.file.size) if self._codec else self.file.size
        size = 4 * (int.from_bytes(stream.read(4), "little") + 1)
        if size < most and len(table := stream.read(size)) == size:
            offsets = np.frombuffer(table, "<u4").astype(np.int64)
            fits = offsets[-1] <= most if self._codec else offsets[-1] == most
            if fits and offsets[0] >= 4 + size and (np.diff(offsets) >= 0).all():
                return offsets
        raise self.file.fault("is truncated or damaged, or is no MDS shard: its samples' offsets do not fit its size.")

    def _read_samples(self, stream: BufferedReader, offsets: Array) -> list[bytes]:
        samples = list(map(stream.read, np.diff(offsets).tolist()))
        if sum(map(len, samples)) < offsets[-1] - offsets[0]:
            raise self.file.fault("is truncated: it ends before its last sample.")
        return samples

    def _choose_columns(self, first_samples: list[bytes], has_records: bool) -> None:
        encodings, source = dict(zip(self._columns.column_names, self._columns.column_encodings)), self.settings.source
        lists = ("ndarray", "bytes") if source.dtype else ("ndarray",)
        present: dict[str, Shape] = {
            name: "list" if its.startswith(lists) else "scalar" for name, its in encodings.items()
        }
        decoders = [_find_decoder(encoding, None) for encoding in encodings.values()]
        for sample in first_samples:  # Only its values show the shape of a column of JSON.
            with suppress(SampleError):
                self.note_columns(self._decode([sample], decoders)[0], present)
        is_unclear = not (named_columns(source) or choose_roles(source, present))
        if is_unclear and encodings.get("tokens", "").startswith(("ndarray", "bytes")):  # LLM Foundry's name for ids.
            self.settings = replace(self.settings, source=source.model_copy(update={"tokens": "tokens"}))
        self.use_columns(present, has_records)
        self._check_encodings(encodings)

    def _check_encodings(self, encodings: Mapping[str, str]) -> None:
        for name in filter(encodings.__contains__, self.columns.values()):
            if encodings[name] == "bytes" and self.kind == "tokens" and not self.settings.source.dtype:
                raise UnclearError(
                    f"{self.file} stores {name!r} as bytes, which do not show the type of their ids. Set it on the "
                    "source, as in `dtype: int64` for the shards of LLM Foundry.",
                    dtype="int64",
                )
            if encodings[name] != "bytes" and _find_decoder(encodings[name], None) is bytes:
                reason = f"stores {name!r} as {printable(encodings[name]):.60}, which is never loaded"
                raise self.file.fault(f"{reason}. Write it as str, json or ndarray.")


def _read_indexes(files: list[File], folders: set[str]) -> Iterator[tuple[File, list[str]]]:
    """Gives the paths that each shard may have, by the indexes in these folders, and by merged ones above them.

    The compressed form comes first, as a cache may drop the other.
    """
    above = {str(parent) for folder in folders for parent in PurePosixPath(folder).parents}
    for index in [file for file in files if file.basename == _INDEX_NAME]:
        folder = posixpath.dirname(index.path)
        try:
            is_relevant = folder in folders or str(PurePosixPath(folder)) in above
            shards = _Index.model_validate_json(index.head(index.size)).shards if is_relevant else []
        except ValidationError:
            if folder in folders:
                raise index.fault("is damaged, or is no index of MDS shards.") from None
            continue
        for shard in shards:
            yield index, [f"{folder}/{form.basename}" for form in (shard.zip_data, shard.raw_data) if form]


def _cut(offsets: Array, size: int) -> list[int]:
    """Gives the bounds of runs of samples that have about this size."""
    starts = offsets.searchsorted(np.arange(offsets[0], offsets[-1], size))
    return np.unique([0, *starts, len(offsets) - 1]).tolist()


def _find_decoder(encoding: str, id_dtype: str | None) -> Callable[[bytes], Any]:
    """Images and pickles stay bytes."""
    kind, dtype, shape = [*encoding.split(":"), "", ""][:3]
    if kind == "ndarray" and dtype in ("", *_DTYPES.values()):
        return partial(_decode_array, dtype, shape)
    if kind == "bytes" and id_dtype:
        return partial(np.frombuffer, dtype=id_dtype)
    if (number := "int64" if kind == "int" else kind) in _DTYPES.values():
        return lambda data: np.frombuffer(data, number).item()
    return _DECODERS.get(kind, bytes)


def _decode_array(dtype: str, shape: str, data: bytes) -> Array | list[Any]:
    """What the encoding leaves open precedes the values: their type, and then their axes' number, width and lengths."""
    at = 0
    if not dtype:
        dtype, at = _DTYPES[data[0]], 1
    if shape:
        lengths = list(map(int, shape.split(",")))
    else:
        axes, width = data[at] >> 2, 1 << (data[at] & 3)
        lengths, at = np.frombuffer(data, f"<u{width}", axes, at + 1).tolist(), at + 1 + axes * width
    array = np.frombuffer(data[at:], dtype).reshape(lengths)
    return array if array.ndim == 1 else array.tolist()
