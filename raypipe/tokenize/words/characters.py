"""What a tokenizer makes of each character. The reference is asked, so the two agree whatever its Unicode version."""

import json
import sys
import threading
import unicodedata

import numpy as np
import tokenizers

from raypipe.tokenize.words.recipe import Recipe, Settings
from raypipe.tokenize.words.vocabularies import code_points, matching
from raypipe.util.arrays import Array
from raypipe.util.compiled import compiled, signed

END = 0xDFFF
"""The code point that stands before and after each word. It is a surrogate, which no text has."""
LETTER, SIGN, NUMBER, SPACE, SINGLE, NOTHING = range(6)
"""The kinds of character. A character of the kind `SINGLE` is always a pretoken of its own."""

_UNSEEN, _IN_CONTEXT = 0, 1
"""Two special entries of a table of forms. A character's form is what the normalizer makes of it.

Any other entry is 8 times the offset of the form's code points, plus their count.
"""
_CLASSES = {LETTER: r"\p{L}", NUMBER: r"\p{N}", SPACE: r"\s"}
_CONTEXTS = {
    "BertNormalizer": [("\U0001d16d", ""), ("", "\U0001d165")],  # It puts the marks that it keeps in order.
    "Precompiled": [("ª", ""), ("", "ª")],  # It replaces a short cluster of characters as a whole.
}
"""Neighbours that show whether a normalizer looks at a character's neighbours."""
_LEAST = np.array([0, 0x80, 0x800, 0x10000])
"""The first code point that UTF-8 spells with one, two, three and four bytes."""


class Characters:
    """The kind and the normalized form of each character, learnt when it first occurs. Threads may share one table."""

    def __init__(self, recipe: Recipe) -> None:
        # Not every normalizer can be pickled, so the recipe has only their settings.
        steps = {"type": "Sequence", "pretokenizers": recipe.pre_tokenizers}
        model: Settings = {"vocab": {}, "merges": []}
        spec = {"normalizer": recipe.normalizer, "pre_tokenizer": steps, "model": model}
        reference = tokenizers.Tokenizer.from_str(json.dumps(spec))
        self._recipe, self._pretokenize = recipe, reference.pre_tokenizer.pre_tokenize_str
        self._normalize = reference.normalizer.normalize_str if recipe.normalizer else str
        self.kinds, self._forms = np.zeros(sys.maxunicode + 1, np.uint8), np.zeros(sys.maxunicode + 1, np.int32)
        self._normalized, self._num_normalized = np.empty(4 * len(self._forms), np.int32), 1
        self._learning = threading.Lock()
        self.kinds[END] = NOTHING
        self._learn(np.arange(0x100))

    def normalize(self, data: Array, offsets: Array) -> Array:
        """Gives the code points of normalized words, with `END` around each. All of them then have a kind."""
        room = int(offsets[-1] - offsets[0]) + len(offsets)
        points, left = np.empty(room, np.int32), np.empty(room, np.int32)
        while True:
            size, num_unseen, num_left = _normalize(data, offsets, self._forms, self._normalized, points, left)
            if not num_unseen:
                break
            self._learn(left[-num_unseen:])
        if not num_left:
            return points[:size]
        words = left[:num_left]
        spans = zip(offsets[words].tolist(), offsets[words + 1].tolist())
        texts = [self._normalize(str(data.data[start:stop], "utf-8")) for start, stop in spans]
        self._learn(added := code_points("".join(texts)))
        places = np.flatnonzero(points[:size] == END)[words + 1]
        return np.insert(points[:size], places.repeat(list(map(len, texts))), added)

    def _learn(self, points: Array) -> None:
        with self._learning:
            if not len(points := np.unique(points[self._forms[points] == _UNSEEN])):
                return
            characters = list(map(chr, points.tolist()))
            forms = list(map(self._form_of, characters))
            normalized = code_points("".join(filter(None, forms)))
            self._sort(np.union1d(points, normalized))
            counts = np.fromiter((len(form or "") for form in forms), np.int32)
            starts = self._num_normalized + counts.cumsum() - counts
            self._normalized[starts[0] :][: len(normalized)] = normalized
            self._num_normalized += len(normalized)
            self._forms[points] = np.where([form is None for form in forms], _IN_CONTEXT, 8 * starts + counts)

    def _form_of(self, character: str) -> str | None:
        """Gives a character's normalized form, or None if the reference must normalize the character's whole word."""
        if not (normalizer := self._recipe.normalizer):
            return character
        normalize = self._normalize
        form = normalize(character)
        if normalizer["type"] == "NFC":  # Only marks and Hangul's vowels and finals join what comes before them.
            is_alone = unicodedata.category(character) not in ("Mn", "Mc", "Me", "Cn")
            is_alone &= not "\u1160" <= character <= "\u11ff"
        else:
            is_alone = all(
                normalize(left + character + right) == normalize(left) + form + normalize(right)
                for left, right in _CONTEXTS[normalizer["type"]]
            )
        return form if is_alone and len(form) <= len(character.encode()) else None

    def _sort(self, points: Array) -> None:
        """Finds the kinds of distinct code points, in ascending order."""
        text, kinds = "".join(map(chr, points.tolist())), np.full(len(points), LETTER, np.uint8)
        if self._recipe.splitting in ("gpt2", "gpt4"):
            kinds[:] = SIGN
            for kind, members in _CLASSES.items():
                kinds[np.isin(points, matching(members, text))] = kind
        if self._recipe.pre_tokenizers:
            pretokens = [pretoken for pretoken, _ in self._pretokenize("aa".join(["", *text, ""]))]
            kinds[np.isin(points, code_points("".join(pretokens)), invert=True)] = SPACE
            kinds[np.isin(points, code_points("".join(one for one in pretokens if len(one) == 1)))] = SINGLE
        self.kinds[points] = kinds


@compiled
def _normalize(
    data: Array, offsets: Array, forms: Array, normalized: Array, points: Array, left: Array
) -> tuple[int, int, int]:
    """Normalizes words into `points`. Gives the counts of those points, of unseen characters, and of words left out.

    A word that needs the reference stays empty, and its number is listed from the start of `left`. Unseen characters
    are listed from the end of `left`. If there are any, the caller must learn them and call again.
    """
    points[0], size, num_left, num_unseen = END, 1, 0, 0
    for word in range(len(offsets) - 1):
        at, stop, first, needs_context = signed(offsets[word]), offsets[word + 1], size, False
        while at < stop:
            point, at = signed(data[at]), at + 1
            if point >= 0x80:
                more = 1 + (point >= 0xE0) + (point >= 0xF0)
                is_valid, point = (point >= 0xC0) & (at + more <= stop), point & 0x7F >> more
                for _ in range(more * is_valid):
                    is_valid &= data[at] >> 6 == 2
                    point, at = point << 6 | data[at] & 0x3F, at + 1
                if not is_valid & (point >= _LEAST[more]) & (point < len(forms)) & (point >> 11 != END >> 11):
                    raise ValueError("A text is not UTF-8.")
            form = forms[point]
            if form == _UNSEEN:
                num_unseen += 1
                left[-num_unseen] = point
            elif form == _IN_CONTEXT:
                needs_context = True
            else:
                for place in range(form >> 3, (form >> 3) + (form & 7)):
                    points[size] = normalized[place]
                    size += 1
        if needs_context:
            left[num_left], num_left, size = word, num_left + 1, first
        points[size] = END
        size += 1
    return size, num_unseen, num_left
