"""Holes, which stand for the texts and the data of a chat while a stencil is made.

A hole stands for a text with no white space at its ends. `LEADING` and `TRAILING` stand for whatever white space lies
around that text. They are white space themselves, so code that strips a content strips them too.
"""

import re
from functools import cache
from typing import Any

START, END, LEADING, TRAILING = "\ufdd6\ufdd7\u1680\u205f"
HOLE = re.compile(rf"{LEADING}?{START}zq(\d+)[a-z]+(?::(\d+))?{END}{TRAILING}?")
"""Matches a hole. The groups are the number of the value that fills it, and the number of its style of JSON."""
WHITE_SPACE = "".join(filter(str.isspace, map(chr, range(0x3001))))
NAME = "name"
"""The kind of hole for the names and ids of calls. Two such holes are equal exactly if their values are."""


@cache
def bare_hole(number: int, kind: str = "text") -> str:
    """Spells a hole as one word, so that the check that nothing of a record vanishes finds it like any other word."""
    return f"{START}zq{number}{kind}{END}"


@cache
def hole(number: int) -> str:
    return f"{LEADING}{bare_hole(number)}{TRAILING}"


def data_hole(number: int, kind: type) -> dict[str, str]:
    """Gives a hole for a number, or for a list or an object that is not empty. JSON text fills such a hole."""
    return {START + kind.__name__: bare_hole(number)}


def spells_hole(value: Any) -> bool:
    """Tells whether real data has any of the characters that holes are made of."""
    text = ascii(value)
    return any(ascii(character)[1:-1] in text for character in (START, END, LEADING, TRAILING))


def split_at_holes(text: str) -> list[str]:
    """Gives the texts before, between and after the holes."""
    return HOLE.split(text)[:: HOLE.groups + 1]
