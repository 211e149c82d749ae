"""The commands, on data as it is published."""

import json

import pytest

import raypipe
from tests import command, writers
from tests.command import BYTES
from tests.support import SMOL, run, segments_of

ALPACA = {"instruction": "Name the tree.", "input": "Acorns", "output": "Oak."}


def starter(path, folder, *options):
    """What inspect writes for the source, and the config's file."""
    found = command.data("inspect", path, "-o", config := folder() / "starter.yaml", *options)
    return {key: value for key, value in found["config"]["sources"][0].items() if key != "path"}, config


def test_a_folder_of_splits_and_links_needs_no_setting(tmp_path, folder):
    for split in "train", "test":
        writers.jsonl(tmp_path / f"v1/{split}.jsonl", [{"text": split}])
    (tmp_path / "latest").symlink_to("v1")
    settings, config = starter(tmp_path, folder, "--tokenizer", "byte")
    assert (settings, command.data("check", config)["samples"]) == ({}, 1)


@pytest.mark.parametrize(
    ("files", "settings"),
    [
        ({"train_gen.jsonl": '{"text": "a"}', "train_sft.jsonl": '{"text": "b"}'}, {"split": "train_gen"}),
        ({"a.jsonl": '{"text": "a"}', "test.jsonl": '{"text": "b"}'}, {"exclude": ["./test.jsonl"]}),
        ({"a.csv": "text,split\na,train\nb,test\n"}, {"where": "split = 'train'"}),
        ({"a.txt": "a\n<|endoftext|>\nb"}, {"separator": "<|endoftext|>"}),
    ],
)
def test_check_fails_on_unclear_files_until_the_setting_that_inspect_writes_is_there(tmp_path, folder, files, settings):
    for name, content in files.items():
        writers.write(tmp_path / name, content)
    assert f"`{min(settings)}: " in command.text("check", command.config(folder(), tmp_path, BYTES), status=1)
    found, config = starter(tmp_path, folder, "--tokenizer", "byte")
    assert found == settings
    assert command.data("check", config)["ok"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "content", "settings", "text"),
    [
        ("a.json", json.dumps([ALPACA], indent=2), {"overlong": "drop"}, "Name the tree.\n\nAcorns\n\nOak."),
        ("a.csv", "id;body\n1;Some text\n", {"text": "body"}, "Some text"),
        ("a.jsonl", '{"id": "7", "doc": {"body": "Some text"}}', {"text": "doc.body"}, "Some text"),
        (
            "a.jsonl",
            '{"instruction": "Say.", "context": "So", "response": "Yes"}',
            {"instruction": "instruction", "input": "context", "output": "response", "overlong": "drop"},
            "Say.\n\nSo\n\nYes",
        ),
    ],
    ids=["alpaca", "csv", "nested", "dolly"],
)
def test_inspect_writes_a_config_that_reads_it(tmp_path, folder, name, content, settings, text):
    found, config = starter(writers.write(tmp_path / name, content), folder, "--tokenizer", "byte")
    assert found == settings
    assert writers.flat(map(segments_of, run(raypipe.Pipeline.from_yaml(config)))) == [[*text.encode(), 257]]


def test_inspect_shows_the_masks_that_are_followed(tmp_path):
    path = writers.parquet(tmp_path / "a.parquet", input_ids=[[1, 2, 0]], attention_mask=[[1, 1, 0]], id=[7])
    found = command.data("inspect", path)
    assert [column["read_as"] for column in found["columns"]] == ["tokens", "attention_mask", None]
    assert found["tokens"]["value"] == 2


@pytest.mark.model
def test_inspect_knows_rendered_text_and_chats_stored_as_json_text(tmp_path, folder):
    rendered = writers.jsonl(tmp_path / "a.jsonl", [{"text": "<|im_start|>user\nHi<|im_end|>\n"}])
    settings, config = starter(rendered, folder)
    assert settings == {"special_tokens": "parse"}
    assert run(raypipe.Pipeline.from_yaml(config))[0]["input_ids"][0, 0] == 1
    chat = json.dumps([{"from": "Human", "text": "Hi"}, {"from": "GPT", "text": "Hello"}])
    assert starter(writers.parquet(tmp_path / "a.parquet", dialog=[chat]), folder)[0]["messages"] == "dialog"


