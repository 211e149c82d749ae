"""Both backends against `tokenizers` on every code point, whichever versions of Unicode the libraries have."""

import random
import sys
from functools import cache

import pytest

from raypipe.tokenize.specs import split_bytes_by
from raypipe.util.arrays import string_array
from tests.tokenize.test_words import assert_alike, byte_level, encoder_of, spec_of

pytestmark = pytest.mark.slow

BY_CASE = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}{1,4}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
"""It is like Mistral's later pattern, but no model has it, so fastokens runs it as a regular expression."""
VARIED = [*range(0x3400), *range(0xA000, 0xAD00), *range(0xF900, 0x13000), *range(0x16000, 0x17000)]
VARIED += [*range(0x1CC00, 0x1FC00), *range(0xE0000, 0xE0200)]
"""Outside these lie long stretches of ideographs, syllables, and points that are private or not yet assigned."""


@cache
def each_in_company():
    return [f"{one}a{one}1  {one}'s\u0301{one}\u0323A" for one in map(chr, VARIED)]


@cache
def all_others():
    """Neighbours are alike here, so a point that is taken for another kind shows as a split or a join."""
    points = sorted(set(range(sys.maxunicode + 1)).difference(VARIED, range(0xD800, 0xE000)))
    return ["a" + "".join(map(chr, points[at : at + 48])) + "'s 1" for at in range(0, len(points), 48)]


@pytest.mark.parametrize("layout", ["smollm2", "qwen", "wordpiece", pytest.param("unigram", marks=pytest.mark.model)])
def test_the_loops_give_the_references_ids_for_every_code_point(layout):
    spec = spec_of(layout)
    if layout == "wordpiece":
        spec["normalizer"] |= dict.fromkeys(["clean_text", "handle_chinese_chars", "strip_accents", "lowercase"], True)
    if layout in ("wordpiece", "unigram"):  # Or nearly every character would be unknown, and so the same as any other.
        add_characters(spec["model"])
    assert_alike(encoder_of(spec), each_in_company() + all_others())


def add_characters(model):
    characters = list(map(chr, VARIED))
    if model["type"] == "Unigram":
        model["vocab"] += [[one, -9.0] for one in characters]
    else:
        tokens = dict.fromkeys([*model["vocab"], *characters, *("##" + one for one in characters)])
        model["vocab"] = {token: number for number, token in enumerate(tokens)}
        model |= {"continuing_subword_prefix": "##", "max_input_chars_per_word": 100}


@pytest.mark.parametrize("normalizer", [None, {"type": "NFC"}])
def test_fastokens_gives_the_references_ids_for_every_code_point_that_it_takes(normalizer):
    spec = byte_level(random.Random(0), split_bytes_by(BY_CASE), normalizer, ignore_merges=True)
    encoder = encoder_of(spec | {"version": "1.0"})
    fast = encoder.backends.fastokens()

    def is_taken(text):
        try:
            return bool(fast.encode(string_array([text])))
        except ValueError:
            return False

    taken = list(filter(is_taken, each_in_company() + all_others()))
    assert len(taken) > 20_000
    assert_alike(encoder, taken, fast.encode)
