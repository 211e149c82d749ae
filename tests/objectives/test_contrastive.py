from collections import Counter

import pytest
import torch

import raypipe
from tests import writers
from tests.objectives.cases import BYTES, lines_of, pipeline_of, records, source_of, tiny
from tests.support import MINILM, left_out, pipeline, real_texts, remedy, run, steps


def contrast(path, its, texts=("query", "positive"), tokenizer=BYTES, **settings):
    source = {"path": writers.table(path, its, group_rows=100), "texts": texts}
    return pipeline(source, tokenizer, objective="contrastive", **{"seq_len": 64} | settings)


@pytest.mark.model
@pytest.mark.parametrize("negatives", [0, 1, 2])
def test_sentence_transformers_loss_is_the_same_on_our_batch_as_on_its_own(tmp_path, negatives):
    from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    model = SentenceTransformer(MINILM, device="cpu").eval()
    model.max_seq_length, texts = 24, list(dict.fromkeys(real_texts(40)))[10:]
    columns = [texts[first : first + 5] for first in range(0, 5 * (2 + negatives), 5)]
    its = [
        {"query": q, "positive": p, "wrong": rest if negatives > 1 else "".join(rest)} for q, p, *rest in zip(*columns)
    ]
    names = ["query", "positive", "wrong"][: 2 + negatives]
    (batch,) = run(contrast(tmp_path / "a.parquet", its, names, MINILM, seq_len=24, global_size=5), model=model)
    assert list(batch) == [f"{name}_{key}" for name in names for key in ("input_ids", "attention_mask")]
    loss, (features, _) = MultipleNegativesRankingLoss(model), SentenceTransformerTrainer.collect_features(None, batch)
    with torch.no_grad():
        theirs = loss([model.preprocess(column) for column in columns], None)
        assert loss(features, None).item() == pytest.approx(theirs.item(), rel=1e-4)
        for ours in model, model[0].auto_model:
            assert raypipe.contrastive_loss(ours, batch).item() == pytest.approx(theirs.item(), rel=1e-4)


@pytest.mark.model
def test_the_loss_takes_no_right_answer_for_a_negative(tmp_path):
    its = [{"query": "a", "positive": "b", "wrong": "c"}, {"query": "a", "positive": "c", "wrong": "a"}]
    source = contrast(tmp_path / "a.jsonl", its, ["query", "positive", "wrong"])
    (batch,), (filler,) = run(source), run(source, rank=2, world_size=3)
    assert [raypipe.contrastive_loss(tiny("bert"), its).item() for its in (batch, filler)] == [0, 0]


@pytest.mark.parametrize("form", ["jsonl", "parquet"])
@pytest.mark.parametrize("settings", [{}, {"shape": "fixed"}, {"padding_side": "left"}])
def test_each_column_has_its_own_tensors_and_equal_texts_have_equal_numbers(tmp_path, form, settings):
    stored, numbers = records(30), {}
    source = pipeline_of("contrastive", source_of("contrastive", tmp_path / f"a.{form}", 30), **settings)
    for batch in run(source, rank=0, world_size=2) + run(source, rank=1, world_size=2):
        own = [stored[number] for number in batch.columns["id"][: batch.num_examples].tolist()]
        wanted = [[one["query"] for one in own], [one["text"] for one in own], writers.flat(r["others"] for r in own)]
        texts = [bytes(line).decode() for line in lines_of(batch)]
        assert texts == [text[:32] for column in wanted for text in column]
        width = 32 if "shape" in settings else max(map(len, wanted[0]))
        assert batch["query_input_ids"].shape == (len(own), width)
        assert batch["query_attention_mask"][:, -1 if "padding_side" in settings else 0].all()
        for text, number in zip(texts, batch.text_ids.tolist(), strict=True):
            assert numbers.setdefault(text, number) == number
    assert len(set(numbers.values())) == len(numbers)


@pytest.mark.parametrize("sampler", ["shuffle", "sequential"])
@pytest.mark.parametrize("positives", [lambda n: n, lambda n: n % 997], ids=["queries", "both"])
def test_samples_that_share_a_text_rarely_meet(tmp_path, sampler, positives):
    its = [{"query": f"q{number // 4}", "positive": f"p{positives(number)}"} for number in range(4000)]
    batches = run(contrast(tmp_path / "a.parquet", its, global_size=64, sampler=sampler))
    assert sorted(one.record for batch in batches for one in batch.segments()) == sorted([*range(4000)] * 2)
    # A plain shuffle would repeat a query about 95 times.
    assert sum(len(batch.text_ids) - len(set(batch.text_ids.tolist())) for batch in batches) <= 2


def test_each_step_of_a_mixture_has_one_source_and_shares_hold_to_a_step(tmp_path):
    sources = [
        source_of("contrastive", tmp_path / "a.jsonl", 50, weight=3),
        source_of("contrastive", tmp_path / "b.jsonl", 23, 100, weight=1, texts=["other", "text"]),
    ]
    mixture = pipeline_of("contrastive", sources, epoch_steps=80, window_bytes=2000, micro_size=2)
    tokens, largest = Counter(), 0
    for parts in steps(mixture, 2, lambda batch: [batch]).values():
        (source,) = {number for batch in parts for number in batch.source_ids.tolist()}
        assert {next(iter(batch)) for batch in parts} == {["query_input_ids", "other_input_ids"][source]}
        assert sum(batch.num_examples for batch in parts) == 6
        tokens[source] += (size := sum(batch.num_tokens for batch in parts))
        largest = max(largest, size)
        assert abs(tokens[0] - 0.75 * tokens.total()) <= largest


