"""Nothing that is held out is trained on, by whatever way it could come."""

import random
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

import raypipe
from raypipe import ConfigError, StateError
from raypipe.stages import guarding
from tests import writers
from tests.support import as_version_2, left_out, numbered, pipeline, plain, refusal, remedy, run, segments_of, steps

BYTES = {"type": "byte"}
SETTINGS = {"seq_len": 64, "window_bytes": 400, "strategy": "none"}


def samples(source, **options):
    return [tuple(segment) for batch in run(source, **options) for segment in segments_of(batch)]


def write_texts(path, texts):
    return writers.table(path, [{"text": text, "title": text.upper()} for text in texts])


def numbers(count):
    return [f"text {number}" for number in range(count)]


@given(
    st.lists(st.text("ab", min_size=1, max_size=4), min_size=12, max_size=40),
    st.sampled_from(["jsonl", "parquet"]),
    st.booleans(),
    st.integers(1, 3),
)
def test_training_has_every_sample_that_is_no_copy_of_a_held_out_one(folder, texts, form, stream, world_size):
    path = write_texts(folder() / f"a.{form}", texts)
    source = pipeline({"path": path, "holdout": 3, "stream": stream}, BYTES, **SETTINGS)
    held, everything = set(samples(source.validation())), samples(pipeline(path, BYTES, **SETTINGS))
    if expected := sorted(sample for sample in everything if sample not in held):
        assert sorted(map(tuple, writers.flat(steps(source, world_size).values()))) == expected
        counts = left_out(source)
        assert (counts["held_out_records"], counts.get("held_out_copy_records", 0)) == (
            3,
            len(texts) - 3 - len(expected),
        )


@pytest.mark.parametrize("weight", [None, 1])
@pytest.mark.parametrize("through_link", [False, True])
def test_another_source_over_the_same_files_leaves_the_held_out_records_out(tmp_path, weight, through_link):
    path = write_texts(tmp_path / "a/a.parquet", numbers(60))
    (tmp_path / "link").symlink_to(tmp_path / "a")
    titles = {"path": tmp_path / "link" if through_link else path, "text": "title", "name": "b", "weight": weight}
    sources = [titles, {"path": path, "holdout": 20, "name": "a", "weight": weight, "holdout_copies": "keep"}]
    source = pipeline(sources, BYTES, **SETTINGS, epoch_steps=weight and 40)
    records = [{one.record for batch in run(its) for one in batch.segments()} for its in (source, source.validation())]
    assert records[0] == set(range(60)) - records[1]


def test_stored_ids_are_compared_with_text_with_or_without_their_eos(tmp_path):
    held = {"path": write_texts(tmp_path / "a.jsonl", numbers(20)), "holdout": 5}
    ids = [list(text.encode()) for text in numbers(20)]
    eos = raypipe.load_tokenizer(BYTES).eos_id
    bare = writers.parquet(tmp_path / "b.parquet", input_ids=ids)
    closed = writers.megatron(tmp_path / "c.bin", [[*its, eos] for its in ids])
    assert left_out(pipeline([held, bare, closed], BYTES, **SETTINGS))["held_out_copy_records"] == 10


def test_copies_of_held_out_chunks_are_left_out(tmp_path):
    shutil.copy(writers.llmc(tmp_path / "a.bin", numbered([160])[0]), tmp_path / "b.bin")
    source = pipeline([{"path": tmp_path / "a.bin", "holdout": 4}, tmp_path / "b.bin"])
    assert len(samples(source)) == 32
    assert not set(samples(source)) & set(samples(source.validation()))
    assert source.num_steps(exact=True) == 8


def test_a_transform_that_draws_by_chance_does_not_hide_a_copy(tmp_path):
    def marked(record, seed):
        return {"text": f"{record['text']}:{random.Random(seed).randrange(10**9)}"}

    for name in "a.jsonl", "b.jsonl":
        write_texts(tmp_path / name, numbers(30))
    source = pipeline({"path": tmp_path, "holdout": 6, "transform": marked}, BYTES, **SETTINGS)
    trained, held = ({bytes(ids[:-1]).split(b":")[0] for ids in samples(its)} for its in (source, source.validation()))
    assert (len(trained | held), trained & held) == (30, set())
    assert "filtered_records" not in left_out(source)


def test_a_large_holdout_needs_a_choice(tmp_path, monkeypatch):
    monkeypatch.setattr(guarding, "MOST_COMPARED", 4)
    source = {"path": write_texts(tmp_path / "a.jsonl", numbers(10) * 2), "holdout": 5}
    assert "`holdout_copies: keep`" in (message := refusal(source))
    assert len(samples(pipeline(source | remedy(message, "holdout_copies"), BYTES, **SETTINGS))) < 15
    assert len(samples(pipeline(source | {"holdout_copies": "keep"}, BYTES, **SETTINGS))) == 15
    with pytest.raises(ConfigError, match="holdout_copies applies to a source with a holdout"):
        raypipe.SourceConfig(path="a", holdout_copies="keep")


def test_a_run_of_an_earlier_release_keeps_its_copies_until_it_is_told_otherwise(tmp_path):
    source = {"path": write_texts(tmp_path / "a.jsonl", numbers(40) * 3), "holdout": 10}
    as_before = pipeline(source | {"holdout_copies": "keep"}, BYTES, **SETTINGS)
    with as_before.loader(engine="local") as loader:
        batches = list(loader)
        state = as_version_2(loader.state_dict(after=batches[3]))
    with pipeline(source, BYTES, **SETTINGS).loader(engine="local") as loader:
        loader.load_state_dict(state)
        rest = list(loader)
        assert list(map(plain, rest)) == list(map(plain, batches[4:]))
        state = loader.state_dict(after=rest[0])
    assert list(map(plain, run(pipeline(source, BYTES, **SETTINGS), state=state))) == list(map(plain, batches[5:]))
    removing = pipeline(source | {"holdout_copies": "remove"}, BYTES, **SETTINGS)
    assert not set(samples(removing, state=state)) & set(samples(removing.validation()))
    with pytest.raises(StateError, match="holdout_copies of source 'a' has lost or changed"):
        run(removing, state=as_before.loader(engine="local").state_dict())


@pytest.mark.parametrize("stream", [False, True])
def test_a_validation_pipeline_survives_its_dumped_config(tmp_path, stream):
    source = {"path": write_texts(tmp_path / "a.jsonl", numbers(40)), "holdout": 5, "stream": stream}
    held = pipeline(source, BYTES, **SETTINGS).validation()
    assert len(found := samples(raypipe.Pipeline(**held.config.model_dump(mode="json")))) == 5
    assert found == samples(held)
