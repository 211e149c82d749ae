from tests import writers
from tests.cluster.support import same_on_both_engines
from tests.objectives import test_preference
from tests.stages import test_keeping
from tests.stages.test_keeping import KEPT, check_columns
from tests.support import pipeline, run


def test_pairs_from_a_manifest_equal_the_local_engine(tmp_path):
    source = {"path": writers.jsonl(tmp_path / "a.jsonl", test_preference.RECORDS), "manifest": tmp_path / "a.manifest"}
    pairs = pipeline(source | {"keep": "id"}, test_preference.BYTES, seq_len=32)
    pairs.index()
    same_on_both_engines(pairs, rank=1, world_size=2)
    batches = run(pairs, engine="ray")
    assert sorted(number for batch in batches for number in batch.columns["id"].tolist()) == sorted([*range(60)] * 2)


def test_kept_columns_come_through_ray_and_survive_prepare(tmp_path):
    source = pipeline({"path": writers.jsonl(tmp_path / "a.jsonl", test_keeping.RECORDS)} | KEPT)
    prepared = pipeline(source.prepare(tmp_path / "out").sources)
    for its in source, prepared:
        batches = run(its, engine="ray")
        assert sum(batch.num_tokens for batch in batches) == test_keeping.RECORDS[-1]["input_ids"][-1]
        for batch in batches:
            check_columns(batch)
