"""`torch.distributed.checkpoint` loads a state into the keys of a new loader's."""

import itertools
from types import SimpleNamespace

import pytest
import torch.distributed.checkpoint as dcp

from raypipe import StateError
from raypipe.util.digest import digest
from tests import writers
from tests.support import as_version_1, as_version_2, numbered, pipeline, plain

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]


def save(source, folder, change=lambda state: state):
    """After nine steps. Gives the batch that follows."""
    with source.loader(engine="local") as loader:
        list(itertools.islice(loader, 9))
        state = change(loader.state_dict())
        dcp.save({"loader": SimpleNamespace(state_dict=lambda: state, load_state_dict=id)}, checkpoint_id=folder)
        return plain(next(iter(loader)))


def load(source, folder):
    with source.loader(engine="local") as loader:
        dcp.load({"loader": loader}, checkpoint_id=folder)
        return plain(next(iter(loader)))


@pytest.fixture
def data(tmp_path):
    return writers.table(tmp_path / "a.jsonl", [{"input_ids": ids} for ids in numbered([3] * 200)])


def test_one_that_release_1_saved_opens(data, tmp_path):
    source = pipeline(data, window_bytes=300)
    assert save(source, tmp_path / "saved", as_version_1) == load(source, tmp_path / "saved")


def test_a_bookmark_survives(data, tmp_path):
    source = pipeline({"path": data, "stream": True}, window_bytes=300)
    assert save(source, tmp_path / "saved") == load(source, tmp_path / "saved")


def test_a_setting_that_was_removed_is_noticed_although_its_key_is_dropped(tmp_path):
    data = writers.jsonl(tmp_path / "a.jsonl", [{"prompt": "a", "completion": "b"}] * 200)
    save(pipeline({"path": data, "train_on": "all"}, {"type": "byte"}), tmp_path / "saved")
    with pytest.raises(StateError, match="had a setting when the state was saved that it lacks now"):
        load(pipeline(data, {"type": "byte"}), tmp_path / "saved")


@pytest.mark.parametrize("had_where", [False, True])
def test_one_of_version_2_opens_with_the_settings_that_a_refusal_asks_for(tmp_path, had_where):
    def as_saved_then(state):
        (source,) = (old := as_version_2(state))["sources"]
        source["rules"] |= {"where": "split = 'train'"} if had_where else {}
        source["data"] = " ".join([*source["data"].split()[:2], digest(source["rules"])[:4]])
        return old

    records = [{"prompt": str(n), "completion": "b", "split": "train"} for n in range(200)]
    stated = {"path": writers.jsonl(tmp_path / "a.jsonl", records), "where": "split = 'train'", "ignore": ["images"]}
    source = pipeline(stated, {"type": "byte"})
    assert save(source, tmp_path / "saved", as_saved_then) == load(source, tmp_path / "saved")
