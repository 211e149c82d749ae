"""Preference pairs of plain text, from their files to batches."""

import random
from itertools import islice

import pytest
import torch

from raypipe import ConfigError, DataError, StateError
from tests import writers
from tests.support import left_out, pipeline, plain, run, segments_of, steps

BYTES = {"type": "byte", "add_eos": False}
_random = random.Random(0)
RECORDS = [
    {"prompt": f"{n}?", "chosen": "c" * _random.randint(1, 9), "rejected": "r" * _random.randint(1, 9), "id": n}
    for n in range(60)
]


def pairs_of(batch, key="input_ids"):
    """As text. Of labels, only the targets."""
    texts = [bytes(token for token in ids if token >= 0).decode() for ids in segments_of(batch, key)]
    return [(texts[chosen], texts[rejected]) for chosen, rejected in batch.pairs.tolist()]


def whole(record):
    return record["prompt"] + record["chosen"], record["prompt"] + record["rejected"]


def in_order(tmp_path, records, own=(), **settings):
    source = {"path": writers.jsonl(tmp_path / "a.jsonl", records), **dict(own)}
    return pipeline(source, BYTES, **{"sampler": "sequential", "strategy": "none", "seq_len": 99} | settings)


@pytest.mark.slow
@pytest.mark.parametrize(("world_size", "micro_size"), [(1, None), (2, 1), (3, 2), (7, 1)])
@pytest.mark.parametrize(
    ("name", "own", "settings"),
    [
        ("a.jsonl", {}, {"window_bytes": 900}),
        ("a.parquet", {"stream": True}, {"shape": "tight", "balance": True, "labels": "shifted"}),
        ("a.arrow", {}, {"layout": "padded", "seq_len": 12, "padding_side": "left"}),
        ("a.parquet", {}, {"layout": "padded", "shape": "fixed", "seq_len": {0: 12, 3: 20}, "window_bytes": 200}),
        ("a.jsonl", {"transform": lambda record, seed: record}, {"seq_len": {0: 24, 2: 50, 3: 30}}),
    ],
)
def test_both_sides_reach_one_batch_once_a_pass(tmp_path, name, own, settings, world_size, micro_size):
    def view(batch):
        records = [
            RECORDS[chosen] for chosen, rejected in batch.columns["id"][batch.pairs].tolist() if chosen == rejected
        ]
        assert pairs_of(batch) == list(map(whole, records))
        assert pairs_of(batch, "labels") == [(record["chosen"], record["rejected"]) for record in records]
        assert batch.supervised_tokens == (batch["labels"] != -100).sum()
        lines = {place: line for line, its in enumerate(batch.segment_ids.tolist()) for place in its}
        found = [(lines[chosen], lines[rejected]) for chosen, rejected in batch.pairs.tolist()]
        if "layout" in settings:
            assert found == [(n, len(found) + n) for n in range(len(found))]
        else:
            assert all(chosen == rejected for chosen, rejected in found)
        assert torch.equal(batch.split_sequence(1, 2).pairs, batch.pairs)
        share = batch.scale(torch.ones(len(found)).mean(), per="example").item() / world_size
        return [(record["id"], share / len(found)) for record in records]

    source = {"path": writers.table(tmp_path / name, RECORDS), "keep": "id", **own}
    settings = {"seq_len": 32, "global_size": 5, "micro_size": micro_size} | settings
    found = steps(pipeline(source, BYTES, **settings), world_size, view).values()
    assert sorted(number for step in found for number, _ in step) == list(range(len(RECORDS)))
    assert all(share == pytest.approx(1 / len(step)) for step in found for _, share in step)


@pytest.mark.parametrize("layout", ["packed", "padded"])
def test_a_mixture_of_pairs_resumes_exactly_and_not_in_the_other_layout(tmp_path, layout):
    sources = [
        {"path": writers.table(tmp_path / "a.csv", RECORDS[:30]), "weight": 1},
        {"path": writers.table(tmp_path / "b.jsonl.gz", RECORDS[30:]), "weight": 2, "stream": True},
    ]
    settings = {"seq_len": {0: 24, 2: 40}, "epoch_steps": 12, "strategy": "none" if layout == "padded" else None}
    mixture = pipeline(sources, BYTES, layout=layout, **settings)
    with mixture.loader(engine="local") as loader:
        list(islice(loader, 3))
        state, rest = loader.state_dict(), list(loader)
    assert list(map(plain, run(mixture, state=state))) == list(map(plain, rest))
    assert {pair for batch in rest for pair in pairs_of(batch)} <= set(map(whole, RECORDS))
    if layout == "padded":
        with pytest.raises(StateError, match="layout"):
            run(pipeline(sources, BYTES, **settings), state=state)


def test_text_with_no_prompt_is_trained_from_where_its_sides_differ(tmp_path):
    records = [{"chosen": "Q: hi A: yes", "rejected": "Q: hi A: no"}, {"prompt": "Q", "chosen": "ab", "rejected": "ac"}]
    (batch,) = run(in_order(tmp_path, records))
    assert pairs_of(batch) == [("Q: hi A: yes", "Q: hi A: no"), ("Qab", "Qac")]
    assert pairs_of(batch, "labels") == [("yes", "no"), ("ab", "ac")]


