"""What a state can tell about the data and settings that it was saved with."""

import shutil

import pytest

from raypipe import StateError
from tests import writers
from tests.support import as_version_1, pipeline, plain, run


@pytest.fixture
def shards(tmp_path):
    """Three folders whose files have the same names and sizes, and other tokens."""
    for number, name in enumerate(["web", "code", "books"]):
        for part in range(3):
            writers.llmc(tmp_path / name / f"{part}.bin", range(1000 * number + part, 1000 * number + part + 5000))
    return tmp_path


def mixture(root, *paths, **names):
    listed = [{"path": root / path} for path in paths] + [{"path": root / p, "name": n} for n, p in names.items()]
    return pipeline([source | {"weight": 1} for source in listed], epoch_steps=9)


def broken_off(source):
    """A state after four steps, and the batches that follow it."""
    with source.loader(engine="local") as loader:
        batches = list(loader)
        return loader.state_dict(after=batches[3]), list(map(plain, batches[4:]))


def test_another_folder_with_the_same_names_and_sizes_is_another_source(shards):
    state, _ = broken_off(mixture(shards, "web", "code"))
    with pytest.raises(StateError, match=r"added: \['books'\].*removed: \['code'\]"):
        run(mixture(shards, "web", "books"), state=state)
    with pytest.raises(StateError, match="source 'code'.*other contents"):
        run(mixture(shards, "web", code="books"), state=state)
    with pytest.raises(StateError, match="source 'books'.*other contents"):
        run(pipeline(shards / "books"), state=broken_off(pipeline(shards / "code"))[0])


def test_a_moved_folder_resumes_and_says_so(shards, caplog):
    state, rest = broken_off(mixture(shards, "web", "code"))
    assert list(map(plain, run(mixture(shards, "web", "code"), state=state))) == rest
    assert not caplog.text
    shutil.move(shards / "code", shards / "moved")
    assert list(map(plain, run(mixture(shards, "web", "moved"), state=state))) == rest
    assert "Source 'moved' goes on from where 'code' was" in caplog.text
    assert "Make sure" not in caplog.text


def test_a_version_1_state_cannot_tell_a_move_from_a_swap_and_says_so(shards, caplog):
    state, _ = broken_off(mixture(shards, "web", "code"))
    assert run(mixture(shards, "web", "books"), state=as_version_1(state))
    assert "Source 'books' goes on from where 'code' was" in caplog.text
    assert "Make sure that it is the same data" in caplog.text


def test_each_cursor_follows_its_data_when_names_are_exchanged(shards):
    state, _ = broken_off(mixture(shards, a="web", b="code"))
    state["position"]["streams"][0][2] = 77
    with mixture(shards, a="code", b="web").loader(engine="local") as loader:
        loader.load_state_dict(state)
        assert loader.state_dict()["position"]["streams"] == state["position"]["streams"][::-1]


@pytest.mark.parametrize("section", [lambda state: state["settings"], lambda state: state["sources"][0]["rules"]])
def test_a_setting_that_only_the_state_has_is_refused(shards, section):
    state, _ = broken_off(source := pipeline(shards / "web"))
    section(state)["newer"] = 3
    with pytest.raises(StateError, match="newer.* was 3 when the state was saved, and is not set now"):
        run(source, state=state)
