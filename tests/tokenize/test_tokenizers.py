"""The kinds that are not Hugging Face's: byte, char, pretokenized and bpe."""

import json

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from raypipe import ConfigError, DataError, fit_tokenizer, load_tokenizer
from raypipe.tokenize import base
from tests import writers
from tests.support import documents, pipeline, python, real_texts

BPE = {"type": "bpe", "mergeable_vocab_size": 400, "bos_id": 400, "eos_id": 401}
LISTS = {"type": "pretokenized", "vocab_size": 16, "bos_id": 14, "eos_id": 15}


def test_byte_ids():
    byte = load_tokenizer({"type": "byte"})
    assert byte.encode("aé", add_bos=True, add_eos=True) == [256, 97, 195, 169, 257]
    assert (len(byte), byte.pad_id, byte.unk_id) == (259, 258, None)
    assert byte.decode([256, 97, 258, 195, 257, 98]) == "a\ufffd"
    assert byte.decode([97, 257, 98], stop_at_eos=False) == "ab"
    bare = load_tokenizer({"type": "byte", "add_special_tokens": False})
    assert (len(bare), bare.eos_id, bare.encode("a", add_bos=True, add_eos=True)) == (256, None, [97])


def test_char_ids_follow_first_sight_and_are_stored_as_vocab_json(tmp_path):
    char = fit_tokenizer({"type": "char", "path": tmp_path}, ["cab", "🙂a"])
    assert char.encode("ab🙂z", add_bos=True, add_eos=True) == [1, 5, 6, 7, 3, 2]
    assert char.decode([1, 5, 3, 0, 4, 2, 6]) == "a?c"
    saved = {"chars": ["\0", "\1", "\2", "\3", "c", "a", "b", "🙂"], "bos": 1, "eos": 2, "pad": 0, "unk": 3}
    assert json.loads((tmp_path / "vocab.json").read_bytes()) == saved


def test_a_char_vocabulary_written_elsewhere_loads(tmp_path):
    saved = {"chars": ["\0", "\1", "\2", "x", "é"], "bos": 1, "eos": 2, "pad": 0, "unk": None}
    char = load_tokenizer({"type": "char", "path": writers.write(tmp_path / "any.name", json.dumps(saved))})
    assert (char.encode("éx"), len(char), char.unk_id) == ([4, 3], 5, None)


@pytest.mark.parametrize("damage", [{"chars": []}, {"chars": ["\0", "\1", "\2", "a", "a"]}, {"eos": 9}, {"bos": None}])
def test_a_damaged_char_vocabulary_is_refused(tmp_path, damage):
    writers.write(
        tmp_path / "vocab.json", json.dumps({"chars": ["\0", "\1", "\2"], "bos": 1, "eos": 2, "pad": 0} | damage)
    )
    with pytest.raises(DataError, match="vocab.json is"):
        load_tokenizer({"type": "char", "path": tmp_path})


def test_without_unknown_a_missing_character_is_named_with_its_place(tmp_path):
    config = {"type": "char", "path": tmp_path / "chars", "include_unknown": False}
    char = fit_tokenizer(config, ["aé"])
    assert char.encode("éa") == [4, 3]
    char.validate_corpus(["a", "é"])
    texts = ["a", "a" * 2**21, "éaß"]  # The long text keeps the last one out of the first batch.
    with pytest.raises(DataError, match=r"Text 2 has 'ß' \(U\+00DF\) at character 2"):
        char.validate_corpus(iter(texts))
    with pytest.raises(DataError, match="a.parquet, record 2, has 'ß'"):
        documents(writers.parquet(tmp_path / "a.parquet", text=texts), config)


@given(st.lists(st.text(st.characters(codec="utf-8", min_codepoint=4)), min_size=1))
def test_array_encoding_equals_plain_python(texts):
    alphabet = list(dict.fromkeys("".join(texts)))
    for config, encode in [
        ({"type": "char"}, lambda t: [alphabet.index(c) + 4 for c in t]),
        ({"type": "byte"}, str.encode),
    ]:
        tokenizer = fit_tokenizer(config, texts)
        found = tokenizer.encode_plain(base.to_strings(["skipped", *texts])[1:])
        assert found.tokens.tolist() == writers.flat(map(encode, texts))
        assert found.lengths.tolist() == [len(encode(text)) for text in texts]
        assert tokenizer.decode(found.tokens) == "".join(texts)


def test_pretokenized_ids():
    lists = load_tokenizer(LISTS)
    assert lists.encode("[1, 2, 3]", add_bos=True, add_eos=True) == [14, 1, 2, 3, 15]
    assert lists.encode("14\t1\u2003+2,,003\n15", add_bos=True, add_eos=True) == [14, 1, 2, 3, 15]
    assert (lists.decode([14, 1, 2, 3, 15, 4]), len(lists), lists.encode("[]")) == ("1 2 3", 16, [])


@pytest.mark.parametrize("piece", ["x", "-1", "1.0", "16", "9" * 30, "٣", "0x1"])
def test_a_piece_that_is_no_id_is_unk_or_an_error(piece):
    assert load_tokenizer(LISTS | {"unk_id": 13}).encode(f"1 {piece} 2") == [1, 13, 2]
    with pytest.raises(DataError, match="Text 1 lists .*no id from 0 to 15"):
        load_tokenizer(LISTS).validate_corpus(["1", f"1 {piece} 2"])


@pytest.mark.parametrize("twin", ["pad_id", "bos_id"])
def test_decode_stops_at_an_eos_that_doubles(twin):
    lists = load_tokenizer(LISTS | {twin: 15})
    assert (lists.decode([1, 15, 2]), lists.decode([1, 15, 2], stop_at_eos=False)) == ("1", "1 2")


