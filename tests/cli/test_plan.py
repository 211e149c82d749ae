"""A plan is right if a loader then does what it said."""

import itertools

import pytest

import raypipe
from raypipe.engine.local import LocalEngine
from tests import command, writers
from tests.command import about, exactly
from tests.support import left_out, numbered, random_lengths, rows_of, run

LENGTHS = [0, *random_lengths(1500, 20)]


@pytest.fixture
def documents(tmp_path):
    return writers.megatron(tmp_path / "a.bin", numbered(LENGTHS))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"overlong": "drop", "splits": 3, "last": "drop", "global_size": {0: 7, 20: 11}},
        {"overlong": "truncate", "strategy": "none", "sampler": "sequential"},
    ],
)
def test_an_exact_plan_is_what_the_loader_delivers(tmp_path, documents, settings):
    config = command.config(tmp_path, documents, seq_len=16, window_bytes=2000, **settings)
    pipeline, splits = raypipe.Pipeline.from_yaml(config), settings.get("splits", 1)
    batches, lost = run(pipeline, splits), left_out(pipeline, splits)
    tokens = sum(batch.num_tokens for batch in batches) + lost.get("last_step_tokens", 0)
    rows = sum(len(rows_of(batch)) for batch in batches) if not settings else None

    plan = command.data("plan", config, "--exact", "--run-steps", len(batches))
    assert plan["epoch_steps"] == exactly(sum(batch.epoch == 0 for batch in batches))
    assert (plan["pass_steps"], plan["pass_tokens"]) == (exactly(len(batches)), exactly(tokens))
    assert plan["left_out"] == {reason: exactly(count) for reason, count in lost.items()}
    assert plan["sources"][0]["passes"] == exactly(1)
    assert not rows or plan["fill"] == exactly(tokens / (16 * rows))

    estimate = command.data("plan", config, "--run-steps", len(batches) * 5 // 2)
    for key in "epoch_steps", "pass_steps", "pass_rows", "pass_tokens", "fill":
        assert estimate[key] == about(plan[key]["value"])
    assert estimate["epoch_steps"]["value"] == pipeline.num_steps()
    assert estimate["sources"][0]["passes"] == about(2.5, 0.15)


def test_estimates_are_marked_in_the_text_too(tmp_path, documents):
    config = command.config(tmp_path, documents, window_bytes=2000)
    marked = [
        {line.split("  ")[0] for line in command.text("plan", config, *flags).splitlines()[:11] if "~" in line}
        for flags in ([], ["--exact"])
    ]
    assert marked[0] > {"Steps in an epoch", "Fill of rows"}
    assert marked[1] == {"Examples in a step", "Pieces mixed in a step", "Memory for a window", "Memory for a loader"}


def test_chunks_need_no_estimate(tmp_path):
    source = {"path": writers.llmq(tmp_path / "a.bin", range(8003)), "tail": "drop"}
    plan = command.data("plan", command.config(tmp_path, source, window_bytes=2048, splits=2, global_size=7))
    assert [plan[key] for key in ("epoch_steps", "pass_steps", "pass_tokens", "fill")] == [
        *map(exactly, [72, 144, 8000, 1])
    ]
    assert (plan["left_out"], plan["sources"][0]["passes"]) == ({"tail_tokens": exactly(3)}, exactly(0.5))
    assert plan["memory"]["window_bytes"] == about(9 * 512, 0)  # Nine pieces of 16 chunks.


def test_sources_without_weights_share_their_passes(tmp_path, documents):
    other = writers.megatron(tmp_path / "b.bin", [[1, 2, 3]])
    sources = command.data("plan", command.config(tmp_path, [documents, other]))["sources"]
    assert [(s["name"], s["pass_tokens"], s["passes"]) for s in sources] == [
        ("a", exactly(sum(LENGTHS)), exactly(1)),
        ("b", exactly(3), exactly(1)),
    ]


def test_passes_over_a_scheduled_mixture(tmp_path, documents):
    half_full = writers.megatron(tmp_path / "b.bin", numbered([9] * 50))
    sources = [{"path": documents, "weight": 1}, {"path": half_full, "weight": {0: 0, 30: 1, 70: 3}}]
    config = command.config(tmp_path, sources, seq_len=16, epoch_steps=50, global_size={0: 4, 30: 8})
    segments = [segment for batch in run(raypipe.Pipeline.from_yaml(config), 2) for segment in batch.segments()]
    passes = [
        sum(s.length for s in segments if s.source == name) / size for name, size in [("a", sum(LENGTHS)), ("b", 450)]
    ]

    plan = command.data("plan", config)
    assert (plan["epoch_steps"], plan["pass_steps"], plan["run_steps"]) == (exactly(50), None, exactly(100))
    assert [tuple(stage.values()) for stage in plan["stages"]] == [
        (0, 4, [1, 0], 16),
        (30, 8, [0.5, 0.5], 16),
        (70, 8, [0.25, 0.75], 16),
    ]
    assert [source["passes"] for source in plan["sources"]] == [about(count, 0.02) for count in passes]
    assert [source["passes"] for source in command.data("plan", config, "--exact")["sources"]] == [
        *map(exactly, passes)
    ]
    assert command.data("plan", config, "--run-steps", 30)["sources"][1]["passes"]["value"] == 0


@pytest.mark.slow
@pytest.mark.parametrize(("limit", "ends_early"), [(None, False), (1.5, True)])
def test_a_run_in_tokens_with_limits_and_longer_rows(tmp_path, documents, limit, ends_early):
    small = {"path": writers.megatron(tmp_path / "b.bin", numbered([9] * 50)), "weight": 1, "max_passes": 5.5}
    sources = [{"path": documents, "weight": 2, "max_passes": limit}, small]
    config = command.config(tmp_path, sources, seq_len={0: 16, 50: 40}, epoch_steps=999, window_bytes=8000)
    with raypipe.Pipeline.from_yaml(config).loader(engine="local") as loader:
        last_step = max(
            b.step for b in itertools.takewhile(lambda _: loader.tokens_seen < 40_000, loader) if 1 in b.source_ids
        )
        steps, given = loader.step, [its["tokens"] for its in loader.stats()["sources"].values()]

    for flags, figure in (["--exact"], exactly), ([], lambda value: about(value, 0.05)):
        plan = command.data("plan", config, "--run-tokens", "0.04M", *flags)
        assert plan["run_steps"] == figure(steps)
        assert plan["run_tokens"] == figure(sum(given))
        assert [source["tokens"] for source in plan["sources"]] == list(map(figure, given))
        assert (plan["sources"][1]["passes"], plan["sources"][1]["runs_out_at"]) == (
            {**figure(0), "value": pytest.approx(5.5, abs=0.1)},
            figure(last_step),
        )
        assert (
            bool(plan["sources"][0]["runs_out_at"]) == any("ends early" in note for note in plan["notes"]) == ends_early
        )
        assert sum("Warning: source 'b' is repeated 5." in note for note in plan["notes"]) == 1
    assert [stage["seq_len"] for stage in plan["stages"]] == [16, 40]

    assert (
        max(sum(s["length"] for s in row["segments"]) for row in command.data("show", config, "--step", 50)["rows"])
        > 16
    )
    assert "Wrote" in command.text("report", config, "-o", tmp_path / "a.html", "--run-tokens", "40k", "--step", 50)
    for step in (steps, steps + 1) if ends_early else ():
        assert "has reached max_passes" in command.text("show", config, "--step", step, status=1)


def test_one_source_whose_rows_grow(tmp_path, documents):
    config = command.config(tmp_path, documents, seq_len={0: 16, 50: 64}, window_bytes=8000)
    batches = run(raypipe.Pipeline.from_yaml(config))
    assert command.data("plan", config, "--exact")["epoch_steps"] == exactly(len(batches))
    plan = command.data("plan", config, "--run-tokens", 2 * sum(LENGTHS))
    assert (plan["epoch_steps"], plan["sources"][0]["passes"]) == (about(len(batches), 0.05), about(2, 0.05))
    for arguments, message in (["2 trillion"], "should be a count"), (["1T", "--run-steps", 1], "Keep one"):
        assert message in command.text("plan", config, "--run-tokens", *arguments, status=1)


def test_passes_are_counted_in_samples_where_each_length_truncates_otherwise(tmp_path):
    source = {"path": writers.megatron(tmp_path / "a.bin", numbered([20] * 40)), "weight": 1, "max_passes": 3}
    config = command.config(tmp_path, source, seq_len={0: 2, 2: 32}, overlong="truncate", epoch_steps=99)
    assert command.data("plan", config, "--exact", "--run-tokens", "1M")["sources"][0]["passes"] == exactly(3)


def test_the_memory_of_a_streamed_source_counts_its_records_as_well_as_their_bytes(tmp_path):
    def planned(length):
        path = writers.jsonl(tmp_path / f"{length}.jsonl", [{"text": "a" * length}] * (10**6 // (length + 12)))
        config = command.config(tmp_path, {"path": path, "stream": True}, command.BYTES, seq_len=2048)
        memory = command.data("plan", config)["memory"]
        return memory["loader_bytes"]["value"], memory["block_bytes"]["value"]

    threads = LocalEngine(None, None).parallelism
    (short, short_block), (long, long_block) = planned(1), planned(2000)
    beyond_blocks = short - long - (2 * threads + 2) * (short_block - long_block)
    assert beyond_blocks > threads * 20 * 10**6 // 13


@pytest.mark.parametrize("kind", ["documents", "pairs", "mixture"])
def test_a_plan_tells_the_examples_in_a_step(tmp_path, documents, kind):
    pairs = [{"prompt": f"{n}?", "chosen": " Yes.", "rejected": " No."} for n in range(600)]
    sources = {
        "documents": [{"path": documents}],
        "pairs": [{"path": writers.jsonl(tmp_path / "pairs.jsonl", pairs)}],
        "mixture": [
            {"path": writers.megatron(tmp_path / f"{size}.bin", numbered([size] * 900)), "weight": 1}
            for size in (4, 33)
        ],
    }[kind]
    settings = {"tokenizer": {"type": "byte"}} if kind == "pairs" else {}
    settings |= {"epoch_steps": 20} if kind == "mixture" else {}
    sources = [source | {"path": str(source["path"])} for source in sources]
    config = command.config(tmp_path, sources, seq_len=64, global_size=8, **settings)
    found = command.data("plan", config)
    full_steps = run(raypipe.Pipeline.from_yaml(config))[:-1]
    delivered = sum(batch.step_examples for batch in full_steps) / len(full_steps)
    assert found["step_examples"] == about(delivered)
    assert [source["runs_out_at"] for source in found["sources"]] == [None] * len(sources)
