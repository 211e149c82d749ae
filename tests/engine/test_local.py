import threading

from tests import writers
from tests.support import eventually, pipeline, run


def before_encoding(monkeypatch, tokenizer, call):
    """Calls a function with the numbers that the texts of a batch start with, before the tokenizer gets that batch."""
    encode = tokenizer.encode_plain

    def call_and_encode(texts):
        call([int(text[:3]) for text in texts.to_pylist()])
        return encode(texts)

    monkeypatch.setattr(tokenizer, "encode_plain", call_and_encode)


def test_the_first_task_tokenizes_first_even_if_a_later_one_has_read_first(tmp_path, monkeypatch):
    writers.parquet(tmp_path / "a.parquet", text=[f"{number:03} text" for number in range(64)])
    later_has_read, has_tokenized, batches = threading.Event(), threading.Event(), []

    def hold_back_the_first(record, seed):
        if threading.current_thread() is threading.main_thread():  # A pipeline tries some records beforehand.
            return record
        if record["text"] == "000 text":
            later_has_read.wait(60)
            has_tokenized.wait(0.1)  # The later task gets time to go out of turn.
        else:
            later_has_read.set()
        return record

    listed = {"path": tmp_path, "transform": hold_back_the_first}
    source = pipeline(listed, {"type": "byte"}, sampler="sequential", window_bytes=200)
    before_encoding(monkeypatch, source.tokenizer, lambda numbers: batches.append(numbers) or has_tokenized.set())
    run(source, parallelism=2)
    assert batches[0][0] == 0 < min(batches[1] + batches[2])


def test_closing_stops_the_windows_that_are_being_tokenized(tmp_path, monkeypatch):
    """Each record is so large that it is a batch of its own, and a window has three."""
    writers.parquet(tmp_path / "a.parquet", 1, text=[f"{number:03}".ljust(2**21) for number in range(7)])
    source = pipeline(tmp_path, {"type": "byte"}, sampler="sequential", window_bytes=7 * 2**20, seq_len=2**16)
    loader = source.loader(engine="local", parallelism=1)  # With more threads, later windows may have begun too.
    encoded, started = [], threading.Event()

    def stall_in_the_second_window(numbers):
        encoded.extend(numbers)
        if len(encoded) > 3:
            started.set()
            eventually(lambda: loader._iterator is None)

    before_encoding(monkeypatch, source.tokenizer, stall_in_the_second_window)
    next(batches := iter(loader))
    assert started.wait(60)
    loader.close()
    assert encoded == [0, 1, 2, 3]
    batches.close()
