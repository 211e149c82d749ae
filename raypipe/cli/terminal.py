"""Printing. All output passes through here, so that nothing in the data can act as markup or as an escape."""

import io
import json
import math
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass
from typing import Any

import yaml
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from raypipe.errors import printable


@dataclass(frozen=True)
class Styled:
    text: str
    style: str


@dataclass(frozen=True)
class Grid:
    rows: list[list[str]]
    header: list[str] | None = None


Output = Iterable[str | Styled | Grid]


def present(result: Any, view: Callable[[Any], Output], as_json: bool) -> None:
    if as_json:
        print(json.dumps(asdict(result), indent=2), flush=True)  # In ASCII, with all else escaped.
    else:
        print_all(view(result))


def print_all(output: Output) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    console = Console(soft_wrap=True)
    for item in output:
        for line in _align(item) if isinstance(item, Grid) else [item]:
            text, style = (line, "") if isinstance(line, str) else (line.text, line.style)
            console.print(Text(printable(text), style))


def _align(table: Grid) -> Iterator[Styled]:
    rows = [[printable(cell) for cell in row] for row in filter(None, [table.header, *table.rows])]
    widths = [max(map(cell_len, column)) for column in zip(*rows)]
    for number, row in enumerate(rows):
        line = "  ".join(cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths))
        yield Styled(line.rstrip(), "bold" if table.header and not number else "")


def as_yaml(settings: dict[str, Any]) -> str:
    """YAML's own escapes serve for what cannot be printed, so that what is on the screen can be pasted."""
    is_printable = json.dumps(settings, ensure_ascii=False).isprintable()
    return yaml.safe_dump(settings, sort_keys=False, allow_unicode=is_printable, width=math.inf)
