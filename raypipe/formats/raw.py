"""Bare arrays of ids: headerless files (nanoGPT's `.bin`, OLMo's `.npy`) and true NumPy files."""

import io
import math
import tokenize
import warnings
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from numpy.lib import format as npy

from raypipe.errors import ConfigError
from raypipe.formats.records import ReadSettings, Shard
from raypipe.formats.tokens.chunks import ChunkShard
from raypipe.formats.tokens.flat import FlatArray, TokenShard
from raypipe.storage.files import File
from raypipe.util.arrays import Array
from raypipe.util.documents import Documents

NUMPY_MAGIC = b"\x93NUMPY"
MASK_NAMES = {"input_ids": "label_mask", "token_ids": "labels_mask"}
"""How OLMo and open-instruct begin the names of a token file and of its mask."""


def open_raw(file: File, settings: ReadSettings) -> Shard:
    dtype = settings.source.dtype
    tokens, shape = _open_array(file, dtype and np.dtype(dtype).newbyteorder("<"))
    if tokens.dtype.kind not in "iu":
        raise file.fault(f"holds {tokens.dtype.name} values, but token ids are integers.")
    mask_file = file.sibling(*mask_names(file.basename))
    mask = _open_array(mask_file, np.dtype("u1"))[0] if mask_file else None
    return MatrixShard(tokens, mask, shape[0]) if len(shape) == 2 else ChunkShard("raw", tokens, mask, settings)


def mask_names(basename: str) -> list[str]:
    """What the mask of a token file would be called."""
    return [mask + basename.removeprefix(ids) for ids, mask in MASK_NAMES.items() if basename.startswith(ids)]


def _open_array(file: File, headerless_dtype: Any) -> tuple[FlatArray, tuple[int, ...]]:
    head = io.BytesIO(file.head(2**14))
    if not head.getvalue().startswith(NUMPY_MAGIC):
        if headerless_dtype is None and file.size:
            raise ConfigError(
                f"{file} has no header, so the width of its ids is unknown. Set the source's dtype, usually uint16 or "
                "uint32. If it is a Megatron file, put its .idx beside it."
            )
        flat = FlatArray.filling(file, headerless_dtype or "u1")
        if flat.dtype.itemsize > 1:
            _refuse_halves(file, np.frombuffer(head.getvalue(), flat.dtype))
        return flat, (flat.count,)
    try:
        with warnings.catch_warnings(action="ignore"):
            read_header = npy.read_array_header_1_0 if npy.read_magic(head) == (1, 0) else npy.read_array_header_2_0
            shape, by_column, dtype = read_header(head)
    except (ValueError, SyntaxError, TypeError, tokenize.TokenError):
        raise file.fault("is truncated or damaged: its NumPy header cannot be read.") from None
    if dtype.kind not in "iubf" or len(shape) not in (1, 2) or (by_column and len(shape) == 2):
        raise file.fault(
            f"holds {dtype.name} values in shape {shape}. Save integers in one or two dimensions, in C order."
        )
    flat = FlatArray.filling(file, dtype, head.tell())
    if min(shape) < 0 or flat.count != math.prod(shape):
        raise file.fault(f"is truncated or damaged: its header gives shape {shape}, but it holds {flat.count} values.")
    return flat, shape


def _refuse_halves(file: File, ids: Array) -> None:
    """Ids that are read with half their width come in pairs, of which the second is nearly 0."""
    if len(set(ids[::2].tolist())) >= 16 and len(ids) >= 64 and 0 <= ids[1::2].min() <= ids[1::2].max() < 4:
        raise file.fault(
            f"is wider than dtype {ids.dtype.name}: every second id is nearly 0. Set a dtype twice as wide."
        )


class MatrixShard(TokenShard):
    """A NumPy array of two dimensions, with one document in each row."""

    kind = "tokens"

    def __init__(self, tokens: FlatArray, mask: FlatArray | None, rows: int) -> None:
        super().__init__("raw", tokens, mask)
        self.num_samples = rows if tokens.count else 0

    @classmethod
    def _read_pieces(cls, shards: Sequence[Self], starts: Array, stops: Array) -> Documents:
        widths = cls.count_stored(shards) // [shard.num_samples for shard in shards]
        return Documents(np.repeat(widths, stops - starts), cls.read_tokens(shards, starts * widths, stops * widths))
