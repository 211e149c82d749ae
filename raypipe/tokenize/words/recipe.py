"""Which tokenizers can be encoded word by word, and how. Whatever is not spelt out here is left to other backends."""

import json
import string
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import tokenizers

from raypipe.tokenize.words.vocabularies import MARK, Merges, Unigrams, WordPieces
from raypipe.util.arrays import Array
from raypipe.util.digest import digest_bytes

BETWEEN, BEFORE = 1, 2
"""In a table of all pairs of bytes: a word ends between the two, or before both."""

_NMT_NFKC = "ce10d747170c5e10"
"""The digest of SentencePiece's default map of characters. It keeps printable ASCII, and no cluster of characters that
it replaces reaches across white space. Another map could."""

_BLANKS = b" \t\n\r"
_VISIBLE = bytes(range(0x21, 0x7F))
_DIGITS, _LETTERS, _PUNCTUATION = string.digits.encode(), string.ascii_letters.encode(), string.punctuation.encode()
_ANY = bytes(range(256))
_NO_BLANK = _ANY.translate(None, _BLANKS)
_IDEOGRAPHS = bytes(range(0xE5, 0xEA))
"""The first bytes of U+5000 to U+9FFF."""
_NO_SPACES = _VISIBLE + bytes([*range(0xC3, 0xE1), *range(0xE4, 0xF5)])
"""No space starts with one of these bytes."""
_NO_DIGITS = _LETTERS + _PUNCTUATION + b"\xc3\xce\xcf\xd0\xd1\xd7\xd8\xe4\xeb\xec\xed" + _IDEOGRAPHS
"""No space and no digit starts with one of these bytes."""

GPT4_PATTERN = (
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]++[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+"
)
_LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_MOST_DIGITS = {
    pattern.replace("{1,3}", count): most
    for pattern in (GPT4_PATTERN, _LLAMA3_PATTERN)
    for count, most in {"": 1, "{1,2}": 2, "{1,3}": 3}.items()
}
"""These patterns differ only in their spelling, and in how many digits a pretoken may have. Qwen's has one."""

Settings = dict[str, Any]
Lead = Literal["never", "always", "if missing"]


@dataclass(frozen=True)
class Recipe:
    cuts: Array
    vocabulary: Merges | WordPieces | Unigrams
    splitting: Literal["none", "spaces", "marked spaces", "gpt2", "gpt4"] = "none"
    pre_tokenizers: Sequence[Settings] = ()
    """They are asked which characters they drop, and which they set apart."""
    normalizer: Settings | None = None
    lead: Lead = "never"
    """When a text that is not empty gets a space in front."""
    most_digits: int = 0
    """How many digits a pretoken of GPT-4's pattern may have."""


