"""What a release stored opens in every later one. If one of these fails, mend the code and never the fixture."""

import json
import shutil
import struct

import numpy as np
import pytest

import raypipe
from raypipe.loader.state_format import VERSION
from tests import writers
from tests.stored import TEXT, following
from tests.support import ROOT, pipeline

VERSIONS = sorted((ROOT / "tests/stored").glob("version-*"))
CASES = [
    pytest.param(config, marks=[pytest.mark.model] * (config.stem in ("chats", "hub")))
    for folder in VERSIONS
    for config in sorted(folder.glob("*.yaml"))
]


def test_every_earlier_version_has_its_fixtures():
    """A new version gets its folder when it is released."""
    names = {folder.name for folder in VERSIONS} | {f"version-{VERSION}"}
    assert names == {f"version-{number}" for number in range(1, VERSION + 1)}


@pytest.mark.parametrize("config", CASES, ids=lambda config: f"{config.parent.name}-{config.stem}")
def test_a_saved_state_is_followed_by_the_saved_batches(tmp_path, config):
    stored = json.loads(config.with_suffix(".json").read_text())
    moved = shutil.copytree(config.parent, tmp_path / "elsewhere", copy_function=shutil.copy)
    with raypipe.Pipeline.from_yaml(moved / config.name).loader(engine="local") as loader:
        loader.load_state_dict(stored["state"])
        assert following(loader) == stored["batches"]
        loader.seek(stored["state"]["position"]["step"])  # Counts from the start of the run.
        assert following(loader) == stored["batches"]


@pytest.mark.parametrize("name", ["shuffled-tokens", "shuffled-table", "shuffled-stream"])
def test_the_states_of_version_3_pin_an_order_that_needs_shuffle_bytes(name):
    config = raypipe.Pipeline.from_yaml(ROOT / f"tests/stored/version-3/{name}.yaml").config
    stored = json.loads((ROOT / f"tests/stored/version-3/{name}.json").read_text())
    unmixed = raypipe.Pipeline(**dict(config) | {"order": config.order.model_copy(update={"shuffle_bytes": 0})})
    with unmixed.loader(engine="local") as loader:
        loader.seek(stored["state"]["position"]["step"])
        assert following(loader) != stored["batches"]
        loader.load_state_dict(stored["state"])  # The state brings its own shuffle.
        assert following(loader) == stored["batches"]


@pytest.mark.parametrize("folder", VERSIONS, ids=lambda folder: folder.name)
def test_saved_tokenizers_give_the_saved_ids(folder, monkeypatch):
    monkeypatch.chdir(folder)
    for config, ids in json.loads((folder / "tokenizers.json").read_text()):
        assert raypipe.load_tokenizer(config).encode(TEXT, add_eos=True) == ids


@pytest.mark.parametrize(
    ("kind", "settings", "expected"),
    [
        ("chunks", {}, [9465, 20606, 4880, 13570]),
        ("documents", {}, [34194, 19816]),
        ("documents", {"window_bytes": 2**28}, [38656, 44237]),
    ],
)
def test_the_order_at_the_real_sizes_of_pieces_windows_and_tasks(tmp_path, kind, settings, expected):
    lengths = (1 + np.arange(50_000) * 7919 % 3000).astype("<i4")
    with (tmp_path / "a.bin").open("wb") as tokens:
        tokens.truncate(2 * int(lengths.sum()))  # 150 MB of zeros, which take no room.
    if kind == "documents":
        starts = 2 * (np.cumsum(lengths, dtype="<i8") - lengths)
        header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, len(lengths), len(lengths) + 1)
        tables = lengths, starts, np.arange(len(lengths) + 1, dtype="<i8")
        writers.write(tmp_path / "a.idx", header + b"".join(table.tobytes() for table in tables))
    source = {"path": tmp_path / "a.bin"} | ({"dtype": "uint16"} if kind == "chunks" else {})
    with pipeline(source, seq_len=2048, shuffle_bytes=0, **settings).loader(engine="local", read_ahead=0) as loader:
        assert [segment.record for segment in next(iter(loader)).segments()][: len(expected)] == expected
