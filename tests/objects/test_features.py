"""What holds for files holds for objects, Lance and MDS. JSON Lines of the same records is the reference."""

import pytest

from raypipe import DataError, Pipeline
from tests import writers
from tests.objects.makers import MAKERS
from tests.support import SMOL, documents, numbered, pipeline, plain, random_lengths, run, segments_of, steps, texts

pytestmark = pytest.mark.slow

BYTES = {"type": "byte", "add_eos": False}
RECORDS = [{"text": f"récord {n} " * (1 + n % 3), "id": n, "meta": {"even": n % 2 == 0}} for n in range(120)]
TEXTS = [record["text"] for record in RECORDS]
SMALL = {"seq_len": 64, "global_size": 6, "window_bytes": 400}


@pytest.fixture(params=MAKERS, ids=lambda maker: maker.__name__)
def make(request, folder):
    return lambda records: request.param(folder(), records)


def test_an_epoch_has_each_record_once_under_its_own_number(make):
    seen = []
    for batch in run(pipeline(make(RECORDS) | {"keep": ["id"]}, BYTES, **SMALL)):
        numbers = [segment.record for segment in batch.segments()]
        assert [bytes(ids).decode() for ids in segments_of(batch)] == [TEXTS[number] for number in numbers]
        assert batch.columns["id"].tolist() == numbers
        seen += numbers
    assert seen != sorted(seen) == list(range(len(RECORDS)))


@pytest.mark.parametrize("stream", [False, True])
def test_records_are_selected_and_transformed(make, stream):
    source = make(RECORDS) | {"stream": stream}
    assert texts(source) == TEXTS
    assert texts(source | {"where": "meta.even AND id < 50"}) == TEXTS[:50:2]
    assert texts(source | {"transform": lambda row, seed: {"text": str(row["id"])}}) == list(map(str, range(120)))
    assert 30 < len(set(TEXTS).intersection(texts(source | {"fraction": 0.5}))) < 90


def test_held_out_records_are_not_trained_on_even_through_another_source(make):
    source = make(RECORDS)
    sources = [source | {"holdout": 10, "holdout_copies": "keep", "name": "a"}, source | {"name": "b"}]
    both = pipeline(sources, BYTES, **SMALL)
    trained, held = (
        [segment.record for batch in run(one) for segment in batch.segments()] for one in (both, both.validation())
    )
    assert len(held) == 10
    assert sorted(trained + held * 2) == sorted([*range(120)] * 2)


@pytest.mark.parametrize("stream", [False, True])
def test_a_mixture_resumes_at_another_world_size(make, stream):
    ids = [{"input_ids": [number] * length} for number, length in enumerate(random_lengths(50, 30))]
    sources = [make(RECORDS) | {"weight": 2, "stream": stream}, {"data": ids, "weight": 1}]
    mixed, again = (pipeline(sources, BYTES, **SMALL, epoch_steps=14) for _ in range(2))
    with mixed.loader(engine="local") as loader:
        batches = list(loader)
        state = loader.state_dict(after=batches[4])
    assert steps(again, 3, state=state) == {batch.step: segments_of(batch) for batch in batches[5:]}


def test_blocked_records_are_left_out_from_a_resume_on(make):
    source = make(RECORDS)
    with pipeline(source, BYTES, **SMALL).loader(engine="local") as loader:
        batches = list(loader)
        state = loader.state_dict(after=batches[0])
    blocked = batches[-1].segments()
    source["blocklist"] = [{"file": segment.file, "record": segment.record} for segment in blocked]
    rest = run(pipeline(source, BYTES, **SMALL), state=state)
    seen = {segment.record for batch in [batches[0], *rest] for segment in batch.segments()}
    assert seen == set(range(120)) - {segment.record for segment in blocked}


def test_many_small_pieces_are_mixed_and_resumed(make):
    """These windows are large enough for `shuffle_bytes` to apply, and for pieces to be read together."""
    records = [{"text": f"{n:1000}", "id": n, "even": n % 2 == 0} for n in range(2400)]
    source = make(records) | {"where": "even", "keep": "id"}
    mixed = pipeline(source, BYTES, seq_len=2000, global_size=50, window_bytes=400_000)
    with mixed.loader(engine="local") as loader:
        batches = list(loader)
        state = loader.state_dict(after=batches[6])
    numbers = [segment.record for batch in batches for segment in batch.segments()]
    assert numbers == [int(bytes(ids)) for batch in batches for ids in segments_of(batch)]
    assert numbers == [number for batch in batches for number in batch.columns["id"].tolist()]
    assert sorted(numbers) == list(range(0, 2400, 2))
    assert list(map(plain, run(mixed, state=state))) == list(map(plain, batches[7:]))


def test_ids_keep_their_labels(make):
    stored = numbered(random_lengths(30, 9))
    records = [{"input_ids": [0, *ids], "labels": [-100, -100, *ids[1:]] if ids[1:] else [0, *ids]} for ids in stored]
    assert documents(make(records)) == [record["input_ids"] for record in records]
    assert documents(make(records), key="labels") == [[-100, *record["labels"][1:]] for record in records]


def turn(role, number):
    return {"role": role, "content": f"The {role} says {number}."}


@pytest.mark.model
@pytest.mark.parametrize(
    "record",
    [
        lambda n: {"messages": [turn("user", n), turn("assistant", n)] * (1 + n % 2)},
        lambda n: {"prompt": [turn("user", n)], "chosen": [turn("assistant", n)], "rejected": [turn("assistant", -1)]},
    ],
    ids=["chats", "pairs"],
)
def test_chats_and_pairs_give_the_batches_of_a_file(make, tmp_path, record):
    records = list(map(record, range(12)))
    ours, theirs = (
        list(map(plain, run(pipeline(source, SMOL, seq_len=256, sampler="sequential"))))
        for source in (make(records), writers.jsonl(tmp_path / "a.jsonl", records))
    )
    assert ours == theirs


def test_a_bad_record_is_named_or_skipped(make):
    source = make([{"input_ids": [1, -n if n == 7 else n]} for n in range(2000)])
    with pytest.raises(DataError, match="record 7, .*-7"):
        documents(source)
    sound = documents(source | {"on_error": "skip"}, window_bytes=2000)
    assert sound == [[1, n] for n in range(2000) if n != 7]


@pytest.mark.parametrize(
    ("objective", "columns"),
    [("classification", {"label": "id"}), ("contrastive", {"texts": ["text", "others"]})],
)
def test_other_objectives_give_the_batches_of_a_file(make, tmp_path, objective, columns):
    records = [record | {"others": [f"{record['id']} a", f"{record['id']} b"]} for record in RECORDS[:12]]
    settings = {
        "order": {"sampler": "sequential"},
        "packing": {"seq_len": 64},
        "batch": {"global_size": 4, "pad_id": 0},
    }
    ours, theirs = (
        list(map(plain, run(Pipeline(source | columns, BYTES, objective=objective, **settings))))
        for source in (make(records), {"path": writers.jsonl(tmp_path / "a.jsonl", records)})
    )
    assert ours == theirs
