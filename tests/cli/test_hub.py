"""The commands on a data set of the hub."""

import json

import yaml

from tests import command, writers
from tests.support import pipeline

REPO = "some/data"
CARD = b"""---
configs:
- {config_name: a, data_dir: a}
- {config_name: b, data_dir: b}
---
"""


def push(hub, word, branch="main"):
    names = [f"{config}/{split}" for config in "ab" for split in ("train", "test")]
    files = {f"{name}.jsonl": f'{{"text": "{word} {name}"}}\n'.encode() * 8 for name in names}
    hub.push(REPO, files | {"README.md": CARD}, branch)


def test_inspect_writes_a_config_for_a_name_and_the_other_commands_read_it(hub, tmp_path):
    push(hub, "main")
    push(hub, "tagged", "v1")
    guessed = command.data("inspect", REPO)
    assert guessed["config"]["sources"] == [{"path": f"hf://datasets/{REPO}", "config": "a"}]
    choice = ["--config", "b", "--split", "test", "--revision", "v1"]
    command.text("inspect", REPO, *choice, "--tokenizer", "byte", "-o", config := tmp_path / "starter.yaml")
    assert yaml.safe_load(config.read_text())["sources"][0]["revision"] == "v1"
    assert "agged b/test" in command.text("show", config)  # The first token is untrained, and so shown apart.
    assert command.data("check", config)["ok"]
    assert "steps" in command.text("plan", config).lower()
    assert "has no such repository" in command.text("inspect", "some/other", status=1)


def test_show_goes_back_to_a_states_commit(hub, tmp_path):
    push(hub, "before")
    source, settings = {"path": REPO, "config": "a"}, {"seq_len": 32, "global_size": 1}
    with pipeline(source, command.BYTES, **settings).loader(engine="local") as loader:
        next(loader)
        state = writers.write(tmp_path / "state.json", json.dumps(loader.state_dict()))
    push(hub, "after")
    config = command.config(tmp_path, source, command.BYTES, **settings)
    assert "efore a/train" in command.text("show", config, "--state", state)


def test_inspect_streams_a_repository_with_more_files_than_the_hub_lets_it_count(hub, tmp_path):
    shard = writers.parquet(tmp_path / "a.parquet", text=["Some text."]).read_bytes()
    hub.push(REPO, {f"data/{number}.parquet": shard for number in range(1500)})
    assert command.data("inspect", REPO)["config"]["sources"][0]["stream"]
    assert len(hub.requests) < 200
