import re

import pytest
import torch

import raypipe
from tests import writers
from tests.objectives.cases import BYTES, lines_of
from tests.support import BERT, GPT2, ROBERTA, SMOL, left_out, pipeline, real_texts, remedy, run
from tests.tokenize.tiny import reply, user


def classify(source, tokenizer=BYTES, classes=None, regression=False, **settings):
    settings = {"sampler": "sequential", "seq_len": 64, "global_size": 1000} | settings
    objective = {"type": "classification", "classes": classes, "regression": regression}
    return pipeline(source, tokenizer, objective=objective, **settings)


def labelled(path, labels):
    return writers.table(path, [{"text": f"text {number}", "label": label} for number, label in enumerate(labels)])


@pytest.mark.model
@pytest.mark.parametrize("name", [BERT, ROBERTA, GPT2, SMOL])
@pytest.mark.parametrize("has_pairs", [False, True])
def test_texts_and_pairs_are_encoded_and_truncated_as_by_transformers(tmp_path, name, has_pairs):
    from transformers import AutoTokenizer

    reference = AutoTokenizer.from_pretrained(name)
    reference.pad_token = reference.pad_token or reference.eos_token
    texts = [f"{text[: 1 + number * 37 % 150]} 2024" for number, text in enumerate(real_texts(200))]
    columns = {"text": texts[:100]} | ({"text_pair": texts[100:]} if has_pairs else {})
    path = writers.parquet(tmp_path / "a.parquet", label=[0, 1] * 50, **columns)
    for seq_len in 24, 25, 512:
        (batch,) = run(classify(path, name, seq_len=seq_len))
        wanted = reference(*columns.values(), truncation=True, max_length=seq_len, padding=True)
        assert {key: value.tolist() for key, value in batch.items()} == {**wanted, "labels": [0, 1] * 50}
        assert {value.dtype for value in batch.values()} == {torch.int64}


@pytest.mark.model
def test_a_tokenizer_that_truncates_on_the_left_is_followed(tmp_path):
    from transformers import AutoTokenizer

    AutoTokenizer.from_pretrained(BERT, truncation_side="left").save_pretrained(tmp_path)
    reference, pairs = (
        AutoTokenizer.from_pretrained(tmp_path),
        [("a b c d e f g", "h i j k"), ("l m n o p q r s", None)],
    )
    records = [{"premise": first, "hypothesis": second, "label": 1} for first, second in pairs]
    source = {"path": writers.jsonl(tmp_path / "a.jsonl", records), "text": "premise", "text_pair": "hypothesis"}
    (batch,) = run(classify(source, tmp_path, seq_len=8))
    assert lines_of(batch) == [reference(*pair, truncation=True, max_length=8)["input_ids"] for pair in pairs]


@pytest.mark.model
def test_chats_with_a_label_are_rendered_whole(tmp_path):
    from transformers import AutoTokenizer

    chats = [[user(text), reply("Yes.")][: 1 + number % 2] for number, text in enumerate(real_texts(12))]
    path = writers.jsonl(tmp_path / "a.jsonl", [{"messages": chat, "label": n % 2} for n, chat in enumerate(chats)])
    (batch,) = run(classify(path, SMOL, seq_len=100))
    wanted = AutoTokenizer.from_pretrained(SMOL).apply_chat_template(chats, truncation=True, max_length=100)
    assert (lines_of(batch), batch["labels"].tolist()) == (wanted["input_ids"], [0, 1] * 6)
    path = writers.jsonl(tmp_path / "b.jsonl", [{"prompt": "Q", "completion": "A", "label": False}])
    (batch,) = run(classify({"path": path, "chat": True}, SMOL))
    wanted = AutoTokenizer.from_pretrained(SMOL).apply_chat_template([[user(), reply()]])
    assert (lines_of(batch), batch["labels"].tolist()) == (wanted["input_ids"], [0])


@pytest.mark.parametrize("form", ["jsonl", "csv", "parquet", "arrow"])
@pytest.mark.parametrize(
    ("stored", "classes", "wanted"),
    [
        ([2, 0, 1], None, torch.tensor([2, 0, 1])),
        ([True, False], None, torch.tensor([1, 0])),
        ([1, -0.5, 3], None, torch.tensor([1, -0.5, 3])),
        ([1.5, -1.0], None, torch.tensor([1.5, -1.0])),
        (["good", "bad"], ["bad", "fair", "good"], torch.tensor([2, 0])),
        (["good", "fine", "bad"], {"bad": 0, "fine": 1, "good": 1}, torch.tensor([1, 1, 0])),
        ([1, -1], [-1, 1], torch.tensor([1, 0])),
        ([1.0, 0.0], ["bad", "good"], torch.tensor([1, 0])),
    ],
)
def test_labels_become_integers_or_floats(tmp_path, form, stored, classes, wanted):
    batches = run(classify(labelled(tmp_path / f"a.{form}", stored), classes=classes, global_size=1))
    assert {batch["labels"].dtype for batch in batches} == {wanted.dtype}
    assert torch.equal(torch.cat([batch["labels"] for batch in batches]), wanted)


