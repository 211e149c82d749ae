"""Normalized words to pretokens, as each pre-tokenizer splits them.

Each loop writes the start and the stop of each pretoken to `spans`, and each word's offset among those to `words`.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from raypipe.tokenize.words.characters import LETTER, NOTHING, NUMBER, SIGN, SINGLE, SPACE
from raypipe.tokenize.words.recipe import Recipe
from raypipe.tokenize.words.vocabularies import MARK
from raypipe.util.arrays import Array
from raypipe.util.compiled import compiled

_SPACE_BAR, _APOSTROPHE, _LINE_FEED, _RETURN = b" '\n\r"
_LONG_S = ord("ſ")
"""The highest code point that can start a contraction. It can because its capital is S."""


def load_splitter(recipe: Recipe, kinds: Array) -> Callable[[Array, Array, Array], None]:
    """Gives a function of `points`, `spans` and `words`."""
    if recipe.splitting == "gpt2":
        return partial(_split_by_pattern, kinds, _contractions(False), 0)
    if recipe.splitting == "gpt4":
        return partial(_split_by_pattern, kinds, _contractions(True), recipe.most_digits)
    return partial(_split_at_spaces, kinds, ord(MARK) if recipe.splitting == "marked spaces" else -1)


def _contractions(ignores_case: bool) -> Array:
    """Gives a table of how many of the two code points after an apostrophe make a contraction with it."""
    sizes = np.zeros((_LONG_S + 2, _LONG_S + 2), np.uint8)
    for ending in "s", "t", "m", "d", "re", "ve", "ll":
        spellings = [one + (one.upper() + "ſ" * (one == "s")) * ignores_case for one in ending]
        sizes[np.ix_(*(list(map(ord, letters)) for letters in spellings))] = len(ending)
    return sizes


@compiled
def _split_at_spaces(kinds: Array, mark: int, points: Array, spans: Array, words: Array) -> None:
    """Splits at spaces, and drops them.

    If there is a `mark`, each pretoken starts with one, and each mark in the text starts a pretoken.
    """
    count, num_words, is_open = 0, 0, False
    for at in range(len(points)):
        point = points[at]
        kind = kinds[point]
        if kind == NOTHING:
            words[num_words] = count
            num_words += 1
        elif kind != SPACE:
            if (not is_open) | (kind == SINGLE) | (point == mark):
                spans[count, 0] = at
                if (mark >= 0) & (point != mark):  # The mark replaces the space before.
                    spans[count, 0], points[at - 1] = at - 1, mark
                count += 1
            spans[count - 1, 1] = at + 1
        is_open = kind == LETTER


@compiled
def _split_by_pattern(
    kinds: Array, contractions: Array, most_digits: int, points: Array, spans: Array, words: Array
) -> None:
    r"""Splits as `GPT4_PATTERN` does with so many digits. With none, it splits between single characters as GPT-2 does:

    `'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+`
    """
    count, num_words, at, is_gpt4 = 0, 1, 1, most_digits > 0
    words[0] = 0
    while at < len(points):
        point, stop = points[at], at + 1
        kind = kinds[point]
        if kind == NOTHING:
            words[num_words], num_words, at = count, num_words + 1, stop
            continue
        following, ending = kinds[points[stop]], 0
        if (point == _APOSTROPHE) & (following == LETTER):
            ending = contractions[min(points[stop], _LONG_S + 1), min(points[stop + 1], _LONG_S + 1)]
        if ending or kind == SINGLE:
            stop += ending
        else:
            may_lead = (kind != NUMBER) & (point != _LINE_FEED) & (point != _RETURN)
            leads_letters = is_gpt4 & may_lead & (following == LETTER)
            if leads_letters | (point == _SPACE_BAR) & (following <= (SIGN if is_gpt4 else NUMBER)):
                kind = following
            limit = at + most_digits if is_gpt4 & (kind == NUMBER) else len(points)
            while (kinds[points[stop]] == kind) & (stop < limit):
                stop += 1
            while is_gpt4 & (kind == SIGN) & ((points[stop] == _LINE_FEED) | (points[stop] == _RETURN)):
                stop += 1
            if kind == SPACE:
                line = stop if is_gpt4 else at
                while (line > at) & (points[line - 1] != _LINE_FEED) & (points[line - 1] != _RETURN):
                    line -= 1
                stop = line if line > at else stop - ((stop > at + 1) & (kinds[points[stop]] <= NUMBER))
        spans[count, 0], spans[count, 1] = at, stop
        count, at = count + 1, stop
