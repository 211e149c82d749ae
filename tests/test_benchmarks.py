"""The benchmark's own logic. No peer is installed here, and no timing is asserted."""

import ast
import json
import os
from functools import partial

import numpy as np
import pyarrow as pa
import pytest
import torch
import typer

from benchmarks import __main__ as command
from benchmarks import records, report, targets, topics, writers
from benchmarks.contest import Contender, Contest, Entry, Result, hold
from benchmarks.data import Data
from benchmarks.entrants import ENTRANTS
from benchmarks.loaders import common, joining, memmap, ours, sources
from benchmarks.probes import holdout, passes, planning, startup, streaming
from benchmarks.probes import topics as topic_probe
from benchmarks.process import Processes, in_fresh_process
from benchmarks.sections import SECTIONS
from benchmarks.shape import GPT2, ROWS, SEQ_LEN, Batch
from tests.support import ROOT

pytestmark = pytest.mark.slow

TEXTS = [f"Document {number}: " + "héllo wörld, " * (number % 90) for number in range(600)]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    corpus = tmp_path_factory.mktemp("corpus")
    writers.write_table(corpus, pa.table({"text": TEXTS}))
    return Data(corpus, tmp_path_factory.mktemp("data"), scale=0.01)


def rates(key, **by_name):
    roles = {"raypipe": "raypipe", "memmap_loop": "reference"}
    entries = [
        Entry(name.replace("_", " "), roles.get(name, "peer"), runs=[{"rate": rate} for rate in found])
        for name, found in by_name.items()
    ]
    return Result(key, key, "rate", entries)


def verdicts(*results):
    return {verdict.work: (verdict.measured, verdict.met) for verdict in targets.judge(results)}


def at_once(measure, process):
    return measure()


def test_contenders_take_turns_and_a_slow_one_gets_only_the_first():
    turns = []
    contenders = [Contender(name, "peer", partial(turns.append, name), is_slow=name == "b") for name in "abc"]
    hold(Contest("", "", contenders, turns=3), at_once)
    assert "".join(turns) == "abcacac"


def test_a_failure_is_reported_and_decides_no_target():
    contenders = [
        Contender("raypipe", "raypipe", lambda: {"rate": 9}),
        Contender("slow", "peer", lambda: {"rate": 1}),
        Contender("broken", "peer", lambda: 1 / 0),
    ]
    result = hold(Contest("chunks", "", contenders, turns=2), at_once)
    assert [len(entry.runs) for entry in result.entries] == [2, 2, 0]
    assert "broken FAILED: ZeroDivisionError" in report.result_table(result)
    assert verdicts(result) == {}


def test_targets_compare_medians_with_the_best_peer_and_never_count_a_reference_as_one():
    result = rates("chunks", raypipe=[1, 50, 60], slow=[5], fast=[25, 25, 900], memmap_loop=[100])
    assert verdicts(result) == {"Chunks: over the best peer": ("2.00 x", True)}
    cells = [cell.strip() for cell in report.result_table(result).splitlines()[-2].split("|")]
    assert cells[1:-1] == ["fast", "25.00", "25.00 to 900.00", "3", "2.00 x"]


@pytest.mark.parametrize("lost", [3, -3])
def test_one_pass_with_a_wrong_count_misses_the_target(lost):
    entry = Entry("raypipe", "raypipe", runs=[{"lost": 0}, {"lost": lost}, {"lost": 0}])
    assert verdicts(Result("giants", "", "rate", [entry])) == {"Tokens lost": ("3", False)}


def test_results_are_saved_as_tables_json_and_a_plot(tmp_path):
    command.save(tmp_path, "A machine", {"scale": 1}, [rates("chunks", raypipe=[30, 50], other=[2])])
    saved = json.loads((tmp_path / "results.json").read_text())
    assert saved["results"][0]["entries"][0]["runs"] == [{"rate": 30}, {"rate": 50}]
    assert [target["met"] for target in saved["targets"]] == [True]
    assert {file.name for file in tmp_path.iterdir()} == {"results.md", "results.json", "rates.svg", "rates.png"}


