import itertools
from functools import partial

import pytest

from raypipe import StateError
from tests import spy, writers
from tests.support import GPT2, files_read, numbered, pipeline, plain, random_lengths, real_texts, run, segments_of


@pytest.fixture
def data(tmp_path):
    return {
        "documents": writers.megatron(tmp_path / "documents.bin", numbered(random_lengths(600, 12))),
        "chunks": {"path": [writers.llmq(tmp_path / f"{n}.bin", range(1000 + n)) for n in range(3)]},
    }


@pytest.mark.parametrize(
    "settings", [{"splits": 2}, {"global_size": {0: 3, 20: 9}, "last": "drop"}, {"epoch_steps": 50}]
)
@pytest.mark.parametrize("kind", ["documents", "chunks"])
def test_seeking_gives_the_batch_that_streaming_would(data, kind, settings):
    sources = data[kind]
    if "epoch_steps" in settings:
        sources = [
            data["chunks"] | {"weight": 1},
            {"path": data["documents"], "weight": 2 if kind == "documents" else 0},
        ]
    source = pipeline(sources, window_bytes=800, **settings)
    whole = run(source, epochs=3, rank=1, world_size=2)
    edge = next(batch.step for batch in whole if batch.ends_epoch)
    with source.loader(engine="local", rank=1, world_size=2) as loader:
        for step in len(whole) - 1, 0, 31, edge, edge + 1, 7, 7, 8:
            loader.seek(step)
            assert plain(next(iter(loader))) == plain(whole[step])
            assert loader.state_dict() == loader.state_dict(after=whole[step])


def test_where_metadata_tells_it_reads_one_window(tmp_path):
    for number in range(96):
        writers.llmq(tmp_path / f"{number}.bin", range(40))

    def seek():
        loader.seek(5000)
        assert next(iter(loader)).step == 5000

    with pipeline(f"spy://{tmp_path}", window_bytes=1).loader(engine="local", read_ahead=0) as loader:
        assert 0 < len(set(files_read(tmp_path, seek))) <= 2 * 8  # A step may reach into a second window of 8 files.


def test_counts_start_from_a_loaded_state_and_are_cached(tmp_path):
    url = spy.corpus(tmp_path, 72)
    whole = run(pipeline(url, window_bytes=1))
    counted = []
    for state in whole[90], None, None:
        with pipeline(url, window_bytes=1).loader(engine="local", read_ahead=0) as loader:
            if state:
                loader.load_state_dict(loader.state_dict(after=state))
            counted.append(len(files_read(tmp_path, partial(loader.seek, 100))))
    assert counted[1] > 2 * counted[0] > counted[2] == 0


def test_seeking_to_before_a_change_or_a_jump_is_refused(data):
    with pipeline(data["documents"]).loader(engine="local") as loader:
        list(itertools.islice(loader, 5))
        state = loader.state_dict()
        loader.set_epoch(3)
        jumped = [plain(batch) for batch in itertools.islice(loader, 2)], loader.state_dict()
        loader.load_state_dict(jumped[1])
        loader.seek(5)
        assert plain(next(iter(loader))) == jumped[0][0]
        with pytest.raises(StateError, match="known only from step 5 on"):
            loader.seek(4)
        loader.load_state_dict(state)
        loader.seek(0)
    with pipeline(data["documents"], global_size=9).loader(engine="local") as loader:
        loader.load_state_dict(state)
        with pytest.raises(StateError, match="known only from step 5 on"):
            loader.seek(4)


@pytest.mark.model
def test_anyone_can_say_what_step_500_trained_on_and_skip_it(tmp_path, gpt2):
    texts = real_texts(400)
    data = writers.parquet(tmp_path / "web.parquet", 20, text=texts)
    whole = run(pipeline(data, GPT2, seq_len=16, window_bytes=9000), epochs=2)
    with pipeline(data, GPT2, seq_len=16, window_bytes=9000).loader(engine="local") as loader:
        loader.seek(500)
        batch = next(iter(loader))
        loader.seek(503)
        assert (plain(batch), plain(next(iter(loader)))) == (plain(whole[500]), plain(whole[503]))
    for tokens, segment in zip(segments_of(batch), batch.segments(), strict=True):
        assert (segment.source, segment.file) == ("web", str(data))
        assert gpt2.encode(texts[segment.record], add_eos=True)[segment.offset :][: segment.length] == tokens
