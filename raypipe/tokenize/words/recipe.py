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

Settings = dict[str, Any]
Lead = Literal["never", "always", "if missing"]


@dataclass(frozen=True)
class Recipe:
    cuts: Array
    vocabulary: Merges | WordPieces | Unigrams
    splitting: Literal["none", "spaces", "marked spaces", "gpt2"] = "none"
    pre_tokenizers: Sequence[Settings] = ()
    """They are asked what kind of character each is."""
    normalizer: Settings | None = None
    """On printable ASCII it does nothing but what its `lowercase` says."""
    lead: Lead = "never"
    """When a text that is not empty gets a space in front."""


def find_recipe(reference: tokenizers.Tokenizer, hidden: Collection[str]) -> Recipe | None:
    """A recipe serves text that spells no added token. `hidden` are Unigram tokens that no text may become."""
    model, splitters = reference.model, _steps(reference.pre_tokenizer)
    match type(model).__name__, _steps(reference.normalizer), splitters:
        case "BPE", [], [
            {"type": "Digits", "individual_digits": True},
            {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True},
        ]:
            if merges := Merges.of_bytes(_settings(model)):
                return Recipe(_cuts_of_gpt2(), merges, "gpt2", splitters)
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


def _cuts_of_gpt2() -> Array:
    """The last of several spaces belongs to what follows, unless that is a digit. An apostrophe may own letters."""
    # No space and no digit starts with one of these bytes.
    solid = _LETTERS + _PUNCTUATION + b"\xc3\xd0\xd1" + _IDEOGRAPHS
    return _cuts(
        (BEFORE, _BLANKS, solid),
        (BETWEEN, _VISIBLE, _BLANKS),
        (BETWEEN, _LETTERS, _PUNCTUATION),
        (BETWEEN, _PUNCTUATION.replace(b"'", b""), _LETTERS),
        (BETWEEN, _ANY, _DIGITS),
        (BETWEEN, _DIGITS, solid),
    )
