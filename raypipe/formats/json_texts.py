"""The texts of JSON records, by Arrow's parser, which makes no Python objects and lets other threads run."""

import pyarrow as pa
import pyarrow.json

_OPEN, _CLOSE = b"{}"
_IS_STRICT = int(pa.__version__.partition(".")[0]) >= 27
"""The parser of pyarrow 25 does not check UTF-8, and crashes on deep nesting."""


def read_texts(records: list[bytes], name: str) -> pa.Table | None:
    """A table of one column. None unless every record is sound, has a string under that name, and is like the first."""
    # No JSON value has an object right after another, so with this check none can reach across two records.
    if not (_IS_STRICT and records and all(record[0] == _OPEN and record[-1] == _CLOSE for record in records)):
        return None
    try:
        # Arrow does not check a field that it ignores, and inferring would make a column for every key of any record.
        schema = _read(records[:1], pa.schema([(name, pa.large_string())]), "infer").schema
        table = _read(records, schema, "error")
    except pa.ArrowException:
        return None
    return table.select([name]) if len(table) == len(records) and not table[name].null_count else None


def _read(records: list[bytes], schema: pa.Schema, other_fields: str) -> pa.Table:
    data = b"\n".join([*records, b""])
    reading = pyarrow.json.ReadOptions(use_threads=False, block_size=len(data))
    parsing = pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior=other_fields)
    return pyarrow.json.read_json(pa.BufferReader(data), reading, parsing)
