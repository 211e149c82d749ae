import threading

from raypipe.sources.shard import Shard
from raypipe.stages import tokenizing
from tests import writers
from tests.support import eventually, pipeline, run


def test_the_first_task_tokenizes_first_even_if_a_later_one_has_read_first(tmp_path, monkeypatch):
    writers.parquet(tmp_path / "a.parquet", text=[f"Text {number:03}" for number in range(64)])
    read, to_documents, second_has_read, firsts = Shard.slice, tokenizing._to_documents, threading.Event(), []

    def read_second_first(shard, start, stop):
        second_has_read.set() if start else second_has_read.wait(60)
        return read(shard, start, stop)

    def note_first(context, source, records):
        firsts.append(records.columns["record"][0])
        return to_documents(context, source, records)

    monkeypatch.setattr(Shard, "slice", read_second_first)
    monkeypatch.setattr(tokenizing, "_to_documents", note_first)
    run(pipeline(tmp_path, {"type": "byte"}, sampler="sequential", window_bytes=200), parallelism=2)
    assert firsts[0] == 0 < min(firsts[1:3])


def test_closing_stops_the_windows_that_are_being_tokenized(tmp_path, monkeypatch):
    writers.parquet(tmp_path / "a.parquet", text=[f"Text {number:03}" for number in range(96)])
    source = pipeline(tmp_path, {"type": "byte"}, sampler="sequential", window_bytes=400)
    loader = source.loader(engine="local", parallelism=1)  # With more threads, later windows may have begun too.
    encode, encoded, started = tokenizing.encode_records, [], threading.Event()
    window = next(loader._context.plans[0].windows(0))

    def stall_in_the_second_window(metadata, source, batch):
        encoded.extend(batch["text"].to_pylist())
        if len(encoded) > window.size:
            started.set()
            eventually(lambda: loader._iterator is None)
        return encode(metadata, source, batch)

    monkeypatch.setattr(tokenizing, "encode_records", stall_in_the_second_window)
    monkeypatch.setattr(tokenizing, "_JOINED_BYTES", 0)  # So that a window is several batches.
    next(batches := iter(loader))
    assert started.wait(60)
    loader.close()
    assert len(encoded) == window.size + 4 < 48
    batches.close()
