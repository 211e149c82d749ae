"""llm.c's `.bin`, which modded-nanogpt also uses: a header of 1024 bytes, then ids."""

import struct

import numpy as np

from raypipe.formats.reader import Reader
from raypipe.formats.records import ReadSettings
from raypipe.formats.tokens.chunks import ChunkReader
from raypipe.formats.tokens.flat import FlatArray
from raypipe.storage.files import File

_HEADER_BYTES = 1024
_FORMS = {struct.pack("<i", 20240520): (1, "<u2"), struct.pack("<i", 20240801): (7, "<u4")}  # GPT-2, Llama-3


class LlmcReader(ChunkReader):
    names = ("llmc",)
    suffixes = (".bin",)
    magics = tuple(_FORMS)

    @classmethod
    def open(cls, file: File, settings: ReadSettings) -> Reader:
        head = file.head(_HEADER_BYTES)
        if not head.startswith(cls.magics):
            raise file.fault("is not an llm.c token file: it starts with neither 20240520 nor 20240801.")
        if len(head) < _HEADER_BYTES:
            raise file.fault(f"is truncated: it has {file.size} bytes, and an llm.c header alone has {_HEADER_BYTES}.")
        known_version, dtype = _FORMS[head[:4]]
        version, count = struct.unpack_from("<2i", head, 4)
        if version != known_version:
            raise file.fault(f"is an llm.c file of version {version}, but its magic number goes with {known_version}.")
        size = _HEADER_BYTES + count * np.dtype(dtype).itemsize
        if size != file.size:
            raise file.fault(
                f"is truncated or damaged: its header gives {count} tokens in {size} bytes, but it has {file.size}."
            )
        return cls(FlatArray.filling(file, dtype, _HEADER_BYTES), None, settings)