@pytest.mark.model
def test_show_tells_what_is_trained_of_each_layout(tmp_path):
    user, reply = {"role": "user", "content": "Acorns?"}, {"role": "assistant", "content": "Oak."}
    early = {"role": "assistant", "content": "Elm."}
    writers.write(tmp_path / "alpaca/a.json", json.dumps([ALPACA | {"history": [["Leaves?", "Ash."]]}]))
    writers.parquet(tmp_path / "chats/a.parquet", prompt=[[user, early, user]], completion=[[reply]])
    writers.jsonl(
        tmp_path / "chats/b.jsonl", [{"messages": [user, early | {"weight": 0}, user, reply], "system": "Hush."}]
    )
    config = command.config(
        tmp_path, [tmp_path / "alpaca", tmp_path / "chats"], SMOL, seq_len=256, sampler="sequential"
    )
    segments = [segment for row in command.data("show", config)["rows"] for segment in row["segments"]]
    trained = [[part["text"] for part in segment["runs"] if part["trained"]] for segment in segments]
    assert trained == [["Ash.<|im_end|>", "Oak.<|im_end|>"], ["Oak.<|im_end|>"], ["Oak.<|im_end|>"]]
    assert segments[2]["runs"][0]["text"].startswith("<|im_start|>system\nHush.")


def test_records_whose_meaning_is_in_doubt_stop_a_loader_and_fail_check(tmp_path):
    records = [{"prompt": "Sky? ", "completion": "Green.", "label": number % 7 != 3} for number in range(200)]
    path = writers.parquet(tmp_path / "a.parquet", **{key: [record[key] for record in records] for key in records[0]})
    config = command.config(tmp_path, path, BYTES, seq_len=16, window_bytes=500, sampler="sequential")
    with pytest.raises(raypipe.DataError, match="a.parquet, record 3, .*label"):
        run(raypipe.Pipeline.from_yaml(config))
    assert "a.parquet, record 3, " in command.text("check", config, status=1)


CHAT = [{"role": "user", "content": "Two and two?"}, {"role": "assistant", "content": "Four."}]
SIDES = {"chosen": "chosen", "rejected": "rejected", "overlong": "drop"}


@pytest.mark.parametrize(
    ("record", "settings"),
    [
        ({"prompt": "Two and two?", "chosen": "Four.", "rejected": "Five."}, {"prompt": "prompt"}),
        ({"question": "Two and two?", "chosen": "Four.", "rejected": "Five."}, {"prompt": "question"}),
        pytest.param(
            {"chosen": CHAT, "rejected": [CHAT[0], CHAT[1] | {"content": "Five."}]}, {}, marks=pytest.mark.model
        ),
        pytest.param(
            {"conversations": CHAT[:1], "chosen": CHAT[1], "rejected": CHAT[1] | {"content": "Five."}},
            {"prompt": "conversations"},
            marks=pytest.mark.model,
        ),
    ],
)
def test_inspect_recognises_pairs_and_show_prints_their_sides_together(tmp_path, folder, record, settings):
    options = ["--tokenizer", "byte"] if isinstance(record["chosen"], str) else []
    found, config = starter(writers.jsonl(tmp_path / "a.jsonl", [record]), folder, *options)
    assert {"overlong": "drop"}.items() <= found.items() <= (SIDES | settings).items()  # Usual names need no setting.
    _, chosen, rejected = command.text("show", config).split("─── ")
    for shown, side, reply in (chosen, "chosen", "Four."), (rejected, "rejected", "Five."):
        assert f"record 0, {side}," in shown
        assert shown.count("Two and two?") == 1
        assert f"  trained │{reply}" in shown


def test_inspect_reads_chats_as_the_loader_does_and_tells_of_the_pairs_beside_them(tmp_path):
    record = {"messages": CHAT, "chosen": CHAT, "rejected": [CHAT[0], CHAT[1] | {"content": "Five."}]}
    found = command.data("inspect", writers.jsonl(tmp_path / "a.jsonl", [record]))
    assert found["kind"] == "messages"
    assert any("`chosen: chosen`, `rejected: rejected`" in note for note in found["notes"])


def test_plan_and_check_count_both_rows_of_a_padded_pair(tmp_path):
    path = writers.jsonl(tmp_path / "a.jsonl", [{"prompt": "abc", "chosen": "defg", "rejected": "hijk"}])
    config = command.config(tmp_path, path, BYTES, layout="padded")
    assert command.data("plan", config)["fill"] == command.exactly(1)
    assert command.data("check", config)["tokens"] == 16