def find_recipe(reference: tokenizers.Tokenizer, hidden: Collection[str]) -> Recipe | None:
    """A recipe serves text that spells no added token. `hidden` are Unigram tokens that no text may become."""
    model, splitters = reference.model, _steps(reference.pre_tokenizer)
    match type(model).__name__, _steps(reference.normalizer), splitters:
        case "BPE", [], [{"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}]:
            if merges := Merges.of_bytes(_settings(model)):
                return Recipe(_cuts_of_gpt2(False), merges, "gpt2")
        case "BPE", [] | [{"type": "NFC"}] as normalizers, [
            {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False},
            {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False},
        ]:
            if pattern in _MOST_DIGITS and (merges := Merges.of_bytes(_settings(model))):
                composing = next(iter(normalizers), None)
                return Recipe(_cuts_of_gpt4(), merges, "gpt4", (), composing, most_digits=_MOST_DIGITS[pattern])
        case "BPE", [], [
            {"type": "Digits", "individual_digits": True},
            {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True},
        ]:
            if merges := Merges.of_bytes(_settings(model)):
                return Recipe(_cuts_of_gpt2(True), merges, "gpt2", splitters[:1])
        case "BPE", [], [{"type": "Metaspace", "replacement": "▁", "split": False, "prepend_scheme": scheme}]:
            return _sentencepiece(_settings(model), "never" if scheme == "never" else "if missing")
        case "BPE", [*first, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}], []:
            if first in ([], [{"type": "Prepend", "prepend": MARK}]):
                return _sentencepiece(_settings(model), "always" if first else "never")
        case "WordPiece", [{"type": "BertNormalizer"} as normalizer], [{"type": "BertPreTokenizer"}]:
            if vocabulary := WordPieces.of(_settings(model)):
                cuts = _cuts_of_bert(normalizer["handle_chinese_chars"])
                return Recipe(cuts, vocabulary, "spaces", splitters, normalizer)
        case "Unigram", [{"type": "Precompiled"} as normalizer], [
            {"type": "WhitespaceSplit"},
            {"type": "Metaspace", "replacement": "▁", "split": True, "prepend_scheme": "always"},
        ]:
            is_known = digest_bytes(normalizer["precompiled_charsmap"].encode()) == _NMT_NFKC
            if is_known and (unigrams := Unigrams.of(_settings(model), hidden)):
                return Recipe(_cuts_at_blanks(), unigrams, "marked spaces", splitters[:1], normalizer)
    return None


def _settings(part: Any) -> Settings:
    """Gives the settings as the reference has them, with defaults filled in and scores rounded by its JSON parser."""
    return json.loads(part.__getstate__())


def _steps(part: Any) -> list[Settings]:
    if part is None:
        return []
    settings = _settings(part)
    return settings.get("normalizers") or settings.get("pretokenizers") or [settings]


def _sentencepiece(model: Settings, lead: Lead) -> Recipe | None:
    """The whole text is one pretoken. It can be cut between two characters that no merge joins."""
    if not (merges := Merges.of_characters(model)):
        return None
    cuts = np.full((256, 256), BETWEEN, np.uint8)
    cuts[:, 0x80:0xC0] = 0  # Within a character.
    for last, first in {(left[-1], right[0]) for left, right in model["merges"]}:
        for before in {last, last.replace(MARK, " ")}:
            for after in {first, first.replace(MARK, " ")}:
                cuts[before.encode()[-1], after.encode()[0]] = 0
    return Recipe(cuts, merges, lead=lead)


def _cuts(*rules: tuple[int, bytes, bytes]) -> Array:
    cuts = np.zeros((256, 256), np.uint8)
    for where, firsts, seconds in rules:
        cuts[np.ix_(list(firsts), list(seconds))] |= where
    return cuts


def _cuts_at_blanks() -> Array:
    """Indentation is a word of its own, or each depth of it would make the next word a new one."""
    return _cuts((BETWEEN, _NO_BLANK, _BLANKS), (BEFORE, _BLANKS, _NO_BLANK))


def _cuts_of_bert(parts_ideographs: bool) -> Array:
    others = _NO_BLANK.translate(None, _PUNCTUATION)
    return _cuts_at_blanks() | _cuts(
        (BETWEEN, others, _PUNCTUATION),
        (BETWEEN, _PUNCTUATION, others),
        (BETWEEN, _ANY, _IDEOGRAPHS if parts_ideographs else b""),
    )


def _cuts_of_gpt2(parts_digits: bool) -> Array:
    """The last of several spaces belongs to what follows, unless that is set apart. An apostrophe may own letters."""
    return _cuts(
        (BEFORE, _BLANKS, _NO_DIGITS if parts_digits else _NO_SPACES),
        (BETWEEN, _VISIBLE, _BLANKS),
        (BETWEEN, _LETTERS, _PUNCTUATION),
        (BETWEEN, _PUNCTUATION.replace(b"'", b""), _LETTERS),
        (BETWEEN, _ANY if parts_digits else _LETTERS + _PUNCTUATION, _DIGITS),
        (BETWEEN, _DIGITS, _NO_DIGITS),
    )


def _cuts_of_gpt4() -> Array:
    """Here a sign may own the letters or the line breaks after it, and a line break owns nothing that is visible."""
    return _cuts(
        (BEFORE, b" \t", _NO_SPACES),
        (BETWEEN, b"\r\n", _NO_SPACES),
        (BETWEEN, _VISIBLE, b" \t"),
        (BETWEEN, _LETTERS, _PUNCTUATION + _DIGITS + _BLANKS),
        (BETWEEN, _PUNCTUATION, _DIGITS),
        (BETWEEN, _DIGITS, _NO_DIGITS + _BLANKS),
    )
