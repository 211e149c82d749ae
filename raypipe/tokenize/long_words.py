"""Finding texts with one enormous word. The tokenizer libraries abort the process when such a word fills the memory."""

import string
from collections.abc import Iterable

import numpy as np

from raypipe.errors import DataError
from raypipe.util.arrays import Array

LONGEST_WORD = 2**23
"""The libraries take 50 to 125 bytes of memory for each byte of a word."""
_SPACES = np.isin(np.arange(256), list(string.whitespace.encode())).astype(np.uint8)
_CLASSES = _SPACES + sum(
    number * np.isin(np.arange(256), list(members.encode())).astype(np.uint8)
    for number, members in [(2, string.digits), (3, string.punctuation)]
)
"""A byte-level BPE also ends a word where letters, digits and punctuation meet."""


class LongWordError(DataError):
    """It names no text, as the code that finds it may have been given the parts of many records."""

    reason = (
        f"has over {LONGEST_WORD:,} bytes in a row with no space or line break, or with nothing else. "
        "Tokenizing that may take all the memory. Break it into lines, or into several records."
    )


def has_long_word(data: Array, classes: Array = _CLASSES) -> bool:
    """Whether a whole block of the bytes is of one class. That finds every word which is twice as long as a block."""
    blocks = data[: len(data) - len(data) % LONGEST_WORD].reshape(-1, LONGEST_WORD)
    return any(np.ptp(classes[block]) == 0 for block in blocks)


def refuse_long_words(texts: Iterable[str]) -> None:
    """Only spaces count here, as those are all that some tokenizers split at."""
    for text in texts:
        is_long = len(text) >= LONGEST_WORD // 4
        if is_long and has_long_word(np.frombuffer(text.encode(errors="replace"), np.uint8), _SPACES):
            raise LongWordError(f"A text {LongWordError.reason}")
