"""`where`, `fraction`, `holdout` and `transform`, alone and together with `on_error`."""

import itertools
import json
import pickle
import sys
from collections import Counter
from functools import partial

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import raypipe
from raypipe import ConfigError, DataError, StateError
from raypipe.sources.shard import Shard
from raypipe.stages import tokenizing
from tests import indexing, writers
from tests.support import documents, left_out, numbered, pipeline, run, segments_of, steps, texts

pytestmark = pytest.mark.slow

BYTES = {"type": "byte", "add_eos": False}
FORMS = ["parquet", "arrow", "jsonl", "json.gz", "csv"]


def scored(folder, form="parquet", counts=(50, 0, 7, 63)):
    """Each text is its record's number in the source."""
    numbers = itertools.count()
    for file, count in enumerate(counts):
        records = [{"text": str(n), "score": n % 10, "note": "ab"[n % 2]} for n in itertools.islice(numbers, count)]
        writers.table(folder / f"{file}.{form}", records, group_rows=9)
    return folder


def make(path, source=(), **settings):
    return pipeline({"path": path, **dict(source)}, BYTES, **{"seq_len": 64, "window_bytes": 900} | settings)


def delivered(source, epochs=1, **options):
    return [bytes(ids).decode() for batch in run(source, epochs, **options) for ids in segments_of(batch)]


def numbers(source, **options):
    return sorted(map(int, delivered(source, **options)))


def fussy(record, seed):
    if int(record["text"]) % 40 == 11:
        raise KeyError("elevens")
    return None if int(record["text"]) % 7 == 0 else {"text": record["text"]}


def salted(record, seed):
    return {"text": f"{record['text']} {seed}"}


@given(
    st.sampled_from(FORMS),
    st.fixed_dictionaries(
        {"stream": st.booleans()},
        optional={
            "where": st.just("score >= 3 OR note = 'b'"),
            "fraction": st.sampled_from([0.5, 0.9]),
            "holdout": st.integers(1, 60),
            "transform": st.just(fussy),
        },
    ),
    st.sampled_from([1, 3]),
    st.integers(2, 4),
)
def test_kept_held_out_and_left_out_records_add_up_to_the_source(folder, form, settings, splits, world_size):
    source = make(scored(folder(), form), settings | {"on_error": "skip"}, splits=splits)
    kept, lost = numbers(source, epochs=splits), Counter(left_out(source, splits))
    assert len(set(kept)) == len(kept) == 120 - lost.total()
    assert lost["held_out_records"] == settings.get("holdout", 0)

    def passes(number):
        is_filtered = "where" in settings and number % 10 in (0, 2)
        return not (is_filtered or ("transform" in settings and (number % 7 == 0 or number % 40 == 11)))

    held, plain = [], {key: settings[key] for key in settings.keys() & {"stream", "holdout"}}
    if "holdout" in settings:
        held = numbers(make(source.config.sources[0].path, plain).validation())
        assert len(set(held)) == settings["holdout"] == source.validation().num_samples
        if any(map(passes, held)) and sum(n % 40 == 11 for n in held) < 2:
            assert numbers(source.validation()) == list(filter(passes, held))
    sampled = numbers(make(source.config.sources[0].path, plain | {"fraction": settings.get("fraction", 1)}))
    assert not set(sampled) & set(held)
    assert lost["unsampled_records"] == 120 - len(held) - len(sampled)
    assert kept == list(filter(passes, sampled))

    whole = steps(source, epochs=2 * splits)
    with source.loader(engine="local") as loader:
        loader.seek(2)
        state = loader.state_dict()
    assert len(json.dumps(state)) < 1000
    assert steps(source, world_size, epochs=2 * splits, state=state) == {n: s for n, s in whole.items() if n >= 2}


