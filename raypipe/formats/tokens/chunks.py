"""Token files with no document index, read as chunks of `seq_len` tokens."""

from collections.abc import Sequence
from typing import Self

import numpy as np

from raypipe.formats.records import ReadSettings
from raypipe.formats.tokens.flat import TokenReader
from raypipe.util.arrays import Array, offsets_of
from raypipe.util.documents import NO_TARGET, Documents


def count_chunks(tokens: int, width: int, settings: ReadSettings) -> tuple[int, int, int]:
    """Gives a file's chunks, their bytes, and the tokens that are in none."""
    full, tail = divmod(tokens, settings.seq_len)
    dropped = tail if settings.source.tail == "drop" else 0
    chunks = full + (tail > dropped)
    return chunks, chunks * settings.seq_len * width, dropped


class ChunkReader(TokenReader):
    kind = "chunks"

    @classmethod
    def _read_pieces(cls, readers: Sequence[Self], starts: Array, stops: Array) -> Documents:
        seq_len, stored = readers[0].settings.seq_len, cls.count_stored(readers)
        firsts, ends = starts * seq_len, np.minimum(stops * seq_len, stored)
        last_chunks = offsets_of(stops - starts)[1:] - 1
        lengths = np.full(last_chunks[-1] + 1, seq_len)
        lengths[last_chunks] = ends - (stops - 1) * seq_len
        offsets = offsets_of(lengths)
        # The token after each piece is read too, and lands after all the pieces: it is its last chunk's `next_label`.
        followed = np.flatnonzero(ends < stored)
        read = cls.read_tokens(
            [*readers, *(readers[piece] for piece in followed.tolist())],
            np.append(firsts, ends[followed]),
            np.append(ends, ends[followed] + 1),
        )
        labels, next_label = read.get("labels", read["input_ids"]), np.empty(len(lengths), np.int64)
        next_label[:-1], next_label[last_chunks] = labels[offsets[1:-1]], NO_TARGET
        next_label[last_chunks[followed]] = labels[offsets[-1] :]
        columns = {name: column[: offsets[-1]] for name, column in read.items()}
        return Documents(lengths, columns, {"next_label": next_label})
