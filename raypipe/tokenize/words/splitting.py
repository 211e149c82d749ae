"""Words to pretokens. The reference is asked about all that depends on Unicode's tables, so that the two agree."""

import json
import sys

import numpy as np
import tokenizers

from raypipe.tokenize.words.recipe import Recipe, Settings
from raypipe.tokenize.words.vocabularies import MARK, code_points
from raypipe.util.arrays import Array
from raypipe.util.compiled import compiled

WORD_END = 0xFF
"""The byte after each word, which UTF-8 never has. It is decoded to a surrogate, which no text has."""
_END = 0xDC00 + WORD_END
_UNSEEN, _LETTER, _SPACE, _SINGLE, _SIGN, _NUMBER, _NOTHING = range(7)
"""Kinds of character. One that is single is always a pretoken of its own."""
_GPT2_COMPANY = {"a": _LETTER, "!": _SIGN, "\n": _SPACE}
_SPACE_BAR, _APOSTROPHE = b" '"
_ONE_LETTER, _TWO_LETTERS = tuple(b"stmd"), (tuple(b"re"), tuple(b"ve"), tuple(b"ll"))


class Splitter:
    """Threads may share one: at worst, two of them learn the same about a character."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        # Not every normalizer can be pickled, so the recipe has only their settings.
        steps = {"type": "Sequence", "pretokenizers": recipe.pre_tokenizers}
        model: Settings = {"vocab": {}, "merges": []}
        spec = {"normalizer": recipe.normalizer, "pre_tokenizer": steps, "model": model}
        self._reference = tokenizers.Tokenizer.from_str(json.dumps(spec))
        self._plain = str.lower if (recipe.normalizer or {}).get("lowercase") else str
        self._kinds = np.full(sys.maxunicode + 1, _UNSEEN if recipe.pre_tokenizers else _LETTER, np.uint8)
        self._kinds[_END] = _NOTHING

    def split(self, words: Array) -> tuple[Array, Array, Array]:
        """The code points of all pretokens, each pretoken's offset among those, and each word's among the pretokens."""
        text = str(words.data, "utf-8", "surrogateescape")
        points = code_points(self._normalize(text) if self._recipe.normalizer else text)
        for point in _unseen(points, self._kinds):
            self._kinds[point] = self._kind_of(chr(point))
        if self._recipe.splitting == "gpt2":
            return _split_as_gpt2(points, self._kinds)
        return _split_at_spaces(points, self._kinds, ord(MARK) if self._recipe.splitting == "marked spaces" else -1)

    def _normalize(self, text: str) -> str:
        normalize, plain = self._reference.normalizer.normalize_str, self._plain
        return chr(_END).join(
            [
                plain(word) if word.isascii() and word.lstrip(" \t\n\r").isprintable() else normalize(word)
                for word in text.split(chr(_END))
            ]
        )

    def _kind_of(self, character: str) -> int:
        pretokens = self._reference.pre_tokenizer.pre_tokenize_str
        if self._recipe.splitting != "gpt2":
            return (_LETTER, _SPACE, _SINGLE)[len(pretokens(f"a{character}a")) - 1]
        if len(pretokens(2 * character)) == 2:
            return _SINGLE
        return next((kind for other, kind in _GPT2_COMPANY.items() if len(pretokens(other + character)) == 1), _NUMBER)


@compiled
def _unseen(points: Array, kinds: Array) -> set[int]:
    found = set()
    for point in points:
        if kinds[point] == _UNSEEN:
            found.add(point)
    return found


@compiled
def _split_at_spaces(points: Array, kinds: Array, mark: int) -> tuple[Array, Array, Array]:
    """Spaces are dropped. With a mark, each pretoken starts with one, and each one in the text starts a pretoken."""
    kept, size = np.empty(2 * len(points), np.int32), 0
    offsets, words = np.empty(len(points) + 1, np.int64), np.empty(len(points) + 1, np.int64)
    words[0], num_words, num_pretokens, is_open = 0, 0, 0, False
    for point in points:
        kind = kinds[point]
        if kind == _NOTHING:
            num_words += 1
            words[num_words] = num_pretokens
        elif kind != _SPACE:
            if not is_open or kind == _SINGLE or point == mark:
                offsets[num_pretokens], kept[size] = size, mark
                num_pretokens, size = num_pretokens + 1, size + (0 <= mark != point)
            kept[size] = point
            size += 1
        is_open = kind == _LETTER
    offsets[num_pretokens] = size
    return kept[:size], offsets[: num_pretokens + 1], words[: num_words + 1]


@compiled
def _split_as_gpt2(points: Array, kinds: Array) -> tuple[Array, Array, Array]:
    r"""`'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+`, between single characters."""
    kept, size = np.empty(len(points), np.int32), 0
    offsets, words = np.empty(len(points) + 1, np.int64), np.empty(len(points) + 1, np.int64)
    words[0], num_words, num_pretokens, at = 0, 0, 0, 0
    while at < len(points):
        point, stop = points[at], at + 1
        kind = kinds[point]
        if kind == _NOTHING:
            num_words, at = num_words + 1, stop
            words[num_words] = num_pretokens
            continue
        if point == _APOSTROPHE and points[stop] in _ONE_LETTER:
            stop += 1
        elif point == _APOSTROPHE and points[stop] != _END and (points[stop], points[stop + 1]) in _TWO_LETTERS:
            stop += 2
        elif kind != _SINGLE:
            if point == _SPACE_BAR and kinds[points[stop]] in (_LETTER, _SIGN, _NUMBER):
                kind = kinds[points[stop]]
            while kinds[points[stop]] == kind:
                stop += 1
            if kind == _SPACE and stop > at + 1 and kinds[points[stop]] in (_LETTER, _SIGN, _NUMBER):
                stop -= 1
        offsets[num_pretokens] = size
        num_pretokens += 1
        while at < stop:
            kept[size] = points[at]
            size, at = size + 1, at + 1
    offsets[num_pretokens] = size
    return kept[:size], offsets[: num_pretokens + 1], words[: num_words + 1]