def test_bpe_numbers_bytes_then_merges_and_saves_a_tokenizer_json(tmp_path):
    bpe = fit_tokenizer(BPE | {"path": tmp_path}, real_texts())
    text = "def self é\x00🙂 <|endoftext|>"
    ids = bpe.encode(text, add_bos=True, add_eos=True)
    assert (ids[0], ids[-1], len(bpe), bpe.decode(ids)) == (400, 401, 402, text)
    assert bpe.encode("\x00🙂") == list("\x00🙂".encode())
    assert 256 <= max(ids[1:-1]) < 400
    assert tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode(text).ids == ids[1:-1]
    for path in tmp_path, tmp_path / "tokenizer.json":
        assert load_tokenizer(BPE | {"path": path}).encode(text) == ids[1:-1]


def test_bpe_takes_a_pattern():
    assert fit_tokenizer(BPE | {"pattern": r"[^,]+|,"}, ["a b,a b,a b"]).encode("a b,") == [257, 44]


@pytest.mark.slow
def test_fitting_gives_the_same_tokenizer_on_every_run(tmp_path):
    script = (
        "import sys, raypipe, argparse; raypipe.fit_tokenizer({'path': sys.argv[1], **%r}, open(argparse.__file__))"
    )
    for name in "ab":
        python("-c", script % (BPE | {"mergeable_vocab_size": 2000, "bos_id": None, "eos_id": None}), tmp_path / name)
    assert (tmp_path / "a/tokenizer.json").read_bytes() == (tmp_path / "b/tokenizer.json").read_bytes()


@pytest.mark.parametrize("config", [{"type": "char"}, BPE])
def test_fitting_streams_its_texts(config):
    """The texts come to 3 MB, which is several batches."""
    alive = most = 0

    class Counted(str):
        def __del__(self):
            nonlocal alive
            alive -= 1

    def texts():
        nonlocal alive, most
        for _ in range(100):
            alive += 1
            most = max(most, alive)
            yield Counted("some words " * 50 + "z" * 30_000)

    assert len(fit_tokenizer(config, texts()).encode("some words")) <= 10
    assert most < 50


def rustbpe(merges, pattern=r"\S+|\s+"):
    entries = [{"left": left, "right": right, "token_id": 256 + n} for n, (left, right) in enumerate(merges)]
    return json.dumps({"pattern": pattern, "merges": entries})


def merge_lowest_first(data, merges):
    ids = list(data)
    while found := [(merges.index(pair), at) for at, pair in enumerate(zip(ids, ids[1:])) if pair in merges]:  # noqa: RUF007
        rank, at = min(found)
        ids[at : at + 2] = [256 + rank]
    return ids


MERGES = [(97, 97), (97, 98), (256, 257), (0xC3, 0xA9), (259, 97), (98, 256)]


@pytest.fixture(scope="module")
def from_rustbpe(tmp_path_factory):
    path = writers.write(tmp_path_factory.mktemp("rustbpe") / "tokenizer.rustbpe.json", rustbpe(MERGES))
    return load_tokenizer(
        {"type": "bpe", "path": path.parent, "mergeable_vocab_size": 300, "eos_id": 300, "unk_id": 301}
    )


@given(words=st.lists(st.text("abé", min_size=1), min_size=1))
def test_a_rustbpe_file_gives_its_own_ids(from_rustbpe, words):
    expected = writers.flat([*merge_lowest_first(word.encode(), MERGES), 32] for word in words)[:-1]
    assert from_rustbpe.encode(" ".join(words)) == expected
    assert from_rustbpe.decode([*expected, 301, 300, 97]) == " ".join(words) + "?"
    assert len(from_rustbpe) == 302


@pytest.mark.parametrize("content", ["{", "[]", rustbpe([(97, 256)]), rustbpe([], "(")])
def test_a_damaged_bpe_file_is_refused(tmp_path, content):
    with pytest.raises(DataError, match="a.json"):
        load_tokenizer({"type": "bpe", "path": writers.write(tmp_path / "a.json", content)})


@pytest.mark.parametrize("kind", ["char", "bpe"])
def test_a_vocabulary_that_is_not_there_yet_says_how_to_fit_it(tmp_path, kind):
    config = {"type": kind, "path": tmp_path / "new"} | ({"mergeable_vocab_size": 260} if kind == "bpe" else {})
    source = pipeline(writers.parquet(tmp_path / "a.parquet", text=["abab", None, "ba"]), config)
    with pytest.raises(ConfigError, match="no vocabulary at .*fit_tokenizer"):
        source.loader()
    assert list(source.texts()) == ["abab", "ba"]
    fitted = fit_tokenizer(source.config.tokenizer, source.texts())
    assert source.tokenizer.encode("abab") == fitted.encode("abab")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"type": "bpe"}, "mergeable_vocab_size is required"),
        (BPE | {"mergeable_vocab_size": 255}, "mergeable_vocab_size is 255"),
        (BPE | {"eos_id": 0}, "eos_id is 0, which is also a byte or a merge"),
        (BPE | {"pattern": "("}, "not a valid regular expression"),
        (LISTS | {"pad_id": 16}, "pad_id is 16"),
        ("some/model", "already fitted"),
    ],
)
def test_a_config_that_cannot_be_fitted_is_refused(config, message):
    with pytest.raises(ConfigError, match=message):
        fit_tokenizer(config, ["a"])


@pytest.mark.parametrize("config", [{"type": "char"}, BPE])
@pytest.mark.parametrize(("text", "message"), [(None, "is a NoneType"), ("a\ud800", "has a lone surrogate")])
def test_a_corpus_item_that_is_no_text_is_named(config, text, message):
    with pytest.raises(DataError, match=f"Text 1 {message}"):
        fit_tokenizer(config, ["a", text])