def test_a_bad_corpus_or_section_is_refused_by_name(tmp_path):
    with pytest.raises(typer.BadParameter, match="absent is no folder with .parquet files"):
        command.main(tmp_path / "absent")
    with pytest.raises(typer.BadParameter, match="no section 'chunk'. There are gpt2"):
        command.main(tmp_path, sections="packed,chunk")


def test_every_entrant_names_functions_that_exist():
    for name in [*ENTRANTS, *(entrant.convert for entrant in ENTRANTS.values() if entrant.convert)]:
        module, function = name.split(".")
        tree = ast.parse((ROOT / "benchmarks" / "loaders" / f"{module}.py").read_text())
        assert function in [node.name for node in tree.body if isinstance(node, ast.FunctionDef)]


def test_without_peers_only_raypipe_and_the_bare_loop_remain(data):
    (contest,) = SECTIONS["chunks"](data)
    assert [contender.name for contender in command.without_peers(contest).contenders] == ["raypipe", "memmap loop"]


def test_a_fresh_process_is_another_one_and_is_offline():
    assert in_fresh_process(os.getpid, "spawned") != os.getpid()
    assert in_fresh_process(partial(os.getenv, "HF_HUB_OFFLINE"), "spawned") == "1"


def test_every_form_holds_the_tokens_that_it_claims(data):
    for files in data.flat(), data.linked(data.megatron(2), 2), data.short_sample(2), data.parquet_ids(2):
        assert passes.speed(partial(ours.on_local, files.folder), files.num_tokens)["lost"] == 0
    flat = data.flat()
    assert passes.speed(partial(memmap.chunks, flat.folder), flat.num_tokens)["lost"] == flat.num_tokens % SEQ_LEN


@pytest.mark.parametrize("form", ["CSV", "JSON array", "Text with a separator", "llmq", "llm.c", "datatrove"])
def test_each_input_is_timed_and_keeps_its_tokens_in_another_form(data, form, monkeypatch, tmp_path):
    monkeypatch.setenv("RAYPIPE_CACHE_DIR", str(tmp_path))
    inputs = data.id_inputs() if form.islower() else data.counted_inputs()
    figures = passes.over_inputs(
        partial(sources.in_form, form, None), {kind: inputs[kind] for kind in ("small", "long")}
    )
    assert (figures.keys(), figures["lost"]) == ({"small", "long", "lost"}, 0)


def test_records_are_short_long_or_mostly_in_another_script():
    kinds = records.cut([*TEXTS, "Съешь же ещё этих мягких булок. " * 50, "A <|endoftext|> and a [MASK]. 你好 " * 50])
    assert {kind: max(len(text.encode()) for text in kinds[kind]) for kind in records.LARGE} == {
        "short": 200,
        "long": 5000,
        "non-Latin": 200,
    }
    assert all("булок" in text for text in kinds["non-Latin"])
    assert "non-Latin" not in records.cut(TEXTS)


def test_an_engine_with_other_ids_sets_no_target_and_raypipe_with_other_ids_misses_one():
    def engine(name, role, rate, differing):
        return Entry(name, role, runs=[{"short": rate, "long": rate, "differing": differing}])

    entries = [
        engine("a", "reference", 1, 0),
        engine("b", "raypipe", 6, 2),
        engine("c", "peer", 3, 0),
        engine("d", "peer", 60, 1),
    ]
    found = verdicts(Result("tokenizer-T5", "", "short", entries))
    assert list(found.values()) == [("2.00 x", True), ("2.00 x", True), ("2", False)]


def test_a_section_whose_data_cannot_be_built_is_a_reported_failure(tmp_path):
    (result,) = command.run_section("chunks", Data(tmp_path, tmp_path), Processes(), peers=False, turns=1)
    assert "The data FAILED" in report.result_table(result)


def test_a_batch_of_another_type_is_refused():
    narrow = torch.zeros(ROWS, SEQ_LEN, dtype=torch.int32)
    with pytest.raises(ValueError, match="holds torch.int32"):
        passes.speed(lambda: iter([Batch(1, narrow, narrow)]), 1)


def test_a_peer_must_build_positions_too():
    batch = common.chunk_batch(np.zeros((ROWS, SEQ_LEN), np.uint16))
    assert batch.position_ids.tolist() == [list(range(SEQ_LEN))] * ROWS
    with pytest.raises(ValueError, match="no position_ids"):
        passes.speed(lambda: iter([batch._replace(position_ids=None)]), 1)


