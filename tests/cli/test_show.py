import json

import pytest
import torch

import raypipe
from tests import command, writers
from tests.command import BYTES
from tests.support import BERT, GPT2, SMOL, numbered, random_lengths, rows_of, run, steps


def segments(shown):
    return [segment for row in shown["rows"] for segment in row["segments"]]


def runs(shown):
    return [(run["trained"], run["text"]) for segment in segments(shown) for run in segment["runs"]]


def rows(shown):
    return [writers.flat(segment["input_ids"] for segment in row["segments"]) for row in shown["rows"]]


def test_the_text_tells_everything_apart_without_colour(tmp_path):
    records = [{"prompt": "Two\nlines\n", "completion": "═══ Row 7"}, {"prompt": "a", "completion": "b"}]
    path = writers.jsonl(tmp_path / "pairs.jsonl", records)
    config = command.config(tmp_path, path, BYTES, seq_len=32, sampler="sequential")
    assert command.text("show", config).splitlines() == [
        "Step 0, epoch 0: 1 row, 29 tokens, 18 targets",
        "",
        "═══ Row 0: 29 tokens",
        f"─── pairs: {path}, record 0, offset 0, 26 tokens",
        "untrained │Two↵",
        "untrained │lines↵",
        "  trained │═══ Row 7<eos>",
        f"─── pairs: {path}, record 1, offset 0, 3 tokens",
        "untrained │a",
        "  trained │b<eos>",
    ]


@pytest.mark.parametrize(
    "layout", [{}, {"shape": "tight"}, {"layout": "padded", "pad_id": 6, "padding_side": "left", "shape": "fixed"}]
)
@pytest.mark.parametrize(
    ("labels", "expected", "following"),
    [
        ("next_token", [(False, "5 6"), (True, " 7 8"), (False, "9"), (True, " 10")], None),
        ("shifted", [(False, "5 6"), (True, " 7 8"), (False, "9"), (True, " 10")], "9"),
        ("same_position", [(True, "5"), (False, " 6"), (True, " 7 8"), (True, "9 10")], None),
        ("none", [(False, "5 6 7 8"), (False, "9 10")], None),
    ],
)
def test_every_label_mode_and_layout(tmp_path, layout, labels, expected, following):
    path = writers.parquet(tmp_path / "a.parquet", input_ids=[[5, 6, 7, 8, 9, 10]], keep=[[1, 0, 1, 1, 1, 1]])
    settings = {"seq_len": 4, "sampler": "sequential", "overlong": "split", "labels": labels, "ignore_index": -1}
    shown = command.data("show", command.config(tmp_path, {"path": path, "mask": "keep"}, **settings, **layout))
    assert (rows(shown), runs(shown)) == ([[5, 6, 7, 8], [9, 10]], expected)
    assert [(s["offset"], s["following_text"], s["target_text"]) for s in segments(shown)] == [
        (0, following, None),
        (4, None, None),
    ]


def test_labels_that_are_not_the_tokens_are_shown(tmp_path):
    path = writers.parquet(tmp_path / "a.parquet", input_ids=[[1, 103, 3]], labels=[[-100, 2, -100]])
    shown = command.text("show", command.config(tmp_path, path, labels="same_position"))
    assert shown.splitlines()[-4:] == ["untrained │1", "  trained │ 103", "untrained │ 3", "  targets │2"]


@pytest.mark.parametrize(("tokenizer", "text"), [(BYTES, "é你🙂 b"), (GPT2, "é你🙂 b"), (BERT, "unaffable, yes")])
@pytest.mark.model
def test_no_boundary_breaks_a_character_or_a_word(tmp_path, tokenizer, text):
    ids = raypipe.load_tokenizer(tokenizer).encode(text)
    labels = [token if number % 2 else -100 for number, token in enumerate(ids)]
    path = writers.parquet(tmp_path / "a.parquet", input_ids=[ids], labels=[labels])
    found = runs(command.data("show", command.config(tmp_path, path, tokenizer, seq_len=32)))
    assert len(found) == len(ids)
    assert "".join(part for _, part in found).removeprefix("[CLS] ").removesuffix(" [SEP]") == text


@pytest.mark.parametrize(
    ("tokenizer", "text", "expected"),
    [
        (BYTES, "aé b", "a¦¦é¦ ¦b¦"),
        pytest.param(GPT2, "Unaffable 你", "Un¦aff¦able¦ ¦¦你¦", marks=pytest.mark.model),
        pytest.param(BERT, "unaffable man", "[CLS]¦ una¦ffa¦ble¦ man¦ [SEP]¦", marks=pytest.mark.model),
    ],
)
def test_token_edges_are_marked_on_request(tmp_path, tokenizer, text, expected):
    path = writers.parquet(tmp_path / "a.parquet", input_ids=[raypipe.load_tokenizer(tokenizer).encode(text)])
    config = command.config(tmp_path, path, tokenizer, seq_len=32, labels="same_position")
    assert command.text("show", config, "--tokens").splitlines()[-1] == f"  trained │{expected}"
    assert "¦" not in command.text("show", config)


