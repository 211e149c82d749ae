"""datatrove's `.ds`: headerless ids, with optional `.index`, `.metadata` and `.loss` files beside them."""

from collections.abc import Container, Sequence
from typing import Self

import numpy as np

from raypipe.errors import ConfigError
from raypipe.formats.reader import Reader
from raypipe.formats.records import ReadSettings, check_record_sizes
from raypipe.formats.tokens.chunks import ChunkReader
from raypipe.formats.tokens.flat import FlatArray, TokenReader, split_offsets
from raypipe.storage.files import File
from raypipe.storage.names import suffix_of
from raypipe.util.arrays import Array, offsets_of
from raypipe.util.documents import Documents


class DatatroveReader(TokenReader):
    names = ("datatrove",)
    suffixes = (".ds",)
    sidecar_suffixes = ".ds.index", ".ds.metadata", ".ds.loss"
    kind = "tokens"

    def __init__(self, tokens: FlatArray, mask: FlatArray | None, settings: ReadSettings, ends: FlatArray) -> None:
        super().__init__(tokens, mask, settings)
        self.sidecars.append(ends.file)
        self.num_documents, self._ends = ends.count, ends

    @classmethod
    def reads_empty(cls, file: File) -> bool:
        """The index of an empty file must agree that it has no tokens."""
        return suffix_of(file.name) in cls.suffixes

    @classmethod
    def lost_suffix(cls, sidecar: File, paths: Container[str]) -> str | None:
        path = sidecar.path.lower()
        return ".ds" if path.endswith(".index") and path.removesuffix(".index") not in paths else None

    @classmethod
    def open(cls, file: File, settings: ReadSettings) -> Reader:
        index, metadata, loss = (
            file.sibling(f"{file.basename}.{name}", f"{file.basename}.{name.upper()}")
            for name in ("index", "metadata", "loss")
        )
        ends = FlatArray.filling(index, "<u8") if index else None
        indexed = int(ends.read(ends.count - 1, ends.count)[0]) if ends and ends.count else 0
        if metadata:
            tokens = _described_tokens(file, metadata)
        elif settings.source.dtype:
            tokens = FlatArray.filling(file, np.dtype(settings.source.dtype).newbyteorder("<"))
        elif ends:
            tokens = FlatArray.filling(file, "<u4" if file.size == 4 * indexed else "<u2")
        else:
            raise ConfigError(f"{file} has no .metadata or .index file that gives its width. Set the source's dtype.")
        mask = FlatArray.filling(loss, "u1") if loss else None
        if not ends:
            return _UnindexedReader(tokens, mask, settings)
        if indexed != tokens.count:
            raise file.fault(
                f"has {tokens.count} tokens, but its index ends at {indexed}. One of them is truncated or damaged."
            )
        return cls(tokens, mask, settings, ends)

    @classmethod
    def _read_pieces(cls, readers: Sequence[Self], starts: Array, stops: Array) -> Documents:
        before = np.maximum(starts - 1, 0)
        ends = FlatArray.read_runs([reader._ends for reader in readers], before, stops).astype(np.int64)
        offsets = np.insert(ends, offsets_of(stops - before)[:-1][starts == 0], 0)
        firsts, lasts, lengths = split_offsets(offsets, stops - starts)
        if firsts.min() < 0 or (lasts > cls.count_stored(readers)).any() or lengths.min() < 0:
            raise readers[0]._ends.file.fault(
                f"is damaged: its ends do not rise between records {starts[0]} and {stops[-1] - 1}."
            )
        check_record_sizes(lengths)
        return Documents(lengths, cls.read_tokens(readers, firsts, lasts))


class _UnindexedReader(ChunkReader):
    names = DatatroveReader.names


def _described_tokens(file: File, metadata: File) -> FlatArray:
    """The metadata's lines are "tokenizer|width" and the token count. Old files give no width, and mean 2."""
    name, count, *_ = [*metadata.head(2**16).splitlines(), b"", b""]
    width = name.rpartition(b"|")[2].strip() if b"|" in name else b"2"
    if width not in (b"2", b"4"):
        raise metadata.fault(f"is damaged: it gives the token width {width!r:.20}, not 2 or 4.")
    tokens = FlatArray.filling(file, f"<u{int(width)}")
    if count.strip() != b"%d" % tokens.count:
        raise file.fault(
            f"has {tokens.count} tokens, but its metadata says {count!r:.30}. One of them is truncated or damaged."
        )
    return tokens
