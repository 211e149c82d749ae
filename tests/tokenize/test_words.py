"""The compiled loops against `tokenizers`. Tiny alphabets make ties, unknowns and merges across spaces common."""

import base64
import itertools
import json
import os
import pickle
import random
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import tokenizers
from huggingface_hub import hf_hub_download

from raypipe import load_tokenizer
from raypipe.errors import SampleError
from raypipe.tokenize.encoder import Encoder
from raypipe.tokenize.long_words import LONGEST_WORD
from raypipe.tokenize.specs import split_bytes_by, with_parsed
from raypipe.tokenize.words import backend, recipe
from raypipe.tokenize.words import cache as word_cache
from raypipe.tokenize.words.vocabularies import byte_characters
from raypipe.util.arrays import string_array
from tests.support import BERT, GPT2, SMOL, python, real_texts

T5 = "google-t5/t5-small"
COMMON = [*"    aabst\n\n'1.", "'s", "'re", "'ll", "я", "中", "é", "▁"]
RARE = [*"\t\r\x00\x04\x0b\x1f\x7f\x85\xa0\u0301\u0600\u180e\u2003\u200b\u200d\u3000\ufeff\ufffd²Ⅳ٣ªΣİAB#—，䷀각ำ🙂ﬁ¨"]
RARE += ["\r\n", "\U00011de0", "<s>", "<unk>", "<0x61>", "##", "a" * 17, " " * 9]
METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
PREPEND, REPLACE = {"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
DIGITS = {"type": "Digits", "individual_digits": True}
LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
RARE += ["'S", "'ſ", "'Ll", "1234", "=\u0338", "\u1161", "\u0323", "\U0001d16d", "\U0001d165"]


def texts_of(seed, count=400):
    rng = random.Random(seed)
    return ["".join(rng.choices(COMMON * rng.choice([1, 9]) + RARE, k=rng.randrange(30))) for _ in range(count)]


def added(content, number, special=True, **flags):
    usual = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    return {"id": number, "content": content, "special": special} | usual | flags


def random_bpe(rng, alphabet, spare=(), **settings):
    """Ranks are a little out of order, as they are in converted models."""
    tokens, merges = list(dict.fromkeys(alphabet)), {}
    for _ in range(rng.choice([15, 150])):
        left, right = rng.choices(alphabet * 4 + tokens, k=2)
        merges[left, right] = len(merges) + rng.uniform(0, 20)
        tokens.append(left + right)
    vocab = {token: number for number, token in enumerate(dict.fromkeys(["<s>", *tokens, *spare]))}
    return {"type": "BPE", "vocab": vocab, "merges": sorted(merges, key=merges.get)} | settings


def sentencepiece(rng, **steps):
    spare = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256))]
    return {"model": random_bpe(rng, [*"▁▁ab\n.1я中"], spare, unk_token="<unk>", byte_fallback=True)} | steps


def byte_level(rng, pre_tokenizer, normalizer=None, ignore_merges=False):
    spelling = byte_characters()
    spare = [letter for byte, letter in enumerate(spelling) if ignore_merges or byte not in (4, 0xB2)]
    model = random_bpe(rng, [spelling[byte] for byte in "   aasrel\n\n''1.я\xa0".encode()], spare)
    # A wrong split shows only where a merge would cross it, so many pairs have one.
    usual = {spelling[byte] for byte in b" \t\r\n'.1as"}
    for left, right in itertools.product(spare, repeat=2):
        if rng.random() < (0.7 if {left, right} & usual else 0.05) and left + right not in model["vocab"]:
            model["vocab"][left + right] = len(model["vocab"])
            model["merges"].append((left, right))
    for unmerged in "Ġab", "abs", "111":
        model["vocab"].setdefault(unmerged, len(model["vocab"]))
    return {"model": model | {"ignore_merges": ignore_merges}, "pre_tokenizer": pre_tokenizer, "normalizer": normalizer}


