import json
import lzma
from collections import Counter

import pytest
import ray

import raypipe
from raypipe import DataError
from raypipe.errors import RecordError
from raypipe.util import order_constants
from tests import spy, writers
from tests.cluster.support import same_on_both_engines
from tests.support import BERT, GPT2, SMOL, eventually, numbered, pipeline, plain, random_lengths, real_texts, run

WINDOWS = {"window_bytes": 1, "seq_len": 16, "global_size": 6}


@pytest.mark.parametrize(
    "settings",
    [
        {"splits": 2},
        {"sampler": "sequential", "strategy": "concat", "labels": "shifted", "window_bytes": 3000},
        {"sampler": raypipe.SplitSampler(300, 1, 2), "layout": "padded", "pad_id": 0, "window_bytes": 3000},
    ],
)
def test_tokens_equal_the_local_engine(tmp_path, settings):
    sources = [
        writers.parquet(tmp_path / "a.parquet", 10, input_ids=[[], *numbered(random_lengths(150, 16))]),
        writers.megatron(tmp_path / "b.bin", numbered(random_lengths(120, 16))),
        writers.llmq(tmp_path / "c.bin", range(500), [1, 0] * 250),
    ]
    same_on_both_engines(
        pipeline(sources, **WINDOWS | {"window_bytes": 2000} | settings), epochs=2, rank=1, world_size=2
    )


@pytest.mark.parametrize("kind", [GPT2, BERT, "bpe", "char", "byte", "pretokenized"])
def test_every_kind_of_tokenizer_is_saved_and_used(tmp_path, kind):
    texts = list(map(str, numbered([3, 40, 9]))) if kind == "pretokenized" else real_texts(40)
    extra = {"bpe": {"mergeable_vocab_size": 300, "eos_id": 300}, "pretokenized": {"vocab_size": 99}}.get(kind, {})
    config = {"path": tmp_path / "tokenizer"} | ({} if "/" in kind else {"type": kind, **extra})
    (raypipe.load_tokenizer(kind) if "/" in kind else raypipe.fit_tokenizer(config, texts)).save(config["path"])
    same_on_both_engines(pipeline(writers.parquet(tmp_path / "a.parquet", text=texts), config, seq_len=64))


def test_a_mixture_of_text_chats_and_tokens(tmp_path):
    chats = [
        [{"role": "user", "content": text[:40]}, {"role": "assistant", "content": text[-40:]}]
        for text in real_texts(40)
    ]
    sources = [
        {"path": writers.parquet(tmp_path / "web.parquet", text=real_texts(60)), "weight": 3},
        {"path": writers.parquet(tmp_path / "chat.parquet", messages=chats), "weight": {0: 1, 4: 5}},
        {"path": writers.megatron(tmp_path / "code.bin", numbered(random_lengths(50, 99))), "weight": 1},
    ]
    same_on_both_engines(
        pipeline(sources, SMOL, seq_len=128, epoch_steps=6, balance=True), epochs=2, rank=0, world_size=2
    )


def test_published_files_and_their_warning(tmp_path, caplog):
    records = [{"instruction": text[:30], "output": text[-30:]} for text in real_texts(20)]
    rated = "prompt;completion;label\nSky?;Blue.;true\nSky?;Green.;false\nSea?;Blue.;true\n"
    sources = [
        writers.write(tmp_path / "a.json.xz", lzma.compress(json.dumps(records, indent=2).encode())),
        {"path": writers.write(tmp_path / "b.csv", rated), "chat": False, "on_error": "skip"},
        writers.parquet(tmp_path / "c.parquet", input_ids=[[5, 6, 0]] * 9, attention_mask=[[1, 1, 0]] * 9),
    ]
    same_on_both_engines(pipeline(sources, SMOL, seq_len=128, global_size=2), epochs=2)
    assert caplog.text.count("b.csv, record 1 (line 3), has the label") == 2  # Once for each engine.


