"""Documents in the forms that the benchmark reads, and the odd data that it derives from a corpus."""

import json
import os
import shutil
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle, pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

GROUP_ROWS = 1000
_TABLE_FILES, _FILE_GROUPS, _LEAST_GROUP_ROWS = 8, 24, 100


@dataclass(frozen=True)
class Documents:
    """The token ids of documents, end to end, and the length of each."""

    tokens: np.ndarray
    lengths: np.ndarray

    @classmethod
    def of(cls, documents: Sequence[np.ndarray]) -> "Documents":
        return cls(np.concatenate(documents), np.array([len(document) for document in documents]))

    @property
    def offsets(self) -> np.ndarray:
        return np.append(0, self.lengths.cumsum())

    def every(self, step: int) -> "Documents":
        return Documents.of(np.split(self.tokens, self.offsets[1:-1])[::step])


def build_once(folder: Path, write: Callable[[Path], object]) -> Path:
    """Fill a folder unless it is there. It gets its name last, so that a run that was cut short leaves no half."""
    if not folder.exists():
        unfinished = folder.with_name(f"{folder.name}.unfinished")
        shutil.rmtree(unfinished, ignore_errors=True)
        unfinished.mkdir(parents=True)
        write(unfinished)
        unfinished.rename(folder)
    return folder


def write_table(folder: Path, table: pa.Table, num_files: int = _TABLE_FILES) -> None:
    edges = np.unique(np.linspace(0, len(table), num_files + 1, dtype=int)).tolist()
    for number, (start, stop) in enumerate(pairwise(edges)):
        pq.write_table(table[start:stop], folder / f"{number:03}.parquet", row_group_size=GROUP_ROWS)


def write_groups(folder: Path, table: pa.Table) -> None:
    """Writes one file, whose row groups have about a megabyte each at the usual scale."""
    pq.write_table(table, folder / "000.parquet", row_group_size=max(len(table) // _FILE_GROUPS, _LEAST_GROUP_ROWS))


def write_jsonl(path: Path, column: str, values: Iterable[object]) -> None:
    """Compressed if its name ends in `.zst`."""
    with pa.output_stream(path) as file:
        for value in values:
            file.write(json.dumps({column: value}, ensure_ascii=False).encode() + b"\n")


def ids_table(documents: Documents) -> pa.Table:
    return pa.table({"input_ids": pa.ListArray.from_arrays(documents.offsets, documents.tokens.astype(np.int32))})


def write_megatron(folder: Path, documents: Documents, name: str = "000") -> None:
    """Each document is one sequence of 16-bit ids, for which the index has the type code 8."""
    count = len(documents.lengths)
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, count, count + 1)
    tables = (
        documents.lengths.astype("<i4"),
        2 * documents.offsets[:-1].astype("<i8"),
        np.arange(count + 1, dtype="<i8"),
    )
    (folder / f"{name}.idx").write_bytes(header + b"".join(table.tobytes() for table in tables))
    documents.tokens.astype("<u2").tofile(folder / f"{name}.bin")


def write_copies(folder: Path, original: Path, copies: int, link: bool = False) -> None:
    for number in range(copies):
        for file in original.iterdir():
            (os.link if link else shutil.copyfile)(file, folder / f"{number:03}-{file.name}")


def cut_at_random(tokens: np.ndarray, mean_length: int, shortest: int = 1) -> Documents:
    cuts = np.unique(np.random.default_rng(0).integers(1, len(tokens), len(tokens) // mean_length))
    cuts = cuts[np.diff(cuts, prepend=0) >= shortest]
    return Documents(tokens, np.diff(cuts, prepend=0, append=len(tokens)))


def one_source(source: int, num_tokens: int, mean_length: int) -> Documents:
    """Documents in which every token is the number of their source."""
    lengths = np.random.default_rng(source).integers(1, 2 * mean_length, max(num_tokens // mean_length, 1))
    return Documents(np.full(lengths.sum(), source, np.uint16), lengths)


def conversations(texts: Sequence[str], replies: int, turn_bytes: int) -> Iterator[list[dict[str, str]]]:
    """The texts cut into turns of about so many bytes, and those joined into chats."""
    data = "\n".join(texts).encode()
    parts = (data[start : start + turn_bytes] for start in range(0, len(data), turn_bytes))
    turns = filter(None, (part.decode(errors="ignore").strip() for part in parts))
    for chat in zip(*[turns] * (2 * replies)):
        yield [{"role": role, "content": turn} for role, turn in zip(cycle(("user", "assistant")), chat)]


def with_giants(texts: Sequence[str], count: int, size: int) -> list[str]:
    """The texts, and spread evenly among them `count` documents of `size` characters that are joined from them."""
    mixed, supply = list(texts), cycle(texts)
    for number in reversed(range(count)):
        parts, length = [], 0
        while length < size:
            parts.append(next(supply))
            length += len(parts[-1])
        mixed.insert(number * len(texts) // count, "".join(parts)[:size])
    return mixed