def random_tokens(rng, alphabet):
    return [*alphabet, *("".join(rng.choices(alphabet, k=rng.randint(2, 4))) for _ in range(200))]


def wordpiece(rng):
    prefix, tokens = rng.choice(["##", "##", "", "b"]), random_tokens(rng, "aabst1яe中Aσ.'\u0301")
    tokens = dict.fromkeys(["<s>", "<unk>", *tokens, *(prefix + token for token in tokens if rng.random() < 0.9)])
    model = {"type": "WordPiece", "unk_token": "<unk>", "vocab": {token: n for n, token in enumerate(tokens)}}
    model |= {"continuing_subword_prefix": prefix, "max_input_chars_per_word": rng.choice([4, 100])}
    flags = {flag: rng.random() < 0.6 for flag in ("clean_text", "handle_chinese_chars", "strip_accents", "lowercase")}
    return {
        "model": model,
        "normalizer": {"type": "BertNormalizer"} | flags,
        "pre_tokenizer": {"type": "BertPreTokenizer"},
    }


@cache
def published(name):
    return Path(hf_hub_download(name, "tokenizer.json")).read_text("utf-8")


def unigram(rng):
    tokens = ["<s>", "<unk>", "中中", *random_tokens(rng, "▁aaabst1.я")]
    vocab = [
        [token, rng.choice([-1.0, -2.0, -0.1, -0.2, -0.30000000000000004, -7.178046703338623])] for token in tokens
    ]
    steps = {step: json.loads(published(T5))[step] for step in ("normalizer", "pre_tokenizer")}
    return {"model": {"type": "Unigram", "unk_id": 1, "vocab": vocab}} | steps


LAYOUTS = {
    "mistral": lambda rng: sentencepiece(rng, pre_tokenizer=METASPACE),
    "always": lambda rng: sentencepiece(rng, pre_tokenizer=METASPACE | {"prepend_scheme": "always"}),
    "never": lambda rng: sentencepiece(rng, pre_tokenizer=METASPACE | {"prepend_scheme": "never"}),
    "llama2": lambda rng: sentencepiece(rng, normalizer={"type": "Sequence", "normalizers": [PREPEND, REPLACE]}),
    "replace": lambda rng: sentencepiece(rng, normalizer=REPLACE),
    "gpt2": lambda rng: byte_level(rng, BYTE_LEVEL),
    "smollm2": lambda rng: byte_level(rng, {"type": "Sequence", "pretokenizers": [DIGITS, BYTE_LEVEL]}),
    "gpt4": lambda rng: byte_level(rng, split_bytes_by(recipe.GPT4_PATTERN.replace("3", rng.choice("23")))),
    "llama3": lambda rng: byte_level(rng, split_bytes_by(LLAMA3), ignore_merges=True),
    "qwen": lambda rng: byte_level(rng, split_bytes_by(LLAMA3.replace("{1,3}", "")), {"type": "NFC"}),
    "wordpiece": wordpiece,
    "unigram": unigram,
}
EACH_LAYOUT = [pytest.param(name, marks=[pytest.mark.model] * (name == "unigram")) for name in LAYOUTS]


def spec_of(layout, seed=0):
    return {"version": "1.0", "added_tokens": [added("<s>", 0)]} | LAYOUTS[layout](random.Random(seed))


def encoder_of(spec, parse=False):
    return Encoder(json.dumps(with_parsed(spec, ["<s>"] * parse)), "A test's tokenizer")


def warmed_up(encoder):
    """Loads the loops, and encodes so much text that the reference no longer serves first."""
    encoder.backends.words()
    encoder.encode([" word" * 100_000])
    return encoder


def by_text(encoded):
    ids = iter(encoded[0].tolist())
    return [list(itertools.islice(ids, length)) for length in encoded[1].tolist()]


