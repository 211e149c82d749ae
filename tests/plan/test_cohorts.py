"""What `order.shuffle_bytes` does: more pieces in each window, with every promise kept."""

import json
import os
import pickle
from collections import Counter
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from raypipe import DataError
from raypipe.stages.open_pieces import LocalReaders
from tests import spy, writers
from tests.support import as_version_2, files_read, left_out, pipeline, plain, run, segments_of

BYTES = {"type": "byte"}
WINDOW = 2**18
GROUP_ROWS, RECORD_BYTES = 64, 500
"""So a window is eight row groups."""


def shuffled(sources, **settings):
    """Each record is one short row, and a step is about half a window."""
    usual = {"window_bytes": WINDOW, "strategy": "none", "overlong": "truncate", "global_size": 256}
    return pipeline(sources, BYTES, **usual | settings)


def texts(file, count):
    return [f"{file} {record} ".ljust(RECORD_BYTES, "x") for record in range(count)]


def groups(folder, files=96, rows=GROUP_ROWS, **options):
    """Files of one row group each."""
    for file in range(files):
        table = pa.table({"text": texts(file, rows), "score": np.arange(rows)})
        pq.write_table(table, folder / f"{file:02}.parquet", use_dictionary=False, **options)
    return folder


def records(batches):
    return [(Path(one.file).name, one.record) for batch in batches for one in batch.segments()]


def files_in_each(batches):
    return [len({name for name, _ in records([batch])}) for batch in batches]


@pytest.fixture(scope="module")
def corpus(folder):
    return groups(folder())


def test_a_step_mixes_as_many_row_groups_as_fit_in_the_memory(corpus):
    def mixed(**settings):
        batches = run(shuffled(corpus, **settings))
        assert len(set(records(batches))) == len(records(batches)) == 96 * GROUP_ROWS
        return files_in_each(batches)

    assert max(mixed(shuffle_bytes=0)) <= 16
    limited = mixed(shuffle_bytes=33 * GROUP_ROWS * RECORD_BYTES)
    assert limited[0] <= 16
    assert 38 <= np.median(limited) <= 41
    assert np.median(mixed()) > 55


def test_each_row_group_is_read_once_a_pass(corpus):
    spy.register()
    with shuffled(f"spy://{corpus}").loader(read_ahead=0) as loader:
        opened = Counter(files_read(corpus, lambda: list(loader)))
    assert len(opened) == 96
    assert max(opened.values()) <= 2  # One is for the footer.


def test_sorted_row_groups_do_not_make_sorted_steps(corpus):
    means = [np.mean([record for _, record in records([batch])]) for batch in run(shuffled(corpus))]
    assert 20 < min(means) < max(means) < 44


def test_data_that_fits_one_window_keeps_its_order(corpus):
    old, new = (run(shuffled(corpus, window_bytes=2**25, **its)) for its in ({"shuffle_bytes": 0}, {}))
    assert records(new) == records(old)


def test_a_plan_and_its_slices_can_go_to_another_process(corpus):
    metadata, (plan,) = shuffled(corpus)._plan()
    expected = next(plan.windows(0, 3))
    (task,) = next(pickle.loads(pickle.dumps(plan)).windows(0, 3, LocalReaders(metadata.shards))).tasks
    assert task.describe(metadata.shards) == expected.tasks[0].describe(metadata.shards)
    assert sum(len(one.read()) for one in pickle.loads(pickle.dumps(task)).slices) == expected.size