@pytest.mark.parametrize(("last", "sizes"), [("pad", {0: [6, 6, 2], 1: [6, 3]}), ("drop", {0: [6, 6], 1: [6]})])
def test_a_source_that_runs_out_is_not_filled_up_by_another(tmp_path, last, sizes):
    sources = [
        source_of("contrastive", tmp_path / "a.jsonl", 14, weight=1, max_passes=1),
        source_of("contrastive", tmp_path / "b.jsonl", 9, 100, weight=1, max_passes=1, texts=["other", "text"]),
    ]
    mixture, found = pipeline_of("contrastive", sources, epoch_steps=80, last=last), {0: [], 1: []}
    for parts in steps(mixture, 4, lambda batch: [batch]).values():
        (source,) = {number for batch in parts for number in batch.source_ids.tolist()}
        found[source].append(sum(batch.num_examples for batch in parts))
        assert len({next(iter(batch)) for batch in parts}) == 1
    assert found == sizes


def test_a_record_that_lacks_a_text_is_left_out_and_blank_negatives_are_passed_over(tmp_path):
    its = [
        {"query": "a", "positive": "b", "wrong": ["", None, "c"]},
        {"query": "d", "positive": "", "wrong": ["e"]},
        {"query": None, "positive": "f"},
        {"query": "g", "positive": "h", "wrong": "i"},
    ]
    source = contrast(tmp_path / "a.jsonl", its, ["query", "positive", "wrong"], sampler="sequential")
    assert [bytes(line).decode() for line in lines_of(run(source)[0])] == list("agbhci")
    assert left_out(source) == {"empty_records": 2}
    assert list(source.texts())[:3] == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"query": "a"}, r"no column 'positive'.*`texts: "),
        ({"query": "a", "positive": "['b', 'c']"}, "spell lists"),
        ({"query": ["a"], "positive": "b"}, "needs strings"),
        ({"query": "a", "positive": [{"text": "b"}]}, "no list of at most 1,024 texts"),
    ],
)
def test_columns_that_hold_no_texts_are_refused(tmp_path, record, message):
    with pytest.raises(raypipe.DataError, match=message):
        run(contrast(tmp_path / "a.jsonl", [record]))


def test_sources_that_share_steps_need_the_same_columns(tmp_path):
    one = source_of("contrastive", tmp_path / "a.jsonl")
    with pytest.raises(raypipe.ConfigError, match="Give each a weight"):
        run(pipeline_of("contrastive", [one, source_of("contrastive", tmp_path / "b.jsonl", texts=["query", "text"])]))


def test_new_weights_and_skipping_keep_each_step_to_one_source(tmp_path):
    sources = [source_of("contrastive", tmp_path / f"{name}.jsonl", weight=1) for name in "ab"]
    mixture = pipeline_of("contrastive", sources, epoch_steps=20)
    with mixture.loader(engine="local") as loader:
        loader.skip(3)
        assert lines_of(next(loader)) == lines_of(run(mixture)[3])
        loader.set_weights({"a": 0, "b": 1})
        assert {number for batch in loader for number in batch.source_ids.tolist()} == {1}


def test_with_lists_in_the_second_column_each_query_picks_the_first_of_its_own(tmp_path):
    its = [{"query": "a", "positive": ["d", "e", "f"]}, {"query": "b", "positive": ["g"]}]
    its.append({"query": "c", "positive": ["h", "d"]})
    (batch,) = run(contrast(tmp_path / "a.jsonl", its, sampler="sequential", global_size=3))
    torch.manual_seed(0)
    table = torch.nn.functional.normalize(torch.randn(256, 8))

    class Embedder(torch.nn.Module):
        def forward(self, input_ids, attention_mask):
            return table[input_ids]

    offered = {"a": "dgh", "b": "gdefhd", "c": "hefg"}
    losses = [-(table[list(texts.encode())] @ table[ord(query)]).log_softmax(0)[0] for query, texts in offered.items()]
    loss = raypipe.contrastive_loss(Embedder(), batch, temperature=1)
    assert loss.item() == pytest.approx(sum(losses).item() / 3, rel=1e-5)


@pytest.mark.parametrize("form", ["jsonl", "csv", "parquet", "arrow", "object"])
@pytest.mark.parametrize(("name", "grades"), [("label", [1, 0, 1]), ("score", [0.9, 0.1, 0.8])])
def test_pairs_whose_labels_differ_are_refused_until_a_setting_deals_with_them(tmp_path, form, name, grades):
    def count(grades, **settings):
        its = [{"a": f"a{number}", "b": f"b{number}", name: grade} for number, grade in enumerate(grades)]
        source = {"data": its} if form == "object" else {"path": writers.table(tmp_path / f"{len(its)}.{form}", its)}
        source |= {"texts": ["a", "b"]} | settings
        return sum(batch.num_examples for batch in run(pipeline(source, BYTES, objective="contrastive")))

    for settings in {}, {"where": "a != 'a0'"}:
        with pytest.raises(raypipe.ConfigError, match=f"under '{name}'.* every record as a match") as caught:
            count(grades, **settings)
    assert count(grades, **remedy(str(caught.value), "ignore")) == 3
    assert count(grades, where=f"{name} > 0.5") == 2
    assert count(grades, transform=lambda row, seed: row if float(row[name]) > 0.5 else None) == 2
    assert count([grades[0], None] * 2) == 4