def assert_alike(encoder, texts, encode=None):
    """By default on the loops themselves, as a failed probe would otherwise hide their fault behind the reference."""
    encode = encode or backend.WordBackend(encoder.backends._recipe).encode
    found, expected = by_text(encode(string_array(texts))), by_text(encoder.encode_by_reference(texts))
    assert len(found) == len(texts)
    assert [text[:200] for text, ours, theirs in zip(texts, found, expected) if ours != theirs][:3] == []


@pytest.mark.slow
@pytest.mark.parametrize("layout", EACH_LAYOUT)
def test_random_vocabularies_give_the_references_ids(layout):
    for seed in range(5):
        encoder = encoder_of(spec_of(layout, seed))
        assert_alike(encoder, texts_of(seed))
        assert encoder.backends.words()


@pytest.mark.parametrize("layout", EACH_LAYOUT)
def test_long_words_and_no_words(layout):
    encoder = encoder_of(spec_of(layout))
    for texts in [], [""], ["", " ", ""], ["ab" * 50_000, " " * 100_000, "\x00" * 9, "\x00" * 10, "🙂" * 3000]:
        assert_alike(encoder, texts)


@pytest.mark.model
@pytest.mark.parametrize("name", [GPT2, SMOL, BERT, "google-bert/bert-base-multilingual-cased", T5])
def test_published_tokenizers_give_the_references_ids(name):
    assert_alike(Encoder(published(name), name), texts_of(0) + real_texts())


@pytest.mark.parametrize("layout", ["mistral", "llama2", "smollm2", "wordpiece"])
@pytest.mark.parametrize("parse", [False, True])
def test_texts_that_spell_an_added_token_go_to_another_engine(layout, parse):
    spec = spec_of(layout)
    size = len(spec["model"]["vocab"])
    spec["added_tokens"] += [added("t s", size, False, lstrip=True), added("(.", size + 1, False)]
    encoder = warmed_up(encoder_of(spec, parse))
    assert_alike(encoder, [*texts_of(1), "a (.", "a  t s"], encoder.encode)
    assert_alike(encoder, ["a (."], encoder.encode)
    assert encoder.backends.encode_one("a (.") is None
    assert encoder.backends.words()


@pytest.mark.parametrize("strips", [0, 1, 2])
def test_sentencepiece_decodes_as_the_reference_does(strips):
    steps = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    steps += [{"type": "Strip", "content": " ", "start": strips, "stop": 0}] * bool(strips)
    encoder = encoder_of(spec_of("llama2") | {"decoder": {"type": "Sequence", "decoders": steps}})
    for ids in by_text(encoder.encode(texts_of(0))):
        for part in ids, ids[1:], ids[-3:]:
            assert encoder.decoder.decode(part) == encoder.reference.decode(part, skip_special_tokens=False)


def merge_bytes(spec):
    spec["model"]["vocab"]["<0x74>▁"] = len(spec["model"]["vocab"])
    spec["model"]["merges"].append(["<0x74>", "▁"])


@pytest.mark.parametrize(
    ("layout", "change"),
    [
        ("mistral", merge_bytes),
        ("mistral", lambda spec: spec["model"].update(byte_fallback=False)),
        ("mistral", lambda spec: spec["model"].update(ignore_merges=True)),
        ("mistral", lambda spec: spec["model"].update(end_of_word_suffix="a")),
        ("mistral", lambda spec: spec["model"]["vocab"].pop("<0xFF>")),
        ("mistral", lambda spec: spec.update(pre_tokenizer=METASPACE | {"split": True})),
        ("mistral", lambda spec: spec.update(normalizer={"type": "NFC"})),
        ("llama2", lambda spec: spec["normalizer"]["normalizers"].insert(0, {"type": "NFC"})),
        ("smollm2", lambda spec: spec["model"].update(unk_token="<s>")),
        ("smollm2", lambda spec: spec["model"].update(ignore_merges=True)),
        ("llama3", lambda spec: spec.update(pre_tokenizer=split_bytes_by(LLAMA3.replace("3", "4")))),
        ("qwen", lambda spec: spec.update(normalizer={"type": "NFKC"})),
        ("wordpiece", lambda spec: spec["model"].update(unk_token="absent")),
        ("wordpiece", lambda spec: spec["added_tokens"].append(added("New", 9999, False, normalized=True))),
        pytest.param("unigram", lambda spec: spec["model"].update(byte_fallback=True), marks=pytest.mark.model),
        pytest.param("unigram", lambda spec: spec["model"].update(unk_id=None), marks=pytest.mark.model),
    ],
)
def test_what_the_loops_do_not_know_has_no_recipe(layout, change):
    change(spec := spec_of(layout))
    assert encoder_of(spec).backends._recipe is None


