"""What a blocklist costs: at the start, and for each token."""

import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import raypipe
from benchmarks.loaders import ours
from benchmarks.shape import ROWS, SEQ_LEN, Figures

_FILES, _CHUNKS = 1000, 2**20


def load(form: str, records: int) -> Figures:
    """Gives the CPU time that a blocklist of random records adds to opening a thousand token files."""
    with tempfile.TemporaryDirectory() as name:
        (data := Path(name, "data")).mkdir()
        names = [f"part-{number:05}.bin" for number in range(_FILES)]
        for file in names:
            with (data / file).open("wb") as tokens:
                tokens.truncate(2 * _CHUNKS)  # Zeros, which take no room.
        files, chunks = np.random.default_rng(0).integers([[_FILES], [_CHUNKS]], size=(2, records))
        path = Path(name, f"blocked.{form}")
        if form == "parquet":
            pq.write_table(pa.table({"file": pa.array(names).take(files), "record": chunks}), path)
        else:
            with path.open("w") as lines:
                lines.writelines(
                    map('{{"file": "part-{:05}.bin", "record": {}}}\n'.format, files.tolist(), chunks.tolist())
                )

        def open_with(blocklist: Path | None) -> float:
            started, source = time.process_time(), {"path": data, "dtype": "uint16", "blocklist": blocklist}
            assert raypipe.Pipeline(source, packing={"seq_len": 1}, batch={"global_size": ROWS}).num_samples
            return time.process_time() - started

        _, without, blocked = map(open_with, (None, None, path))
    return {"seconds": blocked - without}


def block(folder: Path, tokenizer: str | None, share: float, turns: int) -> Figures:
    """Compares the CPU time of passes with a share of random records blocked and without, as the median over turns."""

    def make(blocklist: list[dict[str, object]] | None) -> raypipe.Pipeline:
        source = {"path": folder, "blocklist": blocklist}
        return raypipe.Pipeline(source, tokenizer, packing={"seq_len": SEQ_LEN}, batch={"global_size": ROWS})

    def seconds_a_token(loader: raypipe.Loader) -> float:
        started = time.process_time()
        with loader:  # Closing it stops the read-ahead, which would otherwise be charged to the other loader.
            tokens = sum(ours.take(batch).num_tokens for batch in loader)
        return (time.process_time() - started) / tokens

    whole, random = make(None), np.random.default_rng(0)
    entries: list[dict[str, object]] = [
        {"file": file.path, "record": record}
        for file in whole.files
        for record in np.flatnonzero(random.random(file.num_samples) < share).tolist()
    ]
    loaders = [whole.loader(), make(entries).loader()]
    ratios = []
    for turn in range(turns + 1):
        times = {loader: seconds_a_token(loader) for loader in loaders[:: -1 if turn % 2 else 1]}
        ratios.append(times[loaders[1]] / times[loaders[0]])
    return {"cost": statistics.median(ratios[1:]) - 1, "blocked": len(entries)}  # The first turn warms the caches.
