import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import raypipe
from raypipe import ConfigError
from tests import writers
from tests.objectives.cases import tiny
from tests.support import BERT, GPT2, ROBERTA, numbered, pipeline, real_texts, run, segments_of

IDS = {"type": "pretokenized", "vocab_size": 5000, "bos_id": 1, "eos_id": 2, "pad_id": 0, "add_bos": True}
MASKED = {"type": "masked", "mask_id": 3, "rate": 0.3}


def restored(batch):
    """Each segment's origin, with its tokens as they were before masking and its labels."""
    for origin, ids, labels in zip(batch.segments(), segments_of(batch), segments_of(batch, "labels")):
        yield origin, [token if label < 0 else label for token, label in zip(ids, labels)], labels


def masks(batches):
    """What is shown in place of each chosen token. Tokens are numbered, so a label tells which one it is."""
    return {
        label: token
        for batch in batches
        for token, label in zip(batch["input_ids"].flatten().tolist(), batch["labels"].flatten().tolist())
        if label >= 0
    }


@given(
    st.lists(st.integers(1, 60), min_size=1, max_size=20),
    st.sampled_from([3, 9, {0: 16, 1: 5, 3: 30}]),
    st.sampled_from(["packed", "padded"]),
)
def test_parts_are_framed_and_masks_do_not_depend_on_how_records_are_cut(folder, lengths, seq_len, layout):
    documents = numbered(lengths, first=10)
    path = writers.parquet(folder() / "a.parquet", input_ids=[[1, *its, 2] for its in documents])
    batches = run(pipeline(path, IDS, objective=MASKED, seq_len=seq_len, layout=layout))
    parts = sorted((origin.record, origin.offset, ids) for batch in batches for origin, ids, _ in restored(batch))
    assert all((ids[0], ids[-1]) == (1, 2) and ids[1] == documents[record][offset] for record, offset, ids in parts)
    assert writers.flat(ids[1:-1] for *_, ids in parts) == writers.flat(documents)
    assert masks(batches) == masks(run(pipeline(path, IDS, objective=MASKED, seq_len=64, sampler="sequential")))
    assert all(batch.supervised_tokens == (batch["labels"] >= 0).sum() for batch in batches)


@pytest.mark.parametrize("settings", [{}, {"sampler": "sequential"}, {"stream": True}])
def test_each_pass_and_seed_has_other_masks_but_validation_keeps_its_own(tmp_path, settings):
    source = {"path": writers.parquet(tmp_path / "a.parquet", input_ids=numbered([30] * 40, 10)), "holdout": 10}
    source["stream"], settings = "stream" in settings, {"sampler": settings.get("sampler", "shuffle")}
    training, reseeded = (pipeline(source, IDS, objective=MASKED, seq_len=32, seed=seed, **settings) for seed in (0, 1))

    def by_pass(its):
        batches = run(its, epochs=2)
        return [masks(batch for batch in batches if batch.epoch == epoch) for epoch in range(2)]

    first, second = by_pass(training)
    assert len(first.keys() & second.keys()) < 0.5 * len(first)
    assert len(first.keys() & by_pass(reseeded)[0].keys()) < 0.5 * len(first)
    first, second = by_pass(training.validation())
    assert first == second != {}


def test_chunks_of_a_token_file_are_masked_as_they_are(tmp_path):
    source = {"path": writers.raw(tmp_path / "a.bin", [*range(10, 200), 2, *range(200, 331)]), "dtype": "uint16"}
    batches = run(pipeline(source | {"eos_id": 2}, IDS, objective=MASKED, seq_len=32, sampler="sequential"))
    tokens = [token for batch in batches for _, ids, _ in restored(batch) for token in ids]
    assert tokens == [*range(10, 200), 2, *range(200, 331)]
    assert 60 < len(masks(batches)) < 130