@pytest.mark.model
def test_another_map_of_characters_has_no_recipe():
    normalizer = (spec := spec_of("unigram"))["normalizer"]
    changed = base64.b64decode(normalizer["precompiled_charsmap"]).replace(b"\0fi\0", b"\0st\0")
    normalizer["precompiled_charsmap"] = base64.b64encode(changed).decode()
    encoder = encoder_of(spec)
    assert encoder.reference.normalizer.normalize_str("ﬁ") == "st"
    assert encoder.backends.words() is None


@pytest.mark.model
def test_scores_are_those_that_the_reference_parsed():
    """Its parser rounds some differently from Python's, which decides ties."""
    reference = tokenizers.Tokenizer.from_str(published(T5))
    theirs, pythons = (
        [score for _, score in json.loads(text)["model"]["vocab"]] for text in (reference.to_str(), published(T5))
    )
    assert Encoder(published(T5), T5).backends._recipe.vocabulary.scores.tolist() == theirs != pythons


def test_loops_that_get_a_probe_wrong_are_not_used(monkeypatch):
    monkeypatch.setattr(recipe, "_cuts_of_gpt2", lambda _: recipe._cuts((recipe.BETWEEN, b" ", recipe._ANY)))
    encoder = warmed_up(encoder_of(spec_of("smollm2")))
    assert_alike(encoder, texts_of(0), encoder.encode)
    assert encoder.backends.words() is None


@pytest.mark.parametrize("limit", ["_MOST_WORDS", "_MOST_BYTES", "_MOST_IDS"])
def test_endless_distinct_words_keep_their_ids_in_bounded_memory(monkeypatch, limit):
    monkeypatch.setattr(word_cache, limit, 256)
    encoder, rng = encoder_of(spec_of("wordpiece")), random.Random(0)
    words = backend.WordBackend(encoder.backends._recipe)
    for count in [2000, *[20] * 100]:
        texts = ["a b " + " ".join("".join(rng.choices("abst1", k=rng.randint(3, 20))) for _ in range(count))]
        assert_alike(encoder, texts, words.encode)
    (kept,) = words._idle
    assert kept._num_words <= 300


def test_words_that_share_a_slot_are_told_apart(monkeypatch):
    """They differ in one byte or only in length, and the table is as full as it gets."""
    monkeypatch.setattr(word_cache, "_MOST_WORDS", 4)
    encoder = encoder_of(spec_of("never"))
    words = backend.WordBackend(recipe.Recipe(recipe._cuts(), encoder.backends._recipe.vocabulary))
    alike = [["t" * at + odd + "t" * (size - at) for odd in "tuvw"] for size in range(26) for at in range(size + 1)]
    for texts in alike + [["\x00" * size + "t" * more for size in range(1, 5)] for more in range(20)]:
        assert_alike(encoder, texts, words.encode)


def test_an_interrupted_call_leaves_no_word_without_its_ids(monkeypatch):
    encoder = warmed_up(encoder_of(spec_of("mistral")))
    words = encoder.backends.words()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):  # noqa: PT012
        patch.setattr(words, "_model", lambda *_: 1 / 0)
        encoder.encode(texts_of(0))
    assert_alike(encoder, texts_of(0), encoder.encode)


