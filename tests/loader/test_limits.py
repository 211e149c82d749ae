"""Data and settings of an odd size, and a machine that has run out of disk or memory."""

import gzip
import json
import os
import tracemalloc
from collections import Counter

import pytest
import tokenizers

import raypipe
from raypipe.formats.records import RECORD_LIMIT
from tests import writers
from tests.support import GPT2, SMOL, documents, left_out, pipeline, python, run, texts

BYTES = {"type": "byte"}
LIMITED = """
import resource
from tests.support import pipeline, raypipe, run

def limit(name, size):
    resource.setrlimit(getattr(resource, name), (size, size))

def attempt(source, **settings):
    try:
        print(sum(batch.num_tokens for batch in run(pipeline(source, {"type": "byte"}, **settings))))
    except raypipe.ConfigError as error:
        print(error)
"""


@pytest.mark.slow
def test_tables_are_read_on_a_full_disk(tmp_path):
    paths = [str(writers.table(tmp_path / name, [{"id": 1, "text": "abc"}])) for name in ("a.jsonl", "a.csv")]
    script = f"{LIMITED}\nlimit('RLIMIT_FSIZE', 0)\nfor path in {paths}: attempt(path)"
    assert python("-c", script, env=os.environ | {"RAYPIPE_CACHE_DIR": str(tmp_path / "cache")}).split() == ["4", "4"]


@pytest.mark.slow
def test_a_setting_that_takes_all_the_memory_is_named(tmp_path):
    path = str(writers.jsonl(tmp_path / "a.jsonl", [{"text": "a", "n": 1}] * 64))
    script = f"""{LIMITED}
attempt({path!r})
limit('RLIMIT_DATA', 2**32)
attempt(dict(path={path!r}, where="len(range(n + 2000000000)) > 0", on_error="skip"))
attempt({path!r}, seq_len=2**24, global_size=64, strategy="none", shape="fixed")
"""
    _, where, step = python("-c", script).splitlines()
    assert where.startswith("sources.where (len(range(n + 2000000000)) > 0) takes more memory")
    assert step.startswith("Step 0 takes more memory than there is. Lower batch.global_size or packing.seq_len")


def test_a_step_of_a_billion_rows_is_refused_unless_it_only_means_the_whole_epoch(tmp_path):
    path = writers.jsonl(tmp_path / "a.jsonl", [{"input_ids": [1] * 8}] * 9)
    assert [batch.num_tokens for batch in run(pipeline(path, global_size=10**9))] == [72]
    for source, settings in [
        (path, {"micro_size": 2}),
        (path, {"shape": "static"}),
        ([{"path": path, "weight": 1}], {"epoch_steps": 2}),
    ]:
        with pytest.raises(raypipe.ConfigError, match=r"batch\.global_size is over 16,777,216"):
            pipeline(source, global_size={0: 4, 9: 10**9}, **settings)


@pytest.mark.parametrize("stream", [False, True])
def test_a_text_file_takes_memory_by_its_size_and_not_by_the_limit(tmp_path, stream):
    expected = ["tiny", "compressed", "long " * 2**16]
    for name, text in zip(["a.txt", "b.txt.gz", "c.txt"], map(str.encode, expected)):
        writers.write(tmp_path / name, gzip.compress(text) if name.endswith("gz") else text)
    source = {"path": tmp_path, "stream": stream}
    assert texts(source) == expected
    tracemalloc.start()
    try:
        run(pipeline(source, BYTES, seq_len=2**12, global_size=64))
        assert tracemalloc.get_traced_memory()[1] < RECORD_LIMIT // 2
    finally:
        tracemalloc.stop()


def test_a_slice_of_very_many_records_is_parsed_in_parts_and_loses_only_its_bad_ones(tmp_path):
    lines = [json.dumps({"input_ids": [number + 1]}) for number in range(70_000)]
    lines[68_000] = "{"
    source = {"path": writers.write(tmp_path / "a.jsonl", "\n".join(lines)), "stream": True, "on_error": "skip"}
    found = documents(source, strategy="concat", seq_len=2**14)
    assert writers.flat(found) == [*range(1, 68_001), *range(68_002, 70_001)]


def as_chat(text):
    return {"messages": [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": text}]}


@pytest.mark.model
@pytest.mark.parametrize(
    ("name", "record", "letter"),
    [(GPT2, lambda text: {"text": text}, "a"), (GPT2, lambda text: {"text": text}, "語"), (SMOL, as_chat, "a")],
)
def test_an_enormous_word_is_a_bad_record_where_a_library_would_encode_it(tmp_path, name, record, letter):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name)
    # raypipe's own backend does not run these tokenizers once they have a normalizer.
    tokenizer.backend_tokenizer.normalizer = tokenizers.normalizers.NFC()
    word = letter * (2**24 // len(letter.encode()) + 1)
    path = writers.jsonl(tmp_path / "a.jsonl", [record("Short.")] * 1100 + [record(f"x{word}y"), record("Short.")])
    with pytest.raises(raypipe.DataError, match=r"record 1100 .* with no space.* `on_error: skip`"):
        run(pipeline(path, tokenizer, seq_len=256, global_size=64))
    assert left_out(pipeline({"path": path, "on_error": "skip"}, tokenizer, seq_len=256)) == {"bad_records": 1}


@pytest.mark.model
def test_an_enormous_word_is_encoded_where_raypipes_own_backend_serves(tmp_path):
    path = writers.jsonl(tmp_path / "a.jsonl", [{"text": "a" * 2**24}])
    four_letters, eos = 24794, 50256
    found = documents(path, GPT2, strategy="concat", seq_len=2**16, global_size=64)
    assert Counter(writers.flat(found)) == {four_letters: 2**22, eos: 1}