@pytest.mark.parametrize(
    ("record", "tokenizer", "settings", "message"),
    [
        ({"text": "a"}, {"type": "byte"}, {"objective": "masked"}, "Set objective.mask_id"),
        ({"input_ids": [5]}, None, {}, "needs a tokenizer"),
        ({"input_ids": [5]}, IDS, {"objective": MASKED | {"mask_id": 5000}}, "in the vocabulary"),
        ({"input_ids": [5]}, IDS, {"strategy": "concat"}, "Use best_fit"),
        ({"input_ids": [5]}, IDS, {"seq_len": 2}, "seq_len over 2"),
        ({"input_ids": [5], "labels": [6]}, IDS, {}, "masked already"),
        ({"prompt": "a", "completion": "b"}, {"type": "byte"}, {}, "needs text or ids"),
    ],
)
def test_what_cannot_be_masked_is_refused(tmp_path, record, tokenizer, settings, message):
    with pytest.raises(ConfigError, match=message):
        run(pipeline(writers.jsonl(tmp_path / "a.jsonl", [record]), tokenizer, **{"objective": MASKED} | settings))


@pytest.mark.model
@pytest.mark.parametrize("name", [BERT, ROBERTA])
def test_the_shares_are_those_of_transformers_collator(tmp_path, name):
    from transformers import AutoTokenizer, DataCollatorForLanguageModeling

    texts, reference = [f"{text} \N{SNOWMAN}" for text in real_texts(10**4)], AutoTokenizer.from_pretrained(name)
    path = writers.jsonl(tmp_path / "a.jsonl", [{"text": text} for text in texts])
    ours = run(pipeline(path, name, objective="masked", seq_len=128, global_size=64), epochs=3)
    tokens = [ids for batch in ours for _, ids, _ in restored(batch)]
    theirs = [DataCollatorForLanguageModeling(reference, seed=1)([{"input_ids": ids} for ids in tokens])]

    def shares(batches):
        ids, labels = (torch.cat([batch[key].flatten() for batch in batches]) for key in ("input_ids", "labels"))
        ids, labels = ids[labels >= 0], labels[labels >= 0]
        assert not set(labels.tolist()) & set(reference.all_special_ids)
        kinds = ids == reference.mask_token_id, ids == labels
        return [len(ids) / sum(map(len, tokens)), *(kind.float().mean().item() for kind in kinds)]

    assert shares(ours) == pytest.approx(shares(theirs), abs=0.012)
    assert {(ids[0], ids[-1]) for ids in tokens} == {(reference.cls_token_id, reference.sep_token_id)}
    whole = {tuple(ids) for ids in reference(texts)["input_ids"] if len(ids) <= 128}
    assert whole <= set(map(tuple, tokens))


@pytest.mark.model
@pytest.mark.parametrize(
    ("family", "name", "attention"),
    [("bert", BERT, "sdpa"), ("roberta", ROBERTA, "sdpa"), ("modernbert", BERT, "sdpa"), ("modernbert", BERT, "eager")],
)
@pytest.mark.parametrize("shape", ["fixed", "tight"])
def test_packed_and_padded_batches_give_the_same_loss(tmp_path, family, name, attention, shape):
    path = writers.jsonl(tmp_path / "a.jsonl", [{"text": text[:200]} for text in real_texts(8)])
    model, losses = tiny(family, "ForMaskedLM", 50265, attn_implementation=attention), []
    for layout in "packed", "padded":
        source = pipeline(path, name, objective="masked", seq_len=40, global_size=32, layout=layout, shape=shape)
        (batch,) = run(source, model=model)
        with torch.no_grad():
            losses.append(model(**batch.to("cpu")).loss.item())
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


@pytest.mark.model
def test_modernberts_masks_follow_from_its_tokenizers_folder(tmp_path):
    raypipe.load_tokenizer(BERT).save(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "modernbert", "local_attention": 4}))
    path = writers.jsonl(tmp_path / "a.jsonl", [{"text": "a b c"}, {"text": "d"}])
    (batch,) = run(pipeline(path, tmp_path, objective="masked", sampler="sequential"))
    masks = batch.numpy()["attention_mask"]
    assert masks["full_attention"][0, 0].sum(1).tolist() == [5] * 5 + [3] * 3
    assert masks["sliding_attention"][0, 0].sum(1).tolist() == [3, 4, 5, 4, 3, 3, 3, 3]
    with pytest.raises(ConfigError, match="mask token"):
        run(pipeline(path, GPT2, objective="masked"))