def test_equal_sides_and_sides_with_no_target_are_counted(tmp_path):
    sides = [("aa", "aa"), ("ab", "aa"), ("a", ""), (None, "a"), ("", "")]
    source = in_order(tmp_path, [{"prompt": "p", "chosen": chosen, "rejected": rejected} for chosen, rejected in sides])
    assert pairs_of(run(source)[0]) == [("pab", "paa")]
    counts = {"equal_pair_records": 1, "equal_pair_tokens": 6, "no_target_records": 2, "no_target_tokens": 4}
    assert left_out(source) == counts | {"empty_records": 1}


LONG = [
    ("p", "a", "b"),
    ("p", "a", "bbbbbbbbb"),
    ("p", "aaaaa", "bbbbb"),
    ("p" * 8, "a", "b"),
    ("p", "x" * 8 + "a", "x" * 9),
]


@pytest.mark.parametrize(
    ("layout", "overlong", "kept", "lost"),
    [
        ("packed", "drop", [("pa", "pb")], {"overlong_records": 4}),
        ("padded", "drop", [("pa", "pb"), ("paaaaa", "pbbbbb")], {"overlong_records": 3}),
        ("packed", "truncate", [("pa", "pb"), ("pa", "pbbbbb"), ("paaa", "pbbb")], {}),
        ("padded", "truncate", [("pa", "pb"), ("pa", "pbbbbbbb"), ("paaaaa", "pbbbbb")], {}),
    ],
)
def test_overlong_treats_a_pair_as_one(tmp_path, layout, overlong, kept, lost):
    records = [dict(zip(("prompt", "chosen", "rejected"), texts)) for texts in LONG]
    source = in_order(tmp_path, records, seq_len=8, layout=layout, overlong=overlong)
    (batch,), counts = run(source), left_out(source)
    assert pairs_of(batch) == kept
    assert {reason: count for reason, count in counts.items() if reason.endswith("records")} == (
        lost or {"no_target_records": 1, "equal_pair_records": 1}
    )
    tokens = sum(count for reason, count in counts.items() if reason.endswith("tokens"))
    assert batch.num_tokens + tokens == sum(len("".join(whole(record))) for record in records)
    with pytest.raises(DataError, match=r"record 1 .* has (12 tokens in its two sides|10 tokens in one side)"):
        run(in_order(tmp_path, records, seq_len=8, layout=layout))


def test_pairs_are_found_by_name_only_where_nothing_else_is(tmp_path):
    record = {"text": "all", "question": "q", "chosen": "a", "rejected": "b", "more": {"bad": "c"}}
    (batch,) = run(in_order(tmp_path, [record]))
    assert (segments_of(batch), batch.pairs.shape) == ([list(b"all")], (0, 2))
    assert pairs_of(run(in_order(tmp_path, [record], {"prompt": "question"}))[0]) == [("qa", "qb")]
    assert pairs_of(run(in_order(tmp_path, [record], {"prompt": "text", "rejected": "more.bad"}))[0]) == [
        ("alla", "allc")
    ]


@pytest.mark.parametrize(
    ("record", "prompt"),
    [
        ({"question": "q", "chosen": "a", "rejected": "b"}, "q"),
        ({"system": "s", "input": "q", "chosen": "a", "rejected": "b"}, "s\n\nq\n\n"),
        ({"prompt": "p" * 20, "chosen": "p" * 20 + "a", "rejected": "p" * 20 + "b"}, "p" * 20),
    ],
)
def test_a_prompt_is_neither_missed_nor_doubled(tmp_path, record, prompt):
    assert pairs_of(run(in_order(tmp_path, [record], seq_len=64))[0]) == [(prompt + "a", prompt + "b")]


def test_sides_with_no_prompt_and_no_common_opening_are_refused(tmp_path):
    records = [{"topic": "q", "chosen": "yes", "rejected": "no"}]
    with pytest.raises(DataError, match=r"no prompt.*`ignore: \[prompt\]`"):
        run(in_order(tmp_path, records))
    assert pairs_of(run(in_order(tmp_path, records, {"ignore": ["prompt"]}))[0]) == [("yes", "no")]


def test_a_window_with_no_pair_left_is_passed(tmp_path):
    source = {"path": writers.table(tmp_path / "a.parquet", RECORDS), "where": "id = 59"}
    (batch,) = run(pipeline(source, BYTES, seq_len=32, window_bytes=50))
    assert pairs_of(batch) == [whole(RECORDS[59])]


def test_what_would_part_a_pair_is_refused(tmp_path):
    for own, settings, message in [
        ({}, {"strategy": "concat"}, "concat would cut"),
        ({}, {"overlong": "split"}, "cannot be split"),
        ({"keep_per_token": "w"}, {}, "both sides"),
        ({"chosen": "chosen", "completion": "rejected"}, {}, "one kind of column"),
    ]:
        with pytest.raises(ConfigError, match=message):
            in_order(tmp_path, [RECORDS[0] | {"w": [1]}], own, **settings).loader(engine="local")
    with pytest.raises(ConfigError, match="pairs alone"):
        run(pipeline([writers.jsonl(tmp_path / "b.jsonl", [{"text": "a"}]), tmp_path / "a.jsonl"], BYTES))
    with pytest.raises(ConfigError, match="cannot hold preference pairs"):
        in_order(tmp_path, RECORDS).dataset()
    with pytest.raises(ConfigError, match="cannot hold preference pairs"):
        in_order(tmp_path, RECORDS).prepare(tmp_path / "out")
