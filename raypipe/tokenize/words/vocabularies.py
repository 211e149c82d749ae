"""A model's vocabulary as flat arrays, which are quick to send to a worker. None where the loops would not be exact."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain
from typing import Any

import numpy as np
import tokenizers

from raypipe.util.arrays import Array, offsets_of

MARK = "▁"
"""How SentencePiece spells a space."""
KEY_BITS = 21
"""A code point has so many. Ids, ranks and the nodes of a trie must fit them too."""
_UNKNOWN_PENALTY = 10.0


def code_points(text: str) -> Array:
    """Surrogates too, which Python's own UTF-32 is slow to pass."""
    return np.array([text]).view(np.int32)[: len(text)]


def matching(members: str, text: str) -> Array:
    """The code points of a text that the reference's regular expressions count in a class, such as `\\p{L}`."""
    return code_points(_keeping(members).normalize_str(text))


@cache
def _keeping(members: str) -> tokenizers.normalizers.Replace:
    return tokenizers.normalizers.Replace(tokenizers.Regex(f"[^{members}]+"), "")


def byte_characters() -> list[str]:
    """How byte-level vocabularies spell each byte: a visible one as itself, the others as U+0100 onwards."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    stand_ins = (character for character in alphabet if ord(character) > 255)
    return [chr(byte) if chr(byte) in alphabet else next(stand_ins) for byte in range(256)]


@dataclass(frozen=True)
class Spellings:
    points: Array
    offsets: Array
    ids: Array

    @staticmethod
    def of(ids: dict[str, int]) -> "Spellings | None":
        points, lengths = code_points("".join(ids)), np.fromiter(map(len, ids), np.int64)
        if max([len(points), *ids.values()]) >= 2**KEY_BITS - 2 or "" in ids:
            return None
        return Spellings(points, offsets_of(lengths), np.fromiter(ids.values(), np.int32))


@dataclass(frozen=True)
class Merges:
    characters: Array
    """The id of each code point, or -1 for one that is encoded as its bytes. So are those past the end."""
    bytes: Array
    """The id of each byte, or -1 for one that is left out."""
    merges: Array
    """Left, right and joined id, by rank."""
    joins: Array
    """For the last 8 bits of two symbols' ids, whether any merge may join the two across the place between them."""
    whole: Spellings | None = None
    """Where a pretoken that is a token is not merged: the tokens, spelt in the ids of their bytes."""

    @staticmethod
    def of_bytes(model: dict[str, Any]) -> "Merges | None":
        if model["unk_token"] is not None or model["byte_fallback"]:
            return None
        ids, alphabet = model["vocab"], byte_characters()
        found = Merges._of(model, np.zeros(0, np.int32), [ids.get(byte, -1) for byte in alphabet])
        if not (found and model["ignore_merges"]):
            return found
        if -1 in found.bytes or not (whole := Spellings.of(ids)):
            return None
        symbols = np.full(whole.points.max() + 1, 2**KEY_BITS - 2, np.int32)  # No byte has that id.
        symbols[list(map(ord, alphabet))] = found.bytes
        return replace(found, whole=replace(whole, points=symbols[whole.points]))

    @staticmethod
    def of_characters(model: dict[str, Any]) -> "Merges | None":
        ids = model["vocab"]
        bytes_ = [ids.get(f"<0x{byte:02X}>", -1) for byte in range(256)]
        if model["ignore_merges"] or not model["byte_fallback"] or -1 in bytes_ or MARK not in ids:
            return None
        singles = {ord(token): number for token, number in ids.items() if len(token) == 1} | {ord(" "): ids[MARK]}
        characters = np.full(max(singles) + 1, -1, np.int32)
        characters[list(singles)] = list(singles.values())
        found = Merges._of(model, characters, bytes_)
        # A merge of a byte's token would join other characters than its spelling says.
        return None if found is None or np.isin(found.merges, bytes_).any() else found

    @staticmethod
    def _of(model: dict[str, Any], characters: Array, bytes_: list[int]) -> "Merges | None":
        ids, pairs = model["vocab"], model["merges"]
        if model["continuing_subword_prefix"] or model["end_of_word_suffix"]:
            return None
        if max(len(pairs), max(ids.values(), default=0)) >= 2**KEY_BITS - 2:
            return None
        tokens = chain.from_iterable((left, right, left + right) for left, right in pairs)
        merges = np.fromiter(map(ids.__getitem__, tokens), np.int32).reshape(-1, 3)
        joins = np.zeros((256, 256), bool)
        for last, first in {(left[-1:], right[:1]) for left, right in pairs}:
            joins[ids.get(last, 0) & 0xFF, ids.get(first, 0) & 0xFF] = True
        return Merges(characters, np.array(bytes_, np.int32), merges, joins)


@dataclass(frozen=True)
class WordPieces:
    spellings: Spellings
    unknown: int
    prefix: Array
    """The prefix of the tokens that go on with a pretoken."""
    most_characters: int

    @staticmethod
    def of(model: dict[str, Any]) -> "WordPieces | None":
        spellings, unknown = Spellings.of(model["vocab"]), model["vocab"].get(model["unk_token"])
        if spellings is None or unknown is None:
            return None
        prefix, most = code_points(model["continuing_subword_prefix"]), model["max_input_chars_per_word"]
        return WordPieces(spellings, unknown, prefix, min(most, 2**62))


@dataclass(frozen=True)
class Unigrams:
    spellings: Spellings
    unknown: int
    scores: Array
    unknown_score: float

    @staticmethod
    def of(model: dict[str, Any], hidden: Collection[str]) -> "Unigrams | None":
        ids = {token: number for number, (token, _) in enumerate(model["vocab"]) if token not in hidden}
        if (spellings := Spellings.of(ids)) is None or model["unk_id"] is None or model["byte_fallback"]:
            return None
        scores = np.array([score for _, score in model["vocab"]], np.float64)
        return Unigrams(spellings, model["unk_id"], scores, scores.min() - _UNKNOWN_PENALTY)
