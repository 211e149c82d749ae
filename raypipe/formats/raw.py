"""Bare arrays of ids: headerless files (nanoGPT's `.bin`, OLMo's `.npy`) and true NumPy files."""

import io
import math
import tokenize
import warnings
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from numpy.lib import format as npy

from raypipe.config import SourceConfig
from raypipe.errors import ConfigError
from raypipe.formats.reader import Reader
from raypipe.formats.records import ReadSettings
from raypipe.formats.tokens.chunks import ChunkReader
from raypipe.formats.tokens.flat import FlatArray, TokenReader
from raypipe.storage.files import File
from raypipe.util.arrays import Array
from raypipe.util.documents import Documents

NUMPY_MAGIC = b"\x93NUMPY"
MASK_NAMES = {"input_ids": "label_mask", "token_ids": "labels_mask"}
"""How OLMo and open-instruct begin the names of a token file and of its mask."""


class RawReader(ChunkReader):
    names = ("raw",)
    suffixes = ".bin", ".npy"
    magics = (NUMPY_MAGIC,)
    is_headerless = True

    @classmethod
    def is_implied_by(cls, source: SourceConfig) -> bool:
        return bool(source.dtype)

    @classmethod
    def sidecar_names(cls, basename: str) -> list[str]:
        """OLMo also writes a table of each file's documents, which is not read."""
        return [*_mask_names(basename), *([f"{basename[:-4]}.csv.gz"] if basename.endswith(".npy") else [])]

    @classmethod
    def open(cls, file: File, settings: ReadSettings) -> Reader:
        dtype = settings.source.dtype
        tokens, shape = _open_array(file, dtype and np.dtype(dtype).newbyteorder("<"))
        if tokens.dtype.kind not in "iu":
            raise file.fault(f"holds {tokens.dtype.name} values, but token ids are integers.")
        mask_file = file.sibling(*_mask_names(file.basename))
        mask = _open_array(mask_file, np.dtype("u1"))[0] if mask_file else None
        return MatrixReader(tokens, mask, settings, shape[0]) if len(shape) == 2 else cls(tokens, mask, settings)


def _mask_names(basename: str) -> list[str]:
    """Gives the names that the mask of a token file may have."""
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


class MatrixReader(TokenReader):
    """A NumPy array of two dimensions, with one document in each row."""

    names = RawReader.names
    kind = "tokens"

    def __init__(self, tokens: FlatArray, mask: FlatArray | None, settings: ReadSettings, rows: int) -> None:
        super().__init__(tokens, mask, settings)
        self.num_documents = self._rows = rows if tokens.count else 0

    @classmethod
    def _read_pieces(cls, readers: Sequence[Self], starts: Array, stops: Array) -> Documents:
        widths = cls.count_stored(readers) // [reader._rows for reader in readers]
        return Documents(np.repeat(widths, stops - starts), cls.read_tokens(readers, starts * widths, stops * widths))