@pytest.mark.parametrize(("odd", "form"), [(None, "jsonl"), (None, "csv"), (-1, "parquet"), (-1, "csv")])
def test_records_without_a_label_are_refused_with_a_remedy_that_works(tmp_path, odd, form):
    path = labelled(tmp_path / f"a.{form}", [0, odd, 1])
    with pytest.raises(raypipe.ConfigError, match="record 1") as caught:
        run(classify(path))
    (batch,) = run(classify({"path": path} | remedy(str(caught.value), "where")))
    assert batch["labels"].tolist() == [0, 1]


def test_the_remedy_quotes_the_name_of_a_column_that_needs_it(tmp_path):
    path = writers.table(tmp_path / "a.csv", [{"text": "a", "Gold label": label} for label in (1, None)])
    source = {"path": path, "label": "Gold label"}
    with pytest.raises(raypipe.ConfigError, match="has no label") as caught:
        run(classify(source))
    assert run(classify(source | remedy(str(caught.value), "where")))[0]["labels"].tolist() == [1]


def test_strings_need_classes_and_the_error_lists_those_it_saw(tmp_path):
    path = labelled(tmp_path / "a.jsonl", ["yes", "no", "yes"])
    with pytest.raises(raypipe.ConfigError, match="are strings") as caught:
        run(classify(path))
    (batch,) = run(classify(path, **remedy(str(caught.value), "classes")))
    assert batch["labels"].tolist() == [1, 0, 1]
    with pytest.raises(raypipe.ConfigError, match="'no', which is not among objective.classes"):
        run(classify(path, classes=["yes", "maybe"]))


def test_a_late_odd_label_is_left_out_and_never_rounded(tmp_path):
    source = classify(labelled(tmp_path / "a.jsonl", [1] * 1500 + [0.5]))
    assert left_out(source) == {"doubtful_records": 1}


@pytest.mark.parametrize(
    ("record", "source", "message"),
    [
        ({"text": "a", "stars": 1}, {}, "no column 'label'.*`label: sentiment`"),
        ({"text": "a", "label": [1, 2]}, {}, "one string or one number"),
        ({"input_ids": [1], "label": 1}, {"tokens": "input_ids"}, "label|a text or a chat"),
        ({"chosen": "a", "rejected": "b", "label": 1}, {}, "a text or a chat"),
        ({"text": "a", "label": 1}, {"overlong": "split"}, "does not apply"),
        ({"text": "a", "label": 1}, {"train_on": "all"}, "does not apply"),
        ({"text": "a", "label": 1}, {"chat": True}, "Remove it"),
    ],
)
def test_other_records_and_idle_settings_are_refused(tmp_path, record, source, message):
    with pytest.raises(raypipe.RaypipeError, match=message):
        run(classify({"path": writers.jsonl(tmp_path / "a.jsonl", [record])} | source))


def test_classes_that_spell_truths_or_numbers_stay_apart(tmp_path):
    path = labelled(tmp_path / "a.jsonl", ["TRUE", "FALSE", "BOTH", "0.5"])
    with pytest.raises(raypipe.ConfigError, match="are strings") as caught:
        run(classify(path))
    assert run(classify(path, **remedy(str(caught.value), "classes")))[0]["labels"].tolist() == [3, 2, 1, 0]
    assert run(classify(path, classes=["both", "true", "false", "BOTH", "0.5"]))[0]["labels"].tolist() == [1, 2, 3, 4]
    with pytest.raises(raypipe.ConfigError, match="not among objective.classes"):
        run(classify(path, classes=["BOTH", "0.5"]))
    (batch,) = run(classify(labelled(tmp_path / "b.parquet", [True, False]), classes=["true", "false"]))
    assert batch["labels"].tolist() == [0, 1]


@pytest.mark.parametrize(
    ("stored", "form", "classes"),
    [
        ([0.0, float("nan"), 1.0], "parquet", [0, 1]),
        ([0.0, float("nan"), 1.0], "jsonl", [0, 1]),
        (["0", "-1", "1"], "jsonl", None),
        ([0.0, -1.0, 1.0], "parquet", ["bad", "good"]),
    ],
)
def test_the_remedy_works_however_a_missing_label_is_stored(tmp_path, stored, form, classes):
    path = labelled(tmp_path / f"a.{form}", stored)
    with pytest.raises(raypipe.ConfigError, match="record 1") as caught:
        run(classify(path, classes=classes))
    (batch,) = run(classify({"path": path} | remedy(str(caught.value), "where"), classes=classes))
    assert batch["labels"].tolist() == [0, 1]


