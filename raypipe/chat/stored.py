"""The values of records, which are often stored as text."""

import ast
import json
import re
from collections.abc import Iterator
from typing import Any

from pydantic_core import from_json

from raypipe.chat.unusable import unusable
from raypipe.errors import SampleError

_MISSING_COMMA = re.compile(r"\}\r?\n \{")
"""NumPy prints the objects of an array on lines of their own, with no commas."""


def parse_json(text: str | None) -> Any:
    """A list of objects may also be spelt as Python prints it, which is how pandas writes one to CSV."""
    if not text:
        return None
    try:
        return from_json(text)
    except (ValueError, TypeError):  # Python's parser is slower, but takes lone surrogates and deep nesting too.
        pass
    try:
        return json.loads(text)
    except ValueError as error:
        if text.startswith(("[{", "{'")):
            try:
                return json.loads(json.dumps(ast.literal_eval(_MISSING_COMMA.sub("}, {", text))))
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                pass
        raise unusable(f"holds text that is not JSON where a list or an object belongs: {error}") from None


def decoded(value: Any) -> Any:
    """The value of a string that holds JSON, and anything else as it is."""
    try:
        return parse_json(value) if value and isinstance(value, str) else value
    except SampleError:
        return value


def listed(value: Any) -> list[Any]:
    """A list, from a list or one item. Either may be JSON text."""
    value = value and decoded(value)
    return list(map(decoded, value if isinstance(value, list) else [value])) if value else []


def first_of(mapping: dict[str, Any], *keys: str) -> Any:
    """The value of the first of these keys that is not null."""
    return next((mapping[key] for key in keys if mapping.get(key) is not None), None)


def strings_in(value: Any) -> Iterator[str]:
    """Every string in a nested value that is not blank, stripped. Keys and the types of parts are not among them."""
    if isinstance(value, str):
        if stripped := value.strip():
            yield stripped
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from strings_in(item) if key != "type" else ()
    elif isinstance(value, list):
        for item in value:
            yield from strings_in(item)
