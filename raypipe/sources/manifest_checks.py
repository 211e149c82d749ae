"""What a manifest's values must be. Its checksum catches damage, but not the mistakes of another program that wrote it.

Each check raises a `ValueError`.
"""

from typing import Annotated, Any

import numpy as np
import pyarrow as pa
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, TypeAdapter

from raypipe.formats.arrow.headers import Header
from raypipe.formats.records import Kind
from raypipe.formats.registry import format_names
from raypipe.formats.tables import expansion
from raypipe.util.arrays import Array, offsets_of, single_chunk, string_bytes, take_rows

_MOST_BYTES = 2**44
"""No file may have more bytes than this."""
_MOST_EMPTY_DOCUMENTS, _MOST_GROUP_BYTES = 2**24, 2**32
_LONGEST_NAME, _MOST_GENERATIONS = 4096, 2**20

_Size = Annotated[int, Field(ge=0, le=2**62)]


def _check_format(name: str) -> str:
    _require(name in format_names())
    return name


_Format = Annotated[str, AfterValidator(_check_format)]


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")


class _Settings(_Strict, extra="allow"):
    path: list[str]


class _ManifestHeader(_Strict):
    settings: _Settings
    folders: list[str]
    host: str
    examples: list[tuple[str, _Format, Kind, dict[str, str], bool] | None] = []
    contents: dict[str, str] = {}
    stores: list[str | None] = []
    commits: list[Annotated[str, Field(pattern="^[0-9a-f]+$")] | None] = []
    named_since: _Size = 0
    doubts: list[tuple[str, list[str]]] = []
    former_lists: list[str] = []
    """Only a manifest of version 1 has these two."""


class _Layout(_Strict):
    format: _Format
    kind: Kind
    columns: dict[str, str]
    has_labels: bool
    is_cut: bool
    vocab_size: _Size | None
    is_padded: bool


_SIDECARS: TypeAdapter[Any] = TypeAdapter(
    list[tuple[str, _Size, int | None, str | None, str] | tuple[str, _Size, int | None, str | None]],
    config=ConfigDict(strict=True),
)


def read_rows(body: bytes, schema: pa.Schema) -> pa.Table:
    inflated = 0
    for message in pa.ipc.MessageReader.open_stream(body):
        header = Header.parse(message.metadata.to_pybytes())
        inflated += header.inflated_size(message.body, header.buffers)
    _require(inflated <= expansion.inflation_limit(len(body)))
    reader = pa.ipc.open_stream(body)
    _require(reader.schema == schema)
    (table := reader.read_all()).validate(full=True)
    return table


def check_values(header_line: bytes, table: pa.Table) -> None:
    """A column at a time, as there may be millions of files."""
    header = _ManifestHeader.model_validate_json(header_line)
    _require(len(header.folders) == len(header.settings.path))
    _require(all(len(each) in (0, len(header.folders)) for each in (header.stores, header.commits)))
    generations = len(header.examples) or _MOST_GENERATIONS  # The parts of an unfinished job have no examples.
    _require(not any(table[name].null_count for name in ("path", "name", "size", "generation")))
    for name, stop in ("path", len(header.folders)), ("generation", generations), ("size", _MOST_BYTES):
        _require((_numbers(table, name) >= 0) & (_numbers(table, name) < stop))
    _require(table["known_as"].null_count in (0, len(table)) and not table["tag"].null_count)
    for column in "name", "known_as":
        names, offsets = string_bytes(single_chunk(table[column]))
        _require(names.all() and np.diff(offsets).max(initial=0) <= _LONGEST_NAME)
    layouts = {text: _Layout.model_validate_json(text) for text in table["layout"].unique().to_pylist() if text}
    for text in table["sidecars"].drop_null().to_pylist():
        _SIDECARS.validate_json(text)
    if layouts:
        texts = single_chunk(table["layout"]).dictionary_encode(null_encoding="encode")
        kinds = np.array([text in layouts and layouts[text].kind for text in texts.dictionary.to_pylist()], object)
        _check_counts(table, *(mask[texts.indices.to_numpy()] for mask in (kinds.astype(bool), kinds == "chunks")))
    for text in take_rows(table["layout"], np.flatnonzero(_numbers(table, "extreme_id") < 0)).unique().to_pylist():
        _require(text in layouts and "tokens" in layouts[text].columns)


def _check_counts(table: pa.Table, is_shard: Array, is_chunks: Array) -> None:
    size, samples, num_bytes, tokens = (_numbers(table, name) for name in ("size", "samples", "num_bytes", "tokens"))
    _require(~is_shard | (_is_given(table, "num_bytes") & (_is_given(table, "samples") != is_chunks)))
    _require((samples >= 0) & (num_bytes >= 0) & (tokens >= 0) & (~is_chunks | (tokens <= num_bytes)))
    has_groups = _is_given(table, "groups")
    _require(np.where(has_groups, ~is_chunks, (num_bytes <= size) & (samples <= size + _MOST_EMPTY_DOCUMENTS)))
    data, offsets = string_bytes(single_chunk(table["groups"]))
    _require(offsets % 16 == 0)
    counts, sizes = np.frombuffer(data, "<i8").reshape(-1, 2).T
    most = np.maximum(expansion.AT_ONCE_BYTES // expansion.ROW_BYTES, sizes)
    _require((counts >= 0) & (counts <= most) & (sizes >= 0) & (sizes <= _MOST_GROUP_BYTES))
    for each, total in (counts, samples), (sizes, num_bytes):
        _require(~has_groups | (np.diff(offsets_of(each)[offsets // 16]) == total))


def _numbers(table: pa.Table, name: str) -> Array:
    """0 for a null."""
    return table[name].fill_null(0).to_numpy()


def _is_given(table: pa.Table, name: str) -> Array:
    return table[name].is_valid().to_numpy()


def _require(condition: Any) -> None:
    if not np.all(condition):
        raise ValueError("The manifest's values disagree.")
