"""Ranks that list the files for themselves must find the same ones."""

import pytest

from tests import writers
from tests.support import torchrun

pytestmark = pytest.mark.slow

SCRIPT = """
import shutil, sys
from pathlib import Path
import torch.distributed as dist
import raypipe

dist.init_process_group("gloo")
folder, rank = Path(sys.argv[1]), dist.get_rank()

def start(turn, new_file=None):
    if rank == turn:
        if new_file:
            shutil.copy(folder / "a.jsonl", folder / new_file)
        try:
            raypipe.Pipeline(folder, packing={"seq_len": 8}, batch={"global_size": 2}).loader(engine="local").close()
            print("started", flush=True)
        except raypipe.DataError as error:
            print(error, flush=True)
    dist.barrier()

for turn, new_file in (0, None), (0, None), (1, None), (1, "b.jsonl"), (0, None), (0, "c.jsonl"), (1, "d.jsonl"):
    start(turn, new_file)
dist.destroy_process_group()
"""


def test_a_file_that_arrives_between_two_ranks_starts_is_an_error(tmp_path):
    data = writers.jsonl(tmp_path / "data/a.jsonl", [{"input_ids": [1, 2]}]).parent
    printed = torchrun(writers.write(tmp_path / "ranks.py", SCRIPT), data)
    assert printed.count("started\n") == 6
    assert "found other files than another rank" in printed.splitlines()[-1]
