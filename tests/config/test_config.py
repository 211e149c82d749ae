import pytest

import raypipe
from raypipe import ConfigError, Pipeline, RandomSampler
from tests import writers
from tests.support import numbered, pipeline, steps

YAML = "sources: data/\npacking:\n  seq_len: 8\nbatch:\n  global_size: 4\n"


def test_yaml_dicts_and_objects_agree(tmp_path, monkeypatch):
    writers.parquet(tmp_path / "data/a.parquet", input_ids=numbered([3] * 20))
    monkeypatch.chdir(tmp_path)
    typed = Pipeline(
        sources=[raypipe.SourceConfig(path="data")],
        order=raypipe.OrderConfig(),
        packing=raypipe.PackingConfig(seq_len=8),
        batch=raypipe.BatchConfig(global_size=4),
    )
    monkeypatch.chdir("/")
    from_file = Pipeline.from_yaml(writers.write(tmp_path / "pipeline.yaml", YAML))
    assert steps(from_file) == steps(typed) == steps(pipeline(tmp_path / "data"))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_yaml_as_windows_saves_it(tmp_path, encoding):
    saved = writers.write(tmp_path / "a.yaml", YAML.replace("\n", "\r\n").encode(encoding))
    assert Pipeline.from_yaml(saved).config == Pipeline.from_yaml(writers.write(tmp_path / "b.yaml", YAML)).config


def test_a_tokenizer_path_is_relative_to_the_file_unless_it_is_a_hub_name(tmp_path):
    (tmp_path / "mine").mkdir()
    for written, meant in [
        ("mine", tmp_path / "mine"),
        ("org/model", "org/model"),
        ("{type: bpe, path: new}", tmp_path / "new"),
    ]:
        config = Pipeline.from_yaml(writers.write(tmp_path / "a.yaml", f"{YAML}tokenizer: {written}")).config
        assert config.tokenizer.path == str(meant)


def laughs(form):
    """Ten lines that stand for billions of items."""
    lines = [f"a{level}: &a{level} " + form.format(f"*a{level - 1}, " * 10) for level in range(1, 10)]
    return "\n".join(["a0: &a0 {key: 1}", *lines])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "should be a mapping"),
        ("sources: [", "not valid YAML"),
        (YAML + "batch: {global_size: 2}", "'batch' appears twice"),
        pytest.param(laughs("[{}]"), "more than 1,000,000 items", id="aliases"),
        pytest.param(laughs("{{<<: [{}]}}"), "more than 1,000,000 items", id="merges"),
        pytest.param("sources: " + "[" * 5000 + "]" * 5000, "nested hundreds of levels deep", id="deep"),
        pytest.param(f"{YAML}order: {{seed: {'[' * 100}{']' * 100}}}", r"order.seed is \[\[", id="less deep"),
        pytest.param(
            f"{YAML}order: {{seed: {[['x' * 999] * 9] * 99}}}", "order.seed is .{9,300}, but", id="huge value"
        ),
        pytest.param(f"{YAML}order: {{seed: 0x{'f' * 100_000}}}", "more than 1,000 digits.{,200}$", id="huge number"),
        pytest.param(f"{YAML}order: {{seed: 1{':59' * 9999}}}", "more than 1,000 digits", id="base 60"),
        pytest.param(f"{YAML}order: {{splits: 0x{'f' * 900}}}", "is <a number of 3,600 bits>", id="large"),
        ("sources: &a [*a]", "inside its own anchor"),
        ("? [a]\n: 1", "unhashable key"),
        (YAML + "packng: {}", "Did you mean 'packing'"),
        (YAML + "order: {sed: 1}", "'order.sed'. Did you mean 'seed'"),
        (YAML + "order: {seq_len: 1}", "Did you mean 'packing.seq_len'"),
        (YAML + "tokenizer: !!python/object/apply:os.getcwd []", "not valid YAML"),
        (YAML.replace("  seq_len: 8\n", ""), "packing.seq_len is required"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, text, message):
    with pytest.raises(ConfigError, match=f"(?s)a.yaml.*{message}"):
        Pipeline.from_yaml(writers.write(tmp_path / "a.yaml", text))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"seq_len": 0}, "packing.seq_len is 0, but it should be greater"),
        ({"seq_len": 2**30}, "packing.seq_len is over 16,777,216"),
        ({"seq_len": 2**30 + 1, "strategy": "none"}, "packing.seq_len is 1073741825, but it should be less"),
        ({"pad_id": 16**100_000}, "batch.pad_id is <a number of 400,001 bits>, but"),
        ({"sources": {16**100_000: 1}}, "Unknown setting 'sources.<a number of"),
        ({"seq_len": True}, "packing.seq_len is True"),
        ({"strategy": "bestfit"}, "packing.strategy is 'bestfit'.*'best_fit'"),
        ({"global_size": -1}, "batch.global_size is -1, but it should be greater"),
        ({"global_size": {5: 2}}, "batch.global_size .* start at step 0"),
        ({"pad_id": -1}, "batch.pad_id is -1"),
        ({"sampler": "random"}, "order.sampler is 'random'"),
        ({"sampler": RandomSampler(4, 0), "splits": 2}, "order.splits cannot be used with a Sampler"),
        ({"layout": "padded", "strategy": "best_fit"}, "strategy must be none"),
        ({"padding_side": "left"}, "needs batch.layout padded"),
        ({"epoch_steps": 3}, "epoch_steps needs sources with weights"),
        ({"sources": []}, "sources is"),
        ({"sources": {"path": "a", "text": "x", "tokens": "y"}}, "one kind of column"),
        ({"sources": {"path": "a", "dtype": "float32"}}, "sources.dtype is 'float32'"),
        ({"sources": {"path": "a", "eos_id": 1}, "layout": "padded"}, "needs batch.layout packed"),
        ({"sources": {"path": "a", "weight": 1}}, "epoch_steps is required"),
        ({"sources": [{"path": "a", "weight": 1}, "b"], "epoch_steps": 1}, "Give every source a weight"),
        ({"sources": {"path": "a", "weight": 1}, "epoch_steps": 1, "splits": 2}, "splits cannot be used with weights"),
        ({"sources": {"path": "a", "weight": float("nan")}, "epoch_steps": 1}, "sources.weight is nan"),
        ({"tokenizer": {"type": "byte", "vocab_size": 3}}, "vocab_size does not apply to type byte"),
        ({"tokenizer": {"type": "pretokenized"}}, "tokenizer.vocab_size is required"),
    ],
)
def test_a_bad_setting_is_refused_by_name_before_any_data_is_read(arguments, message):
    with pytest.raises(ConfigError, match=message):
        pipeline(**{"sources": "nowhere"} | arguments)


def test_a_huge_seq_len_is_refused_only_where_it_would_be_allocated(tmp_path):
    data = writers.parquet(tmp_path / "a.parquet", input_ids=[[1]] * 128)
    tight = pipeline(data, seq_len=2**30, strategy="none", global_size=128)
    assert steps(tight) == {0: [[1]] * 128}
    with pytest.raises(ConfigError, match="the most that a dataset's rows are padded to"):
        tight.dataset()
    with pytest.raises(ConfigError, match="A batch of 128 x 16777216 .* Set a smaller batch.micro_size"):
        steps(pipeline(data, seq_len=2**24, strategy="none", shape="fixed", global_size=128))


def test_every_public_name_can_be_imported():
    assert all(getattr(raypipe, name).__name__ == name for name in raypipe.__all__)
    assert all(
        issubclass(error, raypipe.RaypipeError) for error in (ConfigError, raypipe.DataError, raypipe.StateError)
    )
