"""`check_model` with the kernels and the random state of a GPU."""

import pytest
import torch

from raypipe import ConfigError
from tests import writers
from tests.batch.test_check_model import STORED, tiny
from tests.support import pipeline

pytestmark = pytest.mark.model

WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 8, "num_attention_heads": 4}


@pytest.fixture
def data(tmp_path):
    return writers.parquet(tmp_path / "a.parquet", input_ids=STORED)


@pytest.mark.parametrize("shape", ["fixed", "tight"])
def test_rounding_in_bf16_is_no_leak_and_hides_none(data, caplog, shape):
    source = pipeline(data, seq_len=16, shape=shape)
    for family, attention in ("llama", "sdpa"), ("llama", "flex_attention"), ("mixtral", "sdpa"):
        model = tiny(family, **WIDE).to("cuda", torch.bfloat16)
        model.set_attn_implementation(attention)
        source.check_model(model)
    assert "could not be checked" not in caplog.text
    with pytest.raises(ConfigError, match="see each other"):
        source.check_model(tiny("bloom").to("cuda", torch.bfloat16))


def test_the_random_state_of_the_gpu_is_kept(data):
    model, draws = tiny("llama").cuda(), []
    model.register_forward_pre_hook(lambda *_: draws.append(torch.rand(1, device="cuda")))
    before = torch.cuda.get_rng_state()
    pipeline(data).check_model(model)
    assert draws
    assert torch.equal(torch.cuda.get_rng_state(), before)


def test_a_table_that_is_too_small_is_refused_and_the_gpu_stays_usable(data):
    with pytest.raises(ConfigError, match="learned positions for 4 tokens"):
        pipeline(data, seq_len=16).check_model(tiny("gpt2", max_position_embeddings=4).cuda())
    assert torch.ones(2, device="cuda").sum().item() == 2
