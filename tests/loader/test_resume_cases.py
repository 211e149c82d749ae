"""Small cases in which loaders are known to lose their place."""

import pytest

from tests import writers
from tests.support import numbered, pipeline, random_lengths, rows_of, run, segments_of, steps


def state_after(source, step):
    with source.loader(engine="local") as loader:
        return next(loader.state_dict() for batch in loader if batch.ends_step and batch.step == step)


def test_files_of_very_different_sizes_give_every_rank_the_same_full_steps(tmp_path):
    for rows in 1, 7, 100, 893:
        writers.parquet(tmp_path / f"{rows}.parquet", 50, input_ids=[[rows]] * rows)
    source = pipeline(tmp_path, strategy="none", global_size=12, window_bytes=1000)
    sizes = [[batch.num_examples for batch in run(source, rank=rank, world_size=3)] for rank in range(3)]
    assert sizes == [[4] * 83 + [last] for last in (2, 2, 1)]


@pytest.mark.parametrize(
    ("lengths", "strategy"), [([1] * 12, "none"), ([3, 5, 40, 2, 9], "best_fit"), ([3, 5, 40, 2, 9], "concat")]
)
def test_resuming_inside_a_window_or_a_long_document_gives_exactly_the_rest(tmp_path, lengths, strategy):
    data = writers.parquet(tmp_path / "a.parquet", input_ids=numbered(lengths))
    source = pipeline(data, seq_len=16, strategy=strategy, global_size=1)
    whole = list(map(segments_of, run(source)))
    for step in range(len(whole)):
        assert list(map(segments_of, run(source, state=state_after(source, step)))) == whole[step + 1 :]


def test_rank_zeros_state_carries_a_run_through_four_world_sizes(tmp_path):
    source = pipeline(writers.megatron(tmp_path / "a.bin", numbered(random_lengths(200, 12))), global_size=12)
    expected, state = steps(source, view=rows_of), None
    for stage, world_size in enumerate([4, 2, 3, 6]):
        assert steps(source, world_size, rows_of, state=state) == {
            n: rows for n, rows in expected.items() if n >= 2 * stage
        }
        with source.loader(engine="local", rank=0, world_size=world_size) as loader:
            if state:
                loader.load_state_dict(state)
            state = next(loader.state_dict() for batch in loader if batch.step == 2 * stage + 1)
