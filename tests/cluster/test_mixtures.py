import itertools

from tests import spy
from tests.cluster.support import same_on_both_engines
from tests.loader.test_length_schedule import write
from tests.support import eventually, pipeline, plain, run


def test_schedules_and_limits_equal_the_local_engine_through_a_resume_and_a_seek(tmp_path):
    limits = {"documents": 1.5, "chunks": 1, "streamed": 1}
    listed = [write(tmp_path / kind, kind) | {"name": kind, "weight": 1, "max_passes": n} for kind, n in limits.items()]
    source = pipeline(listed, seq_len={0: 8, 3: 32, 5: 16}, global_size=6, window_bytes=999, epoch_steps=99)
    same_on_both_engines(source, rank=1, world_size=2)
    expected = run(source)
    with source.loader() as loader:
        loader.seek(4)
        assert list(map(plain, loader)) == list(map(plain, expected[4:]))
        assert loader.metrics()["stage_seconds/pack"] > 0 < loader.metrics()["stage_seconds/read"]
        loader.load_state_dict(loader.state_dict(after=expected[5]))
        assert list(map(plain, loader)) == list(map(plain, expected[6:]))


def test_many_sources_read_no_further_ahead_than_one(tmp_path):
    folders = [tmp_path / str(number) for number in range(8)]
    listed = [{"path": spy.corpus(folder, 24), "weight": 1} for folder in folders]
    with pipeline(listed, window_bytes=1, seq_len=16, epoch_steps=99).loader(read_ahead=2) as loader:
        batches = iter(loader)
        assert len(list(itertools.islice(batches, 3))) == 3
        eventually(lambda: loader.metrics()["windows_ready"] == 2)
        assert sum(len(spy.reads(folder)) for folder in folders) == (8 + 2) * 8  # A window is eight files.
