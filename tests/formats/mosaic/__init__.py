"""Shards that Mosaic's own `MDSWriter` wrote from the records here, with mosaicml-streaming 0.13.0.

To write them again, run `python -c "from tests.formats.mosaic import write; write()"` where that package is installed.
"""

import shutil
from decimal import Decimal
from pathlib import Path

import numpy as np

FOLDER = Path(__file__).parent
TEXTS = [f"Shard text {number}: é€ " * (number % 4) + "end" for number in range(40)]
IDS = [list(range(number, 2 * number + 1)) for number in (0, 3, 7, 300)]
SIMPLE_COLUMNS = {"text": "str", "id": "int", "meta": "json", "ids": "ndarray:int32"}
SIMPLE = [{"text": TEXTS[n], "id": -n, "meta": {"n": [n]}, "ids": np.array(ids, "i4")} for n, ids in enumerate(IDS)]
EVERY_ENCODING = {
    "bytes": b"\xff\0",
    "int": -(2**40),
    "json": {"a": [1, None]},
    "str": "é",
    "str_int": 10**30,
    "str_float": 0.25,
    "str_decimal": Decimal("1.5"),
    "uint8": np.uint8(200),
    "int16": np.int16(-3),
    "uint64": np.uint64(2**63),
    "float16": np.float16(0.5),
    "float64": np.float64(0.1),
    "ndarray": np.arange(6, dtype="u2").reshape(2, 3),
    "ndarray:float32": np.array([0.5, 2], "f4"),
    "ndarray:int8:2,2": np.array([[1, -2], [3, 4]], "i1"),
    "pkl": {1, 2},
}
"""Each column is named for its encoding."""


def write():
    from streaming import MDSWriter

    def shards(name, columns, records, **options):
        shutil.rmtree(FOLDER / name, ignore_errors=True)
        with MDSWriter(out=str(FOLDER / name), columns=columns, **options) as writer:
            for record in records:
                writer.write(record)

    texts = [{"text": text} for text in TEXTS]
    shards("text", {"text": "str"}, texts, size_limit=1200)
    shards("text-zstd", {"text": "str"}, texts, size_limit=1200, compression="zstd:7", hashes=["sha1"])
    shards(
        "ids-zstd", {"tokens": "ndarray:int32"}, [{"tokens": np.array(ids, "i4")} for ids in IDS], compression="zstd"
    )
    shards("ids-bytes", {"tokens": "bytes"}, [{"tokens": np.array(ids, "i8").tobytes()} for ids in IDS[:3]])
    shards("simple", SIMPLE_COLUMNS, SIMPLE)
    shards("every", {name: name for name in EVERY_ENCODING}, [EVERY_ENCODING])
