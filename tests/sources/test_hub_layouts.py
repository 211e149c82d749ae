"""raypipe finds the same records in a repository as `datasets.load_dataset` does, both asking a hub on loopback."""

import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

from tests.hub import datasets_library
from tests.support import refusal, remedy, texts

pytestmark = pytest.mark.slow

REPO = "some/data"


def stored(name):
    """Two records that tell which file they are from, in the format that its name shows."""
    records = [{"text": f"{name} {number}"} for number in range(2)]
    if name.endswith(".parquet"):
        pq.write_table(pa.Table.from_pylist(records), sink := pa.BufferOutputStream())
        return sink.getvalue().to_pybytes()
    if name.endswith(".csv"):
        return "".join(["text,n\n", *(f"{record['text']},1\n" for record in records)]).encode()
    if name.endswith(".json"):
        return json.dumps(records).encode()
    lines = "".join(json.dumps(record) + "\n" for record in records).encode()
    return gzip.compress(lines) if name.endswith(".gz") else lines


def push(hub, names, configs=()):
    header = yaml.safe_dump({"license": "mit"} | ({"configs": configs} if configs else {}))
    others = {"README.md": f"---\n{header}---\nA card.\n".encode(), ".gitattributes": b"*.parquet filter=lfs\n"}
    hub.push(REPO, {name: stored(name) for name in names.split()} | others)


def config(name, default=None, **splits):
    files = [{"split": split, "path": path} for split, path in splits.items()]
    return {"config_name": name, "data_files": files} | ({"default": True} if default else {})


LAYOUTS = {
    "trl-lib/Capybara": (
        "data/train-00000-of-00001.parquet data/test-00000-of-00001.parquet",
        [config("default", train="data/train-*", test="data/test-*")],
    ),
    "HuggingFaceH4/ultrachat_200k": (
        "data/train_sft-00000-of-00002-a3ecf92756993583.parquet data/train_sft-00001-of-00002-0a1804bcb6ae68c6.parquet "
        "data/test_sft-00000-of-00001-f7dfac4afe5b93f4.parquet data/train_gen-00000-of-00001-a6c9fb894be3e50b.parquet",
        [config("default", **{split: f"data/{split}-*" for split in ("train_sft", "test_sft", "train_gen")})],
    ),
    "HuggingFaceFW/fineweb-edu": (
        "data/CC-MAIN-2013-20/train-00000-of-00001.parquet data/CC-MAIN-2024-10/000_00000.parquet "
        "sample/10BT/000_00000.parquet sample/10BT/001_00000.parquet",
        [
            config("default", train="data/*/*"),
            config("sample-10BT", train="sample/10BT/*"),
            config("CC-MAIN-2024-10", train="data/CC-MAIN-2024-10/*"),
        ],
    ),
    "allenai/c4": (
        "en/c4-train.00000-of-00002.json.gz en/c4-train.00001-of-00002.json.gz en/c4-validation.00000-of-00001.json.gz "
        "multilingual/c4-no.tfrecord-00000-of-00001.json.gz multilingual/c4-no-validation.00000-of-00001.json.gz",
        [
            config("en", train="en/c4-train.*.json.gz", validation="en/c4-validation.*.json.gz"),
            config("no", train=["multilingual/c4-no.*.json.gz"], validation=["multilingual/c4-no-validation.*.gz"]),
        ],
    ),
    "tatsu-lab/alpaca": ("data/train-00000-of-00001-a09b74b3ef9c3b56.parquet", []),
    "databricks/databricks-dolly-15k": ("databricks-dolly-15k.jsonl", []),
    "yahma/alpaca-cleaned": ("alpaca_data_cleaned.json", []),
    "timdettmers/openassistant-guanaco": ("best_replies_train.jsonl best_replies_eval.jsonl", []),
    "Anthropic/hh-rlhf": (
        "harmless-base/train.jsonl.gz harmless-base/test.jsonl.gz helpful-base/train.jsonl.gz "
        "helpful-base/test.jsonl.gz red-team-attempts/red_team_attempts.jsonl.gz",
        [],
    ),
    "OpenAssistant/oasst1": (
        "2023-04-12_oasst_all.messages.jsonl.gz data/train-00000-of-00001-b42a775f407cee45.parquet "
        "data/validation-00000-of-00001-134b8fd0c89408b6.parquet",
        [],
    ),
    "folders for splits": ("train/chunk1/a.jsonl train/chunk2/test.jsonl dev/a.jsonl notes/more.jsonl", []),
    "several formats": ("train.csv train_1.parquet train_2.parquet", []),
    "a folder for each config": (
        "a/train.csv a/test.csv b/all.csv",
        [{"config_name": "a", "data_dir": "a"}, {"config_name": "b", "data_dir": "b", "default": True}],
    ),
    "files with no split": (
        "unit_test_tasks.jsonl more.jsonl other.jsonl",
        [{"config_name": "only", "data_files": ["unit_test_tasks.jsonl", "more.jsonl"]}],
    ),
    "overlaps": (
        "data/0.jsonl data/1.jsonl data/old/0.jsonl",
        [config("default", sample="data/0.jsonl", train="data/*"), config("deep", train="data/**/*.jsonl")],
    ),
}
"""Those with an owner are modelled on the files of that repository."""


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_config_and_split_has_the_records_that_datasets_finds(hub, monkeypatch, layout):
    names, configs = LAYOUTS[layout]
    push(hub, names, configs)
    datasets = datasets_library(monkeypatch)
    for name in [None, *(one["config_name"] for one in configs)]:
        try:
            theirs = datasets.load_dataset(REPO, name)
        except ValueError as error:
            theirs, message = {}, refusal(REPO)
            assert "Config name is missing" in str(error).partition("\n")[0]  # noqa: PT017
            assert str([one["config_name"] for one in configs]) in message
            assert remedy(message, "config") == {"config": configs[0]["config_name"]}
        for split, records in theirs.items():
            assert sorted(texts({"path": REPO, "config": name, "split": split})) == sorted(records["text"])
        if "train" in theirs:
            assert sorted(texts({"path": REPO, "config": name})) == sorted(theirs["train"]["text"])
        elif theirs:
            assert "not clear which to train on" in refusal({"path": REPO, "config": name})


