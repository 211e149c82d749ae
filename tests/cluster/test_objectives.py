import pytest

from tests.cluster.support import pretend_two_nodes, same_on_both_engines
from tests.objectives.cases import OBJECTIVES, pipeline_of, source_of


@pytest.mark.parametrize("name", OBJECTIVES)
def test_a_mixture_with_a_streamed_source_equals_the_local_engine_over_two_passes(tmp_path, monkeypatch, name):
    pretend_two_nodes(monkeypatch)
    counted = source_of(name, tmp_path / "a.parquet", 20, weight=1)
    streamed = source_of(name, tmp_path / "b.jsonl", 20, first=100, weight=1, stream=True)
    mixture = pipeline_of(name, [counted, streamed], epoch_steps=12, sampler="sequential")
    same_on_both_engines(mixture, rank=1, world_size=2)
