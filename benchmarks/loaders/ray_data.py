"""Ray Data alone, stock and tuned: files shuffled, then each block's documents shuffled, joined and cut."""

from pathlib import Path

import ray.data

from benchmarks.loaders.common import packed_batch
from benchmarks.loaders.joining import shuffle_join_and_cut
from benchmarks.loaders.ours import warm_up
from benchmarks.shape import ROWS, Batches


def ids(folder: Path) -> Batches:
    warm_up(_one_pass, folder)
    return _one_pass(folder)


def ids_as_usual(folder: Path) -> Batches:
    warm_up(_usual_pass, folder)
    return _usual_pass(folder)


def _usual_pass(folder: Path) -> Batches:
    stored = ray.data.read_parquet(str(folder), shuffle="files")
    blocks = stored.map_batches(shuffle_join_and_cut, batch_size=None, batch_format="pyarrow")
    for batch in blocks.iter_torch_batches(batch_size=ROWS):
        yield packed_batch(batch["input_ids"].numpy(), batch["position_ids"].numpy())


def _one_pass(folder: Path) -> Batches:
    # The newer reader starts actors for every read, and the default number of blocks is several times slower.
    context = ray.data.DataContext.get_current()
    usual, context.use_datasource_v2 = context.use_datasource_v2, False
    stored = ray.data.read_parquet(str(folder), shuffle="files", override_num_blocks=len(list(folder.iterdir())))
    context.use_datasource_v2 = usual  # The dataset has a copy, and the other contenders share this process.
    blocks = stored.map_batches(shuffle_join_and_cut, batch_size=None, batch_format="pyarrow")
    # Cutting batches here is faster than `iter_torch_batches`, or than asking Ray for each.
    for block in blocks.iter_batches(batch_size=None):
        rows, positions = block["input_ids"], block["position_ids"]
        for start in range(0, len(rows), ROWS):
            yield packed_batch(rows[start : start + ROWS], positions[start : start + ROWS])
