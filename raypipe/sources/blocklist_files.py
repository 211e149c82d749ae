"""Reading the entries of a blocklist from JSON Lines or Parquet. There may be many millions, so they stay in Arrow."""

import codecs
import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from raypipe.config.blocklist import RECORD_BITS, read_entry
from raypipe.errors import ConfigError, printable
from raypipe.storage.compression import find_codec, open_stream
from raypipe.storage.files import File

_SCHEMA = pa.schema({"file": pa.string(), "record": pa.int64()})
_CHUNK_BYTES, _BATCH_ROWS = 2**24, 2**20


def as_table(entries: Iterable[dict[str, Any]]) -> pa.Table:
    """A record of null stands for the whole file."""
    return pa.Table.from_pylist(list(entries), _SCHEMA)


def read_entries(file: File) -> Iterator[pa.Table]:
    with file.naming_errors():
        yield from _read_parquet(file) if file.head(4) == b"PAR1" else _read_lines(file)


def _read_parquet(file: File) -> Iterator[pa.Table]:
    import pyarrow.parquet as pq

    with file.open() as opened:
        names, before = pq.read_schema(opened.handle).names, 0
        stored = pq.ParquetFile(opened.handle, read_dictionary=["file"] if "file" in names else None)
        columns = _SCHEMA.names if set(_SCHEMA.names) <= set(names) else None
        for batch in stored.iter_batches(_BATCH_ROWS, columns=columns):
            table = pa.table(batch)
            if columns and _is_sound(table):
                yield table
            else:
                yield as_table(_read_one(row, file, f"row {n}") for n, row in enumerate(table.to_pylist(), before))
            before += len(table)


def _read_lines(file: File) -> Iterator[pa.Table]:
    with open_stream(file, find_codec(file)) as stream:
        before = 0
        while chunk := stream.read(_CHUNK_BYTES).removeprefix(codecs.BOM_UTF8) + stream.readline():
            yield from _parse(chunk, file, before)
            before += chunk.count(b"\n")


def _parse(chunk: bytes, file: File, before: int) -> list[pa.Table]:
    """Arrow reads the entries that have a record. Any other line is read alone, which tells what is wrong with it."""
    from pyarrow import json as arrow_json

    table, options = None, arrow_json.ParseOptions(_SCHEMA, unexpected_field_behavior="ignore")
    with suppress(pa.ArrowInvalid):
        table = arrow_json.read_json(pa.py_buffer(chunk), parse_options=options)
    is_sound = table is not None and _is_sound(table)
    if table is not None and is_sound and not table["record"].null_count:
        return [table]
    lines = [(number, line) for number, line in enumerate(chunk.split(b"\n"), before + 1) if line.strip()]
    read = []
    if table is not None and is_sound and len(table) == len(lines):
        read = [table.drop_null()]
        lines = [lines[row] for row in pc.indices_nonzero(table["record"].is_null()).to_pylist()]
    return [*read, as_table(_read_one(line, file, f"line {number}") for number, line in lines)]


def _is_sound(table: pa.Table) -> bool:
    files, records = table["file"], table["record"]
    text = files.type.value_type if pa.types.is_dictionary(files.type) else files.type
    if files.null_count or text not in (pa.string(), pa.large_string()) or not pa.types.is_integer(records.type):
        return False
    return all(0 <= (bound or 0) < 2**RECORD_BITS for bound in pc.min_max(records).as_py().values())


def _read_one(entry: Any, file: File, place: str) -> dict[str, Any]:
    try:
        return read_entry(json.loads(entry.decode()) if isinstance(entry, bytes) else entry)
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError):
        cause = f'{entry[:80].decode(errors="replace")!r} is no JSON in UTF-8, such as {{"file": "a.txt", "record": 7}}'
    except ValueError as error:
        cause = str(error)
    raise ConfigError(f"The blocklist {file} has a fault in {place}: {printable(cause)}.")
