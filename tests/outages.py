"""What both engines must do when storage fails."""

import itertools

import pytest

import raypipe
from tests import writers
from tests.support import numbered, pipeline, plain, random_lengths, run


def with_storage(source, **storage):
    return raypipe.Pipeline(**dict(source.config) | {"storage": storage})


def write_sources(folder):
    documents = numbered(random_lengths(200, 8))
    writers.megatron(folder / "tokens/a.bin", documents)
    writers.parquet(folder / "parquet/a.parquet", 20, input_ids=documents)
    for number in range(2):
        writers.table(folder / f"streamed/{number}.jsonl.zst", [{"input_ids": ids} for ids in documents])
    return folder


def mixture(locate, **settings):
    """`locate` gives the path of a folder of `write_sources`."""
    sources = [{"path": locate(name), "weight": 1} for name in ("tokens", "parquet", "streamed")]
    sources[-1]["stream"] = True
    return pipeline(sources, epoch_steps=20, **settings)


def check_the_stream_is_unchanged(s3, folder, faults, engine):
    url = s3.upload(write_sources(folder))
    remote = mixture(lambda name: s3.with_options(f"{url}/{name}"))
    s3.fail_each_kind(faults)
    assert remote.files
    assert list(s3.faults.values()) == [4] * 3  # Looks, listings and reads.
    s3.fail_each_kind(faults[::-1])
    assert list(map(plain, run(remote, engine=engine))) == list(map(plain, run(mixture(folder.joinpath))))
    assert list(s3.faults.values()) == [4] * 2


def check_iterating_again_goes_on(s3, folder, stream, engine):
    for number in range(16):
        writers.parquet(folder / f"{number}.parquet", input_ids=numbered([8] * 4, 100 * number))
    local, remote = (
        pipeline({"path": path, "stream": stream, "on_error": "skip"}, sampler="sequential", window_bytes=256)
        for path in (folder, s3.with_options(s3.upload(folder)))
    )
    remote = with_storage(remote, retry_seconds=0.5)
    # The other rank keeps the hub's failed work alive.
    with remote.loader(engine=engine, read_ahead=0) as loader, remote.loader(engine=engine, read_ahead=0) as other:
        seen = list(itertools.islice(loader, 3))
        kept = iter(other)
        assert len(list(itertools.islice(kept, 3))) == 3
        s3.failure = lambda environ: "503 Slow Down"
        with pytest.raises(raypipe.StorageError, match=r"parquet cannot be read: .*retry_seconds \(0.5\)") as caught:
            seen.extend(loader)
        assert isinstance(caught.value, raypipe.DataError)
        s3.failure = lambda environ: None
        seen += loader
        assert not any(loader.stats()["left_out"].values())
    assert list(map(plain, seen)) == list(map(plain, run(local)))
