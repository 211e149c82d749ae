"""Batches of one shape, and a schedule for their size."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from raypipe import ConfigError
from tests import writers
from tests.support import gradients, numbered, pipeline, plain, random_lengths, run, segments_of, steps, tiny_llama


def shapes(batch):
    return tuple((key, tuple(value.shape) if torch.is_tensor(value) else value) for key, value in batch.items())


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("static")
    documents = writers.megatron(folder / "a.bin", numbered([1] * 20 + random_lengths(29, 8)))
    pairs = [{"prompt": "ab"[: 1 + n % 2], "chosen": "c", "rejected": "de"[: 1 + n % 3]} for n in range(11)]
    return {"documents": documents, "pairs": writers.jsonl(folder / "pairs.jsonl", pairs)}


def cases(data):
    documents, byte = data["documents"], {"type": "byte", "add_eos": False}
    mixture = [{"path": documents, "name": name, "weight": 1, "max_passes": 1} for name in "ab"]
    return [
        (documents, None, {}),
        (documents, None, {"strategy": "concat", "labels": "shifted", "balance": True}),
        (documents, None, {"strategy": "none"}),
        (documents, None, {"layout": "padded", "pad_id": 0, "padding_side": "left"}),
        (mixture, None, {"epoch_steps": 50}),
        (data["pairs"], byte, {}),
        (data["pairs"], byte, {"layout": "padded", "pad_id": 0}),
    ]


@given(st.integers(0, 6), st.integers(1, 7), st.none() | st.integers(1, 4), st.integers(1, 3))
def test_static_batches_have_one_shape_and_the_rows_of_fixed_ones(data, case, global_size, micro_size, world_size):
    sources, tokenizer, settings = cases(data)[case]
    settings |= {"global_size": global_size, "micro_size": micro_size}
    found = {}
    for shape in "static", "fixed":
        source = pipeline(sources, tokenizer, shape=shape, **settings)
        found[shape] = [batch for rank in range(world_size) for batch in run(source, rank=rank, world_size=world_size)]
    assert len({shapes(batch) for batch in found["static"]}) == 1
    assert len({shapes(batch.split_sequence(0, 3)) for batch in found["static"]}) == 1
    for static, fixed in zip(*found.values(), strict=True):
        height = len(fixed["input_ids"])
        assert all(torch.equal(static[key][:height], fixed[key]) for key in ("input_ids", "labels", "position_ids"))
        assert (static["labels"][height:] == -100).all()
        assert (segments_of(static), static.is_filler) == (segments_of(fixed), fixed.is_filler)
        assert static.scale(torch.ones(())) == fixed.scale(torch.ones(()))
        if "seq_idx" in static:
            lengths = static["cu_seq_lens_q"].diff()
            assert torch.equal(torch.repeat_interleave(lengths), static["seq_idx"].flatten())
            assert torch.equal(static["cu_seq_lens_q"][: len(fixed["cu_seq_lens_q"])], fixed["cu_seq_lens_q"])


@pytest.mark.model
@pytest.mark.parametrize("settings", [{}, {"layout": "padded", "pad_id": 0}])
def test_rows_of_padding_leave_the_gradient_as_it_is(data, settings):
    model, found = tiny_llama(256), []
    for shape in "static", "fixed":
        source = pipeline(data["documents"], shape=shape, global_size=64, micro_size=24, **settings)
        source.check_model(model)
        for batch in run(source):
            batch.scale(model(**batch).loss).backward()
        found.append(gradients(model))
    torch.testing.assert_close(*found)


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "is_once"), [("static", True), ("fixed", False)])
def test_a_model_that_reads_the_boundaries_is_compiled_once(data, shape, is_once):
    graphs = []

    def counting(graph, inputs):
        graphs.append(graph)
        return graph

    def attend(input_ids, cu_seq_lens_q, max_length_q, seq_idx, **others):
        places = torch.arange(input_ids.numel())
        sequences = torch.bucketize(places, cu_seq_lens_q, right=True)
        seen = (sequences[:, None] == sequences) & ((places[:, None] - places).abs() < max_length_q)
        return seen.float() @ (input_ids + seq_idx).flatten().float()

    torch.compiler.reset()
    compiled = torch.compile(attend, backend=counting, fullgraph=True)
    source = pipeline(data["documents"], shape=shape, global_size=8, micro_size=3)
    batches = [batch for rank in range(2) for batch in run(source, rank=rank, world_size=2)]
    assert len(steps(source, view=lambda batch: batch.attention_mask.any(dim=1).nonzero()).popitem()[1]) < 8
    with torch.compiler.config.patch(recompile_limit=64):
        for batch in batches:
            assert torch.equal(compiled(**batch), attend(**batch))
    assert (len(graphs) == 1) == is_once


def test_rows_of_one_document_need_room_for_no_more(data):
    batch = run(pipeline(data["documents"], shape="static", strategy="none"))[0]
    assert len(batch["cu_seq_lens_q"]) == 4 * 2 + 1


def test_the_room_for_segments_grows_when_a_batch_needs_more(tmp_path, caplog):
    path = writers.megatron(tmp_path / "a.bin", numbered([4, 4, 8] + [1] * 8 + [8]))
    source = pipeline(path, shape="static", row_segments=2, global_size=1, strategy="concat", sampler="sequential")
    batches = run(source)
    assert [len(batch["cu_seq_lens_q"]) for batch in batches] == [4, 4, 9, 9]
    assert batches[2]["cu_seq_lens_q"].tolist() == list(range(9))
    assert caplog.text.count("row_segments") == 1


def test_what_cannot_be_static_is_refused(data):
    with pytest.raises(ConfigError, match="row_segments"):
        pipeline(data["documents"], row_segments=4)
    with pytest.raises(ConfigError, match="static"):
        pipeline(data["documents"], shape="static").collate_fn()


@pytest.mark.parametrize("settings", [{}, {"epoch_steps": 4}])
def test_a_schedule_for_micro_size_cuts_the_same_steps_anew(data, settings):
    path = {"path": data["documents"], "weight": 1 if settings else None, "holdout": 2}
    source = pipeline(path, shape="static", micro_size={3: 1, 0: 4, 6: 2}, seq_len={0: 8, 3: 16}, **settings)
    assert steps(source, epochs=3) == steps(pipeline(path, seq_len={0: 8, 3: 16}, **settings), epochs=3)
    batches = run(source, epochs=3)
    for batch in batches:
        assert batch["input_ids"].shape == ((4, 8) if batch.step < 3 else (1, 16) if batch.step < 6 else (2, 16))
    with source.loader(engine="local") as loader:
        loader.seek(4)
        state = loader.state_dict()
    assert list(map(plain, run(source, 3, state))) == [plain(batch) for batch in batches if batch.step >= 4]
    assert source.validation().config.batch.micro_size == 4
    with pytest.raises(ConfigError, match="micro_size.*step 0"):
        pipeline(path, micro_size={3: 1}, **settings)


def test_micro_size_changes_in_the_middle_of_a_window(data):
    batches = run(pipeline(data["documents"], global_size=2, micro_size={0: 2, 3: 1, 5: 2}))
    assert [batch.step for batch in batches[:9]] == [0, 1, 2, 3, 3, 4, 4, 5, 6]