class TestWhere:
    RECORDS = tuple(
        {"text": str(n), "score": None if n == 5 else n / 2, "meta": {"language": "en" if n % 2 else "de"}}
        | {"tags": ["x"] * (n % 3), "good": n > 6}
        for n in range(10)
    )

    @pytest.mark.parametrize("form", ["parquet", "feather", "jsonl", "json"])
    @pytest.mark.parametrize(
        ("condition", "expected"),
        [
            ("score >= 2 AND meta.language = 'en'", "79"),
            ("NOT score < 2", "46789"),  # Null is false.
            ("good -- and a comment", "789"),
            ("len(list_filter(tags, lambda tag: tag = 'x')) = 2 AND text != '8'", "25"),
            ("meta['language'] LIKE 'd%' AND meta.language IS NOT NULL AND score BETWEEN 1 AND 2", "24"),
            ("true", "0123456789"),
        ],
    )
    def test_conditions_on_typed_columns(self, tmp_path, form, condition, expected):
        path = writers.table(tmp_path / f"a.{form}", list(self.RECORDS))
        for stream in False, True:
            assert texts({"path": path, "where": condition, "stream": stream}) == list(expected)

    def test_csv_is_compared_as_what_its_first_records_spell(self, tmp_path):
        path = writers.write(tmp_path / "a.csv", "text,score,zip,ok,id\na,10,007,true,12\nb,9.5,7,False,13\nc,,7,,21\n")
        conditions = {"score > 9.7": "a", "zip = '7'": "bc", "ok": "a", "id LIKE '1%' AND score < 10": "b"}
        for condition, expected in (conditions | {"score IS NULL": "c"}).items():
            assert texts({"path": path, "where": condition}) == list(expected)

    def test_text_files_and_arrows_json_type(self, tmp_path):
        for text in "a", "long":
            writers.write(tmp_path / f"texts/{text}.txt", text)
        assert texts({"path": tmp_path / "texts", "where": "length(text) > 1"}) == ["long"]
        meta = pa.array(['{"n": 1}', '{"n": 2.5}', "{}"], pa.json_())
        assert texts(
            {"path": writers.parquet(tmp_path / "a.parquet", text=list("abc"), meta=meta), "where": "meta.n > 1"}
        ) == ["b"]

    def test_a_records_answer_does_not_depend_on_its_neighbours(self, tmp_path):
        records = [{"text": "a", "id": 1}, {"text": "b", "id": "x"}, {"text": "c"}, {"text": "d", "id": 2**70}]
        path = writers.jsonl(tmp_path / "a.jsonl", records[:3])
        assert texts({"path": path, "where": "id IS NOT NULL"}) == ["a", "b"]
        writers.jsonl(path, records * 2 + records[:1] * 3)
        with pytest.raises(DataError, match=r"record 1 \(line 2\), cannot be judged by sources.where: .*on_error"):
            texts({"path": path, "where": "id >= 1"})
        assert texts({"path": path, "where": "id >= 1", "on_error": "skip"}) == list("adadaaa")

    @pytest.mark.parametrize(
        ("condition", "expected"),
        [("n // 2 = 1", "ac"), ("meta['language'] = 'en'", "a"), ("turns[1].role IS NULL", "bc")],
    )
    def test_nor_on_the_types_and_keys_that_they_have(self, tmp_path, condition, expected):
        records = [
            {"text": "a", "n": 3, "meta": {"language": "en"}, "turns": [{"role": "user"}]},
            {"text": "b", "n": 2.5, "meta": {"other": 1}, "turns": [{"from": "human"}]},
            {"text": "c", "n": 3},
        ]
        source = {"path": writers.jsonl(tmp_path / "a.jsonl", records), "where": condition, "stream": True}
        assert texts(source) == texts(source, window_bytes=1) == list(expected)

    def test_csv_with_missing_odd_and_late_values(self, tmp_path):
        rows = "a,1.10,NA,\n" + "b,1.1,2,\n" * 1000 + "c,1.10,NaN,ok\nd,1.1,oops,\n"
        path = writers.write(tmp_path / "a.csv", f"text,version,score,flag\n{rows}")
        for condition, expected in {"version = '1.10'": "ac", "flag IS NOT NULL": "c"}.items():
            assert texts({"path": path, "where": condition}) == list(expected)
        assert texts({"path": path, "where": "(score > 1) IS NULL", "on_error": "skip"}) == list("ac")
        with pytest.raises(DataError, match="record 1002 .* has 'oops' under 'score', where sources.where needs a num"):
            texts({"path": path, "where": "score > 1"})

    def test_string_views_are_selected_like_other_strings(self, tmp_path):
        text = pa.array(list(map(str, range(40))), pa.string_view())
        path = writers.parquet(tmp_path / "a.parquet", 20, text=text, note=text)
        assert numbers(make(path, splits=3), epochs=3) == list(range(40))
        assert numbers(make(path, {"where": "note LIKE '1_' OR note = '7'"})) == [7, *range(10, 20)]

    def test_a_later_streamed_file_that_lacks_its_column_can_be_skipped(self, tmp_path):
        writers.parquet(scored(tmp_path) / "9.parquet", text=["999"])
        assert len(numbers(make(tmp_path, {"where": "score >= 0", "stream": True, "on_error": "skip"}))) == 120

    @pytest.mark.parametrize("form", FORMS)
    @pytest.mark.parametrize("stream", [False, True])
    def test_a_typo_names_the_nearest_column_before_the_first_step(self, tmp_path, form, stream):
        with pytest.raises(ConfigError, match="column 'scoer', which is not in .* Did you mean 'score'"):
            make(scored(tmp_path, form), {"where": "scoer > 1", "stream": stream}).loader()

    @pytest.mark.parametrize("form", ["parquet", "jsonl"])
    @pytest.mark.parametrize(
        ("condition", "message"),
        [
            ("meta.langauge = 'en'", "Did you mean 'meta.language'"),
            ("lenght(text) > 1", "lenght does not exist"),
            ("meta.language > 1", "Cannot compare"),
        ],
    )
    def test_so_is_any_condition_that_cannot_work(self, tmp_path, form, condition, message):
        path = writers.table(tmp_path / f"a.{form}", list(self.RECORDS))
        with pytest.raises(ConfigError, match=message):
            make(path, {"where": condition, "on_error": "skip"}).loader()

    @pytest.mark.parametrize(
        ("condition", "message"),
        [
            ("random() < 0.5", "chance, the clock"),
            ("len(list_filter(tags, lambda tag: uuid() IS NULL)) = 0", "chance, the clock"),
            ("day < now()", "chance, the clock"),
            ("day < ago(INTERVAL 1 DAY)", "chance, the clock"),
            ("day < CURRENT_DATE", "is the clock"),
            ("id IN (SELECT id FROM 'ids.csv')", "not at a file"),
            ("read_text('a') = ''", "reads files"),
            ("score > avg(score)", "other records"),
            ("row_number() OVER () < 9", "other records"),
            ("true; DROP TABLE a", "one SQL condition"),
            ("true) OR (true", "one SQL condition"),
            ("true FROM 'a.csv'", "one SQL condition"),
            ("score >", "syntax error"),
            ("", "one SQL condition"),
        ],
    )
    def test_chance_the_clock_files_and_second_statements_are_refused_at_once(self, condition, message):
        with pytest.raises(ConfigError, match=f"sources.where is .*{message}"):
            raypipe.SourceConfig(path="a", where=condition)

    def test_it_reads_only_the_columns_in_use_and_what_it_leaves_out_is_not_tokenized(self, tmp_path, monkeypatch):
        path = writers.table(tmp_path / "a.parquet", list(self.RECORDS))
        source, encode, encoded = make(path, {"where": "meta.language = 'en'"}), tokenizing.encode_records, []
        assert set(source._plan()[0].shards[0].slice(0, 4).loaded.column_names) == {"text", "meta"}
        monkeypatch.setattr(
            tokenizing, "encode_records", lambda *a: encoded.extend(a[2]["text"].to_pylist()) or encode(*a)
        )
        run(source, read_ahead=0)
        assert encoded == list("13579")

    def test_it_selects_token_ids_and_chats_too(self, tmp_path):
        ids = writers.parquet(tmp_path / "a.parquet", input_ids=numbered([1, 3, 2]), good=[True, True, False])
        assert documents({"path": ids, "where": "good AND len(input_ids) > 1"}) == [[2, 3, 4]]
        pairs = writers.jsonl(tmp_path / "b.jsonl", [{"prompt": "a", "completion": c, "label": c == "b"} for c in "bc"])
        assert texts({"path": pairs, "where": "label"}) == ["ab"]

    @pytest.mark.parametrize("stream", [False, True])
    def test_empty_windows_are_passed_and_nothing_at_all_is_said(self, tmp_path, stream):
        settings = {"sampler": "sequential", "window_bytes": 40}
        assert numbers(make(scored(tmp_path), {"where": "text = '118'", "stream": stream}, **settings)) == [118]
        for mixture in {}, {"weight": 1}:
            nothing = make(
                tmp_path, {"where": "score > 9", "stream": stream} | mixture, epoch_steps=mixture.get("weight")
            )
            with pytest.raises(DataError, match="'filtered_records': 120}. sources.where or transform leaves nothing"):
                run(nothing)