def test_windows_of_several_tasks_and_runs_of_several_executions(tmp_path, monkeypatch):
    monkeypatch.setattr(order_constants, "TASK_BYTES", 1500)
    source = pipeline(spy.corpus(tmp_path), **WINDOWS)
    (tmp_path / "_jitter").touch()
    same_on_both_engines(source, epochs=2, parallelism=2, read_ahead=3)


def test_a_datasets_task_reads_tokenizes_packs_and_lays_out_its_window(tmp_path):
    rows = pipeline(spy.corpus(tmp_path), **WINDOWS).dataset().materialize()
    assert "ReadWindow->MapBatches(finish_block): 6 tasks executed" in rows.stats()


def test_each_window_is_worked_once_for_all_ranks_and_peers_get_equal_batches(tmp_path):
    url = spy.corpus(tmp_path)
    loaders = [pipeline(url, **WINDOWS).loader(rank=rank, world_size=3, read_ahead=0) for rank in (0, 1, 2, 2)]
    for _, _, batch, peer in zip(*loaders, strict=True):
        assert plain(batch) == plain(peer)
    for loader in loaders:
        loader.close()
    counts = Counter(note["file"] for note in spy.reads(tmp_path))
    assert (len(counts), set(counts.values())) == (48, {1})
    assert {tuple(note["threads"]) for note in spy.reads(tmp_path)} == {("1", "1")}


def test_metadata_is_read_once_for_all_ranks(tmp_path):
    source = pipeline(spy.corpus(tmp_path, 1))
    count = ray.remote(num_cpus=0, max_calls=1)(lambda rank: source.loader(rank=rank, world_size=2).step)
    assert [ray.get(count.remote(rank)) for rank in (0, 1)] == [0, 0]
    surveys = spy.reads(tmp_path, in_task=False)
    (tmp_path / "_reads").unlink()
    writers.write(tmp_path / "00.jsonl", (tmp_path / "00.jsonl").read_bytes())
    assert pipeline(f"spy://{tmp_path}").num_samples == 10
    assert len(surveys) == len(spy.reads(tmp_path, in_task=False))


def test_a_rank_that_reads_alone_does_not_stall_and_a_slow_one_loses_nothing(tmp_path):
    source = pipeline(spy.corpus(tmp_path), **WINDOWS)
    with (
        source.loader(rank=0, world_size=2, read_ahead=1) as fast,
        source.loader(rank=1, world_size=2, read_ahead=1) as slow,
    ):
        late = iter(slow)
        first = next(late)
        seen = [list(fast), [first, *late]]
    for rank, batches in enumerate(seen):
        assert list(map(plain, batches)) == list(map(plain, run(source, rank=rank, world_size=2)))


def test_training_and_validation_do_not_disturb_each_other(tmp_path):
    training = pipeline(spy.corpus(tmp_path / "train"), **WINDOWS)
    validation = pipeline(spy.corpus(tmp_path / "validation", 3), **WINDOWS)
    seen = []
    with training.loader(read_ahead=0) as loader:
        for batch in loader:
            seen.append(plain(batch))
            if batch.step % 10 == 0:
                same_on_both_engines(validation)
    assert len(spy.reads(tmp_path / "train")) == 48
    assert seen == list(map(plain, run(training)))


def test_a_tokenizer_that_has_run_in_the_driver_serves_two_loaders_at_once(tmp_path, gpt2):
    texts = real_texts(30)
    assert gpt2.encode(texts[0])
    sources = [pipeline(writers.parquet(tmp_path / f"{n}.parquet", text=texts[n::2]), GPT2) for n in (0, 1)]
    with sources[0].loader() as training, sources[1].loader() as validation:
        seen = [tuple(map(plain, pair)) for pair in zip(training, validation)]
    assert seen == list(zip(*(map(plain, run(source)) for source in sources)))


def test_read_ahead_reaches_into_the_next_epoch_and_no_further_than_asked(tmp_path):
    with pipeline(spy.corpus(tmp_path), **WINDOWS).loader(read_ahead=2) as loader:
        batches = iter(loader)
        next(batches)
        eventually(lambda: len(spy.reads(tmp_path)) >= 3 * 8)
        assert len(spy.reads(tmp_path)) == 3 * 8
        while not next(batches).ends_epoch:
            pass
        eventually(lambda: len(spy.reads(tmp_path)) >= 48 + 2 * 8)