@pytest.mark.model
def test_a_chat_trains_on_its_replies(tmp_path):
    chat = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Grüß dich"}]
    config = command.config(tmp_path, writers.jsonl(tmp_path / "a.jsonl", [{"messages": chat}]), SMOL, seq_len=64)
    assert [text for trained, text in runs(command.data("show", config)) if trained] == ["Grüß dich<|im_end|>"]


@pytest.fixture
def config(tmp_path):
    path = writers.megatron(tmp_path / "a.bin", numbered(random_lengths(60, 12)))
    return command.config(tmp_path, path, global_size=5, micro_size=2, balance=True, window_bytes=128)


def test_a_step_and_a_ranks_share_are_those_of_training(config):
    pipeline = raypipe.Pipeline.from_yaml(config)
    streamed = steps(pipeline, view=rows_of, epochs=2)
    last = max(streamed)
    shown = command.data("show", config, "--step", last - 1)
    assert (shown["step"], shown["epoch"], rows(shown)) == (last - 1, 1, streamed[last - 1])
    assert rows(command.data("show", config, "--rows", 2)) == streamed[0][:2]
    assert command.text("show", config, "--rows", 2).endswith("and 3 more rows\n")

    batches = [batch for batch in run(pipeline, rank=1, world_size=2) if batch.step == 3]
    share = segments(command.data("show", config, "--step", 3, "--rank", 1, "--world-size", 2))
    assert [tuple(segment.values())[:5] for segment in share] == [s for batch in batches for s in batch.segments()]
    assert command.data("show", config, "--rank", 7, "--world-size", 8)["rows"] == []


def test_a_state_from_before_a_filter_needs_allow_source_changes(tmp_path):
    path = writers.jsonl(tmp_path / "a.jsonl", [{"input_ids": [n] * 8, "odd": n % 2} for n in range(40)])
    with raypipe.Pipeline.from_yaml(command.config(tmp_path, path, seq_len=8, global_size=4)).loader() as loader:
        next(loader)
        state = writers.write(tmp_path / "state.json", json.dumps(loader.state_dict()))
    config = command.config(tmp_path, {"path": path, "where": "odd = 1"}, seq_len=8, global_size=4)
    assert "pass --allow-source-changes to go on" in command.text("show", config, "--state", state, status=1)
    shown = command.data("show", config, "--state", state, "--allow-source-changes")
    assert (shown["step"], [row[0] % 2 for row in rows(shown)]) == (1, [1] * 4)


def test_a_state_gives_its_own_step_or_a_later_one_of_its_own_stream(config, tmp_path):
    with raypipe.Pipeline.from_yaml(config).loader(engine="local") as loader:
        loader.seek(2)
        loader.set_epoch(7)
        state, batches = loader.state_dict(), list(loader)
    torch.save({"model": torch.ones(2), "loader": state}, tmp_path / "state.pt")
    for file in writers.write(tmp_path / "state.json", json.dumps(state)), tmp_path / "state.pt":
        for step, flags in (2, []), (5, ["--step", 5]):
            expected = [row for batch in batches if batch.step == step for row in rows_of(batch)]
            assert rows(command.data("show", config, "--state", file, *flags)) == expected
    assert "Cannot seek to step 1" in command.text("show", config, "--state", file, "--step", 1, status=1)


def test_steps_are_added_to_a_blocklist_and_then_stay_away(tmp_path, capsys):
    data = writers.parquet(tmp_path / "data/a.parquet", input_ids=numbered([4] * 80))
    blocked = writers.write(tmp_path / "blocked.jsonl", '{"file": "a.parquet", "record": 0}')
    config = command.config(tmp_path, {"path": data, "blocklist": blocked})

    def records():
        return [{segment.record for segment in batch.segments()} for batch in run(raypipe.Pipeline.from_yaml(config))]

    before = records()
    added = command.data("show", config, "--step", 2, "--last-step", 4, "--blocklist", blocked)
    assert (added["records"], added["sources"]) == (sum(map(len, before[2:5])), ["a"])
    assert "what the config gives from step 0" in capsys.readouterr().err
    assert set().union(*records()) == set().union(*before[:2], *before[5:])
    assert "is no blocklist" in command.text("show", config, "--blocklist", config, status=1)
    assert "needs --blocklist" in command.text("show", config, "--last-step", 3, status=1)


def test_a_long_row_of_a_flat_file_blocks_all_of_its_chunks(tmp_path):
    config = command.config(
        tmp_path, writers.llmc(tmp_path / "a.bin", range(400)), seq_len={0: 8, 1: 24}, global_size=1
    )
    command.text("show", config, "--step", 1, "--blocklist", tmp_path / "blocked.jsonl")
    ids = writers.flat(its["input_ids"] for its in command.data("show", config, "--step", 1)["rows"][0]["segments"])
    entries = map(json.loads, (tmp_path / "blocked.jsonl").read_text().splitlines())
    assert {entry["record"] for entry in entries} == {token // 8 for token in ids}
