import raypipe
from tests import spy, writers
from tests.support import run


def test_tasks_fill_the_cache_for_the_next_epoch_and_for_other_processes(tmp_path):
    def pipeline(source, cache_bytes):
        return raypipe.Pipeline(
            sources=source,
            order={"window_bytes": 2**19},
            packing={"seq_len": 1000},
            batch={"global_size": 64},
            storage={"cache_bytes": cache_bytes},
        )

    def ids(batches):
        return [batch["input_ids"].tolist() for batch in batches]

    path = writers.llmq(tmp_path / "a.bin", [number % 1999 for number in range(500_000)])
    source, expected = pipeline(f"spy://{path}", 2**24), ids(run(pipeline(path, 0), epochs=3))
    with source.loader(engine="ray") as loader:
        batches = list(loader)
        in_tasks, here = spy.reads(tmp_path), spy.reads(tmp_path, in_task=False)
        batches += [*loader, *loader]
    assert ids(batches) == ids(run(source, epochs=3)) == expected
    assert in_tasks
    assert (spy.reads(tmp_path), spy.reads(tmp_path, in_task=False)) == (in_tasks, here)
