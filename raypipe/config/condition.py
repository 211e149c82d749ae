"""Checking a `where` condition. DuckDB parses it, and here only its tree is looked at."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any

Path = tuple[str, ...]
"""A column, and the fields within it."""

_EXPRESSIONS = {"BETWEEN", "CASE", "CAST", "COLLATE", "COMPARISON", "CONJUNCTION", "CONSTANT", "FUNCTION", "OPERATOR"}
_EXPRESSIONS |= {"TYPE"}  # DuckDB 2 parses the type of a cast as an expression.
_CLOCK_OR_SESSION = re.compile(
    r"(get_)?current_\w+|local(time|timestamp)|now|today|age|transaction_timestamp|txid_current|getvariable|getenv"
    r"|version|(next|curr|set)val|in_search_path|pg_\w+|session_user"
)
"""These functions read the clock or the session. DuckDB's own list marks few of them, as they do not change within a
query.
"""
_CLOCK_WORDS = {"current_date", "current_time", "current_timestamp", "localtime", "localtimestamp"}
"""DuckDB parses these words as columns."""
_SIDES = "left", "right", "input", "lower", "upper"
_ONE_CONDITION = "it should be one SQL condition, such as score >= 3"


def connect() -> Any:
    """A connection for one thread, which can reach no file, network or Python variable."""
    return _database().cursor()


@cache
def _database() -> Any:
    import duckdb

    closed = "enable_external_access", "autoinstall_known_extensions", "autoload_known_extensions"
    database = duckdb.connect(config=dict.fromkeys([*closed, "python_enable_replacements"], False) | {"threads": 1})
    database.execute("SET GLOBAL TimeZone = 'UTC'")  # Or nodes in other zones would keep other records.
    with suppress(duckdb.CatalogException):  # DuckDB 1 has no such setting, and always gives null.
        database.execute("SET GLOBAL error_on_division_by_zero = false")
    return database


def check_condition(text: str) -> str:
    """A `ValueError` says what is wrong with it."""
    _parse(f"({text}\n)")
    for node in _walk(_parse(text), set()):
        if node["class"] == "COLUMN_REF":
            if node["column_names"][0].lower() in _CLOCK_WORDS:
                raise ValueError(f"{node['column_names'][0]} is the clock, so ranks and resumes would disagree")
        elif node["class"] not in _EXPRESSIONS:
            raise ValueError(
                "it may only look at one record's columns: not at a file, a query or other records. "
                "For a value in a list, write 'a' IN tags"
            )
        elif node["class"] == "FUNCTION":
            _check_function(node["function_name"].lower(), node.get("schema"))
    return text


@lru_cache(256)
def paths_of(text: str) -> tuple[Path, ...]:
    """Gives the columns that a condition reads, without any that lies within another."""
    paths = {tuple(node["column_names"]): None for node in _walk(_parse(text), set()) if node["class"] == "COLUMN_REF"}
    return tuple(path for path in paths if not any(path[:depth] in paths for depth in range(1, len(path))))


@lru_cache(256)
def keys_of(text: str) -> frozenset[str]:
    """Gives the keys that a condition looks up within a value, as in `meta['language']` or `turns[1].role`."""
    keys = set()
    for node in _expressions(_parse(text)):
        if node["type"] in ("ARRAY_EXTRACT", "STRUCT_EXTRACT") and (key := _string_in(node["children"][-1])):
            keys.add(key)
        keys.update(node.get("column_names", [])[1:])
    return frozenset(keys)


def compared_with_text(text: str) -> set[Path]:
    found = set()
    for node in _expressions(_parse(text)):
        if node["type"].startswith("COMPARE_"):
            sides = node.get("children") or [node[side] for side in _SIDES if side in node]
            if any(_string_in(side) is not None for side in sides):
                found |= {tuple(side["column_names"]) for side in sides if side["class"] == "COLUMN_REF"}
    return found


def _string_in(node: dict[str, Any]) -> str | None:
    """DuckDB 2 has `literal`, and earlier versions `value`."""
    literal, value = node.get("literal", {}), node.get("value", {})
    if literal.get("kind") == "STRING":
        return literal.get("text", "")
    return value.get("value", "") if value.get("type", {}).get("id") == "VARCHAR" else None


def _expressions(tree: Any) -> Iterator[dict[str, Any]]:
    if isinstance(tree, dict) and "class" in tree:
        yield tree
    for child in tree.values() if isinstance(tree, dict) else tree if isinstance(tree, list) else ():
        yield from _expressions(child)


def _parse(text: str) -> Any:
    def select(what: str) -> Any:
        query = "SELECT json_serialize_sql(?, skip_null := true, skip_empty := true)"
        with connect() as connection:
            return json.loads(connection.execute(query, [f"SELECT {what}"]).fetchone()[0])

    if (tree := select(text))["error"]:
        is_syntax = tree["error_type"] == "parser"
        raise ValueError(f"{_ONE_CONDITION} ({tree['error_message'].rstrip('.')})" if is_syntax else _ONE_CONDITION)
    (statement, *others), bare = tree["statements"], select("1")["statements"][0]["node"]
    node = statement["node"]
    if others or node.keys() != bare.keys() or node["from_table"]["type"] != "EMPTY" or len(node["select_list"]) > 1:
        raise ValueError(_ONE_CONDITION)
    return node["select_list"][0]


def _walk(tree: Any, bound: set[str]) -> Iterator[dict[str, Any]]:
    """Gives every expression but lambdas and their parameters, which are `bound`."""
    if isinstance(tree, dict) and tree.get("class") == "LAMBDA":
        left = list(_walk(tree["lhs"], bound))
        if tree["expr"]["class"] == "CONSTANT":  # The same arrow takes a key of JSON.
            yield from left
        else:
            names = {node["column_names"][0] for node in left if node["class"] == "COLUMN_REF"}
            yield from (node for node in left if node["class"] != "COLUMN_REF")
            yield from _walk(tree["expr"], bound | names)
    elif isinstance(tree, dict | list):
        if "class" in tree and isinstance(tree, dict) and tree.get("column_names", [None])[0] not in bound:
            yield tree
        for child in tree.values() if isinstance(tree, dict) else tree:
            yield from _walk(child, bound)


def _check_function(name: str, schema: str | None) -> None:
    if schema not in (None, "main"):
        raise ValueError(f"{schema}.{name}() should be written {name}({schema})")
    if _varies(name):
        raise ValueError(
            f"{name}() depends on chance, the clock or the session, so ranks and resumes would disagree. "
            "For a random share, set fraction"
        )
    kinds = {kind for kind, *_ in _functions().get(name, [])}
    if name == "unnest" or (kinds and not kinds & {"scalar", "macro"}):
        raise ValueError(f"{name}() reads files or other records, and it may only look at one record's columns")


def _varies(name: str, seen: tuple[str, ...] = ("error",)) -> bool:
    """A macro varies if any function in its definition does."""
    return name not in seen and (
        bool(_CLOCK_OR_SESSION.fullmatch(name))
        or any(
            stability == "VOLATILE" or any(_varies(word, (*seen, name)) for word in re.findall(r"\w+", macro or ""))
            for _, stability, macro in _functions().get(name, [])
        )
    )


@cache
def _functions() -> dict[str, list[tuple[str, str | None, str | None]]]:
    found: dict[str, list[Any]] = {}
    with connect() as connection:
        query = "SELECT function_name, function_type, stability, lower(macro_definition) FROM duckdb_functions()"
        for name, *rest in connection.execute(query).fetchall():
            found.setdefault(name, []).append(rest)
    return found