class TestFraction:
    def test_the_same_samples_in_every_pass_with_every_seed_and_nested(self, tmp_path):
        scored(tmp_path, counts=[1000, 1000])
        tenth, half = (numbers(make(tmp_path, {"fraction": share}, window_bytes=2**20)) for share in (0.1, 0.5))
        assert (len(tenth), len(half)) == pytest.approx((200, 1000), rel=0.15)
        assert set(tenth) < set(half)
        assert {n for n in tenth if n < 1000} != {n - 1000 for n in tenth if n >= 1000}
        assert numbers(make(tmp_path, {"fraction": 0.1, "stream": True}, seed=7), epochs=2) == sorted(2 * tenth)

    def test_chunks_are_selected_and_counted_right(self, tmp_path):
        source = pipeline({"path": writers.llmq(tmp_path / "a.bin", range(1603)), "fraction": 0.5, "holdout": 20})
        batches, lost = run(source), left_out(source)
        assert sum(batch.num_examples for batch in batches) + lost["unsampled_records"] + 20 == 201
        assert (source.num_steps(), source.num_tokens) == (len(batches), None)
        assert sum(batch.num_examples for batch in run(source.validation())) == 20


class TestHoldout:
    def test_it_is_spread_over_a_sorted_file_and_the_same_whatever_the_order(self, tmp_path):
        source = make(scored(tmp_path, counts=[3000]), {"holdout": 100})
        held = list(map(int, delivered(source.validation())))
        assert len(set(held)) == 100
        assert sorted(Counter(number // 300 for number in held)) == list(range(10))
        other = make(tmp_path, {"holdout": 100, "weight": 3}, seed=9, window_bytes=77, epoch_steps=2, last="drop")
        assert numbers(other.validation()) == sorted(held)
        assert make(tmp_path, {"holdout": 0.01}).validation().num_samples == 30

    @pytest.mark.parametrize("stream", [False, True])
    def test_reading_it_costs_by_its_size_and_not_by_the_corpus(self, tmp_path, monkeypatch, stream):
        validation = make(scored(tmp_path, counts=[45] * 60), {"holdout": 10, "stream": stream}).validation()
        shards, loaded = validation._plan()[0].shards, []
        kind, take = type(shards[0]) if stream else Shard, (type(shards[0]) if stream else Shard).load
        monkeypatch.setattr(kind, "load", lambda *a: loaded.append(found := take(*a)) or found)
        held = numbers(validation, read_ahead=0)
        assert len(held) == len(loaded) == 10
        assert len({number // 900 for number in held}) == 3

    def test_streamed_files_of_one_record_and_too_few_records(self, tmp_path):
        for number in range(21):
            writers.write(tmp_path / f"{number}.txt", str(number))
        source = make(tmp_path, {"holdout": 10, "stream": True})
        assert sorted(numbers(source) + numbers(source.validation())) == list(range(21))
        for stream in False, True:
            with pytest.raises(ConfigError, match="sets 11 samples aside, but source .* has 21, and at most half"):
                make(tmp_path, {"holdout": 11, "stream": stream}).loader()

    def test_validation_has_the_sources_in_stored_order_with_no_weights_or_schedules(self, tmp_path):
        sources = [
            {"path": scored(tmp_path / "web", "jsonl"), "stream": True, "holdout": 6, "weight": {0: 1, 5: 2}},
            {"path": scored(tmp_path / "books"), "weight": 1},
            {"path": scored(tmp_path / "code"), "holdout": 5, "weight": 1, "window_bytes": 99},
        ]
        mixture = pipeline(sources, BYTES, strategy="none", epoch_steps=9, global_size={0: 4, 2: 8}, last="drop")
        validation = pickle.loads(pickle.dumps(mixture.validation()))
        places = [segment[:3] for batch in run(validation) for segment in batch.segments()]
        assert places == sorted(places, key=lambda place: (place[0] == "code", place))
        assert [name for name, *_ in places] == ["web"] * 6 + ["code"] * 5
        assert delivered(validation, 2) == 2 * (
            delivered(mixture.validation("web")) + delivered(mixture.validation("code"))
        )
        assert (validation.num_steps(), left_out(validation)) == (3, {})
        with pytest.raises(
            ConfigError, match=r"No source called 'books' has a holdout. Those that do: \['web', 'code'\]"
        ):
            mixture.validation("books")
        with pytest.raises(ConfigError, match="No source sets samples aside"):
            make(tmp_path).validation()

    def test_a_tokenizer_is_not_fitted_on_it(self, tmp_path):
        source = make(scored(tmp_path), {"holdout": 30, "where": "score > 0"})
        assert sorted(map(int, source.texts())) == numbers(source)
        unfitted = pipeline({"path": tmp_path, "holdout": 30}, {"type": "char", "path": tmp_path / "_vocabulary"})
        with pytest.raises(ConfigError, match="Prepare the training pipeline first"):
            unfitted.validation().prepare(tmp_path / "_shards")

    @pytest.mark.parametrize("stream", [False, True])
    def test_it_stays_when_a_manifest_gains_files(self, tmp_path, stream):
        settings = {"holdout": 20, "manifest": tmp_path / "manifest", "stream": stream}
        indexing.index({"path": scored(tmp_path / "data")} | settings)
        source = make(tmp_path / "data", settings)
        held = numbers(source.validation())
        with source.loader(engine="local") as loader:
            next(iter(loader))
            state = loader.state_dict()
        writers.table(tmp_path / "data/00.parquet", [{"text": str(number)} for number in range(120, 200)])
        indexing.index({"path": tmp_path / "data"} | settings)
        grown = make(tmp_path / "data", settings)
        assert numbers(grown.validation()) == held
        assert sorted(numbers(grown) + held) == list(range(200))
        assert delivered(grown, state=state) == delivered(source, state=state)


def test_a_file_that_a_manifest_gains_does_not_change_how_csv_is_compared(tmp_path):
    writers.write(tmp_path / "data/2.csv", "text,a,b\nx,10,9\ny,8,9\n")
    indexing.index(source := {"path": tmp_path / "data", "manifest": tmp_path / "manifest", "where": "a > b"})
    writers.write(tmp_path / "data/1.csv", "text,a,b\nz,beta,alpha\n")
    indexing.index(source)
    assert texts(source | {"on_error": "skip"}) == ["x"]


class TestTransform:
    @pytest.mark.parametrize("form", FORMS)
    @pytest.mark.parametrize("stream", [False, True])
    def test_it_gets_every_column_and_the_settings_name_what_it_returns(self, tmp_path, form, stream):
        def join(record, seed):
            return {"joined": {"body": f"{record['question']}={record['answer']}"}}

        path = writers.table(tmp_path / f"a.{form}", [{"question": f"{n}+1", "answer": n + 1} for n in range(3)])
        source = {"path": path, "transform": join, "text": "joined.body", "stream": stream}
        assert texts(source) == ["0+1=1", "1+1=2", "2+1=3"]
        assert [segment.record for segment in run(make(path, source, sampler="sequential"))[0].segments()] == [0, 1, 2]

    def test_its_results_may_be_of_another_kind(self, tmp_path):
        path = writers.write(tmp_path / "a.txt", "ab")
        pair = {"path": path, "transform": lambda record, seed: {"prompt": record["text"], "completion": "c"}}
        assert documents(pair, BYTES, key="labels") == [[-100, -100, ord("c")]]
        assert documents({"path": path, "transform": lambda record, seed: {"input_ids": (1, 2)}}) == [[1, 2]]
        with pytest.raises(ConfigError, match=r"returns \['body'\], but the source reads a usual column"):
            texts({"path": path, "transform": lambda record, seed: {"body": "a"}})

    def test_a_token_file_gives_arrays(self, tmp_path):
        def reverse(record, seed):
            assert isinstance(record["input_ids"], np.ndarray)
            return {name: ids[::-1] if len(ids) % 2 else ids[::-1].tolist() for name, ids in record.items()}

        path = writers.megatron(tmp_path / "a.bin", numbered([3, 2]))
        assert documents({"path": path, "transform": reverse}) == [[3, 2, 1], [5, 4]]
        masked = writers.datatrove(tmp_path / "b.ds", [[1, 2, 3]], mask=[[1, 0, 1]])
        assert documents({"path": masked, "transform": reverse}, key="labels") == [[-100, -100, 1]]
        with pytest.raises(DataError, match="a.bin, record 1, holds the negative token id -5"):
            documents({"path": path, "transform": lambda record, seed: {"input_ids": -record["input_ids"]}})

    def test_a_seed_follows_the_orders_seed_the_pass_the_file_and_the_record_alone(self, tmp_path):
        def seeds(path, source=(), epochs=1, **settings):
            return sorted(delivered(make(path, {"transform": salted, **dict(source)}, **settings), epochs))

        first = seeds(scored(tmp_path / "a"))
        assert len({text.split()[1] for text in first}) == 120
        assert max(int(text.split()[1]) for text in first) > 2**63
        assert first == seeds(scored(tmp_path / "moved"), {"stream": True}, 3, splits=3, window_bytes=99)
        assert first == seeds(tmp_path / "a", sampler="sequential")
        assert len(set(seeds(tmp_path / "a", epochs=2) + seeds(tmp_path / "a", seed=1))) == 360
        assert len(set(seeds(tmp_path / "a", epochs=2, sampler=raypipe.SequentialSampler(120)))) == 240

    def test_an_exception_names_the_file_and_the_record_and_is_the_cause(self, tmp_path):
        message = (
            r"0.parquet, record 11, makes the transform .*fussy raise KeyError: 'elevens' \(.*line \d+\).*on_error"
        )
        with pytest.raises(DataError, match=message) as caught:
            run(make(scored(tmp_path), {"transform": fussy}, sampler="sequential"))
        assert isinstance(caught.value.__cause__, KeyError)
        with pytest.raises(DataError, match="record 0, makes the transform .* return a str"):
            make(tmp_path, {"transform": lambda record, seed: "text", "on_error": "skip"}).loader()

    def test_it_is_tried_on_left_out_records_if_the_first_are_all_such(self, tmp_path):
        def pair(record, seed):
            return {"prompt": record["text"], "completion": "!"} if record["text"] != "1500" else {"promt": "a"}

        source = {"path": scored(tmp_path, counts=[2000]), "transform": pair}
        assert texts(source | {"where": "text = '1999'"}) == ["1999!"]
        with pytest.raises(DataError, match=r"record 1500, makes the transform .* return \['promt'\], and not"):
            texts(source)

    def test_a_value_that_python_cannot_hold_is_a_bad_record(self, tmp_path):
        days = pa.array([0, 2**31 - 1, 1], pa.date32())
        path = writers.parquet(tmp_path / "a.parquet", text=list("abc"), day=days)
        assert texts({"path": path, "transform": lambda record, seed: record, "on_error": "skip"}) == ["a", "c"]

    def test_a_config_names_one_that_lies_beside_it(self, tmp_path, monkeypatch):
        monkeypatch.setattr("sys.path", list(sys.path))
        writers.write(
            tmp_path / "shouting_data.py", "def shout(record, seed):\n    return {'text': record['note'] + '!'}"
        )
        config = f"sources: {{path: {scored(tmp_path / 'data')}, transform: NAME}}\ntokenizer: {{type: byte}}\n"
        config += "packing: {seq_len: 8}\nbatch: {global_size: 1}"

        def load(name):
            return raypipe.Pipeline.from_yaml(writers.write(tmp_path / "a.yaml", config.replace("NAME", repr(name))))

        assert next(load("shouting_data:shout").texts()) == "a!"
        for name in "shouting_data:whisper", "no_such_module:shout", "shouting_data:__name__":
            with pytest.raises(ConfigError, match=f"sources.transform is '{name}', but that cannot be imported"):
                load(name)
        with pytest.raises(ConfigError, match="it should be a function, or its name as in"):
            load("shout")

    def test_counts_of_one_are_not_taken_for_another_of_the_same_name(self, tmp_path):
        def repeat(record, seed, times):
            return {"text": record["text"] * times}

        sources = [make(scored(tmp_path), {"transform": partial(repeat, times=times)}) for times in (1, 9)]
        assert [source.num_steps(exact=True) for source in sources] == [len(run(source)) for source in sources]


@pytest.mark.parametrize(
    ("name", "before", "after"),
    [("where", "score > 1", "score > 2"), ("fraction", 0.5, 0.6), ("holdout", 5, 6), ("transform", salted, fussy)],
)
def test_a_state_refuses_a_change_of_each(tmp_path, name, before, after):
    with make(scored(tmp_path), {name: before}).loader(engine="local") as loader:
        state = loader.state_dict()
    for changed in {name: after}, {}:
        with pytest.raises(StateError, match=f"{name} of source .* was"):
            run(make(tmp_path, changed), state=state)
    assert run(make(tmp_path, {name: f"{__name__}:salted" if name == "transform" else before}), state=state)


def test_with_a_transform_the_seed_counts_in_stored_order_too(tmp_path):
    with make(scored(tmp_path), {"transform": salted}, sampler="sequential").loader(engine="local") as loader:
        state = loader.state_dict()
    with pytest.raises(StateError, match="order.seed was 42"):
        run(make(tmp_path, {"transform": salted}, sampler="sequential", seed=1), state=state)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"fraction": 0}, "sources.fraction is 0"),
        ({"fraction": 1.5}, "sources.fraction is 1.5"),
        ({"holdout": 0.6}, "a share of at most 0.5"),
        ({"holdout": 2.5}, "a whole number of samples"),
        ({"holdout": -1}, "sources.holdout is -1"),
        ({"holdout": True}, "sources.holdout is True"),
        ({"holdout": 0.1, "stream": True}, "Give a count"),
        ({"on_error": "ignore"}, "'raise' or 'skip'"),
    ],
)
def test_what_makes_no_sense_is_refused_at_once(settings, message):
    with pytest.raises(ConfigError, match=message):
        raypipe.SourceConfig(path="a", **settings)


def test_token_files_refuse_what_they_cannot_do_before_the_first_step(tmp_path):
    with pytest.raises(ConfigError, match="token files have none"):
        pipeline({"path": "a", "format": "raw", "where": "a"})
    with pytest.raises(ConfigError, match="sources.where needs columns, but .*a.bin is a token file"):
        pipeline({"path": writers.megatron(tmp_path / "a.bin", [[1]]), "where": "true"}).loader()
    with pytest.raises(ConfigError, match="sources.transform needs documents"):
        pipeline({"path": writers.llmq(tmp_path / "b.bin", range(9)), "transform": salted}).loader()
