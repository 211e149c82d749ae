from tests import writers
from tests.support import numbered, pipeline, plain, random_lengths, run


def test_static_batches_come_one_at_a_time_through_epochs_as_on_the_local_engine(tmp_path):
    data = writers.megatron(tmp_path / "a.bin", numbered(random_lengths(40, 8)))
    source = pipeline(data, shape="static", global_size=5, micro_size={0: 2, 3: 1}, window_bytes=128)
    expected = run(source, epochs=2, rank=1, world_size=2)
    with source.loader(engine="ray", rank=1, world_size=2) as loader:
        found = [next(iter(loader)), *(next(loader) for _ in expected[1:])]
    assert list(map(plain, found)) == list(map(plain, expected))
