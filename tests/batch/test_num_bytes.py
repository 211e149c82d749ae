"""The bytes that a batch's targets stand for."""

import pickle

import pytest
import tokenizers

import raypipe
from tests import writers
from tests.support import GPT2, SMOL, pipeline, run

TEXTS = ["Grüß dich, Welt.", "日本語 and 🦜 too", "a", "Two  spaces\nand a line"]
SIZES = [len(text.encode()) for text in TEXTS]


@pytest.fixture
def data(tmp_path):
    return writers.jsonl(tmp_path / "a.jsonl", [{"text": text} for text in TEXTS])


def by_record(batches):
    sizes = [0] * len(TEXTS)
    for batch in batches:
        for segment, size in zip(batch.segments(), batch.num_bytes.tolist(), strict=True):
            sizes[segment.record] += size
    return sizes


def sentencepiece(folder):
    """A tokenizer in Llama 2's style: it puts a space before a text, and spells rare letters as bytes."""
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "▁a", "ü"]
    model = tokenizers.models.BPE({token: n for n, token in enumerate(tokens)}, [("▁", "a")], byte_fallback=True)
    built, normalizers, decoders = tokenizers.Tokenizer(model), tokenizers.normalizers, tokenizers.decoders
    built.add_special_tokens(tokens[:3])
    built.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    built.decoder = decoders.Sequence(steps)
    writers.write(folder / "tokenizer_config.json", '{"bos_token": "<s>", "eos_token": "</s>"}')
    writers.write(folder / "tokenizer.json", built.to_str())
    return {"path": folder}


@pytest.mark.parametrize("kind", ["byte", "char", "bpe", "sentencepiece", pytest.param(GPT2, marks=pytest.mark.model)])
@pytest.mark.parametrize(("labels", "seq_len"), [("next_token", 64), ("shifted", 8)])
def test_they_are_the_bytes_of_each_text(tmp_path, data, kind, labels, seq_len):
    if kind in ("char", "bpe"):
        tokenizer = {"type": kind, "path": tmp_path / "fitted"}
        tokenizer |= {"mergeable_vocab_size": 290, "bos_id": 290, "eos_id": 291} if kind == "bpe" else {}
        raypipe.fit_tokenizer(tokenizer, TEXTS * 9)
    else:
        tokenizer = {"byte": {"type": kind}, GPT2: {"path": kind}}.get(kind) or sentencepiece(tmp_path / "llama")
    batches = run(pipeline(data, tokenizer | {"add_bos": True}, labels=labels, seq_len=seq_len))
    assert by_record(batches) == SIZES
    assert by_record(pickle.loads(pickle.dumps(batches))) == SIZES
    assert by_record(batch.split_sequence(rank, 2) for batch in batches for rank in range(2)) == SIZES


def test_a_token_that_is_no_target_has_none(data):
    assert by_record(run(pipeline(data, {"type": "byte"}, seq_len=64))) == [size - 1 for size in SIZES]


@pytest.mark.model
def test_a_chat_has_those_of_its_reply(tmp_path):
    chat = [{"role": "user", "content": "A greeting?"}, {"role": "assistant", "content": "Grüß dich"}]
    (batch,) = run(pipeline(writers.jsonl(tmp_path / "a.jsonl", [{"messages": chat}]), SMOL, seq_len=64))
    assert batch.num_bytes.tolist() == [len("Grüß dich".encode())]


def test_ids_without_a_tokenizer_are_refused(tmp_path):
    (batch,) = run(pipeline(writers.llmc(tmp_path / "a.bin", range(8))))
    with pytest.raises(raypipe.ConfigError, match="tokenizer"):
        _ = batch.num_bytes
