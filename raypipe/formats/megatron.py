"""Megatron's `.bin` with its `.idx`. The index is read a piece at a time, like the tokens."""

import posixpath
import struct
from collections.abc import Container, Sequence
from typing import Self

import numpy as np

from raypipe.formats.records import ReadSettings, check_record_sizes
from raypipe.formats.tokens.flat import FlatArray, TokenReader, split_offsets
from raypipe.storage.files import File
from raypipe.storage.gathering import open_each
from raypipe.util.arrays import Array, offsets_of
from raypipe.util.documents import Documents

MAGIC = b"MMIDIDX\0\0"
HEADER = struct.Struct("<9sQBQQ")
DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}  # 6 and 7 are floats, and forks disagree on them.


def find_index(file: File) -> File | None:
    stem, suffix = posixpath.splitext(file.basename)
    return file.sibling(f"{stem}.idx", f"{stem}.IDX") if suffix.lower() == ".bin" else None


class MegatronReader(TokenReader):
    names = ("megatron",)
    suffixes = (".bin",)
    sidecar_suffixes = (".idx",)
    kind = "tokens"

    @classmethod
    def claims(cls, file: File) -> bool:
        """An index is the surest sign, because the data that it describes may start with any bytes."""
        return bool(find_index(file))

    @classmethod
    def reads_empty(cls, file: File) -> bool:
        """The index of an empty file must agree that it has no tokens."""
        return True

    @classmethod
    def lost_suffix(cls, sidecar: File, paths: Container[str]) -> str | None:
        is_alone = f"{sidecar.path.lower().removesuffix('.idx')}.bin" not in paths
        return ".bin" if is_alone and sidecar.head(len(MAGIC)) == MAGIC else None

    def __init__(self, file: File, settings: ReadSettings) -> None:
        index = find_index(file)
        if index is None:
            raise file.fault("has no .idx file beside it, which the Megatron format needs.")
        head = index.head(HEADER.size)
        if head.startswith(b"TNTIDX"):
            raise index.fault("is Megatron's old TNTIDX index. Preprocess the data again with the mmap implementation.")
        if not head.startswith(MAGIC) or len(head) < HEADER.size:
            raise index.fault(f"is truncated or not a Megatron index: it has no header that starts with {MAGIC!r}.")
        _, version, code, sequences, entries = HEADER.unpack(head)
        if version != 1 or code not in DTYPES:
            raise index.fault(
                f"has version {version} and dtype code {code}. Known are version 1 and the integer codes."
            )
        size = HEADER.size + 12 * sequences + 8 * entries
        if sequences and index.size == size + sequences:
            raise index.fault("is a multimodal index. Its data holds images, which are not tokens.")
        if index.size != size or not entries:
            raise index.fault(
                f"is truncated or damaged: its header gives {sequences} sequences and {entries - 1} documents "
                f"in {size} bytes, but it has {index.size}."
            )
        super().__init__(FlatArray.filling(file, DTYPES[code]), None, settings)
        self.sidecars.append(index)
        self.num_documents = entries - 1
        self._index, self._sequences = index, sequences
        self._check_ends()

    def _check_ends(self) -> None:
        sequences = self._sequences
        with self._index.open() as index:
            first, last = (index.array(at, 1, "<i8")[0] for at in (HEADER.size + 12 * sequences, self._index.size - 8))
            start = end = 0
            if sequences:
                start, end = (
                    int(index.array(HEADER.size + 4 * sequences + 8 * at, 1, "<i8")[0]) for at in (0, sequences - 1)
                )
                end += int(index.array(HEADER.size + 4 * (sequences - 1), 1, "<i4")[0]) * self._tokens.dtype.itemsize
        if (first, last) != (0, sequences):
            raise self._index.fault(
                f"is damaged: its documents span sequences {first} to {last}, not 0 to {sequences}."
            )
        if (start, end) != (0, self.file.size):
            raise self.file.fault(
                f"has {self.file.size} bytes, but its index describes bytes {start} to {end}. "
                "It is truncated, or the two do not belong together."
            )

    @classmethod
    def _read_pieces(cls, readers: Sequence[Self], starts: Array, stops: Array) -> Documents:
        sequences, width = np.array([reader._sequences for reader in readers]), readers[0]._tokens.dtype.itemsize
        damaged = (
            f"is damaged: it disagrees with itself or with its data between records {starts[0]} and {stops[-1] - 1}."
        )
        with open_each([reader._index for reader in readers]) as read_runs:

            def read(tables: Array | int, firsts: Array, lasts: Array, dtype: str) -> Array:
                byte_offsets = HEADER.size + tables + np.dtype(dtype).itemsize * firsts
                return read_runs(byte_offsets, lasts - firsts, dtype)

            firsts, lasts, parts = split_offsets(read(12 * sequences, starts, stops + 1, "<i8"), stops - starts)
            if firsts.min() < 0 or (lasts > sequences).any() or parts.min() < 0:
                raise readers[0]._index.fault(damaged)
            lengths = read(0, firsts, lasts, "<i4").astype(np.int64)
            # With the next sequence's offset, or else the file's size, so that the seams between pieces are checked.
            at_end = lasts == sequences
            byte_offsets = read(4 * sequences, firsts, lasts + ~at_end, "<i8")
        ends = offsets_of(lasts + ~at_end - firsts)[1:]
        byte_offsets = np.insert(byte_offsets, ends[at_end], cls.count_stored(readers)[at_end] * width)
        first_bytes, last_bytes, sizes = split_offsets(byte_offsets, lasts - firsts)
        if (lengths < 0).any() or (first_bytes % width).any() or (sizes != lengths * width).any():
            raise readers[0]._index.fault(damaged)
        lengths = np.diff(offsets_of(lengths)[offsets_of(parts)])
        check_record_sizes(lengths)
        return Documents(lengths, cls.read_tokens(readers, first_bytes // width, last_bytes // width))