def test_threads_may_share_an_encoder_and_start_their_own(monkeypatch):
    monkeypatch.setenv("RAYON_NUM_THREADS", "3")
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "true")
    assert encoder_of(spec_of("smollm2")).backends.words()  # Until the loops are compiled, fastokens would serve.
    encoder = encoder_of(spec_of("smollm2"))

    def check(texts):
        """Each text is repeated until the batch has enough bytes for three threads."""
        copies = 400_000 // len("".join(texts).encode()) + 1
        ids, lengths = encoder.encode(string_array(texts).take(np.arange(len(texts)).repeat(copies)))
        expected = by_text(encoder.encode_by_reference(texts))
        assert np.array_equal(lengths, np.repeat(list(map(len, expected)), copies))
        assert np.array_equal(ids, np.concatenate([np.tile(np.uint32(its), copies) for its in expected]))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(check, [["", " words" * 70_000, ""], *map(texts_of, range(24))]))
    assert len(encoder.backends.words()._idle) <= 4 * 3


def test_what_the_loops_refuse_goes_to_the_reference(monkeypatch):
    encoder = warmed_up(encoder_of(spec_of("mistral")))
    assert encoder.backends.words()
    for damaged in b"\xff", b"\x80", b"\xc0\xaf", b"\xe4\xb8", b"\xe4a\xad", b"\xed\xbf\xbf", b"\xf4\x90\x80\x80":
        with pytest.raises(UnicodeDecodeError):
            encoder.encode(pa.array([b"a", b"a" + damaged], pa.large_binary()).view(pa.large_string()))
    with pytest.raises(SampleError, match="Text 1 cannot be tokenized"):
        encoder.encode(["a", "\ud800"])
    monkeypatch.setattr(backend, "_MOST_BYTES", 40)
    assert_alike(encoder, texts_of(0, 30), encoder.encode)


@pytest.mark.model
@pytest.mark.parametrize("name", [GPT2, T5])
def test_a_worker_loads_one_engine_and_not_the_reference(tmp_path, name):
    tokenizer = load_tokenizer(name)
    assert tokenizer.encoder.backends.words()
    (tmp_path / "sent").write_bytes(pickle.dumps(tokenizer))
    script = f"""
import pickle, sys
tokenizer = pickle.loads(open({str(tmp_path / "sent")!r}, "rb").read())
assert tokenizer.encode("Café 12") == {tokenizer.encode("Café 12")} and tokenizer.control_tokens
engines = [name for name, engine in tokenizer.encoder.backends._loaded.items() if engine]
print(*engines, *vars(tokenizer.encoder).keys() & {{"reference", "_for_text"}}, "numba" in sys.modules)
"""
    assert python("-c", script).split() == ["words", "True"]


@pytest.mark.model
def test_little_text_loads_no_numba_and_the_first_megabytes_compile_nothing(tmp_path):
    script = f"""
import sys, raypipe
tokenizer = raypipe.load_tokenizer({GPT2!r})
for count in 1000, 100_000:
    print(len(tokenizer.encode(" word" * count)), "numba" in sys.modules)
"""
    printed = python("-c", script, env=os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)})
    assert printed.split() == ["1000", "False", "100000", "True"]
    assert not list(tmp_path.rglob("*.nbc"))


def test_an_enormous_word_is_encoded_whether_or_not_the_loops_are_compiled_yet(monkeypatch):
    monkeypatch.setattr(backend.WordBackend, "has_compiled_bpe", lambda: False)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({one: n for n, one in enumerate(byte_characters())}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    encoder = Encoder(tokenizer.to_str(), "bytes")
    assert encoder.backends.fastokens()
    assert encoder.encode(["a" * LONGEST_WORD])[1].tolist() == [LONGEST_WORD]