def test_token_files_get_smaller_pieces(tmp_path):
    path = writers.raw(tmp_path / "ids.bin", np.zeros(2**21, int))

    def neighbourhoods(**settings):
        source = pipeline(
            {"path": path, "dtype": "uint16"}, seq_len=64, global_size=8192, window_bytes=2**20, **settings
        )
        with source.loader() as loader:
            return len({record // 1024 for _, record in records(islice(loader, 1))})

    assert (neighbourhoods(shuffle_bytes=0), neighbourhoods()) == (8, 32)


@given(
    st.lists(st.sampled_from([0, 1, 3, 40, 150]), min_size=30, max_size=40),
    st.sampled_from([2**19, 2**20, 2**30]),
    st.integers(2, 9),
)
def test_splits_are_equal_slices_of_one_pass_over_uneven_pieces(folder, counts, memory, splits):
    path = folder()
    for file, count in enumerate([*counts, 150]):
        pq.write_table(pa.table({"text": pa.array(texts(file, count), pa.string())}), path / f"{file}.parquet")
    stored = [(f"{file}.parquet", record) for file, count in enumerate([*counts, 150]) for record in range(count)]
    settings = {"shuffle_bytes": memory, "window_bytes": 2**17}
    whole = records(run(shuffled(path, **settings)))
    batches = run(shuffled(path, splits=splits, **settings), splits)
    epochs = [records(batch for batch in batches if batch.epoch == epoch) for epoch in range(splits)]
    assert sorted(whole) == sorted(writers.flat(epochs)) == sorted(stored)
    assert list(map(len, epochs)) == [len(part) for part in np.array_split(stored, splits)]


def test_tables_and_token_files_are_shuffled_together(tmp_path):
    documents = [[number % 200] * 250 for number in range(1500)]
    (tables := tmp_path / "tables").mkdir()
    source = shuffled([groups(tables, 24), writers.megatron(tmp_path / "ids.bin", documents)])
    batches = run(source)
    assert len(set(records(batches))) == len(records(batches)) == 24 * GROUP_ROWS + 1500
    assert source._plan()[1][0].keeps_pieces_open


@pytest.mark.parametrize("then", [0, 2**20, 2**30])
def test_a_state_keeps_its_shuffle_whatever_the_config_says_now(corpus, then):
    first = shuffled(corpus, shuffle_bytes=then)
    expected = run(first, 2)
    with first.loader() as loader:
        state = loader.state_dict(after=expected[6])
    with shuffled(corpus, shuffle_bytes=2**21).loader() as loader:
        loader.load_state_dict(as_version_2(state) if not then else state)
        assert plain(next(iter(loader))) == plain(expected[7])
        state = loader.state_dict()
        loader.seek(3)
        assert plain(next(iter(loader))) == plain(expected[3])
    assert list(map(plain, run(shuffled(corpus), 2, state))) == list(map(plain, expected[8:]))


@pytest.mark.parametrize("window_bytes", [WINDOW, 2**25])
@pytest.mark.parametrize("stream", [False, True])
def test_two_sources_over_one_folder_have_independent_orders(corpus, window_bytes, stream):
    sources = [{"path": corpus, "name": name, "weight": 1, "stream": stream} for name in "ab"]
    batches = run(shuffled(sources, epoch_steps=8, window_bytes=window_bytes, global_size=64))
    assert sum(len(set(records([batch]))) for batch in batches) > 0.9 * 8 * 64


def test_a_source_that_joins_before_its_twin_gets_an_order_of_its_own(corpus):
    sources = [{"path": corpus, "name": name, "weight": 1} for name in "ab"]
    with shuffled(sources[1:], epoch_steps=8).loader() as loader:
        state = loader.state_dict()
    with shuffled(sources, epoch_steps=8).loader() as loader:
        loader.load_state_dict(state, allow_source_changes=True)
        assert len(set(records(islice(loader, 1)))) > 200


def test_a_mixture_divides_the_memory_by_weight_among_the_sources_that_need_it(corpus, tmp_path):
    ids = writers.megatron(tmp_path / "ids.bin", [[1] * 500] * 2000)
    sources = [{"path": path, "name": str(n), "weight": n} for n, path in [(1, corpus), (3, corpus), (9, ids)]]
    plans = shuffled(sources, epoch_steps=1, shuffle_bytes=12 * WINDOW)._plan()[1]
    assert [plan.shuffle.memory for plan in plans] == [2 * WINDOW, 8 * WINDOW, 0]


def test_streamed_files_open_as_far_as_the_memory_allows_unless_their_number_is_set(tmp_path):
    for file in range(60):
        writers.jsonl(tmp_path / f"{file}.jsonl", [{"text": text} for text in texts(file, 200)])

    def mixed(source, **settings):
        with (made := shuffled({"path": tmp_path, "stream": True} | source, **settings)).loader() as loader:
            batches, state = list(islice(loader, 8)), loader.state_dict()
            rest = list(loader)
        assert len(set(records(batches + rest))) == len(records(batches + rest)) == 12_000
        assert list(map(plain, run(made, state=state))) == list(map(plain, rest))
        return files_in_each([batches[0], batches[6]])

    assert mixed({}, shuffle_bytes=30 * 2**23) == [16, 30]
    assert mixed({}, shuffle_bytes=0) == [16, 16]
    assert mixed({"open_files": 20}) == [20, 20]


def test_columns_that_only_where_reads_do_not_pile_up(tmp_path):
    for file in range(64):
        table = pa.table({"text": texts(file, GROUP_ROWS), "page": [f"{n}" + "p" * 20_000 for n in range(GROUP_ROWS)]})
        pq.write_table(table, tmp_path / f"{file}.parquet", use_dictionary=False, compression="none")
    before = pa.total_allocated_bytes()
    with shuffled({"path": tmp_path, "where": "page <> ''"}, shuffle_bytes=2**21).loader(read_ahead=0) as loader:
        held = [pa.total_allocated_bytes() - before for _ in loader]
        assert loader.stats()["tokens"] == 64 * GROUP_ROWS * 8
    assert max(held) < 64 * GROUP_ROWS * 20_000 / 4


def test_a_damaged_row_group_is_named_or_left_out_whole(tmp_path):
    path = groups(tmp_path, 40, write_page_checksum=True) / "07.parquet"
    data = bytearray(path.read_bytes())
    data[pq.read_metadata(path).row_group(0).column(0).total_compressed_size - 9] ^= 1
    path.write_bytes(data)
    source = {"path": tmp_path, "on_error": "skip"}
    assert left_out(shuffled(source))["bad_records"] == GROUP_ROWS
    assert len(records(run(shuffled(source)))) == 39 * GROUP_ROWS
    with pytest.raises(DataError, match=r"07\.parquet .* `on_error: skip`"):
        run(shuffled(tmp_path))


def test_a_file_that_is_blocked_on_resume_is_not_read_and_the_others_keep_their_windows(corpus):
    with shuffled(corpus).loader() as loader:
        before, state, rest = list(islice(loader, 5)), loader.state_dict(), list(loader)
    spy.register()
    with shuffled({"path": f"spy://{corpus}", "blocklist": [{"file": "08.parquet"}]}).loader() as loader:
        loader.load_state_dict(state)
        after = []
        assert "08.parquet" not in files_read(corpus, lambda: after.extend(loader))
    wanted = {record for record in records(rest) if record[0] != "08.parquet"}
    assert wanted <= set(records(after)) <= wanted | set(records(before[-3:]))


def test_a_lone_source_that_joins_a_mixture_goes_on_in_its_cohort(corpus, tmp_path):
    with shuffled({"path": corpus, "name": "a"}).loader() as loader:
        list(islice(loader, 7))
        state, rest = loader.state_dict(), records(loader)
    sources = [{"path": corpus, "name": "a", "weight": 1}, {"path": groups(tmp_path, 2), "name": "b", "weight": 1}]
    with shuffled(sources, epoch_steps=20, shuffle_bytes=2**20).loader() as loader:
        loader.load_state_dict(state, allow_source_changes=True)
        own = [(Path(one.file).name, one.record) for batch in loader for one in batch.segments() if one.source == "a"]
    assert len(own) > 1000
    assert set(own) == set(rest[: len(own)])


def test_a_bad_line_of_a_held_piece_is_named(tmp_path):
    for file in range(24):
        lines = [json.dumps({"text": text}) for text in texts(file, 1100)]
        lines[1050] = '{"text": 5}' if file == 9 else lines[1050]
        (tmp_path / f"{file}.jsonl").write_text("\n".join(lines))
    with pytest.raises(DataError, match=r"/9\.jsonl, record 1050 \(line 1051\)"):
        run(shuffled(tmp_path, window_bytes=2**21, global_size=4096))


@pytest.mark.slow
def test_large_row_groups_with_a_page_index_are_held_in_runs(tmp_path):
    def source(name, **options):
        (path := tmp_path / name).mkdir()
        table = pa.table({"text": [f"{record:7} ".ljust(20_000, "x") for record in range(1000)]})
        pq.write_table(table, path / "0.parquet", write_batch_size=10, data_page_size=2**17, **options)
        for file in range(1, 40):
            os.link(path / "0.parquet", path / f"{file}.parquet")
        return shuffled(
            {"path": path, "read_copies": True}, window_bytes=2**23, shuffle_bytes=18 * 2**22, global_size=400
        )

    assert source("plain")._plan()[1][0].mixed_pieces == 8
    before = pa.total_allocated_bytes()
    with (indexed := source("indexed", write_page_index=True)).loader(read_ahead=0) as loader:
        batches = list(islice(loader, 14))
        assert pa.total_allocated_bytes() - before < 1.5 * 20 * 2**22
        state = loader.state_dict(after=batches[11])
    assert files_in_each(batches) == [20] * 14
    for batch in batches:
        assert [int(bytes(ids)) for ids in segments_of(batch)] == [record for _, record in records([batch])]
    with indexed.loader() as loader:
        loader.load_state_dict(state)
        assert list(map(plain, islice(loader, 2))) == list(map(plain, batches[12:]))
