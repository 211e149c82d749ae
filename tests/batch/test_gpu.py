"""The way onto a GPU."""

import numpy as np
import pytest
import torch

from tests import writers
from tests.support import numbered, pipeline, plain, random_lengths, run

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
SETTINGS = [
    {},
    {"labels": "shifted", "ignore_index": -(2**40)},
    {"layout": "padded", "pad_id": 0, "padding_side": "left"},
]


@pytest.fixture
def data(tmp_path):
    return writers.megatron(tmp_path / "a.bin", numbered(random_lengths(300, 64)))


@pytest.mark.parametrize("settings", SETTINGS)
def test_kept_batches_are_right_and_the_host_never_waits(data, settings):
    source = pipeline(data, seq_len=64, **settings)
    torch.cuda.set_sync_debug_mode("error")
    try:
        kept = run(source, epochs=2, device="cuda")
        masks = [batch.attention_mask for batch in kept]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(mask.is_cuda for mask in masks)
    assert list(map(plain, kept)) == list(map(plain, run(source, epochs=2)))


def test_a_packed_batch_feeds_variable_length_attention(data):
    from torch.nn.attention.varlen import varlen_attn

    batch = run(pipeline(data, seq_len=64), device="cuda")[0]
    x = torch.randn(batch["input_ids"].numel(), 2, 64, device="cuda", dtype=torch.float16)
    limits = batch["cu_seq_lens_q"], batch["cu_seq_lens_k"], batch["max_length_q"], batch["max_length_k"]
    parts = [part.transpose(0, 1) for part in x.split(np.diff(limits[0].cpu()).tolist())]
    alone = [torch.nn.functional.scaled_dot_product_attention(part, part, part, is_causal=True) for part in parts]
    expected = torch.cat(alone, dim=1).transpose(0, 1)
    torch.testing.assert_close(varlen_attn(x, x, x, *limits, window_size=(-1, 0)), expected, atol=1e-2, rtol=1e-2)
