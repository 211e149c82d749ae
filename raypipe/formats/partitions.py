"""The columns that Hive partitions give: a folder called `lang=en` gives its files' records the column `lang`."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import date, datetime
from typing import Any
from urllib.parse import unquote

from raypipe.storage.files import File

_NULL = "__HIVE_DEFAULT_PARTITION__"
_TYPES: dict[str, tuple[str, Callable[[str], Any]]] = {
    "integer": (r"-?\d{1,18}", int),
    "number": (r"-?\d{1,18}(\.\d+)?", float),
    "bool": (r"true|false", lambda text: text == "true"),
    "date": (r"\d{4}-\d\d-\d\d", date.fromisoformat),
    "time": (r"\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d(\.\d+)?", datetime.fromisoformat),
    "text": (r"(?s).*", str),
}
"""For each type, how its values are spelt and how they are read. A column has the first that fits all its values."""


def partition_texts(file: File) -> dict[str, str | None]:
    """Gives the values that a file's folders spell, by column. The source's own path may name a partition too."""
    pairs = (name.split("=", 1) for name in posixpath.dirname(file.path).split("/") if "=" in name)
    return {unquote(key): None if text in (_NULL, "") else unquote(text) for key, text in pairs}


def find_partition_types(files: Iterable[File]) -> dict[str, str]:
    """Looks at every folder, so that a column has one type in all of them."""
    texts = defaultdict[str, set[str | None]](set)
    for file in {posixpath.dirname(file.path): file for file in files}.values():
        for name, text in partition_texts(file).items():
            texts[name].add(text)
    return {name: next(kind for kind in _TYPES if _all_fit(its, kind)) for name, its in texts.items()}


def partition_value(file: File, name: str, kind: str) -> Any:
    text = partition_texts(file).get(name)
    return None if text is None else _TYPES[kind][1](text)


def _all_fit(texts: set[str | None], kind: str) -> bool:
    pattern, read = _TYPES[kind]
    with suppress(ValueError):  # A date such as 2024-13-01 has the right shape.
        return all(text is None or (re.fullmatch(pattern, text, re.ASCII) and read(text) is not None) for text in texts)
    return False
