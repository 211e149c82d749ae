"""The commands, for each objective."""

import pytest
import yaml

import raypipe
from tests import command, writers
from tests.command import ESCAPED, HOSTILE
from tests.objectives.cases import BYTES, OBJECTIVES, source_of
from tests.support import BERT, GPT2, run
from tests.tokenize.tiny import user


def configured(folder, source, objective, **sections):
    settings = {"sources": [source | {"path": str(source["path"])}], "tokenizer": BYTES, "objective": objective}
    sizes = {"packing": {"seq_len": 128}, "batch": {"global_size": 6}}
    return writers.write(folder / "config.yaml", yaml.safe_dump(settings | sizes | sections))


def shown(folder, record, objective, **source):
    config = configured(folder, {"path": writers.jsonl(folder / "a.jsonl", [record])} | source, objective)
    return [line.strip() for line in command.text("show", config).splitlines() if line.strip()]


def test_show_gives_what_each_objective_holds(tmp_path):
    masked = shown(tmp_path, {"text": "abc"}, {"type": "masked", "mask_id": ord("_"), "rate": 1})
    assert masked[0].endswith("4 tokens, 3 targets")
    assert ("_" in masked[3], masked[4:]) == (True, ["targets │a¦b¦c", "original │abc<eos>"])
    assert shown(tmp_path, {"text": "abc", "label": 0.25}, "classification")[3:] == ["input │abc", "label │0.25"]
    prompt = shown(tmp_path, {"prompt": "Q", "completion": HOSTILE}, "generation")
    assert prompt[3:] == ["prompt │Q", f"reference │{ESCAPED}"]
    texts = shown(tmp_path, {"q": "a", "d": ["bb", "c"]}, "contrastive", texts=["q", "d"])
    assert [line.partition("record 0, ")[2] for line in texts[2::2]] == ["q, 1 token", "d, 2 tokens", "d, 1 token"]
    assert texts[3::2] == ["input │a", "input │bb", "input │c"]


@pytest.mark.parametrize("name", OBJECTIVES)
def test_check_and_plan_agree_with_the_loader(tmp_path, name):
    config = configured(tmp_path, source_of(name, tmp_path / "a.parquet"), OBJECTIVES[name][0])
    batches, plan = run(raypipe.Pipeline.from_yaml(config)), command.data("plan", config, "--exact")
    tokens = sum(batch.num_tokens for batch in batches)
    assert (plan["epoch_steps"]["value"], plan["pass_tokens"]["value"]) == (len(batches), tokens)
    assert plan["fill"]["value"] == pytest.approx(tokens / sum(len(b.attention_mask) * 128 for b in batches))
    assert command.data("check", config)["tokens"] == tokens


@pytest.mark.model
@pytest.mark.parametrize(
    ("record", "tokenizer", "objective", "settings"),
    [
        ({"text": "a"}, BERT, "masked", {}),
        ({"content": "a"}, BERT, "masked", {"text": "content"}),
        ({"input_ids": [101, 2000, 102]}, BERT, "masked", {}),
        ({"text": "a", "label": 1}, GPT2, None, {}),
        ({"text": "a", "category": "x"}, None, None, {}),
        ({"text": "a", "label": 1}, None, "classification", {"text": "text", "label": "label"}),
        (
            {"review": "a", "sentiment": "good"},
            BERT,
            {"type": "classification", "classes": ["good"]},
            {"text": "review", "label": "sentiment"},
        ),
        (
            {"sentence1": "a", "sentence2": "b", "score": 0.5},
            GPT2,
            "classification",
            {"text": "sentence1", "text_pair": "sentence2", "label": "score"},
        ),
        (
            {"query": "a", "positive": "b", "negatives": ["c"]},
            None,
            "contrastive",
            {"texts": ["query", "positive", "negatives"]},
        ),
        ({"question": "a", "answer": "b"}, BERT, "contrastive", {"texts": ["question", "answer"]}),
        ({"id": 3, "prompt": "a"}, GPT2, "generation", {"prompt": "prompt", "keep": ["id"], "overlong": "drop"}),
        (
            {"prompt": [user()], "answer": "4"},
            None,
            "generation",
            {"messages": "prompt", "keep": ["answer"], "overlong": "drop"},
        ),
    ],
)
def test_inspect_suggests_an_objective_whose_config_works(tmp_path, record, tokenizer, objective, settings):
    path, options = writers.jsonl(tmp_path / "a.jsonl", [record]), ["--tokenizer", tokenizer] * bool(tokenizer)
    found = command.data("inspect", path, *options, "-o", tmp_path / "starter.yaml")
    assert (found["config"].get("objective"), found["config"]["sources"]) == (
        objective,
        [{"path": str(path)} | settings],
    )
    assert any("`objective: " in note for note in found["notes"]) == bool(objective or "label" in record)
    (batch,) = run(raypipe.Pipeline.from_yaml(tmp_path / "starter.yaml"))
    assert batch.num_examples == 1


@pytest.mark.parametrize(
    ("records", "objective"),
    [
        ([{"query": "a", "positive": "b", "score": score} for score in (0.7, 0.9)], "contrastive"),
        ([{"text": "a", "label": label} for label in (1.0, 0.0)], {"type": "classification", "classes": ["0", "1"]}),
        (
            [{"sentence1": "a", "sentence2": "b", "score": score} for score in (1.0, 5.0)],
            {"type": "classification", "regression": True},
        ),
    ],
)
def test_inspect_answers_a_doubt_about_labels_and_says_so(tmp_path, records, objective):
    path = writers.jsonl(tmp_path / "a.jsonl", records)
    found = command.data("inspect", path, "-o", tmp_path / "starter.yaml")
    assert found["config"]["objective"] == objective
    assert sum("guess" in note for note in found["notes"]) == 2
    (batch,) = run(raypipe.Pipeline.from_yaml(tmp_path / "starter.yaml"))
    assert batch.num_examples == 2
