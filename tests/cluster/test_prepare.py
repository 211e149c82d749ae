import json

import pytest
import yaml

import raypipe
from raypipe import ConfigError, DataError, RaypipeError
from raypipe.cli.main import main
from tests import s3 as s3_server
from tests import writers
from tests.support import GPT2, SMOL, documents, pipeline, plain, real_texts, run


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def text(tmp_path):
    data = writers.parquet(tmp_path / "text/a.parquet", 10, text=[None] * 10 + real_texts(50))
    return lambda tokenizer=None, **settings: pipeline(
        data, tokenizer or {"type": "byte"}, window_bytes=2000, **settings
    )


@pytest.mark.parametrize("shard_format", ["megatron", "parquet", "llmq"])
def test_prepared_shards_hold_the_same_documents(tmp_path, text, shard_format):
    source = text(GPT2)
    prepared = source.prepare(tmp_path / "out", shard_format)
    expected = documents(source.config.sources, GPT2)
    assert documents(prepared.sources, tmp_path / "out/_tokenizer") == expected
    assert prepared.num_shards > 2
    assert prepared.written == {
        "shards": prepared.num_shards,
        "documents": 50,
        "tokens": sum(map(len, expected)),
        "empty_records": 10,
    }


def test_boundaries_and_token_types_of_packed_records_survive_the_cluster_and_preparing(tmp_path):
    columns = {"input_ids": [[5, 6, 7, 8]], "seq_lengths": [[1, 3]], "token_type_ids": [[0, 0, 1, 1]]}
    source = pipeline(writers.parquet(tmp_path / "a.parquet", **columns))
    assert list(map(plain, run(source, engine="ray"))) == list(map(plain, run(source)))
    prepared = source.prepare(tmp_path / "out", "parquet")
    assert documents(prepared.sources) == [[5], [6, 7, 8]]
    assert documents(prepared.sources, key="token_type_ids") == [[0], [0, 1, 1]]
    with pytest.raises(DataError, match="token_type_ids, which the megatron format would lose"):
        source.prepare(tmp_path / "other", "megatron")


@pytest.mark.parametrize("shard_format", ["megatron", "llmq"])
def test_prepared_documents_without_eos_still_end_in_bos(tmp_path, shard_format):
    tokenizer = {"type": "byte", "add_bos": True, "add_eos": False}
    source = pipeline(writers.parquet(tmp_path / "a.parquet", text=["ab", "c"]), tokenizer)
    prepared = source.prepare(tmp_path / "out", shard_format)
    assert documents(prepared.sources, tokenizer, key="labels", labels="shifted")[0] == [97, 98, 256]


def test_megatron_shards_are_byte_for_byte_as_the_format_says(tmp_path):
    stored = [[1, 2, 3], [4]]
    pipeline(writers.parquet(tmp_path / "a.parquet", input_ids=stored)).prepare(tmp_path / "out")
    writers.megatron(tmp_path / "expected/shard-00000.bin", stored)
    assert contents(tmp_path / "expected").items() <= contents(tmp_path / "out").items()


@pytest.mark.parametrize("shard_format", [None, "llmq"])
def test_loss_masks_are_kept_or_the_format_is_refused(tmp_path, shard_format):
    chats = [[{"role": "user", "content": f"{n}?"}, {"role": "assistant", "content": f"{n}!"}] for n in range(9)]
    data = writers.parquet(tmp_path / "a.parquet", messages=chats)
    sources = pipeline(data, SMOL).prepare(tmp_path / "out", shard_format).sources
    found, expected = (
        writers.flat(documents(each, SMOL, "labels", labels="same_position")) for each in (sources, data)
    )
    assert found == expected
    assert "eos_id" not in sources[0]  # It would part each reply from its question.
    with pytest.raises(ConfigError, match="loss masks, which the megatron format would lose"):
        pipeline(data, SMOL).prepare(tmp_path / "other", "megatron")


