"""What a state can tell about the data and settings that it was saved with."""

import shutil

import pytest

from raypipe import StateError
from tests import writers
from tests.support import as_version_1, pipeline, plain, remedy, run, segments_of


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


@pytest.mark.parametrize("cause", ["version 1", "blocked"])
@pytest.mark.parametrize("is_mixture", [True, False])
def test_a_move_that_cannot_be_told_from_a_swap_is_refused_until_the_user_says_which(shards, cause, is_mixture):
    def made(folder, **settings):
        source = {"path": shards / folder, "blocklist": ["1.bin"] if cause == "blocked" else []} | settings
        return pipeline(source | {"weight": 1}, epoch_steps=9) if is_mixture else pipeline(source)

    state, rest = broken_off(made("code"))
    state = as_version_1(state) if cause == "version 1" else state
    with pytest.raises(StateError, match="'books' may be the state's source 'code'.*allow_source_changes"):
        run(made("books"), state=state)
    with made("books").loader(engine="local") as loader:
        loader.load_state_dict(state, allow_source_changes=True)
        assert segments_of(next(loader)) == segments_of(run(made("books"))[0])
    shutil.move(shards / "code", shards / "moved")
    with pytest.raises(StateError) as caught:
        run(made("moved"), state=state)
    assert list(map(plain, run(made("moved", **remedy(str(caught.value), "name")), state=state))) == rest


def test_sources_with_the_same_data_are_told_apart_by_their_rules_or_else_by_their_names(shards):
    def made(names, fractions):
        listed = [{"path": shards / "web", "name": name, "fraction": its} for name, its in zip(names, fractions)]
        return pipeline([source | {"weight": 1} for source in listed], epoch_steps=9)

    state, _ = broken_off(made("ab", [0.5, 1]))
    with made("cd", [1, 0.5]).loader(engine="local") as loader:
        loader.load_state_dict(state)
        assert loader.state_dict()["position"]["streams"] == state["position"]["streams"][::-1]
    with pytest.raises(StateError, match="'c' may be the state's source 'a' or 'b'.*`name: 'a'`"):
        run(made("cd", [1, 1]), state=broken_off(made("ab", [1, 1]))[0])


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
