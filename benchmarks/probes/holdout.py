"""What it costs to check every training sample against the held-out ones."""

import statistics
import time
from pathlib import Path

import raypipe
from benchmarks.loaders import ours
from benchmarks.shape import ROWS, SEQ_LEN, Figures


def check_for_copies(folder: Path, tokenizer: str | None, held_out: int, turns: int) -> Figures:
    """Compares the CPU time of passes with the check and without it, and gives the median over the turns.

    The passes take turns in one process. Apart, only the one with the check would begin with warm tokenizer caches,
    because it tokenizes the held-out samples first. That start is timed on its own.
    """

    def open_loader(copies: str) -> raypipe.Loader:
        source = {"path": folder, "holdout": held_out, "holdout_copies": copies}
        return raypipe.Pipeline(source, tokenizer, packing={"seq_len": SEQ_LEN}, batch={"global_size": ROWS}).loader()

    def seconds_a_token(loader: raypipe.Loader) -> float:
        started = time.process_time()
        with loader:  # Closing it stops the read-ahead, which would otherwise be charged to the other loader.
            tokens = sum(ours.take(batch).num_tokens for batch in loader)
        return (time.process_time() - started) / tokens

    seconds_a_token(keeping := open_loader("keep"))
    started = time.process_time()
    removing = open_loader("remove")
    start_seconds = time.process_time() - started
    seconds_a_token(removing)
    copies = removing.stats()["left_out"].get("held_out_copy_records", 0)
    ratios = []
    for turn in range(turns):
        times = {loader: seconds_a_token(loader) for loader in [keeping, removing][:: -1 if turn % 2 else 1]}
        ratios.append(times[removing] / times[keeping])
    return {"cost": statistics.median(ratios) - 1, "start_seconds": start_seconds, "copies": copies}