def test_output_is_the_same_at_any_parallelism_and_after_a_full_disk(tmp_path, text):
    text().prepare(tmp_path / "one", parallelism=1)
    (tmp_path / "two/shard-00002.bin").mkdir(parents=True)  # So that putting this shard in place fails.
    with pytest.raises(RaypipeError, match="Cannot write to .*run again"):
        text().prepare(tmp_path / "two", parallelism=2)
    with pytest.raises(DataError, match="has not finished"):
        documents(tmp_path / "two")
    (tmp_path / "two/shard-00002.bin").rmdir()
    writers.write(tmp_path / "two/.killed.partial", "half a shard")
    kept = (tmp_path / "two/shard-00001.bin").stat().st_mtime_ns
    again = text().prepare(tmp_path / "two", parallelism=2)
    assert 0 < again.written["shards"] < again.num_shards
    assert (tmp_path / "two/shard-00001.bin").stat().st_mtime_ns == kept
    assert contents(tmp_path / "two") == contents(tmp_path / "one")
    assert text().prepare(tmp_path / "two").written == {}


def test_a_destination_does_not_go_on_under_another_blocklist(tmp_path):
    def block(first, second):
        for name, records in ("a", first), ("b", second):
            writers.jsonl(tmp_path / f"{name}.jsonl", [{"file": "0.parquet", "record": record} for record in records])

    for name in "ab":
        writers.parquet(tmp_path / name / "0.parquet", input_ids=[[1], [2], [3]])
    block([1], [])
    source = pipeline([{"path": tmp_path / name, "blocklist": tmp_path / f"{name}.jsonl"} for name in "ab"])
    assert documents(source.prepare(tmp_path / "out").sources) == [[1], [3], [1], [2], [3]]
    for lists in ([1, 2], []), ([], []), ([], [1]):
        block(*lists)
        with pytest.raises(ConfigError, match="prepared from other data or settings"):
            source.prepare(tmp_path / "out")
    block([1, 1], [])
    assert source.prepare(tmp_path / "out").written == {}


def test_other_data_is_never_overwritten(tmp_path, text):
    text().prepare(tmp_path / "out")
    before = contents(tmp_path)
    for out, source, message in [
        ("out", text({"type": "byte", "add_eos": False}), "prepared from other data or settings"),
        ("text", text(), "holds other files"),
        ("text/a.parquet", text(), "is a file"),
    ]:
        with pytest.raises(ConfigError, match=message):
            source.prepare(tmp_path / out)
    assert contents(tmp_path) == before


def test_the_command_fits_a_tokenizer_and_keeps_sources_apart(tmp_path, capsys):
    for name in "ab":
        writers.write(tmp_path / name / "1.txt", f"{name}{name}c")
    config = {
        "sources": [{"path": name, "weight": 1} for name in "ab"],
        "tokenizer": {"type": "char", "path": "chars"},
        "order": {"epoch_steps": 1},
        "packing": {"seq_len": 8},
        "batch": {"global_size": 1},
    }
    with pytest.raises(SystemExit, match="0"):
        main(
            [
                "prepare",
                str(writers.write(tmp_path / "c.yaml", yaml.safe_dump(config))),
                str(tmp_path / "out"),
                "--json",
            ]
        )
    sources = json.loads(capsys.readouterr().out)["sources"]
    assert [(documents(source["path"]), source["weight"]) for source in sources] == [
        ([[4, 4, 5, 2]], 1),
        ([[6, 6, 5, 2]], 1),
    ]
    assert len(raypipe.load_tokenizer({"type": "char", "path": tmp_path / "chars"})) == 7


def test_a_bad_record_is_named(tmp_path):
    data = writers.parquet(tmp_path / "a.parquet", input_ids=[[1], [2]], labels=[[1], [3]])
    with pytest.raises(DataError, match="a.parquet, record 1, has labels that differ"):
        pipeline(data).prepare(tmp_path / "out", "llmq")


def test_from_and_to_s3(tmp_path, monkeypatch):
    with s3_server.serve(monkeypatch) as s3:
        url = s3.upload(writers.parquet(tmp_path / "a.parquet", text=["ab", "c"]).parent, "prepared")
        url = url.replace("://", "://key:secret@") + "%s?region=us-east-1&scheme=http&endpoint_override=" + s3.endpoint
        prepared = pipeline(url % "", {"type": "byte"}).prepare(url % "-out")
        assert documents(prepared.sources) == [[97, 98, 257], [99, 257]]
