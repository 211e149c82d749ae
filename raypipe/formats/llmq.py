"""llmq's `.bin`: a header of 1024 bytes, int32 ids, and perhaps one mask bit for each."""

import struct

import numpy as np

from raypipe.formats.reader import Reader
from raypipe.formats.records import ReadSettings
from raypipe.formats.tokens.chunks import ChunkReader
from raypipe.formats.tokens.flat import BitArray, FlatArray
from raypipe.storage.files import File

MAGIC = b"BIN.TOK\n"
HEADER = struct.Struct("<8s5i")
HEADER_BYTES = 1024


class LlmqReader(ChunkReader):
    names = ("llmq",)
    suffixes = (".bin",)
    magics = (MAGIC,)

    @classmethod
    def open(cls, file: File, settings: ReadSettings) -> Reader:
        head = file.head(HEADER_BYTES)
        if not head.startswith(MAGIC):
            raise file.fault(f"is not an llmq file: it does not start with {MAGIC!r}.")
        if len(head) < HEADER_BYTES:
            raise file.fault(f"is truncated: it has {file.size} bytes, and an llmq header alone has {HEADER_BYTES}.")
        _, version, width, count, vocab_size, mask_flag = HEADER.unpack_from(head)
        if version not in (1, 2) or width != 4:
            raise file.fault(
                f"is llmq version {version} with {width} bytes a token. Known are versions 1 and 2, with 4."
            )
        has_mask = mask_flag == 1  # Files from before masks have filler there, which is not zero.
        mask_offset = HEADER_BYTES + 4 * count
        size = mask_offset + has_mask * -(-count // 8)
        if count < 0 or size != file.size:
            raise file.fault(
                f"is truncated or damaged: its header gives {count} tokens in {size} bytes, but it has {file.size}."
            )
        mask = BitArray(file, np.dtype("u1"), mask_offset, count) if has_mask else None
        reader = cls(FlatArray(file, np.dtype("<i4"), HEADER_BYTES, count), mask, settings)
        reader.vocab_size = vocab_size if version == 2 and vocab_size > 0 else None
        return reader
