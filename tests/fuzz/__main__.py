"""`python -m tests.fuzz parquet=0:10000 states=0:500` tries these seeds, and prints each fault with its seed.

A fault is a wrong result, a long message, or an error that is not raypipe's. A hang or a crash ends the process.
"""

import faulthandler
import logging
import os
import random
import resource
import sys
import tempfile
import traceback
from collections import Counter
from pathlib import Path

from raypipe import RaypipeError
from tests.fuzz.targets import TARGETS

MOST_BYTES, MOST_SECONDS, MOST_CHARACTERS = 4 * 2**30, 120, 3000


def outcome(attempt, name, seed):
    faulthandler.dump_traceback_later(MOST_SECONDS, exit=True)
    try:
        attempt(random.Random(seed))
    except Exception as error:
        is_memory = isinstance(error.__cause__, MemoryError)
        if isinstance(error, RaypipeError) and len(str(error)) < MOST_CHARACTERS and not is_memory:
            return "refused"
        place = traceback.extract_tb(error.__traceback__)[-1]
        print(f"{name}={seed}:{seed + 1} {Path(place.filename).name}:{place.lineno} {error!r:.200}", flush=True)
        return "faults"
    return "read"


def main(root, runs):
    os.environ["RAYPIPE_CACHE_DIR"] = str(root / "cache")
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    logging.disable()
    faulthandler.enable()
    for name, seeds in (run.split("=") for run in runs):
        (root / name).mkdir()
        attempt = TARGETS[name](root / name)
        counts = Counter(outcome(attempt, name, seed) for seed in range(*map(int, seeds.split(":"))))
        print(f"{name}: {counts['read']} read, {counts['refused']} refused, {counts['faults']} faults", flush=True)


with tempfile.TemporaryDirectory() as folder:
    main(Path(folder), sys.argv[1:])
