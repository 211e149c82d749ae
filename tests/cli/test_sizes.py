"""The sizes that `raypipe inspect` chooses, and whether its comments say what the loader then delivers."""

import random
import re

import pytest

import raypipe
from tests import command, writers
from tests.support import BERT, SMOL, random_lengths, run

WORDS = ["river", "stone", "lantern", "harbour", "meadow", "winter", "copper"]


def words(length, seed):
    return " ".join(random.Random(seed).choices(WORDS, k=length))


def chat(length, seed=0):
    return {"messages": [{"role": "user", "content": "Go on."}, {"role": "assistant", "content": words(length, seed)}]}


def table(make, lengths):
    return lambda path: writers.jsonl(path / "a.jsonl", [make(length, n) for n, length in enumerate(lengths)])


def text(length, seed):
    return {"text": words(length, seed)}


def pair(length, seed):
    return {"prompt": "Go on.", "chosen": " " + words(length, seed), "rejected": " No."}


SHORT = random_lengths(1000, 40)
CASES = {
    "short texts": (table(text, SHORT), "byte"),
    "texts of which half are empty": (table(text, [0, 20] * 500), "byte"),
    "long texts": (table(text, random_lengths(300, 2000)), "byte"),
    "texts that fill half a row": (table(text, [170] * 500), "byte"),
    "megatron": (lambda path: writers.megatron(path / "a.bin", [[7] * n for n in random_lengths(900, 900)]), None),
    "flat tokens": (lambda path: writers.llmq(path / "a.bin", [7] * 500_000), None),
}
MODEL_CASES = {
    "chats": (table(chat, SHORT), SMOL),
    "chats of which some are dropped": (table(chat, [100, 3000] * 60), SMOL),
    "pairs": (table(pair, SHORT), "openai-community/gpt2"),
    "masked": (table(text, random_lengths(1000, 300)), BERT),
    "classification": (table(lambda n, seed: text(n, seed) | {"label": seed % 2}, [*SHORT, 9000]), BERT),
    "contrastive": (table(lambda n, seed: {"query": f"{seed}?", "positive": words(n, seed)}, SHORT), BERT),
    "generation": (table(lambda n, seed: {"messages": chat(n, seed)["messages"][:1]}, SHORT), SMOL),
}


@pytest.mark.parametrize("name", [*CASES, *(pytest.param(name, marks=pytest.mark.model) for name in MODEL_CASES)])
def test_an_epoch_has_many_steps_and_the_comments_say_what_they_hold(tmp_path, name):
    write, tokenizer = (CASES | MODEL_CASES)[name]
    write(tmp_path)
    options = ["--tokenizer", tokenizer] if tokenizer else []
    step = command.data("inspect", tmp_path, *options, "-o", config := tmp_path / "starter.yaml")["step"]
    comments = "".join(re.findall("#.*", config.read_text())).replace(",", "")
    assert list(map(int, re.findall(r"\d+", comments))) == list(filter(None, step.values()))

    batches = run(raypipe.Pipeline.from_yaml(config))
    steps = batches[-1].step + 1
    assert 10 <= steps <= 200
    assert step["epoch_steps"] == pytest.approx(steps, rel=0.1)
    assert step["tokens"] == pytest.approx(sum(batch.num_tokens for batch in batches) / steps, rel=0.1)
    if name != "flat tokens":
        records = {segment.record for batch in batches for segment in batch.segments()}
        assert step["examples"] == pytest.approx(len(records) / steps, rel=0.1, abs=0.5)
    if name == "contrastive":
        assert all(batch.ends_step for batch in batches)
    else:
        assert max(batch["input_ids"].numel() for batch in batches) <= 8192


@pytest.mark.model
def test_a_thousand_chats_make_dozens_of_steps_also_where_no_tokenizer_is_given(tmp_path):
    found = command.data("inspect", table(chat, SHORT)(tmp_path), "-o", config := tmp_path / "starter.yaml")
    assert found["step"]["epoch_steps"] == pytest.approx(raypipe.Pipeline.from_yaml(config).num_steps(), rel=0.35)
    assert found["step"]["epoch_steps"] >= 20


def test_a_large_corpus_gets_large_steps_in_small_batches(tmp_path):
    with (tmp_path / "a.bin").open("wb") as sparse:
        sparse.truncate(2**33)
    found = command.data("inspect", tmp_path, "--dtype", "uint16")
    assert found["config"]["batch"] == {"global_size": 256, "micro_size": 4}
    assert found["step"] == {"examples": None, "tokens": 2**19, "epoch_steps": 2**13}


def test_rows_are_shortened_only_as_far_as_leaves_room_for_every_record(tmp_path):
    def seq_len(longest):
        path = writers.jsonl(tmp_path / f"{longest}.jsonl", [{"text": "a"}] * 99 + [{"text": "a" * longest}])
        return command.data("inspect", path, "--tokenizer", "byte")["config"]["packing"]["seq_len"]

    assert [seq_len(longest) for longest in (1, 200, 600)] == [256, 512, 2048]