def test_counting_does_not_disturb_the_windows_under_way(tmp_path):
    source = pipeline(spy.corpus(tmp_path), **WINDOWS)
    with source.loader(parallelism=1, read_ahead=4) as loader:
        seen = list(loader)
        assert loader.has_next()
        seen += loader
    assert list(map(plain, seen)) == list(map(plain, run(source, epochs=2)))


def test_a_killed_task_is_run_again(tmp_path):
    source = pipeline(spy.corpus(tmp_path), **WINDOWS)
    (tmp_path / "_kill 07.jsonl").touch()
    same_on_both_engines(source)
    assert not (tmp_path / "_kill 07.jsonl").exists()


def test_an_error_reaches_every_rank_as_itself(tmp_path):
    writers.parquet(tmp_path / "a.parquet", input_ids=[[1], [1] * 9])
    for rank in 0, 1:
        with pytest.raises(DataError, match="a.parquet, record 1, has 9 tokens") as caught:
            run(pipeline(tmp_path, strategy="none"), engine="ray", rank=rank, world_size=2)
        assert type(caught.value) is RecordError  # A DataError, and not wrapped in one of Ray's.
    with pytest.raises(DataError, match="does not exist"):
        pipeline(tmp_path / "missing").loader(rank=0, world_size=2)


def test_any_other_error_reaches_every_rank_at_the_step_that_needs_its_window(tmp_path):
    source = pipeline(spy.corpus(tmp_path), sampler="sequential", **WINDOWS | {"window_bytes": 3000})
    whole = run(source)
    needs_it = next(b.step for b in whole if any(s.file.endswith("/40.jsonl") for s in b.segments()))
    (tmp_path / "_break 40.jsonl").touch()
    for rank in 0, 1:
        with source.loader(rank=rank, world_size=2, read_ahead=99) as loader:
            with pytest.raises(ZeroDivisionError, match=r"(?s)not raypipe's.*spy.py.*in _open") as caught:
                list(loader)
            assert type(caught.value) is ZeroDivisionError
            # A step looks one row ahead, to know whether it is the epoch's last.
            assert 3 < needs_it - 2 <= loader.step <= needs_it


def test_of_a_million_windows_only_those_that_are_read_ahead_are_made(tmp_path):
    with (tmp_path / "a.bin").open("wb") as file:
        file.truncate(2**35)  # The file is sparse.
    source = pipeline({"path": f"spy://{tmp_path}/a.bin", "dtype": "uint16"}, seq_len=2048, window_bytes=2**15)
    with source.loader(read_ahead=2) as loader:
        batches = iter(loader)
        assert next(batches).num_tokens == 4 * 2048
        eventually(lambda: loader.metrics()["windows_ready"] == 2)
        assert 3 <= len(spy.reads(tmp_path)) <= 3 * 8  # A window is eight pieces.
        batches.close()


def test_resume_seek_and_counting(tmp_path):
    source = pipeline(spy.corpus(tmp_path), **WINDOWS)
    whole = run(source)
    assert source.num_steps(exact=True) == len(whole)
    with source.loader() as loader:
        loader.load_state_dict(loader.state_dict(after=whole[11]))
        assert plain(next(iter(loader))) == plain(whole[12])
        assert loader.has_next(len(whole) - 13)
        loader.seek(25)
        assert list(map(plain, loader)) == list(map(plain, whole[25:]))


def test_ray_listens_on_loopback_only():
    import psutil

    ours = [process for process in psutil.Process().children(recursive=True) if process.status() != "zombie"]
    sockets = [socket for socket in psutil.net_connections() if socket.pid in {process.pid for process in ours}]
    addresses = {address.ip for socket in sockets for address in (socket.laddr, socket.raddr) if address}
    assert addresses
    assert addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
