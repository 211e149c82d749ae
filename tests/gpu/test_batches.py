"""The way onto a GPU."""

from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest
import torch

import raypipe
from tests import writers
from tests.stages.test_keeping import KEPT, RECORDS, check_columns
from tests.support import numbered, pipeline, plain, random_lengths, run

SETTINGS = [
    {},
    {"shape": "tight", "micro_size": 1},
    {"labels": "shifted", "ignore_index": -(2**40)},
    {"layout": "padded", "pad_id": 0, "padding_side": "left"},
]
ATTRIBUTES = "attention_mask", "lengths", "boundaries", "segment_ids", "source_ids", "pairs"


@pytest.fixture
def data(tmp_path):
    return writers.megatron(tmp_path / "a.bin", numbered(random_lengths(300, 64)))


@contextmanager
def never_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def tensors_of(batches):
    """Of each batch, and of a slice that needs padding."""
    views = [view for batch in batches for view in (batch, batch.split_sequence(2, 3, zigzag=True))]
    values = [[*view.values(), *(getattr(view, name) for name in ATTRIBUTES)] for view in views]
    return [value for value in writers.flat(values) if isinstance(value, torch.Tensor)]


@pytest.mark.parametrize("settings", SETTINGS)
def test_kept_batches_are_right_and_the_host_never_waits(data, settings):
    source = pipeline(data, seq_len=64, **settings)
    with never_waiting():
        kept = run(source, epochs=2, device="cuda")
        found = tensors_of(kept)
        kept[0].scale(torch.ones((), device="cuda"))
    expected = run(source, epochs=2)
    assert all(tensor.is_cuda for tensor in found)
    assert list(map(plain, kept)) == list(map(plain, expected))
    torch.testing.assert_close(found, tensors_of(expected), check_device=False)


def test_kept_columns_follow_their_tokens(tmp_path):
    with never_waiting():
        batches = run(pipeline({"path": writers.table(tmp_path / "a.parquet", RECORDS)} | KEPT), device="cuda")
        assert all(batch.columns[name].is_cuda for batch in batches for name in ("id", "top"))
    for batch in batches:
        check_columns(batch)
        check_columns(batch.split_sequence(1, 3, zigzag=True))


@pytest.mark.parametrize("on_side_stream", [False, True])
def test_a_busy_gpu_gets_each_batch_although_the_host_has_dropped_it(data, on_side_stream):
    """Every copy is still queued when the next batch is made, so a buffer that was used again too soon would show."""
    source = pipeline(data, seq_len=64)
    with torch.cuda.stream(torch.cuda.Stream() if on_side_stream else None):
        for _ in range(2):  # Loading a kernel or pinning new memory may wait for the GPU, so the first pass does that.
            torch.cuda._sleep(2**31)
            with source.loader(engine="local", device="cuda") as loader:
                copies = [batch["input_ids"].clone() for batch in loader]
            was_busy = not torch.cuda.current_stream().query()
            assert [ids.tolist() for ids in copies] == [batch["input_ids"].tolist() for batch in run(source)]
    assert was_busy


def test_a_default_device_does_not_move_batches(data):
    source = pipeline(data, seq_len=64, strategy="concat")
    with torch.device("cuda"):
        batches = run(source)
        assert not any(tensor.is_cuda for tensor in tensors_of(batches))
    assert [plain(batch.to("cuda")) for batch in batches] == list(map(plain, run(source, device=0)))


def test_a_data_loader_that_pins_memory_gives_whole_batches():
    examples, collate = [{"input_ids": ids} for ids in numbered([3, 5])], partial(raypipe.collate, layout="packed")
    (batch,) = torch.utils.data.DataLoader(examples, 2, collate_fn=collate, pin_memory=True)
    assert batch["input_ids"].is_pinned()
    with never_waiting():
        moved = batch.to("cuda", non_blocking=True)
    assert plain(moved) == plain(collate(examples))


def test_a_packed_batch_feeds_variable_length_attention(data):
    from torch.nn.attention.varlen import varlen_attn

    batch = run(pipeline(data, seq_len=64), device="cuda")[0]
    x = torch.randn(batch["input_ids"].numel(), 2, 64, device="cuda", dtype=torch.float16)
    limits = batch["cu_seq_lens_q"], batch["cu_seq_lens_k"], batch["max_length_q"], batch["max_length_k"]
    parts = [part.transpose(0, 1) for part in x.split(np.diff(limits[0].cpu()).tolist())]
    alone = [torch.nn.functional.scaled_dot_product_attention(part, part, part, is_causal=True) for part in parts]
    expected = torch.cat(alone, dim=1).transpose(0, 1)
    torch.testing.assert_close(varlen_attn(x, x, x, *limits, window_size=(-1, 0)), expected, atol=1e-2, rtol=1e-2)
