"""Python values, as JSON and CSV give them, to the columns of a table."""

import json
from typing import Any

import pyarrow as pa

from raypipe.errors import DoubtError, SampleError
from raypipe.formats.strings import is_string
from raypipe.formats.tables.id_lists import holds_integers
from raypipe.formats.tables.roles import CONTEXT_COLUMNS, LABEL_COLUMNS, SYSTEM_COLUMNS, TEXT_LIST, TURN_ROLES, Roles
from raypipe.util.arrays import string_array

_dump = json.JSONEncoder(default=str).encode


def look_up(record: Any, path: str) -> Any:
    """The value at a dotted path, or None. A key that itself holds dots is found too."""
    if not isinstance(record, dict):
        return None
    if path in record or "." not in path:
        return record.get(path)
    key = next((key for key in record if path.startswith(f"{key}.")), None)
    return None if key is None else look_up(record[key], path[len(key) + 1 :])


def to_column(roles: Roles, role: str, values: list[Any]) -> pa.ChunkedArray:
    if role in roles.extra or role == "input":
        values = [None if value != value else value for value in values]  # pandas writes NaN for a missing value.
    if role in roles.extra and role in (*SYSTEM_COLUMNS, *CONTEXT_COLUMNS, "instruction"):
        values = [_as_text(value, role, index) for index, value in enumerate(values)]
    if roles.is_json(role):
        # A string is JSON text already, except where it is a turn of a chat or a label.
        as_it_is = type(None) if role in (*TURN_ROLES, *LABEL_COLUMNS, TEXT_LIST) else str | None
        values = [value if isinstance(value, as_it_is) else _to_json(value) for value in values]
    if "mask" in role:
        values = [
            [int(bit) if isinstance(bit, bool) else bit for bit in v] if isinstance(v, list) else v for v in values
        ]
    column = _convert(roles, role, values)
    if column is None:
        index = next((index for index, value in enumerate(values) if _convert(roles, role, [value]) is None), 0)
        wanted = type_fault(roles, role, pa.float64())
        raise SampleError(
            index, f"has {values[index]!r:.60} under {roles.columns[role]!r}, but `{role}` needs {wanted}."
        )
    return column


def _to_json(value: Any) -> str:
    """Labels are mostly integers, for which setting up `json` would take longer than reading the whole record."""
    return str(value) if type(value) is int else _dump(value)


def _as_text(value: Any, name: str, index: int) -> str | None:
    """A text that joins the prompt. It may be a list of texts or of text parts, as with Bedrock and Gemini."""
    if isinstance(value, str | None):
        return value
    if isinstance(value, list):
        return "\n\n".join(filter(None, (_as_text(item, name, index) for item in value)))
    if isinstance(value, int | float):
        return None if isinstance(value, bool) else str(value)
    if isinstance(value, dict):
        for key in filter(value.get, ("text", "parts", "content")):
            return _as_text(value[key], name, index)
        if name == "system" or not any(value.values()):  # An object under `system` describes something else.
            return None
    raise DoubtError(index, f"has {value!r:.60} under {name!r}, which is no text to join its prompt.", ignore=[name])


def type_fault(roles: Roles, role: str, datatype: pa.DataType) -> str | None:
    """Tells what the role needs, if this type cannot serve it."""
    if roles.kind == "tokens":
        return None if holds_integers(role, datatype) else "lists of integers"
    if pa.types.is_null(datatype) or is_string(datatype) or role in LABEL_COLUMNS:
        return None
    if roles.is_json(role):
        return None if pa.types.is_nested(datatype) else "lists of objects, or JSON text"
    return "strings"


def _convert(roles: Roles, role: str, values: list[Any]) -> pa.ChunkedArray | None:
    is_text = roles.kind != "tokens" and set(map(type, values)) <= {str, type(None)}
    try:
        column = pa.chunked_array([string_array(values) if is_text else values])
    except (pa.ArrowException, OverflowError):
        return None
    except UnicodeEncodeError as error:
        raise SampleError(values.index(error.object), "has a lone surrogate. Replace that, as with U+FFFD.") from None
    return None if type_fault(roles, role, column.type) else column
