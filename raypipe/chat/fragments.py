"""Rendered chats as runs of text and control tokens, each of which is trained or not as a whole."""

import re
from collections.abc import Mapping, Sequence
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from raypipe.chat.holes import END, LEADING, START, TRAILING
from raypipe.chat.template import CLOSE, OPEN, Span
from raypipe.util.arrays import Array, string_array

TEXT = -1
"""In place of a control token's id."""
_MARKERS = re.compile(rf"({OPEN}\d+{CLOSE}|{LEADING}?{START}[\w:]+{END}{TRAILING}?)")

Fragment = tuple[str, int, bool]
"""Its text, its id and whether it is trained. Only a control token has no text."""


class Fragments(NamedTuple):
    """The fragments of several chats, end to end."""

    texts: pa.Array
    controls: Array
    trained: Array
    counts: Array
    """The number of fragments in each chat."""

    @staticmethod
    def of(chats: Sequence[Sequence[Fragment]]) -> "Fragments":
        texts, controls, trained = list(zip(*chain.from_iterable(chats))) or [()] * 3
        counts = np.fromiter(map(len, chats), np.int64)
        return Fragments(string_array(texts), np.array(controls, np.int32), np.array(trained, bool), counts)


def cut(text: str, spans: list[Span], controls: Mapping[str, int]) -> list[Fragment] | None:
    """Cuts at the edges of spans, control tokens and holes. Gives None if spans overlap or cut a control token."""
    fragments, edges = [], [0, *chain.from_iterable(span for span in spans if span[0] < span[1]), len(text)]
    for number, (start, stop) in enumerate(pairwise(edges)):
        if stop < start:
            return None
        is_trained = number % 2 == 1
        for part in filter(None, _MARKERS.split(text[start:stop])):
            if part[0] == OPEN and part in controls:
                fragments.append(("", controls[part], is_trained))
            elif OPEN in part:
                return None
            else:
                fragments.append((part, TEXT, is_trained))
    return fragments