def test_the_cost_of_the_check_for_copies_is_judged_by_its_dearest_kind_of_data(data):
    figures = holdout.check_for_copies(data.recut_megatron(shortest=200), None, 100, turns=1)
    entries = [Entry("", "raypipe", runs=[figures | {"cost": cost}]) for cost in (0.01, 0.04)]
    assert list(verdicts(result := Result("holdout", "", "cost", entries)).values()) == [("4.0%", False)]
    assert "CPU seconds at the start" in report.result_table(result)


def test_the_streamed_state_that_is_written_by_hand_resumes_near_the_end(tmp_path):
    writers.write_jsonl(tmp_path / "a.jsonl.zst", "text", TEXTS)
    with ours.pipeline(tmp_path, GPT2).loader() as loader:
        loader.load_state_dict(streaming.state_at(tmp_path, GPT2, 0.9))
        assert {segment.record for batch in loader for segment in batch.segments()} == set(range(540, 600))


def test_mixing_tells_stored_order_from_a_uniform_shuffle(data):
    rows = common.chunks_of(data.sorted_flat())
    stored = passes.mixing(lambda: map(common.chunk_batch, np.array_split(rows, len(rows) // ROWS)))
    assert stored["sources"] < 2
    assert 13 < passes.mixing(partial(memmap.chunks, data.sorted_flat()))["sources"] <= 17


def test_states_lie_at_the_given_fractions_of_a_pass(data):
    source = ours.pipeline(data.flat().folder)
    (state,) = startup.states_at(data.flat().folder, None, [0.5])
    with source.loader() as loader:
        loader.load_state_dict(state)
        assert abs(loader.step - source.num_steps() / 2) <= 1


@pytest.mark.parametrize("form", ["flat", "megatron", "parquet"])
def test_imagined_shards_add_up_and_can_be_planned(form):
    assert sum(shard.num_tokens for shard in planning.imagine_shards(form, 20)) == pytest.approx(2e9)
    assert "seconds" in planning.plan(form, 20)


def test_positions_start_again_with_each_document_and_row():
    rows = joining.join_and_cut([np.full(3, 7), np.full(2 * SEQ_LEN, 8)])
    assert rows["input_ids"][0, :5].tolist() == [7, 7, 7, 8, 8]
    assert rows["position_ids"][:, :5].tolist() == [[0, 1, 2, 0, 1], [0, 1, 2, 3, 4]]


def test_giants_lie_among_the_texts_and_chats_alternate():
    mixed = writers.with_giants(TEXTS, 3, 5000)
    assert [number for number, text in enumerate(mixed) if len(text) == 5000] == [0, 201, 402]
    assert {tuple(turn["role"] for turn in chat) for chat in writers.conversations(mixed, 3, 300)} == {
        ("user", "assistant") * 3
    }


def test_a_build_that_was_cut_short_is_made_again_and_a_whole_one_is_kept(tmp_path):
    with pytest.raises(ZeroDivisionError):
        writers.build_once(tmp_path / "form", lambda folder: (folder / "half").touch() or 1 / 0)
    for name in "first", "second":
        built = writers.build_once(tmp_path / "form", lambda folder, name=name: (folder / name).touch())
    assert [file.name for file in built.iterdir()] == ["first"]


def test_topics_part_scripts_and_their_variation_tells_stored_order_from_a_uniform_shuffle(tmp_path):
    texts = [word * (1 + number % 9) for number in range(500) for word in ("hello ", "привет ", "你好")]
    table = topics.by_topic(texts, 20)
    scripts = {(record["topic"], max(record["text"]) < "z") for record in table.to_pylist() if record["text"].strip()}
    assert len(scripts) == len({topic for topic, _ in scripts})
    topics.write_topics(tmp_path, table.append_column("tokens", [[1] * len(table)]), 100, links=2)
    stored = [(topic, 1) for topic in np.repeat(table["topic"].to_numpy(), 2)]
    assert topic_probe.variation(topic_probe.uniformly, tmp_path, 25)["variation"] == 1
    assert topic_probe.variation(lambda folder: iter(stored), tmp_path, 25)["variation"] > 4
