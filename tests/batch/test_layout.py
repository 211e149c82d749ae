import os
import shutil

import numpy as np
import pytest
import torch

from raypipe.batch.layout import lay_out
from raypipe.batch.spec import BatchSpec
from raypipe.pack.block import Block
from tests import writers
from tests.support import ROOT, numbered, pipeline, python, run, segments_of


@pytest.mark.parametrize(("start", "length"), [(-1, 2), (9, 2), (3, 0), (2**63 - 1, 2)])
def test_a_segment_outside_the_tokens_is_refused(start, length):
    one = np.ones(1, np.int64)
    block = Block({"input_ids": np.arange(99)[:10]}, start * one, length * one, {"next_label": one}, np.arange(2))
    with pytest.raises(IndexError, match="outside"):
        next(lay_out(block, [0, 1], BatchSpec("packed", 4, "shifted", -100, 0)))


@pytest.mark.parametrize("alignment", ["next_token", "shifted", "same_position"])
def test_segments_of_any_length_are_copied_whole(tmp_path, alignment):
    path = writers.megatron(tmp_path / "a.bin", stored := numbered([255, 256, 257, 1, 1279, 2, 33]))
    (batch,) = run(pipeline(path, seq_len=4096, global_size=1, shape="tight", labels=alignment))
    segments = segments_of(batch)
    expected = {
        "next_token": [[-100, *its[1:]] for its in segments],
        "shifted": [[*its[1:], -100] for its in segments],
        "same_position": segments,
    }
    assert sorted(segments) == stored
    assert segments_of(batch, "labels") == expected[alignment]
    assert segments_of(batch, "position_ids") == [list(range(len(its))) for its in segments]


@pytest.mark.parametrize("layout", ["packed", "padded"])
def test_batches_of_chunks_do_not_see_each_others_changes(tmp_path, layout):
    source = pipeline(writers.llmq(tmp_path / "a.bin", range(70)), seq_len=7, global_size=2, layout=layout, pad_id=0)
    with torch.inference_mode():
        run(source)
    positions = [batch["position_ids"] for batch in run(source)]
    positions[0].add_(5)
    positions[1].numpy()[:] = -1
    positions[2][1, 3] = 99
    assert positions[0].tolist() == [list(range(5, 12))] * 2
    assert positions[3].tolist() == run(source)[0]["position_ids"].tolist() == [list(range(7))] * 2
    torch.nn.Embedding(7, 1)(positions[4]).sum().backward()


@pytest.mark.slow
@pytest.mark.parametrize("has_home", [True, False])
def test_the_loop_runs_where_the_packages_folder_cannot_be_written(tmp_path, has_home):
    # Root may write anywhere, so a file stands where each cache folder would be made.
    shutil.copytree(ROOT / "raypipe", tmp_path / "raypipe", ignore=shutil.ignore_patterns("__pycache__"))
    writers.write(tmp_path / "raypipe/batch/__pycache__", "")
    home = tmp_path / "home" if has_home else writers.write(tmp_path / "file", "") / "home"
    environment = {key: value for key, value in os.environ.items() if key != "NUMBA_CACHE_DIR"}
    script = """
import numpy as np
from raypipe.batch import layout
layout.load_loop()
block = layout.Block.of(layout.Documents.of(np.array([5, 6], np.uint16), np.array([2])), np.arange(2))
print(layout.__file__, next(layout.lay_out(block, [0, 1], layout.BatchSpec("packed", 3, "shifted", -1, 0)))[1].tolist())
"""
    printed = python("-c", script, cwd=tmp_path, env=environment | {"HOME": str(home), "XDG_CACHE_HOME": str(home)})
    assert printed.strip() == f"{tmp_path}/raypipe/batch/layout.py [[6, -1, -1]]"
    assert bool(list(tmp_path.glob("home/**/*.nbc"))) == has_home


@pytest.mark.parametrize("settings", [{}, {"shape": "tight"}, {"first_position": 2}])
def test_seq_idx_and_positions_follow_cu_seq_lens(tmp_path, settings):
    chunks = writers.llmq(tmp_path / "a.bin", range(70))
    for source in chunks, {"path": chunks, "eos_id": 9}, writers.megatron(tmp_path / "b.bin", [[1] * 4, [2], [3] * 5]):
        for batch in run(pipeline(source, seq_len=7, **settings)):
            lengths, first = batch["cu_seq_lens_q"].diff().tolist(), settings.get("first_position", 0)
            assert (batch["seq_idx"].dtype, batch["seq_idx"].shape) == (torch.int32, batch["input_ids"].shape)
            assert batch["seq_idx"].flatten().tolist() == np.arange(len(lengths)).repeat(lengths).tolist()
            assert batch["position_ids"].flatten().tolist() == [first + n for size in lengths for n in range(size)]
            batch["seq_idx"].add_(1)  # The next batch must not see this.


@pytest.mark.parametrize("settings", [{}, {"layout": "padded", "padding_side": "left", "labels": "none"}])
def test_stored_token_types_reach_the_batch(tmp_path, settings):
    ids = [[1, 2, 4], [3, 5], [7, 6, 9, 8]]
    data = writers.parquet(tmp_path / "a.parquet", input_ids=ids, token_type_ids=[[n % 2 for n in one] for one in ids])
    for batch in run(pipeline(data, pad_id=0, micro_size=2, **settings)):
        torch.testing.assert_close(batch["token_type_ids"], batch["input_ids"] % 2)