@pytest.mark.slow
def test_classes_that_contradict_a_class_label_are_refused(tmp_path):
    import datasets

    dataset = writers.hf_dataset(text=["a", "b"], label=["good", "bad"])
    dataset = dataset.cast_column("label", datasets.ClassLabel(names=["bad", "good"]))
    dataset.to_parquet(tmp_path / "a.parquet")
    named = {"transform": lambda row, seed: row | {"label": ["bad", "good"][row["label"]]}}
    for source in {"data": dataset}, {"path": tmp_path / "a.parquet"}:
        for classes in None, ["bad", "good"], ["no", "yes"]:
            assert run(classify(source, classes=classes))[0]["labels"].tolist() == [1, 0]
        with pytest.raises(raypipe.ConfigError, match=r"numbers of \['bad', 'good'\], but objective.classes"):
            run(classify(source, classes=["good", "bad"]))
        assert run(classify(source | named, classes=["good", "bad"]))[0]["labels"].tolist() == [0, 1]


@pytest.mark.parametrize("form", ["frame", "parquet", "csv"])
def test_integers_that_pandas_made_floats_are_not_taken_for_a_regression(tmp_path, form):
    import pandas

    frame, path = pandas.DataFrame({"text": list("abc"), "label": [1, None, 0]}), tmp_path / f"a.{form}"
    if form != "frame":
        getattr(frame, f"to_{form}")(path, index=False)
    source = ({"data": frame} if form == "frame" else {"path": path}) | {"where": "label is not null"}
    with pytest.raises(raypipe.ConfigError, match="floats, but all are whole") as caught:
        run(classify(source))
    for key, dtype in ("classes", torch.int64), ("regression", torch.float32):
        (batch,) = run(classify(source, **remedy(str(caught.value), key)))
        assert (batch["labels"].dtype, batch["labels"].tolist()) == (dtype, [1, 0])


def test_a_regression_takes_integers_and_late_fractions_but_no_classes(tmp_path):
    path, wanted = labelled(tmp_path / "a.jsonl", stored := [-1] + [2] * 1500 + [0.5]), torch.tensor(stored)
    assert torch.equal(torch.cat([batch["labels"] for batch in run(classify(path, regression=True))]), wanted)
    with pytest.raises(raypipe.ConfigError, match="both set"):
        classify(path, classes=[0, 1], regression=True)


@pytest.mark.parametrize("form", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize("missing", [None, -1])
@pytest.mark.parametrize("classes", [None, ["bad", "good"], [1, 2]])
def test_the_remedy_for_a_split_without_labels_keeps_its_records(tmp_path, form, missing, classes):
    path = labelled(tmp_path / f"a.{form}", [missing] * 3)
    with pytest.raises(raypipe.ConfigError, match="None of the first records has one") as caught:
        run(classify(path, classes=classes))
    assert "`where: " not in str(caught.value)
    transform = eval(re.search("`(lambda .*?)`", str(caught.value))[1])
    (batch,) = run(classify({"path": path, "transform": transform}, classes=classes))
    assert batch["labels"].tolist() == [0] * 3


@pytest.mark.slow
def test_sources_whose_class_labels_differ_are_refused(tmp_path):
    import datasets

    def source(*names):
        dataset = writers.hf_dataset(text=[f"{name} of {names}" for name in names[:2]], label=[0, 1])
        path = tmp_path / f"{'-'.join(names)}.parquet"
        dataset.cast_column("label", datasets.ClassLabel(names=list(names))).to_parquet(path)
        return {"path": path}

    def labels(other, classes=None):
        return run(classify([first, other], classes=classes))[0]["labels"].tolist()

    first, turned, renamed = source("bad", "good"), source("good", "bad"), source("neg", "pos")
    for other, classes in (turned, None), (turned, ["no", "yes"]), (renamed, None):
        with pytest.raises(raypipe.ConfigError, match=r"numbers of \['bad', 'good'\], but a file of"):
            labels(other, classes)
    assert labels(renamed, ["bad", "good"]) == labels(source("bad", "good", "best")) == [0, 1, 0, 1]
    named = {"transform": lambda row, seed: row | {"label": ["good", "bad"][row["label"]]}}
    assert labels(turned | named, ["bad", "good"]) == [0, 1, 1, 0]


@pytest.mark.model
@pytest.mark.parametrize("columns", [{"text": ["a", "", " "]}, {"text": ["", "a", ""], "text_pair": ["", "", "b"]}])
def test_empty_texts_are_kept_as_by_transformers(tmp_path, columns):
    from transformers import AutoTokenizer

    (batch,) = run(classify(writers.parquet(tmp_path / "a.parquet", label=[0, 1, 2], **columns), BERT))
    wanted = AutoTokenizer.from_pretrained(BERT)(*columns.values(), padding=True)
    assert {key: value.tolist() for key, value in batch.items()} == {**wanted, "labels": [0, 1, 2]}


def test_only_a_record_with_a_null_text_or_no_token_is_empty(tmp_path):
    path = writers.parquet(tmp_path / "a.parquet", text=["a", "", None], label=[0, 1, 2])
    assert left_out(classify(path)) == {"empty_records": 2}
    assert run(classify(path, BYTES | {"add_eos": True}))[0]["labels"].tolist() == [0, 1]
    path = writers.parquet(tmp_path / "b.parquet", prompt=["a", "b"], completion=["c", ""], label=[1, 0])
    assert lines_of(run(classify(path))[0]) == [list(b"ac"), list(b"b")]
