import pytest

from raypipe.loader import iterator
from tests import writers
from tests.support import numbered, pipeline, plain, random_lengths, run


@pytest.mark.slow
@pytest.mark.parametrize("weights", [None, [{0: 1, 7: 0, 20: 3}, 2]])
@pytest.mark.parametrize(
    "settings",
    [
        {"global_size": {0: 2, 9: 5, 15: 1}, "last": "drop", "overlong": "truncate"},
        {"global_size": 5, "micro_size": 1, "labels": "shifted", "balance": True},
        {"shape": "tight", "micro_size": 1, "global_size": 3},
        {"layout": "padded", "pad_id": 0, "padding_side": "left", "overlong": "drop", "micro_size": 2},
    ],
)
def test_steps_dealt_together_are_the_steps_dealt_one_by_one(tmp_path, monkeypatch, weights, settings):
    files = [writers.megatron(tmp_path / f"{n}.bin", numbered(random_lengths(150, 10, n))) for n in range(2)]
    sources = [{"path": file, "weight": weight} for file, weight in zip(files, weights)] if weights else files
    source = pipeline(sources, window_bytes=700, epoch_steps=weights and 40, **settings)

    def observe():
        with source.loader(engine="local", rank=1, world_size=2) as loader:
            return [
                (plain(batch), batch.supervised_tokens, loader.state_dict(), loader.stats() | {"wait_seconds": 0})
                for _ in range(2)
                for batch in loader
            ]

    together = observe()
    monkeypatch.setattr(iterator, "_MOST_COPIED_TOKENS", 50)
    assert together == observe()
    monkeypatch.setattr(iterator, "_MOST_ROWS", 1)
    assert together == observe()


def test_a_rank_with_no_row_gets_filler_also_where_a_task_of_the_window_has_no_sample(tmp_path):
    files = [writers.megatron(tmp_path / "a.bin", [[1, 2]]), writers.llmq(tmp_path / "b.bin", range(8))]
    batches = run(pipeline(files, splits=2, global_size=2), epochs=2, rank=1, world_size=2)
    assert [(batch.is_filler, batch.segments()) for batch in batches] == [(True, [])] * 2