@pytest.mark.parametrize(
    ("names", "expected"), [("data.jsonl test.jsonl", None), ("train_test/train.csv train_test/test.csv", "train.csv")]
)
def test_where_datasets_would_give_held_out_records_for_training_raypipe_does_not(hub, names, expected):
    push(hub, names)
    if expected:
        assert texts(REPO) == [f"train_test/{expected} {number}" for number in range(2)]
    else:
        assert remedy(refusal(REPO), "exclude") == {"exclude": ["./test.jsonl"]}


@pytest.mark.parametrize("split", [None, "train"])
@pytest.mark.parametrize(
    "names",
    ["Train.csv Test.csv", "StoriesTrain.csv StoriesValid.csv", "training_data/train.csv training_data/test.csv"],
)
def test_held_out_files_that_datasets_overlooks_are_not_trained_on(hub, names, split):
    push(hub, names)
    assert texts({"path": REPO, "split": split}) == [f"{names.split()[0]} {number}" for number in range(2)]


@pytest.mark.parametrize("names", ["HumanEval.csv", "TestBench-1.csv TestBench-2.csv"])
def test_a_data_set_whose_own_name_sounds_held_out_is_its_training_split(hub, names):
    push(hub, names)
    assert len(texts({"path": REPO, "split": "train"})) == 2 * len(names.split())


def test_files_of_other_configs_are_never_opened(hub):
    push(hub, "a/1.jsonl b/x.json b/y.csv", [config("a", True, train="a/*"), config("b", train="b/*")])
    hub.push(REPO, {"b/images.zip": b"PK", "b/unnamed": b"Notes."})
    assert texts(REPO) == ["a/1.jsonl 0", "a/1.jsonl 1"]
    assert {url.rpartition("/")[2] for url in hub.requests if "/resolve/" in url} == {"README.md", "1.jsonl"}
    assert "has only ['a', 'b']" in refusal({"path": REPO, "config": "c"})
    assert "The splits there are ['train']" in refusal({"path": REPO, "split": "test"})


def test_nothing_else_stands_in_for_training_files_that_are_missing(hub):
    push(
        hub,
        "a/test.jsonl b/train.jsonl",
        [config("a", True, train="a/train*", test="a/test*"), config("b", train="b/*")],
    )
    assert "none of the files that its README.md gives the split 'train'" in refusal(REPO)
    assert "holds no data files that exclude leaves" in refusal({"path": REPO, "config": "b", "exclude": ["b/"]})
