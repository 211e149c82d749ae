"""A state that no run can have written is refused, and every state that a run did write is not."""

import base64
import copy
import random
import re

import pytest

from raypipe import StateError
from tests import writers
from tests.support import numbered, pipeline, plain, random_lengths, run

KINDS = ["chunks", "documents", "streamed", "mixture"]


def make(root, kind, weight=1, **settings):
    if not (root / "chunks").exists():
        writers.llmc(root / "chunks" / "a.bin", range(600))
        for number in range(3):
            records = [{"input_ids": ids} for ids in numbered(random_lengths(30, 9, number))]
            writers.table(root / "tables" / f"{number}.{['parquet', 'arrow', 'jsonl'][number]}", records)
    chunks, tables = {"path": root / "chunks"}, {"path": root / "tables"}
    streamed = tables | {"stream": True}
    if kind == "mixture":
        sources = [chunks | {"weight": weight}, streamed | {"weight": 2}]
        return pipeline(sources, **{"window_bytes": 300, "epoch_steps": 9} | settings)
    return pipeline({"chunks": chunks, "documents": tables, "streamed": streamed}[kind], window_bytes=300, **settings)


def state_at(source, step):
    with source.loader(engine="local") as loader:
        loader.seek(step)
        return loader.state_dict()


def changed(state, changes):
    state = copy.deepcopy(state)
    for path, value in changes.items():
        *parents, last = (int(key) if key.isdigit() else key for key in path.split("."))
        part = state
        for key in parents:
            part = part[key]
        part[last] = value(part[last]) if callable(value) else value
    return state


def bookmark_at(record, offset=0, lanes=1):
    """Gives a function that moves each lane of a stored bookmark to this place in its first file.

    A bookmark is a list of varints in Base85: two for the window, and four for each lane.
    """

    def varint(number):
        return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)

    def change(text):
        window = re.match(rb"([\x80-\xff]*[\x00-\x7f]){2}", base64.b85decode(text))[0]
        return base64.b85encode(window + lanes * b"".join(map(varint, [0, record, offset, 1]))).decode()

    return change


CURSOR, SECOND = "position.streams.0", "position.streams.1"
DAMAGE = [
    ("chunks", {"position.step": 10**5000}, "position.step"),
    ("chunks", {"position.step": 2**64, "origin.step": 2**64 - 5}, "a count is too large"),
    ("chunks", {"position.step": "5"}, "position.step.*a number"),
    ("chunks", {"position.epoch": False}, "position.epoch.*a number"),
    ("chunks", {"position.progress": 1.5}, "position.progress"),
    ("chunks", {"version": 10**5000}, "version <a number"),
    ("chunks", {"x" * 9999: 1}, "At 'xxx"),
    ("chunks", {"sources.0.rules": {"x" * 9999: [10**5000] * 9999}}, "when the state was saved"),
    ("chunks", {"position.step": 6}, "step 6 cannot be step 5 of epoch 0"),
    ("chunks", {"position.step": 21, "position.epoch_step": 21}, "more steps than rows"),
    ("chunks", {"position.step": 99, "position.epoch": 1, f"{CURSOR}.0": 1}, "step 99 cannot be"),
    ("chunks", {"origin.epoch": 1}, "step 5 cannot be"),
    ("chunks", {"origin.streams.0.2": 30}, "before the place where it started"),
    ("chunks", {"origin.epoch_step": 2, "position.epoch_step": 7}, "more steps than the whole run"),
    ("chunks", {f"{CURSOR}.0": 1}, "another epoch"),
    ("chunks", {f"{CURSOR}.1": 2**62}, "does not have"),
    ("chunks", {f"{CURSOR}.2": 50}, "does not have"),
    ("chunks", {f"{CURSOR}.3": 1}, "no weights"),
    ("chunks", {CURSOR: lambda stream: [*stream, "00"]}, "not streamed"),
    ("documents", {f"{CURSOR}.1": 99}, "does not have"),
    ("documents", {"position.step": 2**60, "position.epoch_step": 2**60}, "more steps than rows"),
    ("streamed", {f"{CURSOR}.1": 99}, "bookmark"),
    ("streamed", {f"{CURSOR}.5": "0" * 2**21}, "position.streams"),
    ("streamed", {f"{CURSOR}.1": 0}, "bookmark"),
    ("streamed", {f"{CURSOR}.5": bookmark_at(1, 2**64, lanes=3)}, "bookmark"),
    ("mixture", {f"{CURSOR}.4": float("nan")}, "finite"),
    ("mixture", {f"{CURSOR}.4": 1e30}, "from its share"),
    ("mixture", {f"{SECOND}.4": -1e5}, "from its share"),
    ("mixture", {f"{CURSOR}.3": 9999}, "more tokens"),
    ("mixture", {"position.step": 15, "position.epoch": 1}, "step 15 cannot be"),
]


@pytest.mark.parametrize(("kind", "changes", "message"), DAMAGE, ids=range(len(DAMAGE)))
def test_an_impossible_state_is_refused_at_once_and_briefly(tmp_path, kind, changes, message):
    state = changed(state_at(source := make(tmp_path, kind), 5), changes)
    with source.loader(engine="local") as loader:
        with pytest.raises(StateError, match=message) as raised:
            loader.load_state_dict(state)
        assert (loader.step, len(str(raised.value)) < 700) == (0, True)


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow", "a.feather"])
def test_a_place_beyond_a_streamed_table_is_refused_when_the_table_is_opened(tmp_path, name):
    writers.table(tmp_path / name, [{"input_ids": ids} for ids in numbered([8] * 99)])
    source = pipeline({"path": tmp_path, "stream": True}, window_bytes=300)
    state = changed(state_at(source, 5), {f"{CURSOR}.5": bookmark_at(100)})
    with pytest.raises(StateError, match=f"record 100 of .*{name}, which has only 99"):
        run(source, state=state)


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz"])
def test_so_is_one_beyond_streamed_text(tmp_path, name):
    writers.table(tmp_path / name, [{"input_ids": ids} for ids in numbered([8] * 99)])
    source = pipeline({"path": tmp_path, "stream": True}, window_bytes=300)
    state = changed(state_at(source, 5), {f"{CURSOR}.5": bookmark_at(100, 99_999)})
    with pytest.raises(StateError, match=f"byte 99999 of .*{name}, which is past its end"):
        run(source, state=state)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_no_history_of_jumps_and_changed_settings_makes_a_state_that_is_refused(tmp_path, kind):
    rng, state = random.Random(0), None
    for _ in range(25):
        settings = {"global_size": rng.choice([1, 1, 2, 7, {0: 3, 20: 1}]), "last": rng.choice(["pad", "drop"])}
        if kind == "mixture":
            settings |= {"weight": rng.choice([0, 1e-9, 1, 1e9]), "epoch_steps": rng.choice([1, 4, 30])}
        source = make(tmp_path, kind, **settings | ({} if kind == "mixture" else {"splits": 3}))
        with source.loader(engine="local") as loader, source.loader(engine="local") as other:
            if state:
                loader.load_state_dict(state)
            if rng.random() < 0.3:
                loader.set_epoch(rng.randrange(5))
            loader.seek(loader.step + rng.choice([0, 1, 3, 40]))
            other.load_state_dict(state := loader.state_dict())
            assert [plain(batch) for batch in other] == [plain(batch) for batch in loader]
            other.load_state_dict(loader.state_dict())
