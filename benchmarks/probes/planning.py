"""Planning a pass over a corpus far larger than any disk here, of which only the metadata exists."""

import time
from typing import Literal, NoReturn

import numpy as np

from benchmarks.process import peak_mib
from benchmarks.shape import SEQ_LEN, Figures
from raypipe import OrderConfig
from raypipe.plan.counted import PiecePlan
from raypipe.plan.shuffle import Shuffle
from raypipe.sources.shard import Shard

Form = Literal["flat", "megatron", "parquet"]

_SHARD_TOKENS = 10**8
_GROUP_TOKENS = 10**6


class ImaginedShard(Shard):
    def __init__(self, form: Form, num_tokens: int, document_tokens: int) -> None:
        self.kind = "chunks" if form == "flat" else "tokens"
        self.num_tokens = num_tokens
        self.num_samples = num_tokens // (SEQ_LEN if form == "flat" else document_tokens)
        self.num_bytes = 2 * num_tokens
        if form == "parquet":
            group_rows = _GROUP_TOKENS // document_tokens
            full, rest = divmod(self.num_samples, group_rows)
            # No two row groups are quite the same size, as in real files.
            sizes = (np.random.default_rng(num_tokens).uniform(3.6, 4.4, full) * _GROUP_TOKENS).astype(int)
            groups = [*((group_rows, size) for size in sizes.tolist()), (rest, 4 * rest * document_tokens)]
            self.groups = np.array(groups, np.int64)
            self.num_bytes = int(self.groups[:, 1].sum())

    def opened(self) -> NoReturn:
        raise RuntimeError("Planning must not read data.")


def imagine_shards(form: Form, count: int) -> list[Shard]:
    """Of 100M tokens on average. They differ in size, and in the length of their documents."""
    random = np.random.default_rng(0)
    sizes, lengths = random.uniform(0.2, 1.8, count), random.integers(500, 1500, count)
    tokens = (sizes / sizes.mean() * _SHARD_TOKENS).astype(np.int64)
    return [ImaginedShard(form, *shard) for shard in zip(tokens.tolist(), lengths.tolist())]


def plan(form: Form, num_shards: int) -> Figures:
    """To the tasks of the first window, and then of one at 99%. The peak includes the shards' metadata."""
    shards = imagine_shards(form, num_shards)
    started = time.perf_counter()
    order = PiecePlan(shards, range(num_shards), OrderConfig(), Shuffle(pieces=512))
    first = next(order.windows(0))
    first.make_tasks()
    to_first = time.perf_counter() - started
    next(order.windows(0, (first.epoch_windows or 0) * 99 // 100)).make_tasks()
    return {"seconds": time.perf_counter() - started, "first_window_seconds": to_first, "peak_mib": peak_mib()}
