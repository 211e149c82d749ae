"""Holes, which stand for the texts and the data of a chat while a stencil is made.

A hole stands for a text with no white space at its ends. `LEADING` and `TRAILING` stand for whatever white space lies
around that text. They are white space themselves, so code that strips a content strips them too.
"""

import re
from functools import cache
from typing import Any

START, END, LEADING, TRAILING = "\ufdd6\ufdd7\u1680\u205f"
HOLE = re.compile(rf"{LEADING}?{START}zq(\d+)[a-z]+(?::(\d+))?{END}{TRAILING}?")
"""Its groups are the number of the value that fills it, and of the style of JSON that the value is printed in."""
WHITE_SPACE = "".join(filter(str.isspace, map(chr, range(0x3001))))
NAME = "name"
"""The kind of hole for the names and ids of calls. Two such holes are equal exactly if their values are."""


@cache
def bare_hole(number: int, kind: str = "text") -> str:
    """A hole is one word, so the check that nothing vanishes looks for it as for any other."""
    return f"{START}zq{number}{kind}{END}"


@cache
def hole(number: int) -> str:
    return f"{LEADING}{bare_hole(number)}{TRAILING}"


def data_hole(number: int, kind: type) -> dict[str, str]:
    """Stands for a number, or for a list or an object that is not empty. Its value is the JSON text of that."""
    return {START + kind.__name__: bare_hole(number)}


def spells_hole(value: Any) -> bool:
    """Whether real data has any of the characters that holes are made of."""
    text = ascii(value)
    return any(ascii(character)[1:-1] in text for character in (START, END, LEADING, TRAILING))


def split_at_holes(text: str) -> list[str]:
    """Gives the texts before, between and after the holes."""
    return HOLE.split(text)[:: HOLE.groups + 1]
